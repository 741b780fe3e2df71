"""Passes on what a script does between its steps: its batches, and its forward passes."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from gradwire import _native
from gradwire.torch import _loader
from gradwire.torch._checksums import checksum_of
from gradwire.torch._ddp import silence_wrapper
from gradwire.torch._dropout import Dropout
from gradwire.torch._forward import ForwardCalls, first_shape, tensors_in
from gradwire.torch._gradients.parts import Part, Parts
from gradwire.torch._iterations import Iterations
from gradwire.torch._resume.script_state import ScriptState
from gradwire.torch._update import Update


class Observer:
    def __init__(
        self,
        description: _native.Description,
        updates: Sequence[Update],
        script: ScriptState,
        iterations: Iterations,
        dropout: Dropout,
        after_epochs: Callable[[], None],
    ) -> None:
        """`updates` grows with the job."""
        self.after_epochs = after_epochs
        self._has_peers, self._is_sync = description.world_size > 1, description.sync
        self._updates, self._script = updates, script
        self._iterations, self._dropout = iterations, dropout
        self.parts, self.calls = Parts(), ForwardCalls(self, breaks_graphs=self._has_peers)
        _loader.consumers.add(self)

    def release(self) -> None:
        self.calls.release()
        _loader.consumers.discard(self)

    def known_samples(self) -> float | None:
        """What the present forward pass will weigh in its step, if the script has said so yet."""
        given = (update.gradients.samples.given for update in self._updates)
        batch = self.parts.current.batch
        of_loader = batch.size if batch and batch.cursor.is_open else None
        return next((samples for samples in given if samples is not None), of_loader)

    def resume_point(self, loader: _loader.DataLoader) -> _loader.Cursor | None:
        return self._script.resume_point(loader)

    def on_batch(self, batch: _loader.Batch) -> None:
        self._script.on_batch(batch)
        if self._is_sync:
            self._iterations.on_batch(batch)
        self.parts.fetch(batch)
        self._follow_part()

    def before_forward(
        self, module: torch.nn.Module, inputs: object
    ) -> contextlib.AbstractContextManager[None]:
        if self._has_peers:
            silence_wrapper(module)
        if not _is_in_backward():
            for update in self._updates:
                update.gradients.before_forward()
            if module.training or torch.is_grad_enabled():
                data = _checksum_of_inputs(inputs) if self._script.wants_data else None
                self._script.before_forward(data, trains=module.training)
        return self._dropout.own_numbers() if module.training else contextlib.nullcontext()

    def after_forward(self, inputs: object, output: object) -> None:
        if not (self._has_peers and self._is_sync) or _is_in_backward():
            return
        outputs = tensors_in(output)
        if nodes := [x.grad_fn for x in outputs if x.grad_fn]:
            self.parts.forward(first_shape(outputs) + first_shape(tensors_in(inputs)))
            self._follow_part()
            nodes[0].register_prehook(functools.partial(self._in_backward, self.parts.current))

    def _follow_part(self) -> None:
        for update in self._updates:
            update.gradients.samples.follow_part()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_backward(self, part: Part, _: object) -> None:
        for update in self._updates:
            update.gradients.in_backward(part)


def _is_in_backward() -> bool:
    """Activation checkpointing calls a model again from there."""
    return bool(torch._C._current_graph_task_id() != -1)


def _checksum_of_inputs(inputs: object) -> int | None:
    plain = [x for x in tensors_in(inputs) if type(x) is torch.Tensor and not x.is_nested]
    plain = [x for x in plain if not torch._C._functorch.is_functorch_wrapped_tensor(x)]
    return checksum_of(plain) if plain else None
