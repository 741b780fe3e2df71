"""Times a job in each mode while its last trainer is stopped for most of every few milliseconds."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

WARM_UP_STEPS = 10
RUNNING_SECONDS = 0.001


def throttle(job: subprocess.Popen[bytes], pid_file: Path, slowdown: float) -> float:
    """Returns the share of the time for which the process was left running."""
    while job.poll() is None and not pid_file.exists():
        time.sleep(0.001)
    running = stopped = 0.0
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        # Unlike its number, this cannot come to mean another process.
        process = os.pidfd_open(int(pid_file.read_text()))
        while job.poll() is None:
            start = time.monotonic()
            time.sleep(RUNNING_SECONDS)
            signal.pidfd_send_signal(process, signal.SIGSTOP)
            middle = time.monotonic()
            running += middle - start
            time.sleep(max(0, running * (slowdown - 1) - stopped))
            signal.pidfd_send_signal(process, signal.SIGCONT)
            stopped += time.monotonic() - middle
    return running / (running + stopped) if running else 1


def measure(command: list[str], trainers: int, slowdown: float, folder: Path) -> dict[str, float]:
    metrics = folder / "metrics.jsonl"
    command = [*command, f"--run_dir={folder}", f"--metrics={metrics}", "--eval_data=none"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        share = throttle(job, folder / f"trainer-{trainers - 1}.pid", slowdown)
    if job.returncode:
        raise SystemExit(job.returncode)
    events = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"][WARM_UP_STEPS:]
    if not steps:
        raise SystemExit(f"the job needs more than {WARM_UP_STEPS} steps")
    speed = sum(step["samples"] for step in steps) / sum(step["seconds"] for step in steps)
    return {"items_per_s": round(speed, 1), "slowdown": round(1 / share, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--trainers", type=int, default=3)
    parser.add_argument("--slowdown", type=float, default=4)
    args, flags = parser.parse_known_args()
    for mode in ("sync", "ssp", "async"):
        command = [args.gradwire, "launch", f"--trainers={args.trainers}", f"--mode={mode}", *flags]
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(command, args.trainers, args.slowdown, Path(folder))
        print(json.dumps({"mode": mode, **figures}), flush=True)


if __name__ == "__main__":
    main()
