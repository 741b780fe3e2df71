"""The pservers for a program that computes its own gradients."""

from collections.abc import Mapping
from types import TracebackType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradwire._connection import Connection
from gradwire._options import describe
from gradwire._rows import WEIGHTS, raw, read_rows
from gradwire._specs import Optimizer, Table, hyperparameters

Floats = NDArray[np.float32]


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


class Client:
    """Joins the job that the launcher's variables describe, or with none trains in this process.

    `tensors` are the initial values, of which trainer 0's count. All the arguments but those values
    must be the same on every trainer. Use it from one thread at a time.

    `options` are the job options that scripts have, such as `mode`, `seed` or `table_memory`. One
    that is missing or None is the launcher's.
    """

    def __init__(
        self,
        tensors: Mapping[str, ArrayLike],
        optimizer: Optimizer,
        *,
        tables: Mapping[str, Table] | None = None,
        clip_norm: float = 0,
        **options: object,
    ) -> None:
        job = describe(options)
        self._tables = dict(sorted((tables or {}).items()))
        if both := tensors.keys() & self._tables.keys():
            raise ValueError(f"{min(both)!r} is both a tensor and a table")
        self._optimizers = [optimizer, *(t.optimizer or optimizer for t in self._tables.values())]
        if not all(isinstance(each, Optimizer) for each in self._optimizers):
            raise TypeError(
                "an optimizer must be gradwire.SGD, Adam, AdamW, Adagrad, RowwiseAdagrad or Ftrl"
            )
        self.clip_norm = clip_norm
        values = {name: _floats(tensors[name], repr(name)) for name in sorted(tensors)}
        self._indices = {
            name: i for names in (values, self._tables) for i, name in enumerate(names)
        }
        for name, array in values.items():
            job.add_tensor(name, raw(array), 0, f"shape: {list(array.shape)}")
        for group, (name, table) in enumerate(self._tables.items(), 1):
            job.add_table(name, table._text(), group, (0, 0), (0, 0))
        self.rank: int = job.rank
        self.world_size: int = job.world_size
        self._values = values
        self._connection = Connection(job, hyperparameters(self._optimizers, clip_norm), values)

    @property
    def step_count(self) -> int:
        """How many steps the job has made, or in `async` and `ssp` this trainer."""
        return self._connection.native.steps

    def pull(self, name: str, ids: ArrayLike | None = None, *, training: bool = True) -> Floats:
        """A copy of a tensor, or a table's rows for `ids`, along a new last axis.

        Unless `training`, an id that has no row yet reads as zeros.
        """
        if ids is None:
            return self._tensor(name).copy()
        keys = _ids(ids)
        rows = np.empty((*keys.shape, self._table(name).width), np.float32)
        self._connection.native.pull_rows(self._indices[name], raw(keys), raw(rows), training)
        return rows

    def push(self, name: str, gradient: ArrayLike, ids: ArrayLike | None = None) -> None:
        """Gives this step the gradient of what `pull` gave for the same name and ids.

        A tensor's second gradient replaces its first, and a table's are all added up.
        """
        native, given = self._connection.native, _floats(gradient, "a gradient")
        keys = None if ids is None else _ids(ids)
        shape = self._tensor(name).shape if keys is None else (*keys.shape, self._table(name).width)
        if given.shape != shape:
            raise ValueError(f"the gradient of {name!r} has the shape {given.shape}, not {shape}")
        if keys is None:
            self._connection.push(self._indices[name], raw(given), given)
        else:
            native.push_rows(self._indices[name], raw(keys), raw(given))

    def wait(self, samples: float = 1) -> None:
        """Ends the step. In sync mode, the trainers' gradients are averaged by their `samples`."""
        self._connection.set_hyperparameters(hyperparameters(self._optimizers, self.clip_norm))
        self._connection.wait(samples)
        self._connection.stop_if_asked()

    def catch_up(self) -> None:
        """Waits for the trainers that have more steps to make, and fetches the tensors."""
        self._connection.native.catch_up()
        self._connection.stop_if_asked()

    def export(self, name: str) -> tuple[NDArray[np.uint64], Floats]:
        """All of a table's ids in order, and their rows."""
        width = self._table(name).width
        rows = read_rows(self._connection.native, self._indices[name], WEIGHTS)
        return rows.ids, rows.records.reshape(-1, width)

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
        self._connection.end(error)

    def _tensor(self, name: str) -> Floats:
        if name not in self._values:
            raise KeyError(f"{name!r} is a table, and needs ids" if name in self._tables else name)
        return self._values[name]

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            raise KeyError(f"{name!r} is no table")
        return self._tables[name]
