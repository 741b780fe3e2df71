"""How ranks find each other through a `torch.distributed.Store`.

A store outlives torchrun's restarts and earlier groups of the same name, so it may hold the
addresses of dead processes. No count tells those apart, since each node counts its own restarts.
So rank 0 opens a meeting under a random name, the others write their addresses under that name, and
rank 0 closes the meeting by publishing the list. A meeting whose rank 0 has died never closes, and
the ranks that wait in it move on to the next.
"""

import os
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from gradwire._errors import CollectiveError

_NEWEST_MEETING = "gradwire/meeting"


def host_of(store: Any) -> str:
    """A host that all ranks can reach, by which each finds out its own address."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", "") or os.environ.get("MASTER_ADDR", "127.0.0.1"))


def exchange_through_store(store: Any, rank: int, size: int, address: str) -> list[str]:
    """Publishes this rank's address, and returns every rank's. It waits for the store's timeout.

    Anyone can write to the store. A false address only fails the handshake.
    """
    meeting = _Meeting(store, rank, size, address)
    try:
        _await(meeting.lead if rank == 0 else meeting.attend, meeting)
        return meeting.addresses
    except CollectiveError:
        raise
    except RuntimeError as error:
        raise CollectiveError(f"rank {rank} has lost PyTorch's store: {error}") from None


class _Meeting:
    """One rank's part in the exchange. `lead` and `attend` are polled until they return True."""

    def __init__(self, store: Any, rank: int, size: int, address: str) -> None:
        self.store, self.rank, self._size, self._address = store, rank, size, address
        self.addresses: list[str] = []
        # The name of the open meeting in which this rank has written its address.
        self._name = ""

    def lead(self) -> bool:
        if not self._name:
            self._enter(f"gradwire/{uuid.uuid4().hex}")
            self.store.set(_NEWEST_MEETING, self._name)
        while len(self.addresses) < self._size:
            address = self._read(f"{self._name}/{len(self.addresses)}")
            if address is None:
                return False
            self.addresses.append(address)
        self.store.set(f"{self._name}/all", "\n".join(self.addresses))
        return True

    def attend(self) -> bool:
        newest = self._read(_NEWEST_MEETING)
        # A meeting that has closed without this rank is an earlier group's.
        if newest and newest != self._name and not self.store.check([f"{newest}/all"]):
            self._enter(newest)
        if self._name and (everyone := self._read(f"{self._name}/all")):
            self.addresses = everyone.split("\n")
        return bool(self.addresses)

    def first_absent(self) -> int:
        keys = {rank: f"{self._name}/{rank}" for rank in range(self._size)}
        return next((rank for rank, key in keys.items() if not self.store.check([key])), 0)

    def _enter(self, name: str) -> None:
        self._name = name
        self.store.set(f"{name}/{self.rank}", self._address)

    def _read(self, key: str) -> str | None:
        if not self.store.check([key]):
            return None
        return str(self.store.get(key).decode("ascii", "backslashreplace"))


def _await(is_done: Callable[[], bool], meeting: _Meeting) -> None:
    """Says whom the rank waits for, after three seconds and then once a minute."""
    start, timeout, reminder = time.monotonic(), meeting.store.timeout.total_seconds(), 3
    while not is_done():
        waited = time.monotonic() - start
        # To PyTorch, a timeout of 0 is none.
        if 0 < timeout < waited:
            raise CollectiveError(
                f"rank {meeting.first_absent()} did not join within {timeout:g} s"
            )
        if waited > reminder:
            absent = meeting.first_absent()
            sys.stderr.write(f"rank {meeting.rank} is waiting for rank {absent} to join\n")
            reminder += 60
        time.sleep(min(0.001 + waited / 10, 0.25))
