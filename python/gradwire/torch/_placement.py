"""Chooses where an optimizer runs."""

from dataclasses import dataclass

import torch

from gradwire import _native
from gradwire.torch._rules import obstacle_of

CHOICES = ("auto", "pservers", "trainers")


@dataclass(frozen=True)
class Placement:
    # Whether its parameters are, for the pservers, ones that they train. That is part of the job's
    # checkpoints, so it does not depend on `update=` where that can be helped.
    starts_on_pservers: bool
    # Why it runs on the trainers from the first step on, if it does.
    reason: str | None = None
    # Whether the trainers can take it over from the pservers, and should once `.grad` is read.
    can_move: bool = False
    moves_when_read: bool = False


def place(
    optimizer: torch.optim.Optimizer,
    choice: str,
    description: _native.Description,
    *,
    is_first: bool,
    obstacle: str | None = None,
) -> Placement:
    """`obstacle` is a further reason why the pservers cannot run it."""
    obstacle = obstacle_of(optimizer) or obstacle
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    has_16_bits = any(parameter.dtype.itemsize == 2 for parameter in parameters)
    if has_16_bits and not is_first:
        obstacle = obstacle or "only the first optimizer has float32 copies of 16-bit parameters"
    reason = obstacle or ('update="trainers" says so' if choice == "trainers" else None)
    name = type(optimizer).__name__
    if obstacle and choice == "pservers":
        raise ValueError(f'{name} cannot have update="pservers", since {obstacle}')
    if description.endpoints and not description.sync:
        if reason and description.geo:
            raise ValueError(
                f'{name} needs mode="sync", since {reason}; mode="geo" runs only the optimizers '
                "that the pservers know, with Gradwire's own code"
            )
        if reason:
            raise ValueError(f'{name} would run on the trainers, which needs mode="sync": {reason}')
        return Placement(starts_on_pservers=True)
    # The trainers would lack the exact weights, and the small updates that add up in them.
    can_move = not has_16_bits and not (description.compresses and is_first)
    starts = not obstacle and (can_move or not reason)
    return Placement(
        starts, reason, can_move and choice != "pservers", can_move and choice == "auto"
    )
