"""Adds up the trainers' gradients with collectives, so that each has the result in `.grad`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from gradwire import _native
from gradwire.torch._embedding import Table
from gradwire.torch._gradients.watch import gradient_of
from gradwire.torch._mirror import span
from gradwire.torch._peers import Peers

# Smaller tensors are copied together for one all-reduce, in buckets of up to this many elements.
_BUCKET = 1 << 22
# On the CPU, a tensor of this many elements is reduced where it lies.
_ALONE = 1 << 17
_NONE, _SPARSE, _DENSE = range(3)


def merge_parameters(
    peers: Peers, parameters: Sequence[torch.Tensor], shares: Sequence[float]
) -> None:
    """`shares` has each trainer's. A parameter that has no gradient on any trainer gets None."""
    share = shares[peers.rank]
    own = [_layout(gradient_of(parameter)) if share else _NONE for parameter in parameters]
    layouts = torch.tensor(own, dtype=torch.uint8, device="cpu")
    peers.all_reduce(layouts, "max")
    dense = []
    for parameter, layout in zip(parameters, layouts.tolist(), strict=True):
        gradient = parameter.grad
        # A mean over no samples is NaN, which a share of 0 would not cancel.
        if gradient is not None and not share:
            gradient.zero_()
        if layout == _NONE:
            parameter.grad = None
        elif layout == _SPARSE:
            _merge_sparse(peers, parameter, share)
        else:
            if gradient is None or gradient.is_sparse:
                parameter.grad = (
                    torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                )
            dense.append(parameter.grad.detach())
    _merge_dense(peers, dense, None if len(set(shares)) == 1 else share)


def show_merged_norm(peers: Peers, table: Table, share: float) -> None:
    """The rows' gradients stay with their trainers, but the handle gets the norm of their sum."""
    held = table._gradient() if share else None
    ids, rows = held or (torch.zeros(0, dtype=torch.int64), torch.zeros(0, table.dim))
    # Each trainer adds up the rows of some of the ids.
    owners, order = (ids % peers.size).sort(stable=True)
    splits = owners.bincount(minlength=peers.size).tolist()
    ids, rows = (peers.all_to_all(x, splits) for x in (ids[order], rows[order] * share))
    squares = _native.norm_of_rows(span(ids), span(rows)) ** 2
    sums = torch.tensor([squares, held is not None], dtype=torch.float64, device="cpu")
    peers.all_reduce(sums)
    table._show_norm(math.sqrt(sums[0]) if sums[1] else None)


def copy_gradients(
    peers: Peers, parameters: Sequence[torch.Tensor], tables: Sequence[Table], source: int
) -> None:
    """Gives all trainers the merged gradient as `source` has edited it."""
    merge_parameters(peers, parameters, [float(rank == source) for rank in range(peers.size)])
    for table in tables:
        gradient = gradient_of(table.handle)
        own = 0 if gradient is None else float(gradient.norm())
        edited = peers.broadcast_object(own, source)
        if gradient is not None and own:
            gradient.mul_(edited / own)


def _layout(gradient: torch.Tensor | None) -> int:
    if gradient is None:
        return _NONE
    return _SPARSE if gradient.is_sparse and gradient.sparse_dim() == 1 else _DENSE


def _merge_sparse(peers: Peers, parameter: torch.Tensor, share: float) -> None:
    gradient = parameter.grad
    if gradient is None or not share:
        rows, values = torch.zeros(0, dtype=torch.int64), parameter.detach()[:0]
    else:
        own = gradient.coalesce()
        rows, values = own.indices()[0], own.values() * share
    rows, values = (peers.all_gather(x).to(parameter.device) for x in (rows, values))
    merged = torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False)
    if gradient is not None and gradient.is_sparse:
        gradient.copy_(merged.coalesce())
    else:
        parameter.grad = merged.coalesce()


def _merge_dense(peers: Peers, gradients: Sequence[torch.Tensor], share: float | None) -> None:
    """With no `share` the trainers weigh the same, and the all-reduce takes their mean."""
    for bucket in _buckets(gradients):
        dtype = torch.promote_types(bucket[0].dtype, torch.float32)
        first = bucket[0]
        in_place = len(bucket) == 1 and first.dtype == dtype and first.is_contiguous()
        flat = first.view(-1) if in_place else torch.cat([x.reshape(-1) for x in bucket]).to(dtype)
        if share is not None:
            flat.mul_(share)
        peers.all_reduce(flat, "mean" if share is None else "sum")
        if not in_place:
            for x, merged in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
                x.copy_(merged.view(x.shape))


def _buckets(gradients: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Runs of real tensors, each of one type and device."""
    open_buckets: dict[object, list[torch.Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for gradient in gradients:
        x = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        if x.numel() >= (_ALONE if x.is_cpu else _BUCKET):
            yield [x]
            continue
        kind = x.dtype, x.device
        open_buckets[kind].append(x)
        sizes[kind] += x.numel()
        if sizes[kind] >= _BUCKET:
            del sizes[kind]
            yield open_buckets.pop(kind)
    yield from open_buckets.values()
