"""Runs Gradwire's programs as a user does. Tests wait for conditions, never for a set time."""

import contextlib
import gzip
import json
import os
import re
import secrets
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

PATIENCE = 120
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
MLP = ["--model=mlp", "--data=synthetic"]
ENDLESS = [*MLP, "--steps=100000000"]

ROOT = Path.cwd()
FOLDERS = ["tools/cli", "pserver/main", "trainer/main", "examples/own_model", "tests/processes"]
ENVIRONMENT = {
    **os.environ,
    # Rounding depends on the thread count, which must not depend on the machine.
    "OMP_NUM_THREADS": "1",
    "PATH": os.pathsep.join([*(str(ROOT / folder) for folder in FOLDERS), os.environ["PATH"]]),
}


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def peak_memory(pid):
    """The most bytes that a running process has held."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def read_events(path, event="step"):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [record for record in records if record["event"] == event]


def read_losses(path):
    return [record["loss"] for record in read_events(path)]


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    data = header + array.astype(np.uint8).tobytes()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def write_dataset(folder, rows, split="train", seed=0):
    """Writes random 28x28 images with labels, and returns them as a model sees them."""
    random = np.random.default_rng(seed)
    images, labels = random.integers(256, size=(rows, 28, 28)), random.integers(10, size=rows)
    write_idx(folder / f"{split}-images-idx3-ubyte.gz", images)
    write_idx(folder / f"{split}-labels-idx1-ubyte", labels)
    return images[:, None] / 255, labels


class Process:
    def __init__(self, command, folder, name, env):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env={**ENVIRONMENT, "TMPDIR": str(folder), **env},
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def await_output(self, text):
        wait_until(lambda: text in self.out or self.popen.poll() is not None, repr(text))
        assert text in self.out, self.err
        return self

    def expect(self, status, *errors):
        """Waits for the exit status, and checks that standard error has each of the texts."""
        assert self.popen.wait(PATIENCE) == status, self.out + self.err
        for text in errors:
            assert text in self.err, self.err
        return self


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.endpoints = []
        self._processes = []
        self._sockets = []

    def start(self, *command, env=None):
        process = Process(command, self.folder, f"process-{len(self._processes)}", env or {})
        self._processes.append(process)
        return process

    def launch(self, pservers, trainers, *flags, command="launch", env=None):
        shape = [f"--pservers={pservers}", f"--trainers={trainers}"]
        return self.start("gradwire", command, *shape, *flags, env=env)

    def closed_port(self):
        """An address that nobody serves, and that only a pserver of this test can take."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._sockets.append(holder)
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def plan(self, pservers, trainers):
        """Sets the shape of the job that `pserver` and `trainer` start by hand."""
        self.endpoints = [self.closed_port() for _ in range(pservers)]
        self._shape = [f"--endpoints={','.join(self.endpoints)}", f"--trainers={trainers}"]

    def pserver(self, index, *flags):
        endpoint = f"--current_endpoint={self.endpoints[index]}"
        process = self.start("gradwire-pserver", *self._shape, endpoint, *flags)
        return process.await_output("listening")

    def trainer(self, index, *flags, program="gradwire-trainer"):
        return self.start(program, *self._shape, f"--trainer_id={index}", *flags)

    def status(self, *flags):
        """What `gradwire status` says of the planned job, or of the one that the flags name."""
        where = self._shape[:1] if self.endpoints else []
        process = self.start("gradwire", "status", "--json", *where, *flags)
        process.popen.wait(PATIENCE)
        return json.loads(process.out) if process.out else None

    def await_step(self, step, *flags):
        def reached():
            job = self.status(*flags)
            return job and all(each.get("step", 0) >= step for each in job["pservers"]) and job

        return wait_until(reached, f"step {step}")

    def reference(self, *job, trainers=2):
        """The bytes that the job saves under `gradwire launch`."""
        self.launch(1, trainers, *job, "--save=reference.safetensors").expect(0)
        return (self.folder / "reference.safetensors").read_bytes()

    def signal(self, pid_file, number):
        """Signals a process of a launcher that this cluster has started, if it is running."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            pid = int(pid_file.read_text())
            stack.callback(os.close, handle := os.pidfd_open(pid))
            if Path(f"/proc/{pid}/cwd").resolve() == self.folder.resolve():
                signal.pidfd_send_signal(handle, number)
                return True
        return False

    def close(self):
        for process in self._processes:
            process.popen.kill()
            process.popen.wait()
        for holder in self._sockets:
            holder.close()


def in_own_mounts(cluster, script):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system allows no mount namespace")
    return cluster.start("unshare", "-rm", "sh", "-c", script)


def write_token(path):
    """Returns the flag for a new token."""
    path.write_text(secrets.token_hex(16) + "\n")
    return f"--token_file={path}"
