"""The objects that a script has registered, and the schedulers and the like that are found."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gradwire.torch._resume import serialization
from gradwire.torch._resume.attached import find_attached, is_scheduler
from gradwire.torch._resume.generators import get_generators, set_generators

State = dict[str, Any]


def _get(thing: Any) -> Any:
    if isinstance(thing, dict):
        return dict(thing)
    return thing.get_state() if isinstance(thing, torch.Generator) else thing.state_dict()


def _set(thing: Any, state: Any) -> None:
    if isinstance(thing, dict):
        thing.update(state)
    else:
        (thing.set_state if isinstance(thing, torch.Generator) else thing.load_state_dict)(state)


def _feeds(thing: Any) -> bool:
    is_source = isinstance(thing, Iterable | torch.Generator)
    return is_source and not isinstance(thing, torch.nn.Module | dict)


def _may_hold_position(thing: Any) -> bool:
    """A loader does, and so may a counter. An average of weights or a scheduler does not."""
    if isinstance(thing, torch.Generator | torch.amp.GradScaler) or is_scheduler(type(thing)):
        return False
    state = _get(thing)
    leaves = tree_leaves(state)
    counts = any(isinstance(x, int) for x in leaves) and not any(map(torch.is_tensor, leaves))
    return _feeds(thing) or counts or (isinstance(state, dict) and "epoch" in state)


class Objects:
    """A script resumes at the top of its loop, where no hook is. So what feeds the next step is
    taken when `step` returns, and what follows a step, such as a scheduler, when the next begins.
    """

    def __init__(self, saved: State) -> None:
        self._registered: dict[str, Any] = {}
        self._feeders: State | None = None
        self._saved_feeders: State = saved.get("feeders", {})
        self._saved: State = {**saved.get("followers", {}), **self._saved_feeders.get("things", {})}
        self._saved_attached: State = saved.get("attached", {})
        # They are held, since the script's own may be gone when the last checkpoint is taken.
        self._attached: dict[str, list[Any]] = {}
        self.uses_scaler = "GradScaler" in self._saved_attached

    @property
    def may_hold_position(self) -> bool:
        """Whether a registered object could tell the script's loop where to go on."""
        return any(map(_may_hold_position, self._registered.values()))

    @property
    def awaits_schedulers(self) -> bool:
        """Whether the checkpoint has schedulers that were not registered."""
        return bool(self._saved_attached.keys() - {"GradScaler", "AveragedModel"})

    def register(self, things: dict[str, Any]) -> None:
        for name, thing in things.items():
            if not isinstance(thing, torch.Generator | dict) and not hasattr(
                thing, "load_state_dict"
            ):
                raise TypeError(
                    f"{name} is a {type(thing).__name__}, which has no state_dict and "
                    "load_state_dict; put plain values in a dict, and register that. A "
                    "gw.DataLoader resumes without being registered"
                )
            serialization.dump(_get(thing), name)
        self._registered.update(things)
        for name in things.keys() & self._saved.keys():
            _set(things[name], self._saved[name])

    def restore_generators(self) -> None:
        if self._saved_feeders:
            set_generators(self._saved_feeders["generators"])

    def forget_attached(self) -> None:
        self._saved_attached = {}

    def restore_attached(self, optimizers: Sequence[torch.optim.Optimizer]) -> list[str]:
        """Returns the names of those that are not there."""
        if not self._saved_attached:
            return []
        found, missing = find_attached(optimizers, scalers=self.uses_scaler), []
        for name, state in self._saved_attached.items():
            things = self._unregistered(found.get(name, [])) or found.get(name, [])
            for thing in things:
                thing.load_state_dict(copy.deepcopy(state))
            missing += [] if things else [name]
        return missing

    def check_restored(self, missing_attached: Sequence[str]) -> None:
        if missed := sorted([*self._saved.keys() - self._registered.keys(), *missing_attached]):
            raise RuntimeError(
                f"the checkpoint has the state of {missed}, which this script does not have or has "
                "not registered; pass it to optimizer.register_state, or leave it behind with "
                "--continue_from"
            )
        self._saved, self._saved_feeders, self._saved_attached = {}, {}, {}

    def after_step(self) -> None:
        feeders = {name: _get(x) for name, x in self._registered.items() if _feeds(x)}
        self._feeders = {"generators": get_generators(), "things": copy.deepcopy(feeders)}

    def hold_attached(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # Those that the script has dropped must be gone before the search.
        self._attached = {}
        self._attached = find_attached(optimizers, scalers=self.uses_scaler)

    def state_dict(self, optimizers: Sequence[torch.optim.Optimizer], *, finished: bool) -> State:
        if self._feeders is None:
            self.after_step()
        attached = self._attached_states() if finished else {}
        self.hold_attached(optimizers)
        attached |= self._attached_states()
        followers = {name: _get(x) for name, x in self._registered.items() if not _feeds(x)}
        return {"feeders": self._feeders, "followers": followers, "attached": attached}

    def _attached_states(self) -> State:
        attached = {}
        for name, found in self._attached.items():
            if len(things := self._unregistered(found)) > 1:
                raise RuntimeError(
                    f"a resumed script could not tell one {name} from the other; pass them to "
                    "optimizer.register_state"
                )
            if things:
                attached[name] = things[0].state_dict()
        return attached

    def _unregistered(self, things: Sequence[Any]) -> list[Any]:
        return [x for x in things if not any(x is other for other in self._registered.values())]
