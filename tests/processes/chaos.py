"""Kills a launcher's processes at random moments. ROUNDS in the environment asks for more."""

import contextlib
import json
import os
import random
import signal
import time

from tests.processes.harness import wait_until

SEEDS = range(
    int(os.getenv("FIRST_SEED", 0)), int(os.getenv("FIRST_SEED", 0)) + int(os.getenv("ROUNDS", 1))
)
SUPERVISED = ["--max_restarts=100", "--run_dir=run", "--timeout=15s"]


def last_step(metrics):
    lines = metrics.read_text().splitlines()[-3:-1] if metrics.exists() else []
    return max((json.loads(line)["step"] for line in lines), default=0)


@contextlib.contextmanager
def frozen(cluster, name):
    pid_file = cluster.folder / "run" / f"{name}.pid"
    cluster.signal(pid_file, signal.SIGSTOP)
    yield
    cluster.signal(pid_file, signal.SIGCONT)


def kill_at_random(cluster, job, seed, steps, victims, kills, freezes=False):
    """Every other kill follows the one before so closely that it falls into the recovery.

    With `freezes`, another process is frozen across each kill, and wakes up in a changed job.
    """
    dice, metrics = random.Random(seed), cluster.folder / "m.jsonl"
    moments = sorted(dice.randrange(steps * 9 // 10) for _ in range((kills + 1) // 2))
    done = 0
    for moment in moments:
        wait_until(
            lambda m=moment: last_step(metrics) >= m or job.popen.poll() is not None, "a step"
        )
        for pause in (dice.random() / 50, dice.random() ** 2 * (1 if steps < 100 else 0.2)):
            time.sleep(pause)
            victim = dice.choice(victims)
            others = [each for each in victims if each != victim]
            with frozen(cluster, dice.choice(others) if freezes else None):
                done += cluster.signal(cluster.folder / "run" / f"{victim}.pid", signal.SIGKILL)
                time.sleep(dice.random() if freezes else 0)
    job.expect(0)
    assert done > 0 and "restarting" in job.err
    print(f"\nkills: {job.err.count('was killed by SIGKILL')}")
