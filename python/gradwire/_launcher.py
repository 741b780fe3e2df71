"""`dist.launcher`: runs a function once for each rank, in fresh processes."""

import contextlib
import ctypes
import dataclasses
import functools
import multiprocessing.connection
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import cloudpickle

from gradwire._errors import LaunchError

P = ParamSpec("P")
R = TypeVar("R")

# Between SIGTERM and SIGKILL.
_GRACE_SECONDS = 3
# How long to wait for the cause, after a rank has only reported that another failed.
_CAUSE_SECONDS = 1
# The rank needs the parent's import path before it can import anything of ours.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; import gradwire._rank as r; r.main(sys.argv[1])"


@dataclasses.dataclass
class Failure:
    text: str
    # It is a CollectiveError, and so probably the consequence of another rank's failure.
    is_echo: bool = False
    pickled_error: bytes = b""


def count_gpus() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


class _Rank:
    def __init__(self, rank: int, size: int, port: int, token_file: str) -> None:
        self.rank = rank
        self.pipe, theirs = multiprocessing.Pipe()
        threads = max(1, len(os.sched_getaffinity(0)) // size)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TORCHELASTIC_")}
        cluster = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path],
                env={
                    "OMP_NUM_THREADS": str(threads),
                    "GRADWIRE_TOKEN_FILE": token_file,
                    **inherited,
                    **{k: str(v) for k, v in cluster.items()},
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def exit_status(self) -> int | None:
        """It leaves the process unreaped, so that its id still names its group and no other."""
        info = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if info is None:
            return None
        return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status

    def poll(self) -> bytes | Failure | None:
        """Its pickled result, its failure, or None while it runs."""
        status = self.exit_status()
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                outcome: bytes | Failure = self.pipe.recv()
                return outcome
        if status is None:
            return None
        if status < 0:
            return Failure(f"was killed by signal {-status} ({signal.strsignal(-status)})")
        return Failure(f"exited with status {status} before it returned")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def _raise(rank: int, failure: Failure) -> None:
    cause = None
    with contextlib.suppress(Exception):
        cause = pickle.loads(failure.pickled_error)
    raise LaunchError(f"rank {rank} {failure.text}", rank) from cause


def _collect(ranks: list[_Rank]) -> list[Any]:
    results: dict[int, bytes] = {}
    failures: dict[int, Failure] = {}
    deadline = float("inf")
    while running := [r for r in ranks if r.rank not in results and r.rank not in failures]:
        multiprocessing.connection.wait([r.pipe for r in running], timeout=0.1)
        for rank in running:
            outcome = rank.poll()
            if isinstance(outcome, Failure):
                failures[rank.rank] = outcome
                deadline = min(
                    deadline, time.monotonic() + (_CAUSE_SECONDS if outcome.is_echo else 0)
                )
            elif outcome is not None:
                results[rank.rank] = outcome
        if time.monotonic() >= deadline:
            break
    if failures:
        _raise(*min(failures.items(), key=lambda item: item[1].is_echo))
    return [pickle.loads(results[rank.rank]) for rank in ranks]


def _await_exits(ranks: list[_Rank], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(rank.exit_status() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.005)


def _end(ranks: list[_Rank]) -> None:
    try:
        for rank in ranks:
            rank.signal(signal.SIGTERM)
        _await_exits(ranks, _GRACE_SECONDS)
    finally:
        for rank in ranks:
            rank.signal(signal.SIGKILL)
            rank.process.wait()
            rank.pipe.close()


def _run(size: int, use_gpus: bool, call: Callable[[], R]) -> list[R]:
    if use_gpus and size > (found := count_gpus()):
        raise RuntimeError(f"the launcher was asked for {size} GPUs, but this machine has {found}")
    job = (sys.argv, use_gpus, cloudpickle.dumps(call))
    ranks: list[_Rank] = []
    # While this is bound, the kernel gives the port to nobody else, yet rank 0 can listen on it.
    with socket.socket() as port, tempfile.TemporaryFile("w", dir="/dev/shm") as token:
        # The token's file is in memory, only this user can open it, and it ends with this process.
        print(secrets.token_hex(32), file=token, flush=True)
        token_file = f"/proc/{os.getpid()}/fd/{token.fileno()}"
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        try:
            for index in range(size):
                ranks.append(_Rank(index, size, port.getsockname()[1], token_file))
            for rank in ranks:
                # A rank that is gone already is reported below.
                with contextlib.suppress(OSError):
                    rank.pipe.send(job)
            results = _collect(ranks)
            # Their exit handlers may still be writing files.
            _await_exits(ranks, 10 * _GRACE_SECONDS)
            return results
        finally:
            _end(ranks)


@overload
def launcher(n: Callable[P, R], *, n_gpus: int | None = None) -> Callable[P, list[R]]: ...
@overload
def launcher(
    n: int | None = None, *, n_gpus: int | None = None
) -> Callable[[Callable[P, R]], Callable[P, list[R]]]: ...
def launcher(n: Any = None, *, n_gpus: int | None = None) -> Any:
    """Decorates a function so that a call runs it on `n` ranks, and returns their results by rank.

    Each rank is a fresh process in which `dist.init` has been called. With `n_gpus` each also has a
    GPU of its own; with neither number there is one rank for each GPU. The function, what it closes
    over, its arguments and its result are pickled. If a rank fails, the others are ended and the
    call raises LaunchError.
    """
    if callable(n):
        return launcher(n_gpus=n_gpus)(n)
    for name, count in (("n", n), ("n_gpus", n_gpus)):
        if count is not None and not isinstance(count, int):
            raise TypeError(f"{name} must be a whole number, not {type(count).__name__}")
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")
    if None not in (n, n_gpus) and n != n_gpus:
        raise ValueError(f"each rank has one GPU, so n={n} and n_gpus={n_gpus} must be equal")

    def decorate(function: Callable[P, R]) -> Callable[P, list[R]]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> list[R]:
            size = n or n_gpus or count_gpus()
            if size == 0:
                raise RuntimeError("this machine has no GPU; give the launcher a number of ranks")
            use_gpus = n is None or n_gpus is not None
            return _run(size, use_gpus, functools.partial(function, *args, **kwargs))

        return run

    return decorate
