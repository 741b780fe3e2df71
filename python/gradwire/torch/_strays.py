"""Notices parameters that are trained by something other than the job's optimizers."""

from collections.abc import Iterable
from typing import Any

import torch

from gradwire.torch._checksums import checksum_of


class Strays:
    """Each trainer would train such a parameter on its own part of the data."""

    def __init__(self) -> None:
        self._hooks: dict[torch.Tensor, Any] = {}
        self._names: dict[torch.Tensor, str] = {}
        # The version and the checksum of each, when it first had a gradient.
        self._before: dict[torch.Tensor, tuple[int, int]] = {}
        self._checks = 0

    def watch(self, model: torch.nn.Module, owned: Iterable[torch.Tensor]) -> None:
        """Watches the model's parameters, but no longer any that an optimizer of the job has."""
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter not in self._hooks:
                self._names[parameter] = name
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._on_hook)
        for parameter in owned:
            self._before.pop(parameter, None)
            if hook := self._hooks.get(parameter):
                hook.remove()

    def check(self) -> None:
        """Comes at each step. Only now and then does it read values, for edits through `.data`."""
        self._checks += 1
        reads = self._checks <= 4 or self._checks % 64 == 0
        for parameter, (version, checksum) in self._before.items():
            if (reads or parameter._version != version) and checksum_of([parameter]) != checksum:
                raise RuntimeError(
                    f"something else trains {self._names[parameter]}, so the trainers' "
                    "gradients of it would not be merged; wrap its optimizer in a "
                    "gw.DistributedOptimizer too"
                )

    def release(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._before.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_hook(self, parameter: torch.Tensor) -> None:
        if parameter not in self._before:
            self._before[parameter] = parameter._version, checksum_of([parameter])
