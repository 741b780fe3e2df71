"""A script's state as bytes, which can be read without running any code of theirs."""

import io
import pickle
import types
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class _Dtype:
    """Stands for `numpy.dtype` in a pickle, which could use the real one to forge objects."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(name)
        if self.dtype.hasobject:
            raise pickle.UnpicklingError("NumPy's objects cannot be read safely")

    def __setstate__(self, state: object) -> None:
        pass


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.dtype)[0]


def _array(name: str, shape: tuple[int, ...], data: bytearray) -> Any:
    return np.frombuffer(data, _Dtype(name).dtype).reshape(shape).copy()


# Beside what PyTorch allows. Checkpoints hold these names, so they must stay.
_ALLOWED = [
    deque,
    dict,
    (_Dtype, "numpy.dtype"),
    (_scalar, "numpy._core.multiarray.scalar"),
    (_scalar, "numpy.core.multiarray.scalar"),
    (_array, "gradwire.torch._resume.serialization._array"),
]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biufcSU":
            return _array, (value.dtype.str, value.shape, bytearray(value.tobytes()))
        if isinstance(value, deque):
            return deque, (list(value), value.maxlen)
        if isinstance(value, defaultdict):
            return dict, (list(value.items()),)
        return NotImplemented


def load(data: bytes) -> Any:
    with torch.serialization.safe_globals(_ALLOWED):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def dump(state: object, name: str) -> bytes:
    """Raises TypeError, with the place within `name`, if `load` could not read the result."""
    if (data := _try_dump(state)) is not None:
        return data
    while isinstance(state, Mapping | list | tuple):
        entries = state.items() if isinstance(state, Mapping) else enumerate(state)
        if not (bad := next(((k, x) for k, x in entries if _try_dump(x) is None), None)):
            break
        name, state = f"{name}[{bad[0]!r}]", bad[1]
    raise TypeError(
        f"a checkpoint cannot keep {name}, which is a {type(state).__name__}; the state must be "
        "tensors and plain values, or NumPy's"
    )


def _try_dump(state: object) -> bytes | None:
    file, module = io.BytesIO(), types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)
    try:
        torch.save(state, file, pickle_module=module)
        load(data := file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError, ValueError):
        return None
    return data
