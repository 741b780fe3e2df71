"""Converts ids between a script's tensors or arrays and the pservers' unsigned 64-bit numbers."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Ids: TypeAlias = torch.Tensor | NDArray[np.integer[Any]]

_INTEGERS = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)


def as_ids(ids: Ids) -> torch.Tensor:
    """Flat int64 on the CPU, with the bits of the ids. It may share their memory."""
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
        return torch.from_numpy(ids.astype(np.int64, order="C").reshape(-1))
    dtype = getattr(ids, "dtype", None)
    if not isinstance(ids, torch.Tensor) or dtype not in _INTEGERS:
        raise TypeError(
            f"ids must be a tensor or an array of integers, not {dtype or type(ids).__name__}"
        )
    tensor: torch.Tensor = ids.view(torch.int64) if dtype is torch.uint64 else ids
    if not (tensor.is_cpu and tensor.dtype is torch.int64):
        tensor = tensor.to("cpu", torch.int64)
    tensor = tensor.contiguous()
    return tensor if tensor.dim() == 1 else tensor.view(-1)


def unsigned(ids: Ids) -> NDArray[np.uint64]:
    array: NDArray[np.uint64] = as_ids(ids).numpy().view(np.uint64)
    return array


def signed(ids: NDArray[np.uint64]) -> torch.Tensor:
    return torch.from_numpy(ids.view(np.int64))
