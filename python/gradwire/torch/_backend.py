"""A `torch.distributed` process group over Gradwire's collectives, with connections of its own."""

import datetime
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as c10d
from torch import Tensor

from gradwire import _native
from gradwire._arrays import Staged, from_result, split_rows
from gradwire._errors import InvalidCallError
from gradwire._group import Handle, World
from gradwire._store import exchange_through_store, host_of
from gradwire.torch._work import Completer, Work

NAME = "gradwire"
_OPS = {
    "SUM": "sum",
    "AVG": "mean",
    "MAX": "max",
    "MIN": "min",
    "PRODUCT": "product",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}


def _op_of(options: Any) -> str:
    op = c10d.ReduceOp.SUM if options is None else options.reduceOp
    for name, ours in _OPS.items():
        if op == getattr(c10d.ReduceOp, name):
            return ours
    raise ValueError(f"the {NAME} back end has only the reductions {', '.join(_OPS)}")


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the {NAME} back end takes one tensor for each rank, not {len(items)}")
    return items[0]


def _joined(tensors: list[Tensor]) -> Staged:
    return Staged(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]))


def _fill(outputs: list[Tensor]) -> Callable[[_native.Result], None]:
    """Copies each rank's rows of a result to that rank's tensor, if all of them fit."""

    def finish(result: _native.Result) -> None:
        if not result.has_array:
            return
        parts = split_rows(from_result(result, "cpu"), result.rows)
        if len(outputs) != len(parts):
            raise InvalidCallError(f"{len(parts)} ranks need as many outputs, not {len(outputs)}")
        for rank, (output, part) in enumerate(zip(outputs, parts, strict=True)):
            if output.dtype != part.dtype or output.numel() != part.numel():
                room, got = (f"{t.dtype} {list(t.shape)}" for t in (output, part))
                raise InvalidCallError(f"an output of {room} cannot hold rank {rank}'s {got}")
        for output, part in zip(outputs, parts, strict=True):
            output.detach().copy_(part.reshape(output.shape))

    return finish


class ProcessGroup(c10d.ProcessGroup):  # type: ignore[misc]
    """PyTorch calls these methods, with ranks counted within the group."""

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        options = _native.Options.from_environment()
        options.rank, options.world_size, options.master_addr = rank, size, host_of(store)
        exchange = functools.partial(exchange_through_store, store, rank, size)
        self._world = World(options, timeout.total_seconds(), exchange)
        self._completer, self._deadline = Completer(), timeout.total_seconds()
        self._world.on_close = self._completer.stop
        self._start = self._world.group._start
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return NAME

    # PyTorch asks a group's back end what it can do. This group is its own.
    supports_coalescing = False
    supports_splitting = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    # The base class keeps these two in its C++ back ends, of which this group has none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def shutdown(self) -> None:
        self._world.close()

    abort = shutdown

    def _work(self, outputs: list[Tensor], *handles: Handle) -> Work:
        return Work(list(handles), outputs, self._completer, self._deadline)

    def _in_place(self, kind: str, tensors: Tensor | list[Tensor], **options: Any) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        staged = [Staged(tensor) for tensor in tensors]
        return self._work(tensors, *(self._start(kind, s, output=s, **options) for s in staged))

    def _into(self, kind: str, output: Tensor, source: Staged | None, **options: Any) -> Handle:
        return self._start(kind, source and source.flat(), output=Staged(output).flat(), **options)

    def _deal(self, kind: str, output: Tensor, parts: list[Tensor], **options: Any) -> Handle:
        """Begins a call that gives each rank one of `parts`, which must be equally large."""
        sizes = [part.numel() for part in parts]
        if len(sizes) == self.size() and len(set(sizes)) == 1:
            return self._into(kind, output, _joined(parts), **options)

        def refuse(_: _native.Result) -> None:
            raise InvalidCallError(
                f"{kind} needs {self.size()} parts of one size, not of {sizes} elements"
            )

        # The call is made all the same, so that the other ranks fail too: its label is not theirs.
        label, nothing = f"{kind} in parts of {sizes} elements", Staged(torch.empty(0))
        return self._start(kind, nothing, label=label, finish=refuse, **options)

    def barrier(self, opts: Any = None) -> Work:
        return self._work([], self._start("barrier"))

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._in_place("all_reduce", tensors, op=_op_of(opts))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._in_place("reduce", tensors, op=_op_of(opts), root=opts.rootRank)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._in_place("broadcast", tensors, root=opts.rootRank)

    def allgather(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        source, parts = Staged(_only(tensors)), _only(outputs)
        return self._work(
            parts, self._start("all_gather", source, ragged=True, finish=_fill(parts))
        )

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        source, parts = Staged(_only(tensors)), outputs[0] if outputs else []
        return self._work(
            parts, self._start("gather", source, root=opts.rootRank, finish=_fill(parts))
        )

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        output, root = _only(outputs), opts.rootRank
        if self.rank() == root:
            return self._work(outputs, self._deal("scatter", output, _only(tensors), root=root))
        return self._work(outputs, self._into("scatter", output, None, root=root))

    def reduce_scatter(
        self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None
    ) -> Work:
        handle = self._deal("reduce_scatter", _only(outputs), _only(tensors), op=_op_of(opts))
        return self._work(outputs, handle)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        splits = [tensor.numel() for tensor in tensors]
        handle = self._start(
            "all_to_all", _joined(tensors), ragged=True, splits=splits, finish=_fill(outputs)
        )
        return self._work(outputs, handle)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, tensors, strict=True)
        return self._work(outputs, *(self._into("all_gather", out, Staged(x)) for out, x in pairs))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        pairs, op = zip(outputs, tensors, strict=True), _op_of(opts)
        return self._work(
            outputs, *(self._into("reduce_scatter", out, Staged(x), op=op) for out, x in pairs)
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        splits: list[int],
        opts: Any = None,
    ) -> Work:
        room, rank, size = Staged(output), self.rank(), self.size()

        # The call itself checks only that the rows add up to the output's.
        def finish(result: _native.Result) -> None:
            if result.rows != (list(output_splits) or [sum(result.rows) / size] * size):
                raise InvalidCallError(
                    f"rank {rank} has output_split_sizes of {output_splits or 'equal parts'}, "
                    f"but the ranks have sent it {result.rows} rows"
                )
            room.write_back()

        handle = self._start(
            "all_to_all", Staged(tensor), output=room, ragged=True, splits=splits, finish=finish
        )
        return self._work([output], handle)

    # Their names in earlier versions of PyTorch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        return self._work(
            tensors, self._start("send", Staged(_only(tensors)).flat(), root=dst, tag=tag)
        )

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Work:
        return self._work(tensors, self._into("recv", _only(tensors), None, root=src, tag=tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise NotImplementedError(f"the {NAME} back end needs recv's `src`")
