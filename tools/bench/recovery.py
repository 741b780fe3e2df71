"""Times a job with replicas, with a killed pserver and with checkpoints, as a line of JSON each."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

WARM_UP_STEPS = 4


def run(command: list[str], kill_after: int | None = None) -> tuple[list[float], str]:
    """Returns the seconds of each step, and what the job has written to standard error."""
    with tempfile.TemporaryDirectory() as name:
        metrics, errors = Path(name, "metrics.jsonl"), Path(name, "errors")
        flags = ["--run_dir=.", f"--metrics={metrics}", "--eval_data=none"]
        with (
            errors.open("w") as log,
            subprocess.Popen(
                [*command, *flags], cwd=name, stdout=subprocess.DEVNULL, stderr=log
            ) as job,
        ):
            while kill_after is not None and job.poll() is None:
                time.sleep(0.02)
                if metrics.exists() and metrics.read_text().count("\n") >= kill_after:
                    os.kill(int(Path(name, "pserver-1.pid").read_text()), signal.SIGKILL)
                    break
        if job.returncode:
            raise SystemExit(errors.read_text())
        events = [json.loads(line) for line in metrics.read_text().splitlines()]
        return [e["seconds"] for e in events if e["event"] == "step"], errors.read_text()


def report(name: str, **seconds: float) -> None:
    figures = {f"{key}_ms": round(1e3 * value, 1) for key, value in seconds.items()}
    print(json.dumps({"case": name, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--steps", type=int, default=24)
    args, flags = parser.parse_known_args()
    command = [os.path.abspath(args.gradwire), "launch", f"--steps={args.steps}", *flags]
    middle = args.steps // 2

    plain = statistics.median(run(command)[0][WARM_UP_STEPS:])
    report("one copy", step=plain)

    seconds, _ = run([*command, "--checkpoint_dir=saved", f"--checkpoint_every={middle}"])
    # The snapshot counts toward the next step, and the writing goes on beside the later ones.
    report(
        "a checkpoint",
        longest_delay=max(seconds[middle:]) - plain,
        total_delay=sum(seconds[middle:]) - plain * len(seconds[middle:]),
    )

    seconds, _ = run([*command, "--replicas=2"], kill_after=middle)
    replicated = statistics.median(seconds[WARM_UP_STEPS:middle])
    report("two copies", step=replicated, longest_step_after_a_kill=max(seconds[middle:]))

    seconds, errors = run([*command, "--replicas=2", "--max_restarts=1"], kill_after=middle)
    # The step with which a pserver catches up waits for the copying.
    copying = {int(line.split()[-1]) for line in errors.splitlines() if "caught up" in line}
    if not copying:
        raise SystemExit("the job ended before the pserver had caught up; give it more steps")
    report("a restart", delay=sum(seconds[step - 1] - replicated for step in copying))


if __name__ == "__main__":
    main()
