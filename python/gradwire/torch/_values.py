"""Keeps a model's parameters and buffers in step with the pservers, in both directions."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from gradwire._connection import Connection
from gradwire.torch._mirror import Mirror, span, version_of
from gradwire.torch._staging import Checksum, Read, Staging


@dataclass
class _Tracked:
    """A tensor, and how it was when it last agreed with its mirror."""

    index: int
    mirror: Mirror
    # Only a frozen parameter is judged by its version, since a frozen model may be too large to
    # read at every step.
    version: tuple[int, int] | None = None
    checksum: Checksum | None = None

    def set_checksum(self, checksum: Checksum) -> None:
        self.checksum = checksum


class Values:
    """Sends the script's edits to the pservers, and puts their new values in the model."""

    def __init__(
        self,
        connection: Connection,
        staging: Staging,
        mirrors: Sequence[Mirror],
        *,
        alone: bool,
        writes_weights: bool,
    ) -> None:
        """`writes_weights` says whether this trainer's edits of trained parameters count."""
        self._connection, self._staging = connection, staging
        self._alone, self._writes_weights = alone, writes_weights
        self._tracked = [_Tracked(index, mirror) for index, mirror in enumerate(mirrors)]
        # The tensors that agree with their mirrors anew, and whose checksums the next `land` takes.
        self._renewed = set(range(len(mirrors)))

    def land(self, changed: Collection[int]) -> None:
        """Brings these tensors up to their mirrors, without waiting for a device."""
        self._staging.write(self._tracked[index].mirror for index in changed)
        for index in sorted(self._renewed.union(changed)):
            tracked = self._tracked[index]
            x = tracked.mirror.tensor
            tracked.version = version_of(x) if tracked.mirror.is_frozen else None
            if tracked.version is None:
                self._staging.read(Read(tracked.mirror, x, on_checksum=tracked.set_checksum))
        self._renewed.clear()
        self._staging.flush()

    def send_edits(self, *, buffers: bool) -> None:
        """Sends what the script has changed since `land`, by the end of `Staging.finish`.

        Of the trainers that have edited a tensor, the lowest-numbered one counts.
        """
        for tracked in self._tracked:
            if tracked.mirror.group is None and not buffers:
                continue
            x = tracked.mirror.tensor
            if tracked.version is None:
                compare = functools.partial(self._compare, tracked)
                self._staging.read(Read(tracked.mirror, x, on_checksum=compare))
            elif tracked.version != version_of(x):
                self._send(tracked)

    def _compare(self, tracked: _Tracked, checksum: Checksum) -> None:
        if checksum != tracked.checksum:
            self._send(tracked)

    def _send(self, tracked: _Tracked) -> None:
        mirror, x = tracked.mirror, tracked.mirror.tensor
        if mirror.group is None and x.grad is not None and not self._alone:
            raise RuntimeError(
                f"something else trains {mirror.name}, so the trainers' gradients of it would "
                "not be merged; put it in a group of the wrapped optimizer"
            )
        send = self._push_buffer if mirror.group is None else self._write_weights
        self._staging.read(Read(mirror, x, on_values=functools.partial(send, tracked)))

    def _push_buffer(self, tracked: _Tracked, values: torch.Tensor) -> None:
        # The step's new values may land on the tensor while these are being sent.
        if tracked.mirror.tensor.is_cpu:
            values = values.clone()
        self._connection.push(tracked.index, span(values), values)

    def _write_weights(self, tracked: _Tracked, values: torch.Tensor) -> None:
        host = tracked.mirror.host
        if values.data_ptr() != host.data_ptr():
            self._staging.await_uploads()
            host.copy_(values)
        self._renewed.add(tracked.index)
        if self._writes_weights:
            self._connection.native.write_plane(tracked.index, 0, span(host), None)
