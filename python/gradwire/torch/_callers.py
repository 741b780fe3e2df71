"""Reads the arguments of a PyTorch function that is running, where no hook is given them."""

import inspect
from types import ModuleType
from typing import Any


def argument_of_caller(module: ModuleType, function: str, argument: str) -> Any:
    """The argument's present value in the innermost call of the function, or None outside one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is vars(module) and frame.f_code.co_name == function:
            return frame.f_locals.get(argument)
        frame = frame.f_back
    return None
