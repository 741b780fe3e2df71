"""What a checkpoint keeps of a script beside the pservers' state."""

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
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _set_generators(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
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
        self._feeders: bytes | None = None
        self._checked = False
        native = connection.native
        own = native.load_script(rank)
        # A trainer that the earlier job did not have keeps its own generators and loaders.
        saved = own or native.load_script(0)
        self._saved: State = _load(saved) if saved else {}
        self._saved_feeders: State = _load(self._saved["feeders"].numpy().tobytes()) if own else {}
        self._restore_generators()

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
        # A scheduler has set the rates of its first step when it was made.
        for group, saved in zip(self._groups, self._saved.get("groups", []), strict=False):
            if "initial_lr" in group:
                group.update(saved)
        self._restore_generators()

    def after_step(self) -> None:
        native = self._connection.native
        self._feeders = self._take_feeders() if native.script_due or native.stopping else None

    def before_commit(self, *, last: bool = False) -> None:
        native = self._connection.native
        if native.saves and not self._checked:
            self._check()
        if native.script_due or (last and native.saves):
            feeders = bytearray(self._feeders or self._take_feeders())
            state = {
                "feeders": torch.frombuffer(feeders, dtype=torch.uint8),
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

    def _take_feeders(self) -> bytes:
        return _dump({"generators": _generators(), "things": self._states(feeders=True)})

    def _restore_generators(self) -> None:
        if self._saved_feeders:
            _set_generators(self._saved_feeders["generators"])

    def _check(self) -> None:
        saved = {*self._saved.get("followers", {}), *self._saved_feeders.get("things", {})}
        self._checked, self._saved, self._saved_feeders = True, {}, {}
        if missed := sorted(saved - self._things.keys()):
            warnings.warn(
                f"the checkpoint has the state of {missed}, which is not registered", stacklevel=2
            )
        scheduled = any("initial_lr" in group for group in self._groups)
        if scheduled and not any(hasattr(thing, "optimizer") for thing in self._things.values()):
            warnings.warn(
                "a restart would reset the scheduler; pass it to optimizer.register_state",
                stacklevel=2,
            )
