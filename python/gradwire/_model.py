"""Scores rows with a saved click model, by the code that the programs use."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire import _native
from gradwire._cells import cells_of

_CRITEO_NUMBERS = [f"I{i}" for i in range(1, 14)]


class Model:
    """A model that `load` has read. Several threads may use it, and take turns."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        os.stat(path)
        self._native = _native.Predictor(os.fsencode(path))
        if not self._native.format:
            raise ValueError(
                f"{os.fspath(path)} takes arrays and no named fields; use `gradwire predict`"
            )

    @property
    def columns(self) -> list[str]:
        """The columns that `predict` needs."""
        return [name for field in self._native.needed for name in self._columns_of(field)]

    def predict(self, frame: Any, *, logits: bool = False) -> NDArray[np.float32]:
        """The probability of each row, or with `logits` the model's own outputs.

        `frame` maps the columns' names to their values, as a dict or a DataFrame does. Columns
        that the model does not take are passed over.
        """
        find = _Names(frame).find
        if lacking := [name for name in self.columns if find(name) is None]:
            raise KeyError(f"there is no column for {', '.join(lacking)}, which the model takes")
        cells = {
            name: cells_of(frame[key], self._native.takes_ids(index))
            for index, field in enumerate(self._native.inputs)
            for name in self._columns_of(field)
            if (key := find(name)) is not None
        }
        lengths = {name: len(column) for name, column in cells.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns differ in length: {lengths}")
        columns = [
            _join([cells[name] for name in self._columns_of(field) if name in cells])
            for field in self._native.inputs
        ]
        rows, outputs = max(lengths.values(), default=0), self._native.outputs
        scores = np.frombuffer(self._native.score(columns, rows, not logits), np.float32)
        return scores if outputs == 1 else scores.reshape(rows, outputs)

    def _columns_of(self, field: str) -> list[str]:
        return _CRITEO_NUMBERS if (self._native.format, field) == ("criteo", "dense") else [field]


class _Names:
    """Finds a frame's key for a column. Case matters only where it tells columns apart."""

    def __init__(self, frame: Any) -> None:
        if hasattr(frame, "column_names"):
            self._keys = list(frame.column_names)
        elif hasattr(frame, "columns"):
            self._keys = list(frame.columns)
        elif hasattr(frame, "keys"):
            self._keys = list(frame.keys())
        else:
            raise TypeError(f"rows must come as a mapping of columns, not {type(frame).__name__}")
        self._names = [str(key).strip() for key in self._keys]
        self._lower = [name.lower() for name in self._names]

    def find(self, name: str) -> Any:
        exact = name in self._names
        names, wanted = (self._names, name) if exact else (self._lower, name.lower())
        if names.count(wanted) > 1:
            raise ValueError(f"several columns are named {name!r}")
        return self._keys[names.index(wanted)] if wanted in names else None


def _join(columns: list[list[str]]) -> list[str]:
    return columns[0] if len(columns) == 1 else ["|".join(r) for r in zip(*columns, strict=True)]


def load(path: str | os.PathLike[str]) -> Model:
    """Reads a model that `--save` wrote for a log, or for Criteo's rows, slots or libsvm."""
    return Model(path)
