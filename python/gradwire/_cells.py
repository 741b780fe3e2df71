"""Python's values as the text that a log's cells would have for them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire import _native


def cell_of(value: Any, is_id: bool) -> str:
    """Missing values give an empty cell, and a list gives its entries between bars."""
    if isinstance(value, str):
        return value.replace("\r", "")
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, (float, np.floating)):
        if is_id and abs(float(value)) > 2**53:
            raise ValueError(
                f"the id {value} is a float, and so has lost digits; read its column as text or "
                "as integers that may be missing"
            )
        # A data frame turns a column of whole numbers into floats if it has a gap.
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return cell_of(value.decode(), is_id)
    if isinstance(value, (list, tuple, np.ndarray)):
        return "|".join(cell_of(entry, is_id) for entry in value)
    if value is None or type(value).__name__ in ("NAType", "NaTType") or str(value) == "NaT":
        return ""
    return str(value)


def cells_of(column: Iterable[Any], is_id: bool) -> list[str]:
    if isinstance(column, (str, bytes)) or not isinstance(column, Iterable):
        raise TypeError(f"a column must have a value for each row, and not be {column!r}")
    return [cell_of(value, is_id) for value in _values_of(column)]


def _values_of(column: Any) -> Any:
    """A float32 must stay one, or 1.7 would be written as 1.7000000476837158."""
    if isinstance(column, Mapping):
        # So `DataFrame.to_dict` gives a column.
        return column.values()
    kind = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    # Arrow's columns and tensors give objects of their own when they are iterated.
    if hasattr(column, "to_pylist"):
        column = column.to_pylist()
    elif hasattr(column, "tolist") and not kind.startswith("datetime"):
        column = column.tolist()
    if kind == "float" or kind.endswith("float32"):
        return [np.float32(value) if isinstance(value, float) else value for value in column]
    return column


def hash_ids(values: Iterable[Any]) -> NDArray[np.uint64]:
    """The id that the programs give each value as a cell of a log: XXH3-64 of its text."""
    cells = cells_of(values, is_id=True)
    if "" in cells:
        raise ValueError(f"value {cells.index('')} is empty or missing, and so has no id")
    return np.frombuffer(_native.hash_ids(cells), np.uint64)
