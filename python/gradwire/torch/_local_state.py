"""All that an optimizer on the trainers holds, for checkpoints and for the other trainers.

Its `state_dict` is not enough. A wrapper such as Lookahead often leaves its own state out, some
optimizers count in their attributes, and `load_state_dict` rounds tensors and spoils arrays.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

State = dict[str, Any]
_STANDARD_ATTRIBUTES = ("defaults", "state", "param_groups")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: State) -> State:
    """A copy of all that a parameter group has beside its parameters."""
    return {k: x.clone() if torch.is_tensor(x) else x for k, x in group.items() if k != "params"}


def get_local_state(optimizer: Optimizer) -> State:
    """It shares the optimizer's tensors, and leaves out the rates, which are a scheduler's."""
    own_dict = type(optimizer).state_dict
    return {
        "layers": [_get_layer(layer) for layer in _layers(optimizer)],
        "own_dict": None if own_dict is Optimizer.state_dict else own_dict(optimizer),
    }


def set_local_state(optimizer: Optimizer, saved: State, *, with_settings: bool) -> None:
    """Without `with_settings`, the groups get only what is not among the optimizer's `defaults`."""
    if saved["own_dict"] is not None:
        groups = [(g, settings_of(g)) for each in _layers(optimizer) for g in each.param_groups]
        load_keeping_groups(optimizer, saved["own_dict"])
        for group, settings in groups:
            group.update(settings)
    for layer, state in zip(_layers(optimizer), saved["layers"], strict=True):
        _set_layer(layer, state)
        for group, settings in zip(layer.param_groups, state["groups"], strict=True):
            own = () if with_settings else getattr(layer, "defaults", ())
            group.update({key: x for key, x in settings.items() if key not in own})


def load_keeping_groups(optimizer: Optimizer, state_dict: State) -> None:
    """As `load_state_dict`, but the groups stay the objects that a script or a wrapper may hold."""
    before = [(layer, layer.param_groups) for layer in _layers(optimizer)]
    type(optimizer).load_state_dict(optimizer, state_dict)
    for layer, groups in reversed(before):
        if layer.param_groups is not groups:
            for group, loaded in zip(groups, layer.param_groups, strict=True):
                group.update(loaded)
            layer.param_groups = groups


def move_state(optimizer: Optimizer) -> None:
    """Puts each parameter's state on its device, but for the counters that PyTorch keeps here."""
    for group in optimizer.param_groups:
        with_counters = bool(group.get("fused") or group.get("capturable"))
        for parameter in (p for p in group["params"] if p in optimizer.state):
            state = optimizer.state[parameter]
            optimizer.state[parameter] = _moved(state, parameter.device, with_counters)


def _moved(value: Any, device: torch.device, with_counters: bool) -> Any:
    return tree_map_only(
        torch.Tensor, lambda x: x.to(device) if x.dim() or with_counters else x, value
    )


def _layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizer, and then those that it wraps."""
    yield optimizer
    for inner in dict.fromkeys(x for x in vars(optimizer).values() if isinstance(x, Optimizer)):
        yield from _layers(inner)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_plain(x) for key, x in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float) or type(value) is torch.Tensor


def _get_layer(layer: Optimizer) -> State:
    numbers = {parameter: i for i, parameter in enumerate(parameters_of(layer))}
    attributes = {k: x for k, x in vars(layer).items() if k not in _STANDARD_ATTRIBUTES}
    return {
        "of_parameters": {numbers[p]: x for p, x in layer.state.items() if p in numbers},
        "other": {key: x for key, x in layer.state.items() if not torch.is_tensor(key)},
        # Some optimizers count in their groups.
        "groups": [
            {key: x for key, x in settings_of(group).items() if key not in ("lr", "initial_lr")}
            for group in layer.param_groups
        ],
        "attributes": {
            name: x for name, x in attributes.items() if _is_plain(x) and not _is_empty(x)
        },
    }


def _is_empty(value: object) -> bool:
    return isinstance(value, dict | list | tuple) and not value


def _set_layer(layer: Optimizer, saved: State) -> None:
    parameters = parameters_of(layer)
    layer.state.clear()
    layer.state.update({parameters[i]: x for i, x in saved["of_parameters"].items()})
    layer.state.update(saved["other"])
    move_state(layer)
    for name, value in saved["attributes"].items():
        setattr(layer, name, _moved(value, parameters[0].device, False))
