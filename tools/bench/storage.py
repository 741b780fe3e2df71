"""Measures tables on disk and incremental checkpoints, and prints lines of JSON.

The model is deepfm with 26 fields of two tables each, on one pserver and one trainer.
The cases are:

  growing    A job begins with no rows. Each field's ids have Zipf's distribution over 10 million.
  full       A job begins with all the 200,000 ids of each field, and draws from those alone.
  increment  A job has all those ids, changes 3% of the rows, and takes a checkpoint.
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
FILLING_STEPS = IDS // BATCH
# These steps follow the filling, and use 3% of the ids.
CHANGING_STEPS = 3
# Of a job with Zipf's ids, the last fifth is timed.
ZIPF_STEPS, TIMED_STEPS = 1000, 200
JOB = ["--model=deepfm", "--optimizer=adagrad", f"--batch_size={BATCH}", "--noshuffle"]

Figures = dict[str, Any]


def write_log(path: Path, ranks: NDArray[np.int64]) -> None:
    """Writes Criteo's format. The commonest id of a field has rank 0."""
    counts = "\t".join(["1"] * 13)
    with path.open("w") as file:
        for row in (ranks * 2654435761 % 2**32).tolist():
            print(row[0] % 2, counts, *(f"{each:x}" for each in row), sep="\t", file=file)


def zipf_ranks(exponent: float, ids: int) -> NDArray[np.int64]:
    sums = np.cumsum(np.arange(1, ids + 1) ** -exponent)
    draws = np.random.default_rng(0).random((ZIPF_STEPS * BATCH, FIELDS))
    return np.asarray(np.searchsorted(sums, sums[-1] * draws))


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

    def step_ms(self, last: int) -> float:
        return 1e3 * statistics.fmean([step["seconds"] for step in self.events("step")[-last:]])

    def table_total(self, key: str) -> int:
        return sum(table[key][0] for table in self.events("table"))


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

    def compare_with_memory(self, case: str, exponent: float) -> Figures:
        """Runs a job in memory, and then with a tenth of the memory that its tables took."""
        data = self.folder / f"{case}-{exponent}.tsv"
        if not data.exists():
            draft = data.with_suffix(".part")
            write_log(draft, zipf_ranks(exponent, IDS if case == "full" else 10_000_000))
            draft.rename(data)
        flags = [f"--data={data}", *([f"--continue_from={self.base}"] if case == "full" else [])]
        memory = Run(self.gradwire, *flags)
        rows, budget = memory.table_total("rows"), memory.table_total("bytes") // 10
        flags += [f"--table_dir={self.folder}/rows", f"--table_memory={budget}"]
        disk = Run(self.gradwire, *flags)
        if disk.hash != memory.hash:
            raise SystemExit("the job has ended in another state than the one in memory")
        return {
            "rows": rows,
            "budget_mb": round(budget / 1e6),
            "memory_step_ms": round(memory.step_ms(TIMED_STEPS), 1),
            "disk_step_ms": round(disk.step_ms(TIMED_STEPS), 1),
            "speed": round(memory.step_ms(TIMED_STEPS) / disk.step_ms(TIMED_STEPS), 2),
            "speed_of_all_steps": round(memory.step_ms(ZIPF_STEPS) / disk.step_ms(ZIPF_STEPS), 2),
            "peak_mb": [round(run.peak_bytes / 1e6) for run in (memory, disk)],
            "bytes_a_row_beyond_budget": round((disk.peak_bytes - budget) / rows, 1),
        }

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
        seconds = time.monotonic() - start
        if resumed.events("step") or resumed.hash != uninterrupted.hash:
            raise SystemExit("the increment does not have the state of its step")
        increment, base = own_bytes(newest(saved)), own_bytes(newest(self.base))
        return {
            "base_mb": round(base / 1e6, 1),
            "increment_mb": round(increment / 1e6, 1),
            "share": round(increment / base, 3),
            "resume_s": round(seconds, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["growing", "full", "increment"])
    parser.add_argument("--zipf", type=float, default=1.1, help="the exponent")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--folder", type=Path, default="dist/storage", help="for data and rows")
    flags = parser.parse_args()
    bench = Bench(flags.gradwire, flags.folder)
    for _ in range(flags.rounds):
        if flags.case == "increment":
            print(json.dumps(bench.resume()), flush=True)
        else:
            print(json.dumps(bench.compare_with_memory(flags.case, flags.zipf)), flush=True)


if __name__ == "__main__":
    main()
