"""The files and folders on a script's command line, by which a finished job knows its data."""

import contextlib
import os
import sys
import zlib
from pathlib import Path

# A longer job may have another configuration.
_CONFIGURATIONS = {".cfg", ".gin", ".ini", ".json", ".py", ".toml", ".yaml", ".yml"}
_PIECE_BYTES, _PIECES = 1 << 16, 16

# By argument: a checksum of a file's contents, or of the names in a folder.
Inputs = dict[str, int]


def input_files(checkpoint_dir: str) -> Inputs:
    """Looks at each argument, or at its value after `=`."""
    checksums = {}
    for name in {argument.rpartition("=")[2] for argument in sys.argv[1:]} - {""}:
        with contextlib.suppress(OSError, ValueError):
            path = Path(name).resolve()
            holds_checkpoints = Path(checkpoint_dir).resolve().is_relative_to(path)
            if path.is_file() and path.suffix not in _CONFIGURATIONS:
                checksums[name] = _checksum_of_file(path)
            elif path.is_dir() and not holds_checkpoints and (names := os.listdir(path)):
                checksums[name] = zlib.crc32(repr(sorted(names)).encode())
    return checksums


def check_same_inputs(saved: Inputs, present: Inputs) -> None:
    """An input may have moved. A folder of the same name may be one that the script writes to."""
    for name, checksum in saved.items():
        if checksum not in present.values() and not (name in present and os.path.isdir(name)):
            what = "has changed since" if name in present else "this run does not name"
            raise RuntimeError(
                f"the checkpoint is of a job that has finished on {name}, which {what}. To go on "
                "from it with other data, give it as --continue_from, with a new --checkpoint_dir"
            )


def _checksum_of_file(path: Path) -> int:
    """Of its size and of pieces spread over it, so that a large file takes no longer."""
    size = path.stat().st_size
    checksum = zlib.crc32(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_PIECE_BYTES), checksum)
    return checksum
