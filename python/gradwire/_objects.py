"""The calls of `gradwire.dist` that carry Python objects. They use pickle, so trust your peers."""

import contextlib
import itertools
import os
import pickle
from typing import Any

import numpy as np

from gradwire import _native
from gradwire._arrays import Staged, from_result, split_rows
from gradwire._group import Group
from gradwire._world import resolve


def _pickled(data: object) -> Staged:
    return Staged(np.frombuffer(pickle.dumps(data, pickle.HIGHEST_PROTOCOL), np.uint8))


def _unpickle_each(result: _native.Result) -> list[Any] | None:
    joined = from_result(result, "numpy")
    return (
        None if joined is None else [pickle.loads(part) for part in split_rows(joined, result.rows)]
    )


def _gather(kind: str, label: str, data: object, dst: int, group: Group | None) -> Any:
    group = resolve(group)
    if group.rank < 0:
        return None
    return group._start(
        kind, _pickled(data), root=dst, ragged=True, label=label, finish=_unpickle_each
    ).wait()


def all_gather_object(data: Any, group: Group | None = None) -> list[Any]:
    """Every rank's object, by rank."""
    return _gather("all_gather", "all_gather_object", data, 0, group) or []


def gather_object(data: Any, dst: int = 0, group: Group | None = None) -> list[Any] | None:
    """Every rank's object on `dst`, and None on the others."""
    objects: list[Any] | None = _gather("gather", "gather_object", data, dst, group)
    return objects


def broadcast_object_list(data: list[Any], src: int = 0, group: Group | None = None) -> None:
    """Replaces the list's items with those on `src`. It must be equally long on every rank."""
    if not isinstance(data, list):
        raise TypeError(f"broadcast_object_list takes a list, not {type(data).__name__}")
    group = resolve(group)
    if group.rank < 0:
        return
    source = _pickled(data) if group.ranks[group.rank] == src else None
    label = f"broadcast_object_list({len(data)} objects)"
    result = group._start("broadcast", source, root=src, label=label, finish=lambda r: r).wait()
    if source is None:
        data[:] = pickle.loads(result)


def sync_random_seed(group: Group | None = None) -> int:
    """The number that the group's first rank draws from NumPy's global generator."""
    seed = [int(np.random.randint(2**31))]
    broadcast_object_list(seed, resolve(group).ranks[0], group)
    return seed[0]


def collect_results(
    results: list[Any],
    size: int,
    device: str = "cpu",
    tmpdir: str | os.PathLike[str] | None = None,
    group: Group | None = None,
) -> list[Any] | None:
    """Interleaves the ranks' lists and cuts them to `size`, on the first rank; None on the others.

    That undoes the deal of a distributed sampler. The results travel over the network whatever
    `device` says, and nothing is written to `tmpdir`. If that exists and is empty, it is removed.
    """
    if not isinstance(results, list):
        raise TypeError(f"collect_results takes a list, not {type(results).__name__}")
    if not isinstance(size, int | np.integer):
        raise TypeError(f"size must be a whole number, not {type(size).__name__}")
    if size < 0:
        raise ValueError(f"size must not be negative, but is {size}")
    if device not in ("cpu", "gpu", "npu"):
        raise NotImplementedError(f"device must be 'cpu', 'gpu' or 'npu', not {device!r}")
    parts = _gather("gather", "collect_results", results, resolve(group).ranks[0], group)
    if parts is None:
        return None
    if tmpdir is not None:
        with contextlib.suppress(OSError):
            os.rmdir(tmpdir)
    gap = object()
    dealt = itertools.chain.from_iterable(itertools.zip_longest(*parts, fillvalue=gap))
    return [item for item in dealt if item is not gap][:size]
