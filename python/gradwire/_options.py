"""Turns a script's keywords into the job's options, which the native code declares and checks."""

import numbers
import os
from collections.abc import Mapping

from gradwire import _native


def _text(name: str, value: object) -> bytes:
    """Returns the value as the option's flag would take it."""
    if isinstance(value, list | tuple):
        return b",".join(_text(name, each) for each in value)
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsencode(value)
    if isinstance(value, numbers.Real):
        return str(value).encode()
    raise ValueError(f"{name} cannot be {value!r}")


def describe(options: Mapping[str, object], threads: int = 1) -> _native.Description:
    """Returns a job with no tensors yet, in the cluster that the launcher's variables describe.

    An option that is missing or None comes from its variable, or else has its default.
    """
    takes_bool = _native.script_options()
    keywords = {}
    for name, value in options.items():
        if name not in takes_bool:
            raise TypeError(
                f"unexpected keyword {name!r}; a script's options are {', '.join(takes_bool)}"
            )
        if value is None:
            continue
        if isinstance(value, bool) and not takes_bool[name]:
            raise ValueError(f"{name} cannot be {value}")
        # A negative seed stands for its 64 bits, as in PyTorch.
        if name == "seed" and isinstance(value, numbers.Integral):
            keywords[name] = _text(name, int(value) % 2**64)
        else:
            keywords[name] = _text(name, value)
    return _native.Description(keywords, threads)
