"""A table's rows as NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire import _native


def raw(array: NDArray[Any]) -> tuple[int, int]:
    return array.ctypes.data, array.size


@dataclass
class Rows:
    """As `RowPage` in proto/state.proto, for all buckets."""

    ids: NDArray[np.uint64]
    # Flat.
    records: NDArray[np.float32]
    ages: NDArray[np.uint64]
    updates: int = 0


WEIGHTS = "weights: true"
TRAINING = "training: true"
CANDIDATES = "weights: true training: true candidates: true"


def read_rows(native: _native.Client, table: int, contents: str) -> Rows:
    """In order of id."""
    id_bytes, age_bytes, record_bytes, updates = native.read_rows(f"table: {table} {contents}")
    ids, ages = np.frombuffer(id_bytes, np.uint64), np.frombuffer(age_bytes, np.uint64)
    records, order = np.frombuffer(record_bytes, np.float32), ids.argsort()
    # Empty arrays are copied too. They would all have one address, which `torch.save` refuses.
    records = records.reshape(len(ids), -1)[order].reshape(-1) if records.size else records.copy()
    return Rows(ids[order], records, ages[order] if ages.size else ages.copy(), updates)


def write_rows(native: _native.Client, table: int, contents: str, rows: Rows) -> None:
    header = f"table: {table} updates: {rows.updates} {contents}"
    native.write_rows(header, raw(rows.ids), raw(rows.ages), raw(rows.records))
