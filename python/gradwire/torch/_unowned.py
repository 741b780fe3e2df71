"""Refuses the use of gradients that none of the job's optimizers will merge."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from gradwire.torch._gradients.watch import Watch, gradient_of


class UnownedGradients:
    """A model's parameter outside the optimizers gets only this trainer's part of its gradient."""

    def __init__(self) -> None:
        self._watched: dict[torch.Tensor, tuple[Watch, Any]] = {}

    def watch(self, model: torch.nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter not in self._watched:
                watch = Watch(functools.partial(_refuse, name), lambda: None)
                hook = parameter.register_post_accumulate_grad_hook(functools.partial(_mark, watch))
                self._watched[parameter] = watch, hook

    def leave_out(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter in self._watched:
                watch, hook = self._watched.pop(parameter)
                watch.unmark([parameter])
                hook.remove()

    def release(self) -> None:
        self.leave_out(list(self._watched))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mark(watch: Watch, parameter: torch.Tensor) -> None:
    watch.forget_aliases()
    if (gradient := gradient_of(parameter)) is not None:
        watch.mark(gradient)


def _refuse(name: str, _: object) -> None:
    raise RuntimeError(
        f"the gradient of {name} is only this trainer's part, since no wrapped optimizer has that "
        "parameter; freeze it, add it to one, or wrap its own optimizer too"
    )
