"""The pservers' optimizer state, in the form of PyTorch's."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gradwire import _specs
from gradwire._rows import CANDIDATES, TRAINING, Rows, read_rows
from gradwire.torch._checksums import checksum_of
from gradwire.torch._ids import signed, unsigned
from gradwire.torch._local_state import load_keeping_groups, parameters_of
from gradwire.torch._mirror import Mirror, span
from gradwire.torch._remote import Remote
from gradwire.torch._rules import rule_of, state_names

State = dict[str, Any]
States = dict[torch.Tensor, State]
# The entry with the float32 copy of a 16-bit parameter, in which its small updates add up.
_FLOAT32 = "float32_weights"


class RemoteState(UserDict[torch.Tensor, State]):
    """Stands for `optimizer.state`. It is fetched on use, and edits go back at the next step.

    Each trainer fetches it in its own time. So trainer 0 may write only while the others wait for
    it in a round, or one of them could fetch what has been edited and edit that again.
    """

    def __init__(self, remote: Remote, optimizer: torch.optim.Optimizer) -> None:
        self._remote, self._optimizer = remote, optimizer
        self._states: States | None = None
        # A checksum of each parameter's state as it was fetched, or None if all has been replaced.
        self._fetched: dict[torch.Tensor, object] | None = None

    @property
    def data(self) -> States:  # type: ignore[override]
        if self._states is None:
            self._states = {} if self._remote.connection.ended else self._read()
            self._fetched = {p: _summary(state) for p, state in self._states.items()}
        return self._states

    def __missing__(self, parameter: torch.Tensor) -> State:
        return self.data.setdefault(parameter, {})

    def __bool__(self) -> bool:
        """`torch.distributed.checkpoint` would make a step of its own to fill an empty state."""
        return self._remote.native.steps > 0 or bool(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)

    def clear(self) -> None:
        self._states, self._fetched = {}, None

    def replace(self, states: Mapping[torch.Tensor, State]) -> None:
        """A parameter that `states` lacks starts afresh."""
        self._check(states, self._optimizer.param_groups)
        self._states, self._fetched = dict(states), None

    def load(self, state_dict: State) -> None:
        """As the optimizer's `load_state_dict`, which would round the state of 16-bit weights."""
        optimizer, groups = self._optimizer, state_dict["param_groups"]
        keys = (key for group in groups for key in group["params"])
        pairs = zip(parameters_of(optimizer), keys, strict=False)
        states = {p: _as_fetched(x) for p, key in pairs if (x := state_dict["state"].get(key))}
        try:
            self._check(states, groups)
        except KeyError as error:
            name = type(optimizer).__name__
            raise ValueError(f"the state is not {name}'s: it has no {error}") from None
        load_keeping_groups(optimizer, {**state_dict, "state": {}})
        optimizer.state = self
        self.replace(states)

    def is_edited(self) -> bool:
        return bool(self._edits())

    def send_edits(self) -> None:
        """Trainer 0's edits count. The state is fetched anew after this."""
        for edit in self._edits():
            self._write(*edit)
        self._states = None

    def _edits(self) -> list[tuple[int, Mirror, _specs.Optimizer, State]]:
        if (states := self._states) is None:
            return []
        self._check(states, self._optimizer.param_groups)
        edits = []
        for index, mirror, rule in self._entries(self._optimizer.param_groups):
            state, fetched = states.get(mirror.tensor, {}), self._fetched
            if fetched is None or _summary(state) != fetched.get(mirror.tensor, []):
                edits.append((index, mirror, rule, state))
        return edits

    def _check(self, states: Mapping[torch.Tensor, State], groups: list[State]) -> None:
        """Raises unless the states fit the parameters, under the settings of `groups`."""
        for _, mirror, rule in self._entries(groups):
            state = states.get(mirror.tensor) or {}
            for name in state_names(rule) if state else []:
                x = state.get(name)
                if name not in state or (x is not None and x.shape != mirror.tensor.shape):
                    raise ValueError(f"the state of {mirror.name} has no {name} of its shape")

    def _entries(self, groups: list[State]) -> Iterator[tuple[int, Mirror, _specs.Optimizer]]:
        for own, settings in zip(self._optimizer.param_groups, groups, strict=False):
            rule = rule_of(type(self._optimizer), settings)
            for index, mirror in self._remote.mirrors_among(own["params"]).items():
                yield index, mirror, rule

    def _read(self) -> States:
        states = {}
        for index, mirror, rule in self._entries(self._optimizer.param_groups):
            planes = dict(enumerate(state_names(rule), 1))
            if mirror.tensor.dtype != torch.float32:
                planes[0] = _FLOAT32
            state, updates = {}, 0
            for plane, name in planes.items():
                values = torch.empty_like(mirror.host)
                updates = self._remote.native.read_plane(index, plane, span(values))
                state[name] = mirror.unflatten(values)
            if not isinstance(rule, _specs.SGD):
                state = {"step": torch.tensor(float(updates), device="cpu"), **state}
            if updates or isinstance(rule, _specs.Adagrad):
                states[mirror.tensor] = state
        return states

    def _write(self, index: int, mirror: Mirror, rule: _specs.Optimizer, state: State) -> None:
        # PyTorch's own optimizer would have rounded the copy, which makes it worthless.
        exact = state.get(_FLOAT32)
        if exact is not None and exact.dtype == torch.float32 != mirror.tensor.dtype:
            self._remote.values.restore_float32(index, mirror.to_host(exact))
        counts = self._remote.rank == 0 or self._remote.is_geo
        for plane, name in enumerate(state_names(rule) if counts else [], 1):
            given = state.get(name)
            values = mirror.host[:0] if given is None else mirror.to_host(given.to_dense())
            updates = int(state.get("step", given is not None))
            self._remote.native.write_plane(index, plane, span(values), updates)


def _as_fetched(state: State) -> State:
    """A copy in the types that the pservers would give back, and that PyTorch's `step` takes."""
    own = dict(state)
    for name, x in state.items():
        if name == "step":
            own[name] = torch.tensor(float(x), device="cpu")
        elif torch.is_tensor(x) and name != _FLOAT32:
            own[name] = x.detach().to_dense().to(torch.float32, copy=True)
    return own


def _summary(state: State) -> object:
    return [(k, checksum_of([x]) if torch.is_tensor(x) else x) for k, x in state.items()]


def read_tables(remote: Remote) -> dict[str, State]:
    states = {}
    for index, table in enumerate(remote.tables):
        rows = read_rows(remote.native, index, TRAINING)
        waiting = read_rows(remote.native, index, CANDIDATES)
        states[table.name] = {
            "step": rows.updates,
            "ids": signed(rows.ids),
            "ages": signed(rows.ages),
            "states": torch.from_numpy(rows.records),
            "candidates": signed(waiting.ids),
            "candidate_ages": signed(waiting.ages),
            "sightings": torch.from_numpy(waiting.records.view(np.int32)),
        }
    return states


def write_tables(remote: Remote, states: Mapping[str, State]) -> None:
    for table in remote.tables:
        state, parts = states[table.name], {}
        for contents, ids, records, ages in [
            (TRAINING, "ids", state["states"].to("cpu", torch.float32), "ages"),
            (CANDIDATES, "candidates", state["sightings"].to("cpu", torch.int32), "candidate_ages"),
        ]:
            values = records.contiguous().numpy().view(np.float32)
            parts[contents] = Rows(
                unsigned(state[ids]), values, unsigned(state[ages]), state["step"]
            )
        assert table._link
        table._link.load(parts)
