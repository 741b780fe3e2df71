"""The pservers' optimizer state, in the form of PyTorch's `state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradwire import _specs
from gradwire._rows import CANDIDATES, TRAINING, Rows, read_rows, write_rows
from gradwire.torch._embedding import signed, unsigned
from gradwire.torch._job import Job
from gradwire.torch._mirror import span
from gradwire.torch._rules import state_names

State = dict[str, Any]


def read_parameters(job: Job, rules: Sequence[_specs.Optimizer]) -> dict[torch.Tensor, State]:
    states = {}
    for index, mirror in enumerate(job.mirrors):
        if mirror.group is None:
            continue
        rule, updates = rules[mirror.group], 0
        state: State = {}
        for plane, name in enumerate(state_names(rule), 1):
            values = torch.empty_like(mirror.host)
            updates = job.connection.native.read_plane(index, plane, span(values))
            state[name] = mirror.unflatten(values)
        if not isinstance(rule, _specs.SGD):
            state = {"step": torch.tensor(float(updates), device="cpu"), **state}
        if updates or isinstance(rule, _specs.Adagrad):
            states[mirror.tensor] = state
    return states


def check_parameters(
    job: Job, rules: Sequence[_specs.Optimizer], states: Mapping[torch.Tensor, State]
) -> None:
    for mirror in job.mirrors:
        if mirror.group is None or not (state := states.get(mirror.tensor)):
            continue
        for name in state_names(rules[mirror.group]):
            if name not in state or (
                state[name] is not None and state[name].shape != mirror.tensor.shape
            ):
                raise ValueError(f"the state of {mirror.name} has no {name} of its shape")


def write_parameters(
    job: Job, rules: Sequence[_specs.Optimizer], states: Mapping[torch.Tensor, State]
) -> None:
    """A parameter that `states` lacks starts afresh."""
    for index, mirror in enumerate(job.mirrors):
        if mirror.group is None:
            continue
        state = states.get(mirror.tensor, {})
        for plane, name in enumerate(state_names(rules[mirror.group]), 1):
            given = state.get(name)
            values = mirror.host[:0] if given is None else mirror.to_host(given.to_dense())
            updates = int(state.get("step", given is not None))
            job.connection.native.write_plane(index, plane, span(values), updates)


def read_tables(job: Job) -> dict[str, State]:
    states = {}
    for index, table in enumerate(job.tables):
        rows = read_rows(job.connection.native, index, TRAINING)
        waiting = read_rows(job.connection.native, index, CANDIDATES)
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


def write_tables(job: Job, states: Mapping[str, State]) -> None:
    for index, table in enumerate(job.tables):
        state = states[table.name]
        for contents, ids, records, ages in [
            (TRAINING, "ids", state["states"].to("cpu", torch.float32), "ages"),
            (CANDIDATES, "candidates", state["sightings"].to("cpu", torch.int32), "candidate_ages"),
        ]:
            values = records.contiguous().numpy().view(np.float32)
            rows = Rows(unsigned(state[ids]), values, unsigned(state[ages]), state["step"])
            write_rows(job.connection.native, index, contents, rows)
