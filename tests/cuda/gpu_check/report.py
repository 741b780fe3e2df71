"""The folder of results. Every line is written at once, so a check that is killed loses nothing."""

import collections
import textwrap
import threading
import time
from dataclasses import dataclass

OK, FAILED, SKIPPED = "ok", "FAILED", "skipped"
# A worker leaves its status and its summary in this file of its working folder.
RESULT_FILE = "result.json"

SUMMARY, LOG, VERSIONS = "summary.txt", "log.txt", "versions.txt"
KERNELS, CUDNN_PROPERTIES = "kernels.jsonl", "cudnn-device.json"
# The parts share this equally. With their last lines, the log stays under 16 MiB.
LOG_BYTES = 12 << 20
LINE_BYTES, LAST_LINES, SUMMARY_CHARACTERS = 2000, 50, 3000


@dataclass
class Result:
    status: str
    summary: str
    seconds: float


class PartLog:
    """One part's lines in the shared log. Beyond its allowance, only its last lines are kept."""

    def __init__(self, write_line, name, allowance):
        self._write_line, self._name, self._allowance = write_line, name, allowance
        self._start, self._lock = time.monotonic(), threading.Lock()
        self._last_lines, self._held_back = collections.deque(maxlen=LAST_LINES), 0

    def write(self, text):
        text = text.encode()[:LINE_BYTES].decode(errors="ignore")
        line = f"[{self._name} {time.monotonic() - self._start:.1f}] {text}"
        with self._lock:
            self._last_lines.append(line)
            self._allowance -= len(line.encode()) + 1
            if self._allowance >= 0:
                self._write_line(line)
            else:
                self._held_back += 1

    def last_lines(self):
        with self._lock:
            return list(self._last_lines)[-8:]

    def close(self):
        with self._lock:
            lines, held_back = list(self._last_lines), self._held_back
        if held_back > len(lines):
            self._write_line(f"[{self._name}] {held_back - len(lines)} lines are left out")
        for line in lines[-held_back:] if held_back else []:
            self._write_line(line)


class Report:
    def __init__(self, folder, part_count):
        folder.mkdir(parents=True, exist_ok=True)
        for name in (SUMMARY, LOG, VERSIONS, KERNELS, CUDNN_PROPERTIES):
            (folder / name).unlink(missing_ok=True)
        self._folder, self._allowance = folder, LOG_BYTES // part_count
        self._log = (folder / LOG).open("ab", buffering=0)
        self._names = {OK: [], FAILED: [], SKIPPED: []}

    def open_log(self, name):
        log = PartLog(lambda line: self._log.write(f"{line}\n".encode()), name, self._allowance)
        log.write("started")
        return log

    def add(self, name, result):
        self._names[result.status].append(name)
        first, _, rest = result.summary[:SUMMARY_CHARACTERS].partition("\n")
        text = f"{result.status:8}{name} ({result.seconds:.0f} s): {first}\n"
        self._say((text + textwrap.indent(rest, " " * 8)).rstrip())

    def conclude(self):
        """Gives the verdict, and returns whether a part passed and none failed."""
        passed = bool(self._names[OK]) and not self._names[FAILED]
        verdict = f"{'PASS' if passed else 'FAIL'}: {len(self._names[OK])} ok"
        for status in (FAILED, SKIPPED):
            if self._names[status]:
                verdict += f"; {status.lower()}: {', '.join(self._names[status])}"
        self._say(verdict)
        return passed

    def _say(self, text):
        with (self._folder / SUMMARY).open("a", encoding="utf-8") as summary:
            print(text, file=summary)
        print(text, flush=True)
