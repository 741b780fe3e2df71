"""What a model holds beyond the pservers' copy of it."""

import copy
from collections.abc import Container
from typing import Any

import torch

from gradwire.torch._mirror import slots_of

# By a tensor's name its values, and by a module's name and this suffix its extra state.
State = dict[str, Any]
_EXTRA = "._extra_state"
# Its entry says which parameters the script has frozen or thawed since it wrapped the optimizer.
_THAWED = "requires_grad"


class ModelState:
    """That is its extra state, tensors that have come or been edited since, and all of a model that
    the pservers do not have.
    """

    def __init__(self, model: torch.nn.Module, saved: State) -> None:
        self.model, self._saved = model, saved
        self._modules: set[str] | None = None
        self._was_trained = {name: p.requires_grad for name, p in self._parameters().items()}
        flags = saved.pop(_THAWED, {})
        for name, parameter in self._parameters().items():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))
        self.restore()

    def capture(self, kept_elsewhere: Container[int], *, parameters: bool, finished: bool) -> State:
        """Copies the state, but for tensors whose `id` is `kept_elsewhere`."""
        state: State = {}
        seen: set[int] = set()
        for name, holder, key in slots_of(self.model):
            x = holder[key]
            if x is None or id(x) in kept_elsewhere or id(x) in seen:
                continue
            seen.add(id(x))
            if not isinstance(x, torch.nn.Parameter):
                state[name] = x.detach().to("cpu", copy=True)
            elif parameters:
                state[name] = torch.nn.Parameter(x.detach().to("cpu", copy=True), x.requires_grad)
        for name, module in self._named_modules().items():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                state[name + _EXTRA] = copy.deepcopy(module.get_extra_state())
        for name in state if self._modules else []:
            if (owner := name.rpartition(".")[0]) not in (self._modules or ()):
                raise RuntimeError(
                    f"a checkpoint cannot keep the module {owner}, which was added in training, "
                    "since a resumed script would not have it; add it before the first step"
                )
        # A script may freeze its model once it has finished, which a longer run must not inherit.
        state[_THAWED] = {
            name: p.requires_grad
            for name, p in self._parameters().items()
            if p.requires_grad != self._was_trained.get(name) and (p.requires_grad or not finished)
        }
        return state

    def restore(self, *, adds: bool = False) -> None:
        """Restores what the modules that are there by now can take, and with `adds` new buffers."""
        modules = self._named_modules() if self._saved else {}
        for name in list(self._saved):
            owner, _, key = name.rpartition(".")
            if (module := modules.get(owner)) is None:
                continue
            if name.endswith(_EXTRA):
                module.set_extra_state(self._saved.pop(name))
            elif adds or key in module._buffers or key in module._parameters:
                self._put(module, key, self._saved.pop(name))

    def begin_training(self) -> None:
        """The script has had its time to add the modules that it will have."""
        if self._saved:
            raise RuntimeError(
                f"the checkpoint has {min(self._saved)}, for which the model has no module"
            )
        self._modules = set(self._named_modules())

    def _parameters(self) -> dict[str, torch.Tensor]:
        return {name.replace("_orig_mod.", ""): p for name, p in self.model.named_parameters()}

    def _named_modules(self) -> dict[str, torch.nn.Module]:
        named = self.model.named_modules()
        return {f"{n}.".replace("_orig_mod.", "").rstrip("."): module for n, module in named}

    def _put(self, module: torch.nn.Module, key: str, value: torch.Tensor) -> None:
        present: Any = getattr(module, key, None)
        if torch.is_tensor(present) and (present.shape, present.dtype) == (
            value.shape,
            value.dtype,
        ):
            once = tuple(slice(0, 1 if stride == 0 else None) for stride in present.stride())
            present.detach()[once].copy_(value[once])
            return
        neighbour = present if torch.is_tensor(present) else next(self.model.parameters(), value)
        value.data = value.data.to(neighbour.device)
        if isinstance(value, torch.nn.Parameter):
            module.register_parameter(key, value)
        else:
            vars(module).pop(key, None)
            module.register_buffer(key, value)
