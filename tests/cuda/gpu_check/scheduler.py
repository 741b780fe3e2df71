"""Runs the parts in order, each in a process group of its own, and ends those that overrun."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass

from tests.cuda.gpu_check.report import FAILED, RESULT_FILE, Result

# Between SIGTERM, on which a part prints its Python stacks, and SIGKILL.
GRACE_SECONDS = 1
# The end of the overall deadline is kept for ending the parts and removing their files.
CLOSING_SHARE = 0.02


@dataclass
class Limits:
    overall_seconds: float
    # If set, it replaces each part's own deadline.
    part_seconds: float | None
    parts_at_a_time: int


class RunningPart:
    def __init__(self, part, prepare, deadline, report):
        self.part, self._deadline, self._start = part, deadline, time.monotonic()
        self._terminated, self._last_lines = False, None
        command, self._folder, environment = prepare(part)
        # The worker ends its group when its standard input closes, even if this process is killed.
        self._process = subprocess.Popen(
            command,
            cwd=self._folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._log = report.open_log(part.name)
        self._reader = threading.Thread(target=self._copy_output, daemon=True)
        self._reader.start()

    def poll(self):
        """Returns the result once the part has ended or has been ended, and until then None."""
        overrun = time.monotonic() - self._deadline
        # This leaves the process unreaped, so that its id still names its group and no other.
        exited = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if exited or overrun > GRACE_SECONDS:
            return self.finish("it did not end in time" if self._terminated or not exited else None)
        if overrun > 0 and not self._terminated:
            self._terminated = True
            # The stacks that follow would hide what the part was doing.
            self._last_lines = self._log.last_lines()
            self._signal(signal.SIGTERM)
        return None

    def finish(self, reason_for_ending):
        """Kills what is left of the part, and returns its result."""
        seconds = time.monotonic() - self._start
        self._signal(signal.SIGKILL)
        # A process that is stuck in the GPU's driver may outlive SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.3)
        self._reader.join(0.3)
        self._log.close()
        last_lines = self._last_lines or self._log.last_lines()
        with contextlib.suppress(OSError, ValueError):
            return Result(*json.loads((self._folder / RESULT_FILE).read_text()), seconds)
        reason = reason_for_ending or f"its process exited with status {self._process.returncode}"
        return Result(FAILED, "\n".join([f"{reason}; its last lines:", *last_lines]), seconds)

    def _copy_output(self):
        for line in self._process.stdout:
            self._log.write(line.rstrip("\n"))

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def may_start(part, running, limits):
    if any(other.part.alone for other in running):
        return False
    return len(running) < (1 if part.alone else limits.parts_at_a_time)


def run_parts(parts, prepare, limits, report):
    """Gives the report one result for each part. `prepare(part)` returns the command, the folder
    and the environment of the part's process."""
    end = time.monotonic() + limits.overall_seconds * (1 - CLOSING_SHARE)
    waiting, running = list(parts), []
    try:
        while running or (waiting and time.monotonic() < end):
            while waiting and time.monotonic() < end and may_start(waiting[0], running, limits):
                part = waiting.pop(0)
                deadline = min(end, time.monotonic() + (limits.part_seconds or part.deadline))
                running.append(RunningPart(part, prepare, deadline, report))
            time.sleep(0.02)
            for each in list(running):
                if result := each.poll():
                    running.remove(each)
                    report.add(each.part.name, result)
        reason = "the check ran out of time"
    except KeyboardInterrupt:
        reason = "the check was interrupted"
    for each in running:
        report.add(each.part.name, each.finish(reason))
    for part in waiting:
        report.add(part.name, Result(FAILED, f"it did not start, since {reason}", 0))
