"""PyTorch's optimizers as the pservers' update rules."""

from typing import Any

import torch

from gradwire import _specs

_KINDS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
# Each must be false or 0.
_NOT_IMPLEMENTED = (
    "amsgrad",
    "maximize",
    "differentiable",
    "dampening",
    "lr_decay",
    "initial_accumulator_value",
)


def check_kind(optimizer: object) -> None:
    # A subclass may have another `step`.
    if type(optimizer) not in _KINDS:
        raise TypeError(
            f"Gradwire does not implement the optimizer {type(optimizer).__name__}; "
            "use torch.optim.SGD, Adam, AdamW or Adagrad"
        )


def rule_of(kind: type, group: dict[str, Any]) -> _specs.Optimizer:
    """What a parameter group's present figures ask for."""
    for option in _NOT_IMPLEMENTED:
        if group.get(option):
            raise ValueError(
                f"Gradwire does not implement {kind.__name__}'s option {option}={group[option]}"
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
