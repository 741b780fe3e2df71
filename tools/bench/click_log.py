"""Times one pass of logistic regression over a click log, and prints a line of JSON.

The log has the shape of Criteo's: a label, 13 counts and 26 categories with Zipf's distribution,
some of them empty. Gradwire reads it as CSV. Vowpal Wabbit gets the same rows in its own format,
with the counts' logarithms taken already. The time is processor time, of all threads.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

NUMBERS, CATEGORIES, ROWS = 13, 26, 500_000


def write_logs(csv: Path, examples: Path) -> None:
    random = np.random.default_rng(0)
    sizes = np.geomspace(10, 2_000_000, CATEGORIES).astype(np.int64)
    ids = (sizes ** random.random((ROWS, CATEGORIES))).astype(np.int64) * 2654435761 % 2**32
    counts = random.geometric(0.05, (ROWS, NUMBERS))
    logits = np.sin(ids[:, ::3]).sum(1) / 2 + np.log(counts[:, 0]) / 2 - 2.5
    labels = random.random(ROWS) < 1 / (1 + np.exp(-logits))
    filled = random.random((ROWS, NUMBERS + CATEGORIES)) > 0.1
    names = [f"count_{i}" for i in range(NUMBERS)] + [f"c{i}" for i in range(CATEGORIES)]
    with csv.open("w") as table, examples.open("w") as lines:
        print("click", *names, sep=",", file=table)
        for label, numbers, row, present in zip(labels, counts, ids, filled, strict=True):
            texts = [*map(str, numbers.tolist()), *(f"{each:08x}" for each in row.tolist())]
            cells = [text if has else "" for text, has in zip(texts, present, strict=True)]
            print(int(label), *cells, sep=",", file=table)
            logs = np.log1p(numbers).tolist()
            features = [
                f"{names[i]}:{logs[i]:.4g}" if i < NUMBERS else f"{names[i]}={cell}"
                for i, cell in enumerate(cells)
                if cell
            ]
            print(1 if label else -1, "|", *features, file=lines)


def prepare_logs(folder: Path) -> tuple[Path, Path]:
    """Returns the log as CSV and in Vowpal Wabbit's format, which it writes the first time."""
    csv, examples, whole = (folder / name for name in ("log.csv", "log.vw", "whole"))
    if not whole.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_logs(csv, examples)
        whole.touch()
    return csv, examples


def processor_ms(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1e3 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["gradwire", "vowpal_wabbit"])
    parser.add_argument("--trainer", default="dist/bin/gradwire-trainer")
    parser.add_argument("--python", default=sys.executable, help="one that has vowpalwabbit")
    parser.add_argument("--bits", type=int, default=18, help="Vowpal Wabbit has 2^BITS weights")
    parser.add_argument("--folder", type=Path, default="dist/click_log", help="for the data")
    flags = parser.parse_args()
    csv, examples = prepare_logs(flags.folder)
    if flags.system == "gradwire":
        job = ["--model=logistic", f"--data={csv}", "--format=csv", "--device=cpu", "--threads=1"]
        ms = processor_ms([flags.trainer, *job])
    else:
        # Python's start is no part of its work.
        peer = [flags.python, "-m", "vowpalwabbit", "--quiet", "--loss_function=logistic"]
        ms = processor_ms([*peer, f"-b{flags.bits}", "-d", str(examples)])
        ms -= processor_ms([*peer, "-d", "/dev/null"])
    print(json.dumps({"median_ms": round(ms), "mean_ms": round(ms)}))


if __name__ == "__main__":
    main()
