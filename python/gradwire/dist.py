"""Collectives with mmengine's names and meanings.

They take NumPy arrays or PyTorch tensors. `src` and `dst` are ranks in the world, also within a
group. With `async_op=True` a call returns a `Handle` at once.
"""

import math
from typing import Any

import numpy as np

from gradwire._arrays import DTYPES, Array, Staged, concatenate, from_result, split_rows
from gradwire._group import Group, Handle
from gradwire._launcher import launcher
from gradwire._objects import (
    all_gather_object,
    broadcast_object_list,
    collect_results,
    gather_object,
    sync_random_seed,
)
from gradwire._world import get_rank, get_world_size, init, is_initialized, new_group, shutdown
from gradwire._world import resolve as _resolve

__all__ = [
    "Group",
    "Handle",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_reduce_dict",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "collect_results",
    "gather",
    "gather_object",
    "get_rank",
    "get_world_size",
    "init",
    "is_initialized",
    "launcher",
    "new_group",
    "shutdown",
    "sync_random_seed",
]


def _in_place(
    kind: str, data: Staged | None, group: Group | None, async_op: bool, **options: Any
) -> Handle | None:
    group = _resolve(group)
    if group.rank < 0:
        return None
    handle = group._start(kind, data, output=data, **options)
    if async_op:
        return handle
    handle.wait()
    return None


def barrier(group: Group | None = None, *, async_op: bool = False) -> Handle | None:
    """Waits until every rank has called it."""
    return _in_place("barrier", None, group, async_op)


def all_reduce(
    data: Any, op: str = "sum", group: Group | None = None, *, async_op: bool = False
) -> Handle | None:
    """Reduces `data` in place: sum, mean, max, min, product, or for integers band, bor and bxor."""
    return _in_place("all_reduce", Staged(data, writable=True), group, async_op, op=op)


def broadcast(
    data: Any, src: int = 0, group: Group | None = None, *, async_op: bool = False
) -> Handle | None:
    """Overwrites `data` with that of `src`, which has the same shape and dtype."""
    return _in_place("broadcast", Staged(data, writable=True), group, async_op, root=src)


def _gather(kind: str, data: Any, dst: int, group: Group | None) -> list[Any]:
    group, source = _resolve(group), Staged(data)
    if group.rank < 0:
        return []
    result = group._start(kind, source, root=dst, finish=lambda result: result).wait()
    if not result.has_array:
        return []
    parts = split_rows(from_result(result, source.place), result.rows)
    return [part.reshape(data.shape) for part in parts]


def all_gather(data: Array, group: Group | None = None) -> list[Array]:
    """Every rank's `data`, by rank."""
    return _gather("all_gather", data, 0, group)


def gather(data: Array, dst: int = 0, group: Group | None = None) -> list[Array]:
    """Every rank's `data` on `dst`, and [] on the others."""
    return _gather("gather", data, dst, group)


def all_reduce_dict(data: dict[Any, Any], op: str = "sum", group: Group | None = None) -> None:
    """Replaces each value with a new array of its own dtype that holds its reduction."""
    if not isinstance(data, dict):
        raise TypeError(f"all_reduce_dict takes a dict, not {type(data).__name__}")
    group = _resolve(group)
    staged = {key: Staged(data[key]) for key in sorted(data)}
    if group.rank < 0:
        return
    by_dtype: dict[int, list[Any]] = {}
    for key, value in staged.items():
        by_dtype.setdefault(value.raw[0], []).append(key)

    # The label makes ranks whose dicts differ fail at the first call, before any other is made.
    entries = (f"{key!r}: {DTYPES[s.raw[0]]} {list(s.raw[1])}" for key, s in staged.items())
    label = f"all_reduce_dict{{{', '.join(entries)}}}"
    reduced = {}
    for keys in by_dtype.values():
        joined = concatenate([staged[key] for key in keys])
        result = group._start(
            "all_reduce", joined, op=op, label=label, finish=lambda result: result
        ).wait()
        start = 0
        for key in keys:
            shape, place = staged[key].raw[1], staged[key].place
            end = start + math.prod(shape)
            reduced[key] = from_result(result, place, slice(start, end)).reshape(shape)
            start = end
    if not data:
        group._start("all_reduce", Staged(np.empty(0)), op=op, label=label).wait()
    data.update(reduced)
