"""The launcher, the timer and the data that the peers' benchmarks share."""

import argparse
import contextlib
import gzip
import itertools
import json
import multiprocessing
import os
import queue
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

WORKERS, SERVERS, BATCH, WARM_UP_STEPS = 2, 2, 64, 3
MLP_IN, MLP_HIDDEN, CLASSES = 3 * 224 * 224, 500, 10
SPARSE_ROWS, SPARSE_WIDTH, SPARSE_IDS, SPARSE_BATCHES = 10_000_000, 16, 26 * 4096, 64
PATIENCE_SECONDS = 300
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}

Figures = dict[str, Any]
Role = Callable[[int, argparse.Namespace, Barrier], Figures]


def parse_flags(description: str | None, workloads: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--size", type=int, default=1 << 20, help="in bytes")
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST, for lenet")
    parser.add_argument("--steps", type=int, default=20)
    flags = parser.parse_args()
    with contextlib.ExitStack() as stack:
        held = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for _ in range(SERVERS + WORKERS)
        ]
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in held]
    flags.servers, flags.workers = addresses[:SERVERS], addresses[SERVERS:]
    return flags


def fashion_mnist(folder: Path, rank: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """This worker's share of the training images and labels."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        with gzip.open(folder / f"train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    return images[rank::WORKERS].copy(), labels[rank::WORKERS].astype(np.int64)


def rows_of(step: int, count: int) -> slice:
    start = step % (count // BATCH) * BATCH
    return slice(start, start + BATCH)


def mlp_batch(rank: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    random = np.random.default_rng(rank)
    images = random.standard_normal((BATCH, MLP_IN), dtype=np.float32) * np.float32(0.05)
    return images, random.integers(CLASSES, size=BATCH)


def zipf_batches(rank: int) -> NDArray[np.int64]:
    """Zipf(1.1), cut off at the table's size, with the common ids scattered over it."""
    random = np.random.default_rng(rank)
    ids = np.empty((SPARSE_BATCHES, SPARSE_IDS), np.int64)
    for batch in ids:
        draws = random.zipf(1.1, 2 * SPARSE_IDS)
        batch[:] = (draws[draws <= SPARSE_ROWS][:SPARSE_IDS] - 1) * 2654435761 % SPARSE_ROWS
    return ids


def time_steps(step: Callable[[int], object], count: int, barrier: Barrier) -> Figures:
    """All workers enter the timed steps together."""
    step(0)
    first_step_at = time.monotonic()
    for i in range(WARM_UP_STEPS):
        step(1 + i)
    barrier.wait()
    marks = [time.monotonic()]
    for i in range(count):
        step(1 + WARM_UP_STEPS + i)
        marks.append(time.monotonic())
    barrier.wait()
    return {"first_step_at": first_step_at, "marks": marks}


def _peak_mib(pid: int | None) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) // 1024 for line in lines if line.startswith("VmHWM"))


def _child(role: Role, rank: int, flags: argparse.Namespace, barrier: Barrier, out: Any) -> None:
    # Libraries log to standard output, which is for the line of figures.
    os.dup2(2, 1)
    out.put(role(rank, flags, barrier))
    # The others may still need this process, and the launcher ends it.
    time.sleep(PATIENCE_SECONDS)


def run(flags: argparse.Namespace, worker: Role, server: Role | None = None) -> None:
    """Runs each role in fresh processes, and prints a line of JSON as `gradwire bench` does."""
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("spawn")
    barrier, out = context.Barrier(WORKERS), context.Queue()
    processes = {
        f"{name}{rank}": context.Process(target=_child, args=(role, rank, flags, barrier, out))
        for name, role, count in [("server", server, SERVERS), ("worker", worker, WORKERS)]
        for rank in range(count if role else 0)
    }
    results: list[Figures] = []
    started = time.monotonic()
    try:
        for process in processes.values():
            process.start()
        while len(results) < WORKERS:
            if time.monotonic() - started > PATIENCE_SECONDS:
                raise SystemExit("it has timed out")
            if not all(process.is_alive() for process in processes.values()):
                raise SystemExit("one of its processes has failed")
            with contextlib.suppress(queue.Empty):
                results.append(out.get(timeout=0.5))
        memory = {name: _peak_mib(process.pid) for name, process in processes.items()}
    finally:
        for process in processes.values():
            if process.is_alive():
                process.kill()

    marks = [result["marks"] for result in results]
    ms = [1e3 * (b - a) for own in marks for a, b in itertools.pairwise(own)]
    window = max(own[-1] for own in marks) - min(own[0] for own in marks)
    figures = {
        "version": results[0]["version"],
        "median_ms": round(statistics.median(ms), 4),
        "mean_ms": round(1e3 * window / flags.steps, 4),
        "first_step_s": round(max(result["first_step_at"] for result in results) - started, 2),
        "peak_rss_mib": memory,
    }
    print(json.dumps(figures))
