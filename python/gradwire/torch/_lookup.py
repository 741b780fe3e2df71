"""Reads the rows of one or several tables in one exchange, as one node of the autograd graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradwire import _native
from gradwire._connection import Connection
from gradwire.torch._handle import SHAPE
from gradwire.torch._ids import Ids, as_ids
from gradwire.torch._mirror import span
from gradwire.torch._table import Table

_NO_ROOM = (0, 0)


class Lookup:
    """Some ids for one table. It shares their memory, so it serves only the call that made it."""

    __slots__ = ("ids", "padding", "places", "shape", "table")

    def __init__(self, table: Table, ids: Ids) -> None:
        # The pservers do not hear of the padding, so `ids` is flat and has none.
        self.table, self.ids, self.shape = table, as_ids(ids), ids.shape
        # If there is any padding: its mask among the given ids, and the places of the others.
        self.padding = table._find_padding(self.ids)
        self.places: torch.Tensor | None = None
        if self.padding is not None:
            self.places = torch.from_numpy(np.flatnonzero(~self.padding.numpy()))
            self.ids = self.ids.index_select(0, self.places)


def look_up(lookups: Sequence[Lookup], guesses: Sequence[Lookup] = ()) -> tuple[torch.Tensor, ...]:
    """Returns each lookup's rows, along a new last axis.

    `guesses` are lookups in the same job that may follow, whose rows come in the same exchange.
    """
    if not lookups:
        return ()
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(
            f"{lookups[0].table.name!r} cannot be traced; make a plain module of its export()"
        )
    handles = [lookup.table._own_handle() for lookup in lookups]
    with torch._C.DisableTorchFunctionSubclass():
        rows: tuple[torch.Tensor, ...] = _LookUp.apply(lookups, guesses, *handles)
    return rows


def prefetch(lookups: Sequence[Lookup]) -> None:
    """Announces lookups that will follow. A table outside a job has its rows at hand."""
    with torch._C.DisableTorchFunctionSubclass():
        for connection, numbers in _by_job(lookups).items():
            connection.native.prefetch([_request(lookups[i], _NO_ROOM) for i in numbers])


def _by_job(lookups: Sequence[Lookup]) -> dict[Connection, list[int]]:
    """The numbers of the lookups whose tables are in a job."""
    jobs: dict[Connection, list[int]] = {}
    for number, lookup in enumerate(lookups):
        if link := lookup.table._link:
            jobs.setdefault(link.connection, []).append(number)
    return jobs


def _request(lookup: Lookup, room: tuple[int, int]) -> "_native._Lookup":
    table = lookup.table
    assert table._link
    return table._link.index, span(lookup.ids), table.training and table.handle.requires_grad, room


def _empty_rows(lookup: Lookup) -> torch.Tensor:
    shape = lookup.shape if lookup.padding is None else lookup.ids.shape
    return torch.empty((*shape, lookup.table.dim), dtype=torch.float32, device="cpu")


def _with_padding(lookup: Lookup, rows: torch.Tensor) -> torch.Tensor:
    table = lookup.table
    whole = rows.new_empty(*lookup.shape, table.dim).copy_(table._read_padding_row()[0])
    whole.view(-1, table.dim).index_copy_(0, lookup.places, rows)
    return whole


class _LookUp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, lookups: Sequence[Lookup], guesses: Sequence[Lookup], *handles: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        rows = [_empty_rows(lookup) for lookup in lookups]
        id_lists: dict[int, _native.IdList] = {}
        for connection, numbers in _by_job(lookups).items():
            requests = [_request(lookups[i], span(rows[i])) for i in numbers]
            read = connection.native.look_up(requests, [_request(x, _NO_ROOM) for x in guesses])
            id_lists.update(zip(numbers, read, strict=True))
        context.parts, frozen = [], []
        for i, (lookup, handle) in enumerate(zip(lookups, handles, strict=True)):
            if i not in id_lists:
                rows[i].copy_(lookup.table._read_own(lookup.ids).view_as(rows[i]))
                id_lists[i] = _native.IdList(span(lookup.ids))
            if lookup.padding is not None:
                rows[i] = _with_padding(lookup, rows[i])
            if not (handle.is_cpu and handle.dtype is torch.float32):
                rows[i] = rows[i].to(handle)
            if not handle.requires_grad:
                frozen.append(rows[i])
            context.parts.append((lookup.table, id_lists[i], lookup.places))
        context.mark_non_differentiable(*frozen)
        # A table whose rows the loss does not use has no gradient, which is not one of zeros.
        context.set_materialize_grads(False)
        return tuple(rows)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Separate lookups of one table would be reached from the last to the first.
        parts = zip(context.parts[::-1], gradients[::-1], strict=True)
        for (table, ids, places), gradient in parts:
            if gradient is not None:
                _add_gradient(table, ids, places, gradient)
        return None, None, *(None if x is None else x.new_zeros(SHAPE) for x in gradients)


def _add_gradient(
    table: Table, ids: _native.IdList, places: torch.Tensor | None, gradient: torch.Tensor
) -> None:
    if table._link is None:
        raise RuntimeError(
            f"the table {table.name!r} is trained only by a DistributedOptimizer; wrap the "
            "optimizer, or freeze the table"
        )
    rows = gradient.detach() if gradient.requires_grad else gradient
    if not (rows.is_cpu and rows.dtype is torch.float32):
        rows = rows.to("cpu", torch.float32)
    if rows.dim() != 2:
        rows = rows.reshape(-1, table.dim)
    table._row_gradients.add(ids, rows if places is None else rows.index_select(0, places))
