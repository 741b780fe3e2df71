"""Python's values as the text that a log's cells would have for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire import _native


def cell_of(value: Any) -> str:
    """Missing values give an empty cell, and a list gives its entries between bars."""
    if isinstance(value, str):
        return value.replace("\r", "")
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, (float, np.floating)):
        # A data frame turns a column of whole numbers into floats if it has a gap.
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return cell_of(value.decode())
    if isinstance(value, (list, tuple, np.ndarray)):
        return "|".join(map(cell_of, value))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    return str(value)


def cells_of(column: Iterable[Any]) -> list[str]:
    if isinstance(column, (str, bytes)) or not isinstance(column, Iterable):
        raise TypeError(f"a column must have a value for each row, and not be {column!r}")
    # Arrow's columns and tensors give objects of their own when they are iterated.
    for method in ("to_pylist", "tolist"):
        if hasattr(column, method):
            column = getattr(column, method)()
            break
    return [cell_of(value) for value in column]


def hash_ids(values: Iterable[Any]) -> NDArray[np.uint64]:
    """The id that the programs give each value as a cell of a log: XXH3-64 of its text."""
    cells = cells_of(values)
    if "" in cells:
        raise ValueError(f"value {cells.index('')} is empty or missing, and so has no id")
    return np.frombuffer(_native.hash_ids(cells), np.uint64)
