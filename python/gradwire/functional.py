"""Collectives with MegEngine's names and meanings: each returns a new array.

They take NumPy arrays or PyTorch tensors, and do not record gradients. `src` and `dst` are ranks in
the world, also within a group. Gathers join along axis 0, and scatters split along it evenly.
"""

import importlib
from typing import Any, cast

from gradwire import _native
from gradwire._arrays import Array, Staged, from_result
from gradwire._group import Group
from gradwire._world import resolve as _resolve

__all__ = [
    "all_gather",
    "all_reduce_max",
    "all_reduce_min",
    "all_reduce_sum",
    "all_to_all",
    "broadcast",
    "gather",
    "reduce_scatter_sum",
    "reduce_sum",
    "remote_recv",
    "remote_send",
    "scatter",
]


def _landing(group: Group, sender: str) -> str:
    """Where an array that was at `sender` lands on a rank that has brought none."""
    if sender in ("numpy", ""):
        return "numpy"
    if group._world.device is not None:
        return group._world.device
    return (
        "cuda"
        if sender != "cpu" and importlib.import_module("torch").cuda.is_available()
        else "cpu"
    )


def _call(kind: str, x: Any, group: Group | None, **options: Any) -> Any:
    resolved = _resolve(group)
    source = None if x is None and kind in ("broadcast", "scatter", "recv") else Staged(x)

    def finish(result: _native.Result) -> Any:
        return from_result(result, source.place if source else _landing(resolved, result.note))

    return resolved._start(kind, source, finish=finish, **options).wait()


def all_reduce_sum(x: Array, group: Group | None = None) -> Array:
    """The sum of every rank's `x`."""
    return cast(Array, _call("all_reduce", x, group))


def all_reduce_max(x: Array, group: Group | None = None) -> Array:
    """The largest of the ranks' values, element by element."""
    return cast(Array, _call("all_reduce", x, group, op="max"))


def all_reduce_min(x: Array, group: Group | None = None) -> Array:
    """The smallest of the ranks' values, element by element."""
    return cast(Array, _call("all_reduce", x, group, op="min"))


def reduce_sum(x: Array, dst: int = 0, group: Group | None = None) -> Array | None:
    """The sum on `dst`, and None on the others."""
    return cast(Array | None, _call("reduce", x, group, root=dst))


def broadcast(x: Array | None, src: int = 0, group: Group | None = None) -> Array:
    """The `x` of `src`. The others' may be None; it says only what kind of array they get."""
    return cast(Array, _call("broadcast", x, group, root=src))


def gather(x: Array, dst: int = 0, group: Group | None = None) -> Array | None:
    """Every rank's `x`, joined, on `dst`; None on the others."""
    return cast(Array | None, _call("gather", x, group, root=dst))


def all_gather(x: Array, group: Group | None = None) -> Array:
    """Every rank's `x`, joined."""
    return cast(Array, _call("all_gather", x, group))


def scatter(x: Array | None, src: int = 0, group: Group | None = None) -> Array:
    """This rank's part of the `x` of `src`. The others' `x` is as in `broadcast`."""
    return cast(Array, _call("scatter", x, group, root=src))


def reduce_scatter_sum(x: Array, group: Group | None = None) -> Array:
    """This rank's part of the sum."""
    return cast(Array, _call("reduce_scatter", x, group))


def all_to_all(x: Array, group: Group | None = None) -> Array:
    """This rank's part of every rank's `x`, joined."""
    return cast(Array, _call("all_to_all", x, group))


def remote_send(x: Any, dst: int, group: Group | None = None) -> None:
    """Sends a copy of `x` without waiting, so two ranks may both send before they receive.

    A failure is raised by a later `remote_send`, or by `dist.shutdown`.
    """
    group = _resolve(group)
    detached = group._world.detached
    detached.append(group._start("send", Staged(x, copy=True), root=dst))
    for handle in [handle for handle in detached if handle._work.done()]:
        detached.remove(handle)
        handle.wait()


def remote_recv(src: int, group: Group | None = None) -> Any:
    """The next array that `src` sends. A tensor lands on this rank's device."""
    return _call("recv", None, group, root=src)
