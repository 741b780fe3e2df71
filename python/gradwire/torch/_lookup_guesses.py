"""Foresees the lookups of a model that gives each of its tables a slice of one tensor."""

import weakref
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import torch

Key = TypeVar("Key")


class _Slice(NamedTuple):
    """Where some ids lie in their tensor's storage. The offset counts from a run's first ids."""

    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class LookupGuesses(Generic[Key]):
    """Lets separate table modules share one exchange, as in `table(ids[:, i])` for each `i`.

    A run is some consecutive lookups of different tables, whose ids are views of one tensor. If the
    last two runs that began with a table had the same slices, the next is expected to have them
    too. A guess only makes rows come early: they serve a lookup only if that has the same ids.
    """

    def __init__(self) -> None:
        # The present run, the tensor of its ids with that tensor's version, and its first offset.
        self._run: dict[Key, _Slice] = {}
        self._source: weakref.ref[torch.Tensor] | None = None
        self._version = self._start = 0
        # By a run's first table: the last such run, and whether the one before was the same.
        self._last_runs: dict[Key, tuple[dict[Key, _Slice], bool]] = {}

    def following(self, table: Key, ids: object) -> list[tuple[Key, torch.Tensor]]:
        """Notes a lookup. If it begins a run, returns the tables and ids that should follow."""
        # A guess on a GPU would cost a further wait for each table.
        if not _is_plain_on_cpu(ids):
            return []
        source = ids if ids._base is None else ids._base
        is_same = self._source and self._source() is source and self._version == ids._version
        begins = not is_same or table in self._run
        if begins:
            self._end_run()
            self._source, self._version = weakref.ref(source), ids._version
            self._start = ids.storage_offset()
        own = _Slice(ids.storage_offset() - self._start, ids.shape, ids.stride())
        self._run[table] = own
        return self._guess(table, own, ids) if begins else []

    def _end_run(self) -> None:
        run, self._run = self._run, {}
        if run:
            first = next(iter(run))
            earlier, _ = self._last_runs.get(first, (None, False))
            self._last_runs[first] = run, run == earlier

    def _guess(self, first: Key, own: _Slice, ids: torch.Tensor) -> list[tuple[Key, torch.Tensor]]:
        run, has_repeated = self._last_runs.get(first, ({}, False))
        if not has_repeated or run[first] != own:
            return []
        try:
            return [
                (table, ids.as_strided(shape, strides, self._start + offset))
                for table, (offset, shape, strides) in run.items()
                if table is not first
            ]
        except RuntimeError:
            # This tensor is too small to have those slices.
            return []


def _is_plain_on_cpu(ids: Any) -> TypeGuard[torch.Tensor]:
    """An inference tensor knows neither its base nor its version."""
    return type(ids) is torch.Tensor and ids.is_cpu and not ids.is_inference()
