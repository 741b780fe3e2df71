"""Sends gradients during backward, and makes sure at the step that they still hold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradwire._connection import Connection
from gradwire.torch._mirror import Mirror, span, version_of


@dataclass
class _Source:
    """A parameter of the optimizer."""

    index: int
    mirror: Mirror
    hook: Any = None
    # How often backward has reached it in this step, and did in the last.
    passes: int = 0
    expected_passes: int = 1
    # Of what has been sent in this step.
    checksum: int | None = None
    # Of what has been held back in this step instead.
    version: tuple[int, int] | None = None

    def reset(self) -> None:
        self.passes, self.checksum, self.version = 0, None, None


class Gradients:
    """With accumulation, a gradient leaves in the pass that was the last one in the step before.

    The gradient that came last in that step waits for this one: backward has nothing left to
    overlap with it, so it can do without its two checksums.
    """

    def __init__(self, connection: Connection, mirrors: Sequence[Mirror], *, early: bool) -> None:
        self._connection, self._early = connection, early
        self._sources = [_Source(i, m) for i, m in enumerate(mirrors) if m.group is not None]
        self._latest: _Source | None = None
        self._held_back: _Source | None = None
        self._watch()

    def push(self, scale: float = 1) -> str | None:
        """Sends what has not left yet. Returns the name of one that was edited after backward."""
        edited = None
        for source in self._sources:
            gradient, sent = source.mirror.tensor.grad, source.checksum
            if gradient is None:
                self._connection.native.withdraw(source.index)
            elif sent is None or scale != 1 or source.passes != source.expected_passes:
                self._send(source, gradient if scale == 1 else gradient * scale)
                if source.version is not None and source.version != version_of(gradient):
                    edited = edited or source.mirror.name
            elif gradient.is_sparse or source.mirror.checksum(gradient) != sent:
                self._send(source, gradient)
                edited = edited or source.mirror.name
            source.expected_passes = source.passes or source.expected_passes
            source.reset()
        self._held_back = self._latest
        if edited or scale != 1:
            self.send_late()
        self._watch()
        return edited

    def withdraw(self) -> None:
        for source in self._sources:
            self._connection.native.withdraw(source.index)
            source.reset()

    def send_late(self) -> None:
        """From now on, gradients leave at the step."""
        self._early = False
        for source in self._sources:
            if source.hook is not None:
                source.hook.remove()

    def _watch(self) -> None:
        """A frozen parameter takes no hook until it is thawed."""
        for source in self._sources:
            if self._early and source.hook is None and source.mirror.tensor.requires_grad:
                hook = functools.partial(self._on_gradient, source)
                source.hook = source.mirror.tensor.register_post_accumulate_grad_hook(hook)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, source: _Source, parameter: torch.Tensor) -> None:
        source.passes += 1
        gradient = parameter.grad
        self._latest = source
        if gradient is None or gradient.is_sparse:
            return
        if source is self._held_back:
            source.version = version_of(gradient)
        elif source.passes == source.expected_passes:
            source.checksum = source.mirror.checksum(gradient)
            self._send(source, gradient)

    def _send(self, source: _Source, gradient: torch.Tensor) -> None:
        flat = source.mirror.to_host(gradient.to_dense())
        self._connection.push(source.index, span(flat), flat)
