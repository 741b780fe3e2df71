"""A small job that has every kind of state."""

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


def write_days(folder):
    """The second day has other ids."""
    for day in (1, 2):
        ids = [[1000 * day + (i * 7 + j * j) % (31 + 40 * j) for j in range(3)] for i in range(100)]
        lines = [f"{row[0] % 2} {' '.join(f'{k}:1' for k in sorted(set(row)))}\n" for row in ids]
        (folder / f"day{day}.svm").write_text("".join(lines))
