"""Safetensors files of float32, with nothing but the standard library."""

import json
import struct

from tests.cuda.gpu_check.context import Failure


class TensorFile:
    """A file's tensors and metadata. Both can be edited in place, and then written elsewhere."""

    def __init__(self, path):
        with open(path, "rb") as file:
            self._entries = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
            self._data = memoryview(bytearray(file.read()))
        self.metadata = self._entries.pop("__metadata__", {})
        # Each is a flat view of the file's floats.
        self.tensors = {
            name: self._data[slice(*entry["data_offsets"])].cast("f")
            for name, entry in self._entries.items()
            if entry["dtype"] == "F32" and 0 not in entry["shape"]
        }

    def write(self, path):
        _write(path, {"__metadata__": self.metadata} | self._entries, [self._data])


def write_tensors(path, tensors):
    """Writes a dictionary of contiguous NumPy arrays of float32."""
    entries, end = {}, 0
    for name, values in tensors.items():
        start, end = end, end + values.nbytes
        entries[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, end]}
    _write(path, entries, [values.tobytes() for values in tensors.values()])


def _write(path, header, pieces):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *pieces])


def expect_close(what, actual, expected, tolerance):
    """Compares two sequences of numbers by their absolute differences. A NaN fails."""
    if len(actual) != len(expected):
        raise Failure(f"{what} has {len(actual)} values, not {len(expected)}")
    for i, (value, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not abs(value - wanted) <= tolerance:
            raise Failure(f"{what}[{i}] is {value:.7g}, not {wanted:.7g}")


def expect_close_files(actual, expected, tolerance):
    """Each tensor of the expected file must be in the actual one, with close values."""
    tensors = TensorFile(actual).tensors
    for name, values in TensorFile(expected).tensors.items():
        expect_close(name, tensors.get(name, []), values, tolerance)


def expect_same_bytes(what, jobs):
    if len({job.model.read_bytes() for job in jobs}) != 1:
        raise Failure(f"{what} save different bytes")
