"""Collectives among a job's trainers. They connect when they first need one."""

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradwire import _native
from gradwire._arrays import Staged, from_result
from gradwire._connection import Connection
from gradwire._errors import CollectiveError
from gradwire._group import World


def reducible_in_place(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether tensors of one type lie plainly in host memory, with no element in two of them."""
    if not all(x.is_cpu and x.is_contiguous() and not x.is_neg() for x in tensors):
        return False
    spans = sorted((x.data_ptr(), x.nbytes) for x in tensors)
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


class Peers:
    """Every trainer makes the same calls in the same order, and each call blocks."""

    def __init__(
        self,
        connection: Connection,
        description: _native.Description,
        exchange_addresses: Callable[[str], list[str]],
    ) -> None:
        """`exchange_addresses` gives this trainer's to the others, and returns everyone's."""
        self.rank, self.size = description.rank, description.world_size
        self._connection, self._exchange = connection, exchange_addresses
        self._endpoints = description.endpoints
        self._world: World | None = None

    def connect(self) -> World:
        if self._world is None:
            options = _native.Options.from_environment()
            options.master_addr = self._endpoints[0].rpartition(":")[0].strip("[]")
            self._world = self._watched(lambda: World(options, options.timeout, self._exchange))
        return self._world

    def close(self) -> None:
        if self._world:
            self._world.close()

    def all_reduce(self, x: torch.Tensor, op: str = "sum") -> None:
        staged = Staged(x)
        self._call("all_reduce", staged, output=staged, op=op)

    def all_reduce_in_place(self, tensors: Sequence[torch.Tensor], op: str) -> None:
        """It matches an `all_reduce` of them all joined. They must be `reducible_in_place`."""
        group, pieces = self.connect().group, [(x.data_ptr(), x.nbytes) for x in tensors]
        dtype = tensors[0].dtype
        self._watched(lambda: group._all_reduce_in_place(dtype, pieces, op, tensors).wait())

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Joins the trainers' tensors along their first axis, on the CPU."""
        return self._fetch("all_gather", x, ragged=True)

    def exchange(self, data: bytes) -> list[bytes]:
        """Returns every trainer's bytes."""
        source = Staged(np.frombuffer(data, np.uint8))
        result = self._call("all_gather", source, ragged=True, finish=lambda got: got)
        joined, ends = bytes(result), [0, *itertools.accumulate(result.rows)]
        return [joined[start:end] for start, end in itertools.pairwise(ends)]

    def all_to_all(self, x: torch.Tensor, splits: Sequence[int]) -> torch.Tensor:
        return self._fetch("all_to_all", x, ragged=True, splits=splits)

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> None:
        """Gives the tensors the values that they have on `source`, and leaves their versions."""
        for x in tensors:
            flat = x.data.contiguous().view(-1)
            staged = Staged(flat.view(torch.uint8))
            self._call("broadcast", staged, output=staged, root=source)
            if self.rank != source and not x.is_contiguous():
                x.data.copy_(flat.view(x.shape))

    def broadcast_object(self, value: object, source: int) -> Any:
        """Returns what `source` has passed, with its tensors on the CPU."""
        torch.save(value, file := io.BytesIO())
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        got = self._fetch("broadcast", data if self.rank == source else None, root=source)
        if self.rank == source:
            return value
        return torch.load(io.BytesIO(got.numpy()), map_location="cpu", weights_only=False)

    def _fetch(self, kind: str, x: torch.Tensor | None, **options: Any) -> Any:
        source = None if x is None else Staged(x)
        return self._call(kind, source, finish=lambda got: from_result(got, "cpu"), **options)

    def _call(self, kind: str, source: Staged | None, **options: Any) -> Any:
        group = self.connect().group
        return self._watched(lambda: group._start(kind, source, **options).wait())

    def _watched(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except CollectiveError:
            # A trainer has left. Whether it comes back is for the pservers to say.
            self._connection.native.await_trouble(_native.Options.from_environment().timeout + 1)
            raise
