"""The optimizer whose state and arithmetic are on the pservers."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch

from gradwire import _specs
from gradwire._options import describe
from gradwire.torch import _state
from gradwire.torch._compare import Comparison
from gradwire.torch._job import Job
from gradwire.torch._rules import check_kind, rule_of

_jobs: weakref.WeakSet[Job] = weakref.WeakSet()


def _refuse_step(*_: object) -> None:
    raise RuntimeError("this optimizer has been wrapped; call the DistributedOptimizer's step")


class _RemoteState(defaultdict[torch.Tensor, dict[str, Any]]):
    """Stands empty, and notes that a script has tried to reset the state."""

    cleared = False

    def clear(self) -> None:
        self.cleared = True


class DistributedOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Joins the job that the launcher's variables describe, or with none trains in this process.

    It returns when all trainers have joined, with trainer 0's values in `model`. `clip_norm` clips
    the merged gradient.

    `options` are the job options that scripts have, such as `mode`, `seed` or `table_memory`. One
    that is missing or None is the launcher's. With a `compression`, the model holds rounded weights
    until `close`.
    """

    # GradScaler then leaves it to `step` to skip, which one trainer cannot do alone.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        *,
        clip_norm: float | None = None,
        batch_norm: str = "global",
        **options: object,
    ) -> None:
        check_kind(optimizer)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if batch_norm not in ("global", "local"):
            raise ValueError(f"batch_norm must be global or local, not {batch_norm!r}")
        if not 0 <= (clip_norm or 0) < math.inf:
            raise ValueError(f"clip_norm must be finite and not negative, not {clip_norm}")
        description = describe(options, torch.get_num_threads())
        if description.endpoints and _jobs:
            raise RuntimeError("a job has one DistributedOptimizer; use parameter groups")
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._inner = optimizer
        self.param_groups: list[dict[str, Any]] = optimizer.param_groups
        for name, hooks in vars(optimizer).items():
            if name.startswith("_optimizer_") and name.endswith("_hooks"):
                getattr(self, name).update(hooks)
        self.clip_norm = clip_norm
        self.loss: float | None = None
        """The last step's loss over all trainers, if `step` was given theirs."""

        rules, shared = self._rules(), batch_norm == "global"
        self._job = Job(description, model, self.param_groups, rules, global_batch_norm=shared)
        self.rank: int = self._job.rank
        self.world_size: int = self._job.world_size
        self._comparison = Comparison(self._job)
        self._job.connection.before_finish = self._finish
        if description.endpoints:
            _jobs.add(self._job)
        has_state = any(state.get("step", 1) for state in optimizer.state.values())
        if self.rank == 0 and self._job.initial and has_state:
            _state.write_parameters(self._job, rules, optimizer.state)
        optimizer.state.clear()
        optimizer.register_step_pre_hook(_refuse_step)
        optimizer.state_dict, optimizer.load_state_dict = self.state_dict, self.load_state_dict
        self.state = optimizer.state = _RemoteState(dict)
        self._sizes = [len(group["params"]) for group in self.param_groups]

    @property
    def step_count(self) -> int:
        """How many steps the job has made, or in `async` and `ssp` this trainer."""
        return self._job.connection.native.steps

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        samples: float = 1,
        loss: torch.Tensor | float | None = None,
    ) -> Any:
        """Returns with the new values in place. A trainer weighs as much as its `samples`."""
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        loss = result if loss is None else loss
        self._follow_changes()
        scale, weight = None, float(samples)
        if hasattr(self, "found_inf"):
            factor = getattr(self, "grad_scale", None)
            scale = 1 if factor is None else 1 / float(factor)
            weight = 0 if self.found_inf else weight
        own = loss if isinstance(loss, torch.Tensor) else float(loss or 0)
        mean = self._job.step(self._rules(), self.clip_norm, weight=weight, loss=own, scale=scale)
        self.loss = None if loss is None and weight > 0 else mean
        # A scheduler of the wrapped optimizer looks for this.
        self._inner._opt_called = True
        if self._comparison.record(self.step_count, self.loss if loss is not None else None):
            self.close()
            raise SystemExit(0)
        return result

    def register_state(self, **things: Any) -> None:
        """Keeps these in the job's checkpoints, and restores them now if it resumes from one.

        Each has `state_dict` and `load_state_dict`, or is a `torch.Generator`.
        """
        self._job.script.register(things)

    def join(self) -> int:
        """Waits until every trainer has called this or finished, and keeps the model up to date.

        Returns how many steps the others have made meanwhile in `sync` mode.
        """
        before = self.step_count
        self._job.sit_out(finished=False)
        return self.step_count - before

    def close(self) -> None:
        """Returns when every trainer has finished. The program's end does the same."""
        self._job.connection.end(None)

    def __enter__(self) -> "DistributedOptimizer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._job.connection.end(error)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for table in self._job.tables:
            table.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):
            raise NotImplementedError(
                "Gradwire does not implement add_param_group; give the optimizer all its groups "
                "at the start, and thaw their parameters with requires_grad_() later"
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Fetches what the wrapped optimizer's would hold, and the tables' state under "tables"."""
        self.state.update(_state.read_parameters(self._job, self._rules()))
        try:
            whole: dict[str, Any] = super().state_dict()
        finally:
            dict.clear(self.state)
        if self._job.tables:
            whole["tables"] = _state.read_tables(self._job)
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call it on every trainer. The state that trainer 0 gives goes to the pservers."""
        tables, names = state_dict.get("tables", {}), sorted(t.name for t in self._job.tables)
        if sorted(tables) != names:
            raise ValueError(f"the state has the tables {sorted(tables)}, but the model {names}")
        groups, stand_in = self.param_groups, self.state
        # PyTorch would round the state to the parameters' type.
        super().load_state_dict({**state_dict, "state": {}})
        states = {
            parameter: state_dict["state"].get(key, {})
            for group, saved in zip(groups, state_dict["param_groups"], strict=True)
            for parameter, key in zip(group["params"], saved["params"], strict=True)
        }
        loaded, self.param_groups, self.state = self.param_groups, groups, stand_in
        kind = type(self._inner)
        try:
            rules = [rule_of(kind, group) for group in loaded]
        except KeyError as error:
            raise ValueError(f"the state is not {kind.__name__}'s: it has no {error}") from None
        _state.check_parameters(self._job, rules, states)
        for group, new in zip(groups, loaded, strict=True):
            group.update(new)
        if self.rank == 0:
            _state.write_parameters(self._job, rules, states)
            _state.write_tables(self._job, tables)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled; use its state_dict()")

    def _follow_changes(self) -> None:
        if self._sizes != [len(group["params"]) for group in self.param_groups]:
            raise NotImplementedError("the parameters of a wrapped optimizer cannot change")
        if getattr(self.state, "cleared", True):
            self.state = self._inner.state = _RemoteState(dict)
            if self.rank == 0:
                _state.write_parameters(self._job, self._rules(), {})

    def _rules(self) -> list[_specs.Optimizer]:
        return [rule_of(type(self._inner), group) for group in self.param_groups]

    def _finish(self) -> None:
        self._job.sit_out(finished=True)
        self._comparison.write(self.step_count)
        self._job.release()
