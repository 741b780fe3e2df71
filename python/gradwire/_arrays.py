"""NumPy arrays and PyTorch tensors as the native module takes and gives them.

PyTorch is imported only to make a tensor, so a program that uses NumPy alone never loads it.
"""

import ctypes
import importlib
import math
import sys
from typing import Any, TypeVar

import numpy as np

from gradwire import _native

Array = TypeVar("Array")

# In the order of proto/internal/collective.proto.
DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "bool",
]
_CODES: dict[object, int] = {}


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def code_of(dtype: Any) -> int:
    if dtype not in _CODES:
        name = str(dtype).removeprefix("torch.")
        if name not in DTYPES:
            raise TypeError(f"dtype {dtype} is not supported; use one of {', '.join(DTYPES)}")
        _CODES[dtype] = DTYPES.index(name)
    return _CODES[dtype]


class Staged:
    """An array's elements, contiguous in host memory: the array itself if it is so already."""

    def __init__(self, x: Any, *, writable: bool = False, copy: bool = False) -> None:
        self.original = x
        # As in `from_result`.
        self.place = "numpy"
        if is_tensor(x):
            self._stage_tensor(x, copy)
        elif isinstance(x, np.ndarray) or (isinstance(x, np.generic) and not writable):
            if writable and not x.flags.writeable:
                raise ValueError("the array is read-only, and the call works in place")
            dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
            self.host: Any = (np.array if copy else np.asarray)(x, dtype, order="C")
            self._address: int = self.host.ctypes.data
            self._is_copy = self._address != np.asarray(x).ctypes.data
        else:
            raise TypeError(f"expected a NumPy array or a PyTorch tensor, not {type(x).__name__}")
        self.raw = (code_of(self.host.dtype), tuple(self.host.shape), self._address)

    def _stage_tensor(self, x: Any, copy: bool) -> None:
        if x.layout != sys.modules["torch"].strided:
            raise TypeError(f"a tensor of layout {x.layout} is not supported; make it dense")
        self.place = str(x.device)
        self.host = x.detach().resolve_neg().contiguous().cpu()
        if copy and self.host.data_ptr() == x.data_ptr():
            self.host = self.host.clone()
        self._address = self.host.data_ptr()
        self._is_copy = self._address != x.data_ptr()

    def flat(self) -> "Staged":
        """Presents the same memory as one axis."""
        self.raw = (self.raw[0], (math.prod(self.raw[1]),), self._address)
        return self

    def write_back(self) -> None:
        if not self._is_copy:
            return
        if self.place == "numpy":
            self.original[...] = self.host
        else:
            self.original.detach().copy_(self.host)


def concatenate(parts: list[Staged]) -> Staged:
    """One flat copy of the elements of arrays and tensors that have one dtype."""
    pieces = [
        (ctypes.c_char * part.host.nbytes).from_address(part.raw[2])
        for part in parts
        if part.host.nbytes
    ]
    joined = Staged(np.frombuffer(b"".join(pieces), np.uint8))
    joined.raw = (parts[0].raw[0], (sum(math.prod(part.raw[1]) for part in parts),), joined.raw[2])
    return joined


def from_result(result: _native.Result, place: str, rows: slice | None = None) -> Any:
    """Wraps the result's memory. `place` is "numpy", or the device of a PyTorch tensor."""
    if not result.has_array:
        return None
    name, data = DTYPES[result.dtype], np.frombuffer(memoryview(result), np.uint8)
    if place == "numpy":
        dtype = importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
        return data.view(dtype).reshape(result.shape)[rows or ...]
    torch = importlib.import_module("torch")
    if data.size == 0:
        return torch.empty(result.shape, dtype=getattr(torch, name), device=place)
    tensor = torch.from_numpy(data).view(getattr(torch, name)).reshape(result.shape)
    return (tensor[rows] if rows else tensor).to(place)


def split_rows(joined: Any, rows: list[int]) -> list[Any]:
    """Views of `joined`, one for each count of rows."""
    ends = np.cumsum(rows).tolist()
    return [joined[end - count : end] for count, end in zip(rows, ends, strict=True)]
