"""What a checkpoint keeps of a script beside the pservers' state."""

import copy
import io
import pickle
import random
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gradwire._connection import Connection

State = dict[str, Any]


def _generators() -> State:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _set_generators(state: State) -> None:
    random.setstate(state["python"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def _get(thing: Any) -> Any:
    return thing.get_state() if isinstance(thing, torch.Generator) else thing.state_dict()


def _set(thing: Any, state: Any) -> None:
    (thing.set_state if isinstance(thing, torch.Generator) else thing.load_state_dict)(state)


def _dump(state: object) -> bytes:
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def _load(data: bytes) -> Any:
    # A checkpoint must not be able to run code.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class ScriptState:
    """A script resumes at the top of its loop, where no hook is. So what feeds the next step is
    taken when `step` returns, and what follows a step, such as a scheduler, when the next begins.
    """

    def __init__(self, connection: Connection, groups: list[State], rank: int) -> None:
        self._connection, self._groups = connection, groups
        self._things: dict[str, Any] = {}
        self._feeders: State | None = None
        self._checked = False
        native = connection.native
        own = native.load_script(rank)
        # A trainer that the earlier job did not have keeps its own generators and loaders.
        saved = own or native.load_script(0)
        self._saved: State = _load(saved) if saved else {}
        self._saved_feeders: State = self._saved["feeders"] if own else {}
        self._restore_the_rest()

    def register(self, things: dict[str, Any]) -> None:
        for name, thing in things.items():
            if not isinstance(thing, torch.Generator) and not hasattr(thing, "load_state_dict"):
                raise TypeError(
                    f"{name} is a {type(thing).__name__}, which has no state_dict and "
                    "load_state_dict; a loader that has them is torchdata's StatefulDataLoader"
                )
            try:
                _load(_dump(_get(thing)))
            except pickle.UnpicklingError as error:
                raise TypeError(f"the state of {name} must be tensors and plain values") from error
        self._things.update(things)
        states = {**self._saved.get("followers", {}), **self._saved_feeders.get("things", {})}
        for name in things.keys() & states.keys():
            _set(things[name], states[name])
        self._restore_the_rest()

    def after_step(self) -> None:
        # Any step may turn out to be the last.
        if self._connection.native.saves:
            self._feeders = self._take_feeders()

    def before_step(self) -> None:
        if self._connection.native.saves and not self._checked:
            self._check()
        self.before_commit()

    def before_commit(self, *, last: bool = False) -> None:
        native = self._connection.native
        if native.script_due or (last and native.saves):
            state = {
                "feeders": self._feeders or self._take_feeders(),
                "followers": self._states(feeders=False),
                "groups": [{k: v for k, v in g.items() if k != "params"} for g in self._groups],
            }
            native.save_script(_dump(state))

    def _states(self, *, feeders: bool) -> State:
        return {
            name: _get(thing)
            for name, thing in self._things.items()
            if feeders
            == (
                isinstance(thing, Iterable | torch.Generator)
                and not isinstance(thing, torch.nn.Module)
            )
        }

    def _take_feeders(self) -> State:
        return {"generators": _generators(), "things": copy.deepcopy(self._states(feeders=True))}

    def _restore_the_rest(self) -> None:
        """Again after each registration, since making a scheduler or a loader changes these."""
        for group, saved in zip(self._groups, self._saved.get("groups", []), strict=False):
            group.update(saved)
        if self._saved_feeders:
            _set_generators(self._saved_feeders["generators"])

    def _check(self) -> None:
        saved = {*self._saved.get("followers", {}), *self._saved_feeders.get("things", {})}
        self._checked, self._saved, self._saved_feeders = True, {}, {}
        if missed := sorted(saved - self._things.keys()):
            raise RuntimeError(
                f"the checkpoint has the state of {missed}, which is not registered; pass it to "
                "optimizer.register_state, or leave it behind with --continue_from"
            )
        scheduled = any("initial_lr" in group for group in self._groups)
        if scheduled and not any(hasattr(thing, "optimizer") for thing in self._things.values()):
            warnings.warn(
                "a restart would reset the scheduler; pass it to optimizer.register_state",
                stacklevel=2,
            )
