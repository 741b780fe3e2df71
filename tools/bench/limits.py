"""What this machine can do at best with a benchmark's bytes, as a line of JSON."""

import argparse
import json
import os
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np

PIECE = 1 << 20


def median_ms(step: Callable[[], object], steps: int) -> float:
    step()
    seconds = []
    for _ in range(steps):
        start = time.monotonic()
        step()
        seconds.append(time.monotonic() - start)
    return round(1e3 * statistics.median(seconds), 4)


def memcpy(size: int, steps: int) -> float:
    """One copy of the array, on one core."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return median_ms(lambda: np.copyto(target, source), steps)


def tcp(size: int, steps: int) -> float:
    """One process sends the array over loopback, and another sends it back."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        child = os.fork()
        link = listener.accept()[0] if child else socket.create_connection(listener.getsockname())
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    array = np.ones(size, np.uint8).data

    def receive() -> bool:
        pieces = (array[i : i + PIECE] for i in range(0, size, PIECE))
        return all(link.recv_into(piece, 0, socket.MSG_WAITALL) for piece in pieces)

    def there_and_back() -> None:
        link.sendall(array)
        receive()

    if not child:
        while receive():
            link.sendall(array)
        os._exit(0)
    ms = median_ms(there_and_back, steps)
    link.close()
    os.waitpid(child, 0)
    return ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limit", choices=["memcpy", "tcp"])
    parser.add_argument("--size", type=int, required=True, help="in bytes")
    parser.add_argument("--steps", type=int, default=5)
    flags = parser.parse_args()
    ms = (memcpy if flags.limit == "memcpy" else tcp)(flags.size, flags.steps)
    print(json.dumps({"median_ms": ms, "mean_ms": ms}))


if __name__ == "__main__":
    main()
