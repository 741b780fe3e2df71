"""One of a job's optimizers, which runs on the pservers or on every trainer."""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from gradwire.torch import _state
from gradwire.torch._gradients.accumulation import TOO_LATE, Gradients
from gradwire.torch._gradients.pushes import Pushes
from gradwire.torch._gradients.watch import gradient_of
from gradwire.torch._local_state import load_keeping_groups, move_state, parameters_of
from gradwire.torch._mirror import span
from gradwire.torch._placement import Placement
from gradwire.torch._remote import Remote
from gradwire.torch._rules import rule_of
from gradwire.torch._state import RemoteState, State


class Update:
    """The first optimizer also steps the job's tables, which stay on the pservers in any case."""

    def __init__(
        self,
        index: int,
        optimizer: torch.optim.Optimizer,
        remote: Remote,
        placement: Placement,
        new_gradients: Callable[["Update"], Gradients],
    ) -> None:
        """`index` counts the job's optimizers."""
        self.index, self.optimizer, self._remote = index, optimizer, remote
        self.name, self.placement = type(optimizer).__name__, placement
        self.tables = remote.tables if index == 0 else []
        self._handles = {table.handle for table in self.tables}
        self.steps = 0
        # A later optimizer has taken over its parameters.
        self.is_retired = False
        # Whether the script has shown that it wants the norm, or `.grad`, after a step.
        self.reads_norm = self.reads_after_step = False
        # The job's step whose merged gradient the pservers have kept.
        self.kept_step: int | None = None
        self.pushes: Pushes | None = None
        self._state: RemoteState | None = None
        self._place = remote.adopt(optimizer) if placement.starts_on_pservers and index > 0 else 0
        self._is_running = self._has_announced = False
        self.follow_groups()
        if placement.starts_on_pservers:
            early = index == 0 and remote.steps_travel
            mirrors = remote.mirrors_among(self.dense)
            self.pushes = Pushes(remote.connection, remote.staging, mirrors, early=early)
            self._state = optimizer.state = RemoteState(remote, optimizer)
        self.gradients = new_gradients(self)
        if hasattr(optimizer, "_optimizer_step_pre_hooks"):
            optimizer.register_step_pre_hook(self._refuse_direct_step)

    @property
    def on_pservers(self) -> bool:
        return self._state is not None

    def parameters(self) -> list[torch.Tensor]:
        """The dense ones, and then the tables' handles."""
        return [*self.dense, *(table.handle for table in self.tables)]

    def unmirrored(self) -> list[torch.Tensor]:
        """The parameters that the pservers do not have."""
        return [p for p in self.dense if not self._remote.mirrors_among([p])]

    def release(self) -> None:
        self.gradients.release()
        if self.pushes:
            self.pushes.send_late()

    def retire(self) -> None:
        self.move_to_trainers(None)
        self.release()
        self.is_retired = True

    def follow_groups(self) -> None:
        """Takes the optimizer's present parameters as its own."""
        self._sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        self.dense = [p for p in parameters_of(self.optimizer) if p not in self._handles]

    def has_other_groups(self) -> bool:
        return self._sizes != [len(group["params"]) for group in self.optimizer.param_groups]

    def has_state_edits(self) -> bool:
        """Whether `send_changes` would write to the optimizer's state on the pservers."""
        state = self._state
        return state is not None and (self.optimizer.state is not state or state.is_edited())

    def send_changes(self) -> None:
        """Gives the pservers the groups' settings, and what the script has done to the state."""
        groups = self.optimizer.param_groups
        for_tables = self._remote.table_groups if self.tables else []
        for group in range(len(groups)) if self.on_pservers else for_tables:
            rule = rule_of(type(self.optimizer), groups[group])
            self._remote.set_rule(self._place, group, rule)
        if self._state is not None:
            if self.optimizer.state is not self._state:
                self._state.replace(self.optimizer.state)
                self.optimizer.state = self._state
            self._state.send_edits()

    def move_to_trainers(self, reason: str | None) -> None:
        """Every trainer takes the state, and runs the optimizer itself from now on."""
        if self._state is not None and self.pushes:
            self.optimizer.state = defaultdict(dict, self.optimizer.state)
            move_state(self.optimizer)
            self.pushes.send_late()
        self._state = self.pushes = None
        self._remote.values.leave_to_trainers(self._remote.mirrors_among(self.dense))
        if reason:
            self._has_announced = False
            self.announce(f"on the trainers, on the merged gradient, since {reason}")

    def announce(self, where: str) -> None:
        if self._remote.rank == 0 and self._remote.steps_travel and not self._has_announced:
            print(f"gradwire: {self.name} runs {where}", file=sys.stderr, flush=True)
        self._has_announced = True

    def run(self, closure: Callable[[], Any] | None) -> Any:
        """Makes the optimizer's own step. A table's handle takes no part in it."""
        groups = [g for g in self.optimizer.param_groups if self._handles.intersection(g["params"])]
        whole = [group["params"] for group in groups]
        self._is_running = True
        try:
            for group in groups:
                group["params"] = [p for p in group["params"] if p not in self._handles]
            return self.optimizer.step(closure) if closure else self.optimizer.step()
        finally:
            self._is_running = False
            for group, parameters in zip(groups, whole, strict=True):
                group["params"] = parameters

    def fetch_spent(self) -> None:
        """Puts the merged gradient of the last step in `.grad`, if the pservers have kept it."""
        self.reads_after_step = True
        if self.kept_step != self._remote.native.steps:
            raise RuntimeError(TOO_LATE)
        for index, mirror in self._remote.mirrors_among(self.dense).items():
            parameter, merged = mirror.tensor, torch.empty_like(mirror.host)
            own = gradient_of(parameter)
            if not self._remote.native.read_gradient(index, span(merged)):
                if own is not None and own.to_dense().nan_to_num().any():
                    raise RuntimeError(TOO_LATE)
            elif own is None or own.is_sparse:
                parameter.grad = mirror.unflatten(merged).to(parameter)
            else:
                own.detach().copy_(mirror.unflatten(merged))

    def state_dict(self) -> State:
        whole: State = type(self.optimizer).state_dict(self.optimizer)
        if self.tables:
            whole["tables"] = _state.read_tables(self._remote)
        return whole

    def load_state_dict(self, whole: State) -> None:
        tables, names = whole.get("tables", {}), sorted(table.name for table in self.tables)
        if sorted(tables) != names:
            raise ValueError(f"the state has the tables {sorted(tables)}, but the model {names}")
        dense = {key: x for key, x in whole.items() if key != "tables"}
        if self._state is None:
            load_keeping_groups(self.optimizer, dense)
        else:
            self._state.load(dense)
        if self.tables:
            _state.write_tables(self._remote, tables)

    def _refuse_direct_step(self, *_: object) -> None:
        if not self._is_running:
            raise RuntimeError(
                "this optimizer has been wrapped; call the DistributedOptimizer's step"
            )
