"""Sends gradients during backward, and makes sure at the step that they still hold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradwire._connection import Connection
from gradwire.torch._mirror import Mirror, span, version_of
from gradwire.torch._staging import Checksum, Read, Staging


@dataclass
class _Source:
    """A parameter of the optimizer."""

    index: int
    mirror: Mirror
    hook: Any = None
    # How often backward has reached it in this step, and did in the last.
    passes: int = 0
    expected_passes: int = 1
    # Whether its gradient was sent during this step's backward, and then that gradient's checksum.
    sent: bool = False
    checksum: Checksum | None = None
    # The version of a gradient that has been held back in this step instead.
    version: tuple[int, int] | None = None
    edited: bool = False

    def set_checksum(self, checksum: Checksum) -> None:
        self.checksum = checksum

    def reset(self) -> None:
        self.passes, self.checksum, self.version = 0, None, None
        self.sent = self.edited = False


class Gradients:
    """With accumulation, a gradient leaves in the pass that was the last one in the step before.

    The gradient that came last in that step waits for this one: backward has nothing left to
    overlap with it, so it can do without its two checksums.
    """

    def __init__(
        self, connection: Connection, staging: Staging, mirrors: Sequence[Mirror], *, early: bool
    ) -> None:
        self._connection, self._staging, self._early = connection, staging, early
        self._sources = [_Source(i, m) for i, m in enumerate(mirrors) if m.group is not None]
        self._latest: _Source | None = None
        self._held_back: _Source | None = None
        self._watch()

    def push(self, scale: float = 1) -> None:
        """Sends what has not left yet or has changed since, by the end of `Staging.finish`."""
        for source in self._sources:
            gradient = source.mirror.tensor.grad
            if gradient is None:
                continue
            if not source.sent or scale != 1 or source.passes != source.expected_passes:
                self._send(source, gradient if scale == 1 else gradient * scale)
                source.edited = bool(source.version and source.version != version_of(gradient))
            elif gradient.is_sparse:
                self._send_edited(source)
            else:
                compare = functools.partial(self._compare, source)
                self._staging.read(Read(source.mirror, gradient, on_checksum=compare))

    def end_step(self) -> str | None:
        """Follows `Staging.finish`. Names a gradient that was edited after backward, if any."""
        edited = next((source.mirror.name for source in self._sources if source.edited), None)
        for source in self._sources:
            if source.mirror.tensor.grad is None:
                self._connection.native.withdraw(source.index)
            source.expected_passes = source.passes or source.expected_passes
            source.reset()
        self._held_back = self._latest
        if edited:
            self.send_late()
        self._watch()
        return edited

    def withdraw(self) -> None:
        """Follows `Staging.finish`, which may still send some."""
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
            source.sent = True
            push = functools.partial(self._push, source)
            self._staging.read_in_backward(Read(source.mirror, gradient, push, source.set_checksum))

    def _compare(self, source: _Source, checksum: Checksum) -> None:
        if checksum != source.checksum:
            self._send_edited(source)

    def _send_edited(self, source: _Source) -> None:
        source.edited = True
        self._send(source, source.mirror.tensor.grad)

    def _send(self, source: _Source, gradient: torch.Tensor) -> None:
        push = functools.partial(self._push, source)
        self._staging.read(Read(source.mirror, gradient.to_dense(), on_values=push))

    def _push(self, source: _Source, values: torch.Tensor) -> None:
        self._connection.push(source.index, span(values), values)
