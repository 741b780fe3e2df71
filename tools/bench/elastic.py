"""Times a job with slices, and trainers that join and leave it, as a line of JSON for each case."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

WARM_UP_STEPS = 4
# The pause counts toward the first step after a change, and new buffers may slow the second.
DELAYED = 2


def read_events(metrics: Path) -> list[dict[str, float]]:
    text = metrics.read_text() if metrics.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def step_seconds(metrics: Path) -> list[float]:
    return [event["seconds"] for event in read_events(metrics) if "seconds" in event]


def await_steps(metrics: Path, count: int, job: subprocess.Popen[bytes]) -> None:
    size, lines = metrics.stat().st_size if metrics.exists() else 0, 0
    while lines < count:
        if job.poll() is not None:
            raise SystemExit("the job has failed")
        time.sleep(0.2)
        if metrics.exists():
            with metrics.open("rb") as file:
                file.seek(size)
                lines = file.read().count(b"\n")


def stalls(metrics: Path, steps: int) -> list[tuple[float, float]]:
    """For each resize: the seconds that it has added, and those of a step at the new size."""
    seconds, result = step_seconds(metrics), []
    for change in (int(event["step"]) for event in read_events(metrics) if "pservers" in event):
        after = statistics.median(seconds[change + DELAYED : change + steps // 2])
        added = sum(seconds[change : change + DELAYED]) - DELAYED * after
        result.append((added, after))
    return result


def spread(values: list[float]) -> list[float]:
    """The median, the least and the most."""
    return [round(each(values), 3) for each in (statistics.median, min, max)]


def time_slices(launch: list[str], args: argparse.Namespace, folder: Path) -> None:
    cases: dict[int, list[float]] = {count: [] for count in (0, *args.slices)}
    for _ in range(args.rounds):
        for count, medians in cases.items():
            flags = [f"--steps={args.steps}", *[f"--slices={count}"] * (count > 0)]
            subprocess.run([*launch, *flags], stdout=subprocess.DEVNULL, check=True)
            medians.append(statistics.median(step_seconds(folder / "metrics")[WARM_UP_STEPS:]))
    for count, medians in cases.items():
        ratios = [own / plain for own, plain in zip(medians, cases[0], strict=True)]
        step = round(1e3 * statistics.median(medians), 2)
        print(json.dumps({"slices": count, "step_ms": step, "times_none": spread(ratios)}))


def time_changes(launch: list[str], args: argparse.Namespace, folder: Path) -> None:
    metrics = folder / "metrics"
    metrics.unlink(missing_ok=True)
    command = [*launch, "--steps=100000000", f"--slices={2 * args.trainers}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        try:
            for trainers in [args.trainers + 1, args.trainers] * args.rounds:
                await_steps(metrics, args.steps, job)
                resize = [args.gradwire, "resize", f"--run_dir={folder}", f"--trainers={trainers}"]
                subprocess.run(resize, stdout=subprocess.DEVNULL, check=True)
            await_steps(metrics, args.steps, job)
        finally:
            job.terminate()
    found = stalls(metrics, args.steps)
    for name, own in [("join", found[0::2]), ("leave", found[1::2])]:
        stall = spread([1e3 * added for added, _ in own])
        in_steps = spread([added / step for added, step in own])
        print(json.dumps({"change": name, "stall_ms": stall, "in_steps": in_steps}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--slices", type=int, nargs="*", default=[2, 4, 8, 16])
    parser.add_argument("--steps", type=int, default=100, help="of a run, or between two changes")
    parser.add_argument("--rounds", type=int, default=21)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        launch = [args.gradwire, "launch", f"--trainers={args.trainers}", f"--run_dir={name}"]
        launch += [f"--metrics={name}/metrics", "--eval_data=none", "--threads=1", *flags]
        if args.slices:
            time_slices(launch, args, Path(name))
        time_changes(launch, args, Path(name))


if __name__ == "__main__":
    main()
