"""Sends gradients to the pservers during backward, and checks at the step that they still hold."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradwire._connection import Connection
from gradwire.torch._gradients.watch import gradient_of, unwatched
from gradwire.torch._mirror import Mirror, span
from gradwire.torch._staging import Checksum, Read, Staging


@dataclass
class _Source:
    """A parameter of the optimizer."""

    index: int
    mirror: Mirror
    hook: Any = None
    # How often backward has reached it in this step, and did in the last.
    passes: int = 0
    expected_passes: int = 0
    # Whether its gradient was sent during this step's backward, and then that gradient's checksum.
    sent: bool = False
    checksum: Checksum | None = None

    def set_checksum(self, checksum: Checksum) -> None:
        self.checksum = checksum


class Pushes:
    """With accumulation, a gradient leaves in the pass that was the last one in the step before.

    The gradient that came last in that step waits for this one: backward has nothing left to
    overlap with it, so it can do without its two checksums.
    """

    def __init__(
        self,
        connection: Connection,
        staging: Staging,
        mirrors: Mapping[int, Mirror],
        *,
        early: bool,
    ) -> None:
        """`mirrors` are one optimizer's parameters, by their numbers in the job."""
        self._connection, self._staging, self._early = connection, staging, early
        self._sources = [_Source(index, mirror) for index, mirror in mirrors.items()]
        self._latest: _Source | None = None
        self._held_back: _Source | None = None
        self._watch()

    def push(self) -> None:
        """Sends what has not left yet or has changed since, by the end of `Staging.finish`."""
        for source in self._sources:
            gradient = gradient_of(source.mirror.tensor)
            if gradient is None:
                continue
            if not source.sent or source.passes != source.expected_passes or gradient.is_sparse:
                self._send(source)
            else:
                compare = functools.partial(self._compare, source)
                self._staging.read(Read(source.mirror, gradient, on_checksum=compare))

    def end_step(self) -> None:
        """Follows `Staging.finish`."""
        for source in self._sources:
            if gradient_of(source.mirror.tensor) is None:
                self._connection.native.withdraw(source.index)
            source.expected_passes = source.passes or source.expected_passes
            source.passes, source.sent = 0, False
        self._held_back = self._latest
        self._watch()

    def withdraw(self) -> None:
        """Follows `Staging.finish`, which may still send some."""
        for source in self._sources:
            if source.sent:
                self._connection.native.withdraw(source.index)
                source.sent = False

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
        self._latest = source
        if source is self._held_back or source.passes != source.expected_passes:
            return
        with unwatched():
            gradient = gradient_of(parameter)
            if gradient is not None and not gradient.is_sparse:
                source.sent = True
                push = functools.partial(self._push, source)
                read = Read(source.mirror, gradient, push, source.set_checksum)
                self._staging.read_in_backward(read)

    def _compare(self, source: _Source, checksum: Checksum) -> None:
        if checksum != source.checksum:
            # A script that has edited one gradient will do so again.
            self.send_late()
            self._send(source)

    def _send(self, source: _Source) -> None:
        push = functools.partial(self._push, source)
        self._staging.read(
            Read(source.mirror, source.mirror.tensor.grad.to_dense(), on_values=push)
        )

    def _push(self, source: _Source, values: torch.Tensor) -> None:
        self._connection.push(source.index, span(values), values)
