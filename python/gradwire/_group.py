"""Connections, groups and calls that are under way."""

import atexit
import contextlib
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gradwire import _native
from gradwire._arrays import Staged, code_of
from gradwire._errors import CollectiveError
from gradwire._sockets import let_go, new_sockets, open_sockets

# In the order of proto/internal/collective.proto.
OPS = ["sum", "mean", "max", "min", "product", "band", "bor", "bxor"]


class Handle:
    """A call that is under way. Leave its arrays alone until it has completed."""

    def __init__(
        self, world: "World", work: _native.Work, finish: Callable[[_native.Result], Any]
    ) -> None:
        self._world, self._work = world, work
        self._finish: Callable[[_native.Result], Any] | None = finish
        self._value: Any = None
        self._lock = threading.Lock()

    def wait(self, timeout: float | None = None) -> Any:
        """Returns the call's result or raises its error. After a TimeoutError it still goes on."""
        self._world.check_process()
        value = self._complete(math.inf if timeout is None else timeout)
        self._world.settle()
        return value

    def is_completed(self) -> bool:
        """If so, the results are in place. It raises the error of a call that has failed."""
        if self._work.done():
            self.wait()
        return self._finish is None

    def _complete(self, timeout: float) -> Any:
        result = self._work.wait(timeout)
        if result is None:
            raise TimeoutError(f"the call did not complete within {timeout} s")
        with self._lock:
            if self._finish is not None:
                self._value, self._finish = self._finish(result), None
        return self._value


class World:
    """One process's connections to the ranks of a job."""

    def __init__(
        self,
        options: _native.Options,
        timeout: float,
        exchange: Callable[[str], list[str]] | None = None,
    ) -> None:
        before = open_sockets()
        self.connection = _native.Connection(options, timeout, exchange)
        self.sockets = new_sockets(before, self.connection.addresses())
        self.on_close: Callable[[], None] = lambda: None
        self.rank = options.rank
        self.group = Group(self, self.connection.world(), range(options.world_size))
        # The device of received tensors, if the rank has one.
        self.device: str | None = None
        # The calls that may not have ended, with the memory that they use.
        self.pending: dict[Handle, object] = {}
        # Calls whose caller has not waited, and whose errors are still to be raised.
        self.detached: list[Handle] = []
        self._pid = os.getpid()
        _worlds.add(self)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise CollectiveError("a process group cannot be used in a forked child")

    def settle(self) -> None:
        """Puts the results of the calls that have ended in place, even if nobody waits for them."""
        for handle in list(self.pending):
            if handle._work.done():
                # Its own `wait` raises the error again.
                with contextlib.suppress(Exception):
                    handle._complete(0)
                self.pending.pop(handle, None)

    def close(self, *, wait: bool = True) -> None:
        try:
            if wait and os.getpid() == self._pid:
                for handle in self.detached:
                    handle.wait()
        finally:
            self.connection.close()
            self.detached.clear()
            self.pending.clear()
            self.on_close()
            _worlds.discard(self)


class Group:
    """Some of a job's ranks, as `dist.new_group` makes them."""

    def __init__(self, world: World, native: _native.Group | None, ranks: Sequence[int]) -> None:
        self._world, self._native = world, native
        self.ranks = tuple(ranks)
        """The members' ranks in the world."""
        self.rank = -1 if native is None else self.ranks.index(world.rank)
        """This process's position among them, or -1."""

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)})"

    def _start(
        self,
        kind: str,
        source: Staged | None = None,
        *,
        output: Staged | None = None,
        finish: Callable[[_native.Result], Any] | None = None,
        root: int = 0,
        op: str = "sum",
        tag: int = 0,
        ragged: bool = False,
        splits: Sequence[int] = (),
        label: str = "",
    ) -> Handle:
        """Begins a call of collective/group.h. `finish` makes its value from its result."""
        world = self._world
        world.check_process()
        if self._native is None:
            raise ValueError(f"rank {world.rank} is not in {self}")
        if not isinstance(op, str) or op.lower() not in OPS:
            raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}")
        world.settle()
        work = self._native.start(
            kind,
            source.raw if source else None,
            output.raw if output else None,
            operator.index(root),
            OPS.index(op.lower()),
            tag,
            ragged,
            splits,
            label,
            source.place if source else "",
        )
        handle = Handle(world, work, finish or (lambda _: output.write_back() if output else None))
        world.pending[handle] = (source, output)
        return handle

    def _all_reduce_in_place(
        self, dtype: object, pieces: Sequence[tuple[int, int]], op: str, owner: object
    ) -> Handle:
        """Each piece is an address and a number of bytes, in memory that `owner` keeps alive."""
        world = self._world
        world.check_process()
        assert self._native is not None
        work = self._native.all_reduce_in_place(code_of(dtype), pieces, OPS.index(op))
        handle = Handle(world, work, lambda _: None)
        world.pending[handle] = owner
        return handle


_worlds: set[World] = set()


@atexit.register
def _close_all() -> None:
    # After an uncaught exception, nothing should hold up the exit.
    for world in list(_worlds):
        world.close(wait=not hasattr(sys, "last_value"))


def _abandon_all() -> None:
    for world in _worlds:
        world.connection.abandon()
        let_go(world.sockets)


os.register_at_fork(after_in_child=_abandon_all)
