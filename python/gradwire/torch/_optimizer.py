"""The wrapper that makes a PyTorch optimizer part of a job."""

import math
from collections import OrderedDict
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch

from gradwire._options import describe
from gradwire.torch._job import Job, job_to_join
from gradwire.torch._placement import CHOICES, place
from gradwire.torch._step import Step


def _of_the_wrapped(name: str) -> Any:
    return property(
        lambda self: getattr(self._inner, name), lambda self, x: setattr(self._inner, name, x)
    )


def _check_model(model: object, trainers: int) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        if trainers > 1 and getattr(module, "max_norm", None) and hasattr(module, "sparse"):
            raise ValueError(f"Gradwire does not implement the max_norm of {name or 'a module'}")


class DistributedOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Joins the job that the launcher's variables describe, or with none trains in this process.

    It returns when all trainers have joined, with trainer 0's values in `model`. `clip_norm` clips
    the merged gradient at every step. `update` says where the optimizer runs: "pservers",
    "trainers", or "auto", which is on the pservers if they can and the script leaves `.grad` alone.

    `options` are the job options that scripts have, such as `mode`, `seed` or `table_memory`. One
    that is missing or None is the launcher's. With fp16 or bf16 as `compression`, and in mode geo,
    the model has its final weights only after `close`.
    """

    # GradScaler then leaves it to `step` to skip, so that a skipped step is counted.
    _step_supports_amp_scaling = True

    param_groups = _of_the_wrapped("param_groups")
    state = _of_the_wrapped("state")
    defaults = _of_the_wrapped("defaults")

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        *,
        clip_norm: float | None = None,
        batch_norm: str = "global",
        update: str = "auto",
        **options: object,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
        if isinstance(optimizer, DistributedOptimizer):
            raise TypeError("this optimizer is a DistributedOptimizer already")
        if batch_norm not in ("global", "local"):
            raise ValueError(f"batch_norm must be global or local, not {batch_norm!r}")
        if update not in CHOICES:
            raise ValueError(f"update must be one of {', '.join(CHOICES)}, not {update!r}")
        if not 0 <= (clip_norm or 0) < math.inf:
            raise ValueError(f"clip_norm must be finite and not negative, not {clip_norm}")
        description = describe(options, torch.get_num_threads())
        _check_model(model, description.world_size)
        if job := job_to_join(description, model, optimizer):
            if other := [k for k, x in options.items() if x not in (None, job.options.get(k))]:
                raise ValueError(f"the job has begun; give {other[0]}= to its first optimizer")
            placement = job.place_later(model, optimizer, update)
        else:
            placement = place(optimizer, update, description, is_first=True)
            job = Job(description, options, model, optimizer, placement)

        self._inner, self._job = optimizer, job
        # Hooks run around this `step`, wherever the wrapped optimizer's runs.
        for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            setattr(self, name, getattr(optimizer, name, OrderedDict()))
            setattr(optimizer, name, OrderedDict())
        self._patch_step_function()
        self._update = job.add(
            model, optimizer, placement, global_batch_norm=batch_norm == "global"
        )
        optimizer.state_dict, optimizer.load_state_dict = self.state_dict, self.load_state_dict
        self.rank: int = description.rank
        self.world_size: int = description.world_size
        self.clip_norm = clip_norm
        self.loss: float | None = None
        """The last step's loss over all trainers, if `step` was given theirs."""
        self._max_norm: float | None = None
        self._last_step: Step | None = None

    def __getattr__(self, name: str) -> Any:
        """Some optimizers have further methods, such as `train` and `eval`."""
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    @property
    def step_count(self) -> int:
        """This optimizer's steps in the job so far, or in `async` and `ssp` this trainer's."""
        self._job.script.loop_check.on_step_count()
        return self._steps

    @property
    def update(self) -> str:
        """Where the optimizer runs at present: "pservers" or "trainers"."""
        return "pservers" if self._update.on_pservers else "trainers"

    @property
    def samples(self) -> float | None:
        """What `step(samples=)` will be given, for a script that reads `.grad` before."""
        return self._update.gradients.samples.given

    @samples.setter
    def samples(self, samples: float | None) -> None:
        self._update.gradients.samples.given = samples

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's merged gradient, before `clip_norm` and `clip_grad_norm_`."""
        self._update.reads_norm = True
        if self._last_step and self._last_step.norm is None:
            raise RuntimeError(
                "the last step has not measured its gradient; read grad_norm after the first step "
                "too, or call optimizer.clip_grad_norm_(math.inf) before the step"
            )
        return self._last_step.norm if self._last_step else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip_grad_norm_(self, max_norm: float) -> None:
        """Has the coming step clip the merged gradient, which keeps the update on the pservers."""
        if not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, not {max_norm}")
        self._max_norm = min(float(max_norm), self._max_norm or math.inf)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        samples: float | None = None,
        loss: torch.Tensor | float | None = None,
    ) -> Any:
        """Returns with the new values in place. A trainer weighs as much as its `samples`."""
        job, update = self._job, self._update
        if samples is not None:
            self.samples = samples
        if update.is_retired:
            raise RuntimeError(
                f"a later optimizer has taken over parameters of this {update.name}; optimizers "
                "that take turns must each have their own"
            )
        if update.has_other_groups():
            raise RuntimeError("use the DistributedOptimizer's add_param_group to add parameters")
        job.script.before_step()
        step = Step(job, update, self._clip_bound)
        if (overflowed := vars(self).get("found_inf")) is not None:
            step.unscale(vars(self).get("grad_scale"), bool(overflowed))
        step.run(closure, loss, is_first=self._last_step is None)
        self._last_step, self._max_norm, self.loss = step, None, step.mean_loss
        # A scheduler of the wrapped optimizer looks for this.
        self._inner._opt_called = True
        if update.index == 0 and job.comparison.record(self._steps, step.given_loss):
            job.remote.connection.end(None)
            raise SystemExit(0)
        return step.result

    def register_state(self, **things: Any) -> None:
        """Keeps these in the job's checkpoints, and restores them now if it resumes from one.

        Each has `state_dict` and `load_state_dict`, or is a dict or a `torch.Generator`.
        """
        self._job.script.register(things)

    def join(self) -> int:
        """Waits until every trainer has called this or finished, and keeps the model up to date.

        Returns how many steps the others have made meanwhile in `sync` and `geo`. In `geo` it also
        merges all trainers' models. In the other modes it waits only until each has finished or
        made as many steps as this one.
        """
        before = self._steps
        self._job.join()
        return self._steps - before

    def close(self) -> None:
        """Returns when every trainer has finished. The program's end does the same."""
        self._job.close(self._update, None)

    def __enter__(self) -> "DistributedOptimizer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._job.close(self._update, error)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._update.gradients.clear()
        self._max_norm = None
        for table in self._update.tables:
            table._clear_gradient()
        self._inner.zero_grad() if set_to_none else self._inner.zero_grad(set_to_none=False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Call it on every trainer."""
        self._job.add_group(self._update, param_group)

    def state_dict(self) -> dict[str, Any]:
        """What the wrapped optimizer's would hold, and the tables' state under "tables"."""
        return self._update.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call it on every trainer. The state that trainer 0 gives counts, or in geo its own."""
        self._update.load_state_dict(state_dict)
        # Trainers that step together send it at their next round. The others never meet.
        if not self._job.meetings.shared:
            self._update.send_changes()
        self._job.script.own_checkpoint.has_optimizer_state = True

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled; use its state_dict()")

    @property
    def _steps(self) -> int:
        return self._update.steps if self._job.is_sync else self._job.remote.native.steps

    def _clip_bound(self) -> float | None:
        """A closure may call `clip_grad_norm_`, so the step asks for this when it needs it."""
        return min(filter(None, [self.clip_norm, self._max_norm]), default=None)
