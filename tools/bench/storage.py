"""Measures tables on disk and incremental checkpoints, and prints a line of JSON.

The model is deepfm with 26 fields of 200,000 ids, which makes 10.4 million rows in its two kinds
of table. Each run begins from a checkpoint that has them all, and uses one pserver and one trainer.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FIELDS, IDS, BATCH = 26, 200_000, 2000
ROWS, FILLING_STEPS = 2 * FIELDS * IDS, IDS // BATCH
# These steps follow the filling, and use 3% of the ids.
CHANGING_STEPS = 3
WARM_UP_STEPS, TIMED_STEPS = 100, 200
JOB = ["--model=deepfm", "--optimizer=adagrad", f"--batch_size={BATCH}", "--noshuffle"]

Figures = dict[str, Any]


def write_log(path: Path, ranks: NDArray[np.int64]) -> None:
    """Writes Criteo's format. The commonest id of a field has rank 0."""
    counts = "\t".join(["1"] * 13)
    with path.open("w") as file:
        for row in (ranks * 2654435761 % 2**32).tolist():
            print(row[0] % 2, counts, *(f"{each:x}" for each in row), sep="\t", file=file)


def zipf_ranks(exponent: float, samples: int) -> NDArray[np.int64]:
    sums = np.cumsum(np.arange(1, IDS + 1) ** -exponent)
    return np.searchsorted(sums, sums[-1] * np.random.default_rng(0).random((samples, FIELDS)))


def peak_bytes(pid_file: Path) -> int:
    """The most memory that a process has held so far, or 0 if it is not running."""
    try:
        words = Path(f"/proc/{int(pid_file.read_text())}/status").read_text().split()
        return 1024 * int(words[words.index("VmHWM:") + 1])
    except (OSError, ValueError):
        return 0


class Run:
    """A job that has finished."""

    def __init__(self, gradwire: str, *flags: str) -> None:
        self.peak_bytes = 0
        with tempfile.TemporaryDirectory() as folder:
            metrics = Path(folder, "metrics.jsonl")
            shape = ["--pservers=1", "--trainers=1", "--threads=1", f"--run_dir={folder}"]
            command = [gradwire, "launch", *shape, *JOB, *flags, f"--metrics={metrics}"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
                while job.poll() is None:
                    peak = peak_bytes(Path(folder, "pserver-0.pid"))
                    self.peak_bytes = max(self.peak_bytes, peak)
                    time.sleep(0.1)
            if job.returncode:
                raise SystemExit(job.returncode)
            self._events = [json.loads(line) for line in metrics.read_text().splitlines()]
        self.hash = self.events("state")[-1]["hash"]

    def events(self, kind: str) -> list[Figures]:
        return [event for event in self._events if event["event"] == kind]


def newest(folder: Path) -> Path:
    return max(folder.glob("step-*"))


def own_bytes(checkpoint: Path) -> int:
    """Leaves out the links to the ancestors' files."""
    return sum(path.stat().st_size for path in checkpoint.iterdir() if "." not in path.name)


class Bench:
    def __init__(self, gradwire: str, folder: Path) -> None:
        self.gradwire, self.folder = gradwire, folder
        self.base, self.filling = folder / "base", f"--data={folder}/filling.tsv"
        if (folder / "whole").exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        changed = np.random.default_rng(0).permutation(IDS)[: CHANGING_STEPS * BATCH]
        ranks = np.concatenate([np.arange(IDS), changed])
        write_log(folder / "filling.tsv", np.tile(ranks[:, None], FIELDS))
        Run(gradwire, self.filling, f"--steps={FILLING_STEPS}", f"--checkpoint_dir={self.base}")
        (folder / "whole").touch()

    def train(self, exponent: float, on_disk: bool) -> Figures:
        data, reference = (self.folder / f"zipf-{exponent}.{kind}" for kind in ("tsv", "json"))
        flags = [f"--data={data}", f"--continue_from={self.base}"]
        if not reference.exists():
            write_log(data, zipf_ranks(exponent, BATCH * (WARM_UP_STEPS + TIMED_STEPS)))
            first = Run(self.gradwire, *flags)
            size = sum(table["bytes"][0] for table in first.events("table"))
            reference.write_text(json.dumps({"hash": first.hash, "bytes": size}))
        in_memory = json.loads(reference.read_text())
        budget = in_memory["bytes"] // 10
        if on_disk:
            flags += [f"--table_dir={self.folder}/rows", f"--table_memory={budget}"]
        run = Run(self.gradwire, *flags)
        if run.hash != in_memory["hash"]:
            raise SystemExit("the job has ended in another state than the first one in memory")
        ms = [1e3 * step["seconds"] for step in run.events("step")[WARM_UP_STEPS:]]
        figures = {
            "median_ms": round(statistics.median(ms), 2),
            "mean_ms": round(statistics.mean(ms), 2),
            "peak_rss_mib": {"server0": run.peak_bytes >> 20},
        }
        beyond = f"{(run.peak_bytes - budget) / ROWS:.1f} bytes a row beyond {budget >> 20} MiB"
        return figures | ({"note": beyond} if on_disk else {})

    def resume(self) -> Figures:
        """Writes an increment, and times a job that resumes from it and has no step left."""
        saved = self.folder / "saved"
        shutil.rmtree(saved, ignore_errors=True)
        shutil.copytree(self.base, saved, copy_function=os.link)
        flags = [self.filling, f"--steps={FILLING_STEPS + CHANGING_STEPS}"]
        uninterrupted = Run(self.gradwire, *flags)
        Run(self.gradwire, *flags, f"--checkpoint_dir={saved}")
        start = time.monotonic()
        resumed = Run(self.gradwire, *flags, f"--checkpoint_dir={saved}")
        ms = round(1e3 * (time.monotonic() - start))
        if resumed.events("step") or resumed.hash != uninterrupted.hash:
            raise SystemExit("the increment does not have the state of its step")
        increment, base = own_bytes(newest(saved)), own_bytes(newest(self.base))
        note = f"{increment / 1e6:.1f} MB written, or {increment / base:.1%} of {base / 1e6:.0f} MB"
        return {"median_ms": ms, "mean_ms": ms, "note": note}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["memory", "disk", "increment"])
    parser.add_argument("--zipf", type=float, default=1.1, help="the exponent")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--folder", type=Path, default="dist/storage", help="for data and rows")
    flags = parser.parse_args()
    bench = Bench(flags.gradwire, flags.folder)
    if flags.case == "increment":
        print(json.dumps(bench.resume()))
    else:
        print(json.dumps(bench.train(flags.zipf, flags.case == "disk")))


if __name__ == "__main__":
    main()
