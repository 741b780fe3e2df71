"""A small job that has every kind of state."""

import numpy as np

from tests.processes.harness import ROOT

FIXTURES = ROOT / "tests/processes/fixtures"
JOB = [
    f"--model={FIXTURES / 'mixed.textproto'}",
    "--data=day1.svm",
    "--batch_size=12",
    "--optimizer=adam",
    "--lr=0.05",
    "--admit_after=2",
    "--expire_after=6",
]

# Its table comes to hold about 1 MB, of which a step changes a hundredth.
LONG_TAIL = [*JOB, "--data=tail.svm", "--expire_after=200"]
ON_DISK = ["--table_dir=rows", "--table_memory=20KB"]


def write_days(folder):
    """The second day has other ids than the first. tail.svm has many that are rare."""
    ranks = (50_000 ** np.random.default_rng(0).random((4000, 30))).astype(int)
    lines = [f"{row[0] % 2} {' '.join(f'{k}:1' for k in sorted(set(row)))}\n" for row in ranks]
    (folder / "tail.svm").write_text("".join(lines))
    for day in (1, 2):
        ids = [[1000 * day + (i * 7 + j * j) % (31 + 40 * j) for j in range(3)] for i in range(100)]
        lines = [f"{row[0] % 2} {' '.join(f'{k}:1' for k in sorted(set(row)))}\n" for row in ids]
        (folder / f"day{day}.svm").write_text("".join(lines))
