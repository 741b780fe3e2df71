"""Runs one job under `gradwire launch` and prints its speed and memory as a line of JSON."""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WARM_UP_STEPS = 4


def note_peak_memory(run_dir: Path, peaks: dict[str, float]) -> None:
    """Records each running process's peak memory so far, in MiB.

    That is its proportional set size, which divides shared memory among those that map it.
    """
    for pid_file in run_dir.glob("*.pid"):
        with contextlib.suppress(OSError):
            sizes = Path(f"/proc/{int(pid_file.read_text())}/smaps_rollup").read_text().split()
            name = pid_file.stem.replace("trainer-", "worker").replace("pserver-", "server")
            if "Pss:" in sizes:
                peaks[name] = max(peaks.get(name, 0), int(sizes[sizes.index("Pss:") + 1]) // 1024)


def measure(gradwire: str, flags: list[str], run_dir: Path) -> dict[str, object]:
    metrics = run_dir / "metrics.jsonl"
    command = [gradwire, "launch", f"--run_dir={run_dir}", f"--metrics={metrics}", *flags]
    peaks: dict[str, float] = {}
    first_step = None
    start = time.monotonic()
    with subprocess.Popen([*command, "--eval_data=none"], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = round(time.monotonic() - start, 2)
            if first_step is not None:
                note_peak_memory(run_dir, peaks)
            time.sleep(0.01 if first_step is None else 0.5)
    if job.returncode:
        raise SystemExit(job.returncode)

    events = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"][WARM_UP_STEPS:]
    if not steps:
        raise SystemExit(f"the job needs more than {WARM_UP_STEPS} steps")
    seconds = [step["seconds"] for step in steps]
    return {
        "steps": len(steps),
        "median_ms": round(1e3 * statistics.median(seconds), 2),
        "mean_ms": round(1e3 * statistics.mean(seconds), 2),
        "items_per_s": round(sum(step["samples"] for step in steps) / sum(seconds), 1),
        "first_step_s": first_step,
        "peak_rss_mib": dict(sorted(peaks.items())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--copies", type=int, default=1, help="of the job, side by side")
    args, flags = parser.parse_known_args()

    def run(_: int) -> dict[str, object]:
        with tempfile.TemporaryDirectory() as run_dir:
            return measure(args.gradwire, flags, Path(run_dir))

    with ThreadPoolExecutor(args.copies) as pool:
        first, *_ = pool.map(run, range(args.copies))
    print(json.dumps(first))


if __name__ == "__main__":
    main()
