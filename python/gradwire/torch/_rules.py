"""PyTorch's optimizers as the pservers' update rules."""

from typing import Any

import torch

from gradwire import _specs

_KINDS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
_TYPES = {torch.float32, torch.bfloat16, torch.float16}
# Each must be false or 0.
_NOT_IMPLEMENTED = (
    "amsgrad",
    "maximize",
    "differentiable",
    "dampening",
    "lr_decay",
    "initial_accumulator_value",
)


def obstacle_of(optimizer: torch.optim.Optimizer) -> str | None:
    """What keeps the pservers from running this optimizer, if anything does."""
    kind, own_step = type(optimizer), vars(optimizer).get("step")
    # A subclass may have another `step`. A scheduler only wraps it.
    if kind not in _KINDS or (own_step and not hasattr(own_step, "_wrapped_by_lr_sched")):
        return f"the pservers do not implement {kind.__name__}"
    for group in optimizer.param_groups:
        for option in _NOT_IMPLEMENTED:
            if group.get(option):
                return f"the pservers do not implement {kind.__name__}'s {option}={group[option]}"
        if dtypes := {p.dtype for p in group["params"]} - _TYPES:
            return f"the pservers do not train {dtypes.pop()}"
    return None


def rule_of(kind: type, group: dict[str, Any]) -> _specs.Optimizer:
    """What a parameter group's present settings ask for."""
    if kind not in _KINDS:
        raise ValueError(
            f"the pservers do not implement {kind.__name__}, so it cannot train a table"
        )
    for option in _NOT_IMPLEMENTED:
        if group.get(option):
            raise ValueError(
                f"the pservers do not implement {kind.__name__}'s {option}={group[option]}; set it "
                'before wrapping the optimizer, or pass update="trainers"'
            )
    lr, decay = group["lr"], group["weight_decay"]
    if kind is torch.optim.SGD:
        return _specs.SGD(
            lr, weight_decay=decay, momentum=group["momentum"], nesterov=group["nesterov"]
        )
    if kind is torch.optim.Adagrad:
        return _specs.Adagrad(lr, weight_decay=decay, eps=group["eps"])
    decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay")
    adam = _specs.AdamW if decoupled else _specs.Adam
    return adam(lr, weight_decay=decay, betas=group["betas"], eps=group["eps"])


def state_names(rule: _specs.Optimizer) -> list[str]:
    """PyTorch's names for a parameter's states, in the order of their planes."""
    if isinstance(rule, _specs.SGD):
        return ["momentum_buffer"] if rule.momentum else []
    return ["sum"] if isinstance(rule, _specs.Adagrad) else ["exp_avg", "exp_avg_sq"]
