"""Finds the schedulers, gradient scalers and averaged models that work with a job's optimizers."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel


def is_scheduler(kind: type) -> bool:
    """Other libraries' schedulers need not derive from PyTorch's."""
    named = any("sched" in base.__name__.lower() for base in kind.__mro__)
    return named and hasattr(kind, "load_state_dict")


def find_attached(
    optimizers: Sequence[torch.optim.Optimizer], *, scalers: bool
) -> dict[str, list[Any]]:
    """Returns them by names that a later run of the script gives them too.

    An optimizer does not know its schedulers, so this looks through all of Python's objects.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if is_scheduler(kind)}
    kinds |= {AveragedModel, *AveragedModel.__subclasses__()}
    if scalers:
        kinds |= {torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()}
    candidates = [each for each in objects if type(each) in kinds]
    # One such as SequentialLR has the state of those within it.
    inner = {id(x) for each in candidates for x in getattr(each, "_schedulers", ())}
    found = defaultdict(list)
    for each in candidates:
        if isinstance(each, torch.amp.GradScaler):
            if each.is_enabled():
                found["GradScaler"].append(each)
        elif isinstance(each, AveragedModel):
            found["AveragedModel"].append(each)
        elif id(each) not in inner:
            # A DistributedOptimizer has the groups of the optimizer that it wraps.
            groups = getattr(getattr(each, "__dict__", {}).get("optimizer"), "param_groups", None)
            for number, optimizer in enumerate(optimizers, 1):
                if groups is optimizer.param_groups:
                    found[f"{type(each).__name__} of optimizer {number}"].append(each)
    return found
