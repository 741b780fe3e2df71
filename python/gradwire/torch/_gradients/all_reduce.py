"""Adds up the trainers' gradients with collectives, so that each has the result in `.grad`."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from gradwire import _native
from gradwire.torch._gradients.watch import gradient_of, unwatched
from gradwire.torch._mirror import span
from gradwire.torch._peers import Peers, reducible_in_place
from gradwire.torch._row_gradients import add_rows, ids_and_rows
from gradwire.torch._table import Table

# Smaller tensors go together in one all-reduce, in buckets of about this many elements.
_BUCKET = 1 << 22
# The layouts of a gradient.
_NONE, _SPARSE, _DENSE = range(3)


def checksum_of_layouts(parameters: Sequence[torch.Tensor]) -> int:
    """It shows which parameters have a gradient, and whether that is sparse."""
    with unwatched():
        return zlib.crc32(bytes(map(_layout, parameters)))


class GradientSums:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def merge(
        self, parameters: Sequence[torch.Tensor], shares: Sequence[float], *, same_layouts: bool
    ) -> None:
        """`shares` has each trainer's. A parameter with no gradient on any trainer gets None."""
        share = shares[self._peers.rank]
        layouts = [_layout(parameter) if share else _NONE for parameter in parameters]
        if not same_layouts:
            widest = torch.tensor(layouts, dtype=torch.uint8, device="cpu")
            self._peers.all_reduce(widest, "max")
            layouts = widest.tolist()
        dense = []
        for parameter, layout in zip(parameters, layouts, strict=True):
            gradient = parameter.grad
            # A mean over no samples is NaN, which a share of 0 would not cancel.
            if gradient is not None and not share:
                gradient.zero_()
            if layout == _NONE:
                parameter.grad = None
            elif layout == _SPARSE:
                self._merge_sparse(parameter, share)
            else:
                if gradient is None:
                    gradient = parameter.grad = torch.zeros_like(parameter)
                elif gradient.is_sparse:
                    gradient = parameter.grad = gradient.to_dense()
                dense.append(gradient)
        for bucket in _buckets(dense):
            self._merge_bucket(bucket, None if len(set(shares)) == 1 else share)

    def show_merged_norm(self, table: Table, share: float) -> None:
        """The rows' gradients stay with their trainers, but the handle gets their sum's norm."""
        peers, held = self._peers, table._gradient() if share else None
        ids, rows = ids_and_rows(held, table.dim)
        # Each trainer adds up the rows of some of the ids.
        owners, order = (ids % peers.size).sort(stable=True)
        splits = owners.bincount(minlength=peers.size).tolist()
        ids, rows = (peers.all_to_all(x, splits) for x in (ids[order], rows[order] * share))
        merged = _native.RowGradient(table.dim)
        add_rows(merged, _native.IdList(span(ids)), rows)
        squares = merged.norm() ** 2
        sums = torch.tensor([squares, held is not None], dtype=torch.float64, device="cpu")
        peers.all_reduce(sums)
        table._show_norm(math.sqrt(sums[0]) if sums[1] else None)

    def copy(
        self, parameters: Sequence[torch.Tensor], tables: Sequence[Table], source: int
    ) -> None:
        """Gives all trainers the merged gradient as `source` has edited it."""
        shares = [float(rank == source) for rank in range(self._peers.size)]
        self.merge(parameters, shares, same_layouts=False)
        for table in tables:
            gradient = gradient_of(table.handle)
            own = 0 if gradient is None else float(gradient.norm())
            edited = self._peers.broadcast_object(own, source)
            if gradient is not None and own:
                gradient.mul_(edited / own)

    def _merge_sparse(self, parameter: torch.Tensor, share: float) -> None:
        gradient = parameter.grad
        if gradient is None or not share:
            rows, values = torch.zeros(0, dtype=torch.int64), parameter.detach()[:0]
        else:
            own = gradient.coalesce()
            rows, values = own.indices()[0], own.values() * share
        rows, values = (self._peers.all_gather(x).to(parameter.device) for x in (rows, values))
        merged = torch.sparse_coo_tensor(
            rows[None], values, parameter.shape, check_invariants=False
        )
        if gradient is not None and gradient.is_sparse:
            gradient.copy_(merged.coalesce())
        else:
            parameter.grad = merged.coalesce()

    def _merge_bucket(self, bucket: Sequence[torch.Tensor], share: float | None) -> None:
        """With no `share` the trainers weigh the same, and the all-reduce takes their mean."""
        op = "mean" if share is None else "sum"
        dtype = torch.promote_types(bucket[0].dtype, torch.float32)
        if bucket[0].dtype == dtype and reducible_in_place(bucket):
            if share is not None:
                torch._foreach_mul_(bucket, share)
            self._peers.all_reduce_in_place(bucket, op)
            return
        flats = [x.reshape(-1) for x in bucket]
        whole = (flats[0] if len(flats) == 1 else torch.cat(flats)).to(dtype)
        if share is not None:
            whole.mul_(share)
        self._peers.all_reduce(whole, op)
        pieces = whole.split([x.numel() for x in bucket])
        torch._foreach_copy_(bucket, [y.view(x.shape) for x, y in zip(bucket, pieces, strict=True)])


def _layout(parameter: torch.Tensor) -> int:
    if (gradient := gradient_of(parameter)) is None:
        return _NONE
    return _SPARSE if gradient.is_sparse and gradient.sparse_dim() == 1 else _DENSE


def _buckets(gradients: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Runs of real tensors, each of one type and device."""
    open_buckets: dict[object, list[torch.Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for gradient in gradients:
        x = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        if (size := x.numel()) >= _BUCKET:
            yield [x]
            continue
        kind = x.dtype, x.device
        open_buckets[kind].append(x)
        sizes[kind] += size
        if sizes[kind] >= _BUCKET:
            del sizes[kind]
            yield open_buckets.pop(kind)
    yield from open_buckets.values()
