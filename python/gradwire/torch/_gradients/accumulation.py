"""Follows one optimizer's gradients through backward passes, merges and steps."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import skip_code

from gradwire.torch._gradients.parts import Part, Parts
from gradwire.torch._gradients.samples import Samples
from gradwire.torch._gradients.watch import Watch, gradient_of, unwatched

TOO_LATE = (
    "this gradient is only this trainer's part, and it is too late to merge it. Use .grad before "
    'optimizer.step(), or after the first step too, or pass update="trainers"'
)


class Stage(enum.Enum):
    # Whatever `.grad` holds may be used as it is.
    SETTLED = enum.auto()
    # It holds this trainer's part of the coming step.
    OWN = enum.auto()
    # It holds the merged gradient of the coming step.
    MERGED = enum.auto()
    # It holds this trainer's part of a step that the pservers have applied.
    SPENT = enum.auto()


class Gradients:
    """A script that uses `.grad` gets the merged gradient, which is made on its first use."""

    def __init__(
        self,
        parameters: Callable[[], list[torch.Tensor]],
        parts: Parts,
        *,
        trainers: int,
        merge: Callable[[], None],
        fetch_spent: Callable[[], None],
    ) -> None:
        """`trainers` is how many step together, and with one there is nothing to watch.

        `merge` and `fetch_spent` put the merged gradient in place, before and after its step.
        """
        self.parameters, self._shared = parameters, trainers > 1
        self._merge, self._fetch_spent = merge, fetch_spent
        self._parts, self.samples = parts, Samples(parts, trainers, self.scale)
        self.stage = Stage.SETTLED
        # After a merge: this trainer's share in it, and whether all had the same.
        self.share: float | None = None
        self.shares_were_equal = True
        # The lowest-numbered trainer that has used the merged gradient, unless all or none have.
        self.lone_reader: int | None = None
        self._watch = Watch(self._on_use, self._on_assignment)
        self._hooks: dict[torch.Tensor, Any] = {}
        self._frozen: list[torch.Tensor] = []
        # The backward pass that is under way, and the parts and parameters that it has reached.
        self._pass = -1
        self._reached_parts: list[Part] = []
        self._reached: dict[int, torch.Tensor] = {}
        # The gradients that are views of the script's own memory, with their versions.
        self._views: dict[torch.Tensor, int] = {}
        self.hook()

    def tensors(self) -> list[torch.Tensor]:
        return [x for x in map(gradient_of, self.parameters()) if x is not None]

    def scale(self, factor: float) -> None:
        with unwatched(), torch.no_grad():
            for gradient in self.tensors():
                gradient.mul_(factor) if factor else gradient.zero_()

    def hook(self) -> None:
        """Follows the optimizer's present parameters."""
        self._frozen = [p for p in self.parameters() if self._shared and p not in self._hooks]
        self._hook_thawed()

    def before_forward(self) -> None:
        self._hook_thawed()
        # Compiled code would be compiled anew for parameters of another class.
        self._watch.forget_missing()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def in_backward(self, part: Part | None = None) -> None:
        """A backward pass is under way, and has come to the forward pass of `part`."""
        if compiled_autograd.in_compiled_autograd_region:
            raise RuntimeError(
                "compiled autograd does not report the end of a backward pass, which several "
                "trainers need; turn torch._dynamo.config.compiled_autograd off, and keep "
                "torch.compile"
            )
        self._reached_parts += [part] if part else []
        if (backward_pass := torch._C._current_graph_task_id()) != self._pass:
            self._pass = backward_pass
            self._parts.backward(self.parameters)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def before_step(self) -> None:
        self._watch.forget_missing()
        with unwatched():
            edited = any(view._version != version for view, version in self._views.items())
        if edited and self.stage is Stage.OWN:
            raise RuntimeError(
                "the gradients were edited through memory that they are views of, before they had "
                "been merged; read any of them first, as in `parameter.grad.norm()`"
            )
        self.samples.settle()

    def unmark(self) -> None:
        self._watch.unmark(self.parameters())

    def clear(self) -> None:
        """The script has called the optimizer's `zero_grad`."""
        self._watch.forget_missing()
        self.samples.clear()
        self._views.clear()
        self.stage, self.share, self.lone_reader = Stage.SETTLED, None, None

    def end_step(self, *, can_fetch: bool) -> None:
        """`can_fetch` says whether `fetch_spent` will work for this step."""
        merged = self.stage is Stage.MERGED
        self.clear()
        self.samples.end_step()
        self._watch.forget_aliases()
        if self._shared and not merged:
            self.stage = Stage.SPENT
            if can_fetch:
                self._watch.watch_missing(self.parameters())
        self._hook_thawed()

    def release(self) -> None:
        self.unmark()
        self.stage, self._shared, self._frozen = Stage.SETTLED, False, []
        for hook in self._hooks.values():
            hook.remove()

    def _hook_thawed(self) -> None:
        """A frozen parameter takes no hook."""
        if thawed := [parameter for parameter in self._frozen if parameter.requires_grad]:
            self._hooks |= {p: p.register_post_accumulate_grad_hook(self._on_hook) for p in thawed}
            self._frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]

    def _on_hook(self, parameter: torch.Tensor) -> None:
        """It runs for each parameter with cold caches, so it leaves the work to `_end_pass`."""
        self._reached[id(parameter)] = parameter
        if torch._C._current_graph_task_id() != self._pass:
            self.in_backward()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end_pass(self) -> None:
        with unwatched():
            gradients = [x for x in map(gradient_of, self._reached.values()) if x is not None]
        if gradients:
            with unwatched():
                views = [*self._views, *(x for x in gradients if x._base is not None)]
                self._views = {view: view._version for view in views}
            were_marked = [self._watch.mark(gradient) for gradient in gradients]
            accumulates = any(were_marked) or self.stage is Stage.MERGED
            self.samples.add_pass(accumulates=accumulates, reached=self._reached_parts)
            self.stage = Stage.OWN
        # After `torch.autograd.grad`, the script may assign any gradient.
        self._watch.watch_missing(self.parameters(), stale=not gradients)
        self._reached, self._reached_parts = {}, []

    def _on_assignment(self) -> None:
        self.samples.add_pass(accumulates=self.stage is Stage.OWN)
        self.stage = Stage.OWN

    def _on_use(self, gradient: torch.Tensor | None) -> None:
        if not self._shared:
            return
        if gradient is not None and not any(_is_alias(gradient, x) for x in self.tensors()):
            raise RuntimeError(TOO_LATE)
        if self.stage is Stage.OWN:
            self._merge()
        elif self.stage is Stage.SPENT:
            self._watch.forget_missing()
            self._fetch_spent()
            self.unmark()
            self.stage = Stage.SETTLED


# A compiled function may call `backward`, and its hooks then run as they are.
skip_code(Gradients._on_hook.__code__)


def _is_alias(x: torch.Tensor, gradient: torch.Tensor) -> bool:
    if x.is_sparse or gradient.is_sparse:
        return bool(x.is_sparse and gradient.is_sparse)
    return bool(x.data_ptr() == gradient.data_ptr())
