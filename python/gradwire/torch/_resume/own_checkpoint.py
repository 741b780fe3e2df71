"""Notices when the script of a resumed job loads a checkpoint of its own."""

import torch

from gradwire.torch._checksums import checksum_of
from gradwire.torch._handle import Handle


def checksum_of_weights(model: torch.nn.Module) -> int:
    return checksum_of(_weights(model))


def _of_trained(model: torch.nn.Module) -> int:
    return checksum_of(parameter for parameter in _weights(model) if parameter.requires_grad)


def _weights(model: torch.nn.Module) -> list[torch.Tensor]:
    """Those that the job will refuse are left out, and so are the tables' handles."""
    dense = [p for p in model.parameters() if not isinstance(p, Handle)]
    return [p for p in dense if not torch.nn.parameter.is_lazy(p) and not p.is_meta]


class _LoadHook:
    """An object, so that a copy of the model gets one of its own."""

    was_called = False

    def __call__(self, *_: object) -> None:
        self.was_called = True


class OwnCheckpoint:
    """It takes both the weights and the optimizer's state to make one.

    Accelerate loads every optimizer's state back into it, and Lightning loads the weights before
    the optimizer is wrapped, which replaces them with the job's.
    """

    def __init__(self) -> None:
        self.has_optimizer_state = False
        self._came_with_the_jobs_weights = False
        self._hook = _LoadHook()
        self._model, self._trained_checksum = torch.nn.Module(), 0
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    @property
    def is_loaded(self) -> bool:
        has_weights = self._hook.was_called or self._came_with_the_jobs_weights
        return self.has_optimizer_state and has_weights

    def check(self) -> None:
        """Raises if the script has loaded only weights, such as those that it first began with."""
        replaced = self._hook.was_called and _of_trained(self._model) != self._trained_checksum
        if replaced and not self.has_optimizer_state:
            raise RuntimeError(
                "the job has resumed from a checkpoint, but the script has loaded other weights "
                "over it; load initial weights before wrapping the optimizer, or only if "
                "optimizer.step_count is 0"
            )

    def watch(self, model: torch.nn.Module, before_wrapping: int) -> None:
        """The model has the job's weights by now. `before_wrapping` is the checksum of its own."""
        self._came_with_the_jobs_weights = checksum_of_weights(model) == before_wrapping
        self._model, self._trained_checksum = model, _of_trained(model)
        self._handles = [
            module.register_load_state_dict_post_hook(self._hook)
            for module in model.modules()
            if not isinstance(module, torch.jit.ScriptModule)
        ]

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
