"""How ranks find each other through a `torch.distributed.Store`."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradwire._errors import CollectiveError


@contextlib.contextmanager
def _reminders(rank: int, awaited: Callable[[], int]) -> Iterator[None]:
    """Says whom the rank waits for, after three seconds and then once a minute."""
    over = threading.Event()

    def remind() -> None:
        pause = 3
        while not over.wait(pause):
            sys.stderr.write(f"rank {rank} is waiting for rank {awaited()} to join\n")
            pause = 60

    thread = threading.Thread(target=remind, name="gradwire", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def exchange_through_store(store: Any, rank: int, size: int, address: str) -> list[str]:
    """Publishes this rank's address, and returns every rank's.

    Anyone can write to the store. A false address only fails the handshake.
    """
    store.set(f"gradwire/{rank}", address)
    addresses: list[str] = []
    with _reminders(rank, lambda: len(addresses)):
        for other in range(size):
            try:
                entry = store.get(f"gradwire/{other}")
            except RuntimeError as error:
                raise CollectiveError(f"rank {other} did not join: {error}") from None
            addresses.append(entry.decode("ascii", "backslashreplace"))
    return addresses
