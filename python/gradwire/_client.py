"""The pservers for a program that computes its own gradients."""

import os
import sys
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradwire import _native
from gradwire._errors import JobError
from gradwire._specs import Optimizer, Table

Floats = NDArray[np.float32]

_MODES = ["sync", "async", "ssp"]


def _raw(array: NDArray[Any]) -> tuple[int, int]:
    return array.ctypes.data, array.size


def _floats(values: ArrayLike, what: str) -> Floats:
    """A contiguous copy."""
    array = np.asarray(values)
    if array.dtype.kind in "cOSU":
        raise TypeError(f"{what} must be real numbers, not {array.dtype}")
    return np.array(array, np.float32, order="C")


def _ids(ids: ArrayLike) -> NDArray[np.uint64]:
    # NumPy would round a list of small and large ids to floats.
    array = ids if isinstance(ids, np.ndarray) else np.array(ids, object)
    if array.dtype == object and all(isinstance(i, int | np.integer) for i in array.flat):
        if any(not -(2**63) <= i < 2**64 for i in array.flat):
            raise ValueError("an id must fit 64 bits")
        return np.array([int(i) % 2**64 for i in array.flat], np.uint64).reshape(array.shape)
    if array.dtype.kind not in "iu":
        raise TypeError("ids must be integers")
    return array.astype(np.uint64, order="C")


class _Connection:
    """The native client, and the memory that it uses for as long as it lives."""

    def __init__(self, native: _native.Client, values: dict[str, Floats]) -> None:
        self.native, self.values, self.process = native, values, os.getpid()
        self.in_flight: list[Floats] = []
        self.ended = False

    def end(self, error: BaseException | None) -> None:
        if self.process != os.getpid():
            self.native.abandon()
        elif not self.ended:
            self.ended = True
            try:
                if error is None:
                    self.native.finish()
            except BaseException as raised:
                error = raised
                raise
            finally:
                if error is not None:
                    self.native.abort(f"{type(error).__name__}: {error}")

    def end_with_the_program(self) -> None:
        self.end(getattr(sys, "last_value", None))

    def __del__(self) -> None:
        if self.process != os.getpid():
            self.native.abandon()
        del self.native


class Client:
    """Joins the job that the launcher's variables describe, or with none trains in this process.

    `tensors` are the initial values, of which trainer 0's count. All the arguments but those values
    must be the same on every trainer. Use it from one thread at a time.
    """

    def __init__(
        self,
        tensors: Mapping[str, ArrayLike],
        optimizer: Optimizer,
        *,
        tables: Mapping[str, Table] | None = None,
        clip_norm: float = 0,
        mode: str = "sync",
        staleness: int | None = None,
        seed: int = 0,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode must be sync, async or ssp, not {mode!r}")
        if staleness is not None and (mode != "ssp" or staleness < 0):
            raise ValueError("staleness is for the mode ssp, and cannot be negative")
        self._tables = dict(sorted((tables or {}).items()))
        if both := tensors.keys() & self._tables.keys():
            raise ValueError(f"{min(both)!r} is both a tensor and a table")
        self._optimizers = [optimizer, *(t.optimizer or optimizer for t in self._tables.values())]
        if not all(isinstance(each, Optimizer) for each in self._optimizers):
            raise TypeError("an optimizer must be gradwire.SGD, Adam, AdamW, Adagrad or Ftrl")
        self.clip_norm = clip_norm
        values = {name: _floats(tensors[name], repr(name)) for name in sorted(tensors)}
        self._indices = {
            name: i for names in (values, self._tables) for i, name in enumerate(names)
        }
        native = _native.Client(
            _MODES.index(mode),
            1 if staleness is None else staleness,
            seed % 2**64,
            [(name, _raw(array), 0) for name, array in values.items()],
            [(name, table._text(), i + 1) for i, (name, table) in enumerate(self._tables.items())],
            self._hyperparameters(),
        )
        self.rank: int = native.rank
        self.world_size: int = native.world_size
        self._connection = _Connection(native, values)
        weakref.finalize(self, self._connection.end_with_the_program)

    @property
    def step_count(self) -> int:
        """How many steps this trainer has made."""
        return self._connection.native.steps

    def pull(self, name: str, ids: ArrayLike | None = None, *, training: bool = True) -> Floats:
        """A copy of a tensor, or a table's rows for `ids`, along a new last axis.

        Unless `training`, an id that has no row yet reads as zeros.
        """
        if ids is None:
            return self._tensor(name).copy()
        keys = _ids(ids)
        rows = np.empty((*keys.shape, self._table(name).width), np.float32)
        self._native().pull_rows(self._indices[name], _raw(keys), _raw(rows), training)
        return rows

    def push(self, name: str, gradient: ArrayLike, ids: ArrayLike | None = None) -> None:
        """Gives this step the gradient of what `pull` gave for the same name and ids.

        A tensor's second gradient replaces its first, and a table's are all added up.
        """
        native, given = self._native(), _floats(gradient, "a gradient")
        keys = None if ids is None else _ids(ids)
        shape = self._tensor(name).shape if keys is None else (*keys.shape, self._table(name).width)
        if given.shape != shape:
            raise ValueError(f"the gradient of {name!r} has the shape {given.shape}, not {shape}")
        if keys is None:
            self._connection.in_flight.append(given)
            native.push(self._indices[name], _raw(given))
        else:
            native.push_rows(self._indices[name], _raw(keys), _raw(given))

    def wait(self, samples: float = 1) -> None:
        """Ends the step. In sync mode, the trainers' gradients are averaged by their `samples`."""
        native = self._native()
        native.set_hyperparameters(self._hyperparameters())
        native.wait(samples)
        self._connection.in_flight.clear()

    def catch_up(self) -> None:
        """In `async` and `ssp`, fetches the tensors once no trainer is behind this one."""
        self._native().catch_up()

    def export(self, name: str) -> tuple[NDArray[np.uint64], Floats]:
        """All of a table's ids in order, and their rows."""
        width = self._table(name).width
        id_bytes, row_bytes = self._native().export(self._indices[name])
        ids = np.frombuffer(id_bytes, np.uint64)
        order = ids.argsort()
        return ids[order], np.frombuffer(row_bytes, np.float32).reshape(-1, width)[order]

    def close(self) -> None:
        """Returns when every trainer has finished. The tensors can still be pulled afterwards."""
        self._connection.end(None)

    def __enter__(self) -> "Client":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        succeeded = isinstance(error, SystemExit) and not error.code
        self._connection.end(None if succeeded else error)

    def _native(self) -> _native.Client:
        if self._connection.process != os.getpid():
            raise JobError("a client cannot be used in a forked process")
        return self._connection.native

    def _hyperparameters(self) -> str:
        groups = " ".join(optimizer._text() for optimizer in self._optimizers)
        return f"{groups} average: true clip_norm: {float(self.clip_norm)!r}"

    def _tensor(self, name: str) -> Floats:
        if name not in self._connection.values:
            raise KeyError(f"{name!r} is a table, and needs ids" if name in self._tables else name)
        return self._connection.values[name]

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            raise KeyError(f"{name!r} is no table")
        return self._tables[name]
