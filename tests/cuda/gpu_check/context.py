"""What the parts share: running Gradwire's programs, and saying why a part does not pass."""

import itertools
import json
import os
import shlex
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.cuda.gpu_check.report import KERNELS

# The unpacked folder.
ROOT = Path(__file__).resolve().parents[3]
FALLBACK_WARNING = "warning: a slow kernel computes"


class Failure(Exception):
    """The part has found something wrong. If a command has failed, `output` has its lines."""

    def __init__(self, message, output=()):
        super().__init__(message)
        self.output = output


class Skipped(Exception):
    """The machine lacks something that the part needs."""


def describe(error):
    return str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"


def log(text):
    """One write for each line keeps the lines of several threads apart."""
    sys.stdout.write(f"{text}\n")


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def is_fallback(record):
    """Whether a profile's record is of a fallback kernel, or of a convolution with no engine."""
    convolves = record["operator"].startswith("convolution")
    return record["fallback"] or (convolves and not record["implementation"])


def attempt_each(function, items, at_a_time=1):
    """Returns `function(item)` for each item. If any call fails, the others are still made, and
    then one Failure lists the failed ones."""

    def attempt(item):
        try:
            return function(item), None
        except Exception as error:
            log(f"{item}: {error if isinstance(error, Failure) else traceback.format_exc()}")
            return None, f"{item}: {describe(error)}"

    with ThreadPoolExecutor(at_a_time) as pool:
        outcomes = list(pool.map(attempt, items))
    if failures := [failure for _, failure in outcomes if failure]:
        raise Failure("\n".join([f"{len(failures)} of {len(outcomes)} failed", *failures]))
    return [result for result, _ in outcomes]


@dataclass
class Job:
    """A training job that has ended well."""

    folder: Path

    @property
    def model(self):
        return self.folder / "model.safetensors"

    def events(self, kind="step"):
        events = read_json_lines(self.folder / "metrics.jsonl")
        return [event for event in events if event["event"] == kind]

    def losses(self):
        return [event["loss"] for event in self.events()]


class Context:
    """One part's view of the check. Its methods may be called from several threads."""

    def __init__(self, options):
        self.options = options
        self.device_flags = [f"--device={options.device}", f"--cuda_plugin={options.plugin}"]
        # Each sign that a fallback kernel has run. Any of them fails the part.
        self.fallbacks = []
        self._numbers = itertools.count(1)

    def size(self, real, small):
        return small if self.options.small else real

    def output_file(self, name):
        return Path(self.options.logs) / name

    def run(self, *command, env=None, allow_fallbacks=False):
        """Logs a command's output as it comes, and returns it. A nonzero status is a Failure."""
        command, number, lines = [str(word) for word in command], next(self._numbers), []
        log(f"{number}$ {shlex.join(command)}")
        with subprocess.Popen(
            command,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout:
                lines.append(line.rstrip())
                log(f"{number}| {lines[-1]}")
                if FALLBACK_WARNING in line and not allow_fallbacks:
                    self.fallbacks.append(lines[-1])
        if process.returncode != 0:
            status = f"{Path(command[0]).name} exited with status {process.returncode}"
            raise Failure("\n".join([status, *lines[-8:]]), lines)
        return lines

    def gradwire(self, command, cluster, *arguments):
        """Runs `gradwire launch` or `gradwire compare` with (pservers, trainers)."""
        shape = [f"--pservers={cluster[0]}", f"--trainers={cluster[1]}"]
        return self.run(ROOT / "bin/gradwire", command, *shape, *arguments)

    def train(self, *flags, cluster=None, save=False):
        """Trains on the device under test, in one process unless there is a `cluster`."""
        job = Job(Path(f"job-{next(self._numbers)}").resolve())
        job.folder.mkdir()
        flags = [*self.device_flags, f"--metrics={job.folder}/metrics.jsonl", *flags]
        flags += [f"--save={job.model}"] if save else []
        if cluster:
            self.gradwire("launch", cluster, *flags)
        else:
            self.run(ROOT / "bin/gradwire-trainer", *flags)
        return job

    def profile(self, label, *flags, save=False):
        """Trains in one process, and adds each kernel's record to the results under `label`.
        Returns the job and the records."""
        path = f"profile-{next(self._numbers)}.jsonl"
        job, records = self.train(*flags, f"--profile={path}", save=save), read_json_lines(path)
        text = "".join(json.dumps({"run": label} | record) + "\n" for record in records)
        # Other parts append to this file too, so all the lines go in one write.
        with self.output_file(KERNELS).open("ab", buffering=0) as file:
            file.write(text.encode())
        self.fallbacks += [record["operator"] for record in records if is_fallback(record)]
        if not records:
            raise Failure(f"the profile of {label} is empty")
        return job, records
