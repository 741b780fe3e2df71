"""Keeps a model's parameters and buffers in step with the pservers, in both directions."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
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
    # A frozen parameter is judged by its version, since a frozen model may be too large to read at
    # every step. That ends once a thorough look has shown an edit through `.data`.
    version: tuple[int, int] | None = None
    trusts_version: bool = True
    checksum: Checksum | None = None
    # The trainers' own optimizer updates it, and the pservers get it only for checkpoints.
    on_trainers: bool = False
    # The coming checkpoint has it as `capture` found it, so later edits must not reach that.
    is_captured: bool = False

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
        writes_weights: bool,
    ) -> None:
        """`writes_weights` says whether this trainer's edits of trained parameters count."""
        self._connection, self._staging = connection, staging
        self._writes_weights = writes_weights
        self._tracked = [_Tracked(index, mirror) for index, mirror in enumerate(mirrors)]
        # The tensors that agree with their mirrors anew, and whose checksums the next `land` takes.
        self._renewed = set(range(len(mirrors)))

    def land(self, changed: Collection[int]) -> None:
        """Brings these tensors up to their mirrors, without waiting for a device."""
        if not changed and not self._renewed:
            return
        changed = [index for index in changed if not self._tracked[index].on_trainers]
        self._staging.write(self._tracked[index].mirror for index in changed)
        for index in sorted(self._renewed.union(changed)):
            tracked = self._tracked[index]
            x = tracked.mirror.tensor
            by_version = tracked.trusts_version and tracked.mirror.is_frozen
            tracked.version = version_of(x) if by_version else None
            self._staging.read(Read(tracked.mirror, x, on_checksum=tracked.set_checksum))
        self._renewed.clear()
        self._staging.flush()

    def leave_to_trainers(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._tracked[index].on_trainers = True

    def send_edits(self, *, buffers: bool, thorough: bool = False) -> None:
        """Sends what the script has changed since `land`, by the end of `Staging.finish`.

        Of the trainers that have edited a tensor, the lowest-numbered one counts.
        """
        for tracked in self._tracked:
            is_buffer = tracked.mirror.group is None
            if tracked.on_trainers or (not buffers and (is_buffer or tracked.is_captured)):
                continue
            send = functools.partial(self._send, self._push_buffer if is_buffer else self._write)
            if tracked.version is None:
                self._if_edited(tracked, send)
            elif tracked.version != version_of(tracked.mirror.tensor):
                send(tracked)
            elif thorough:
                self._if_edited(tracked, send)

    def capture(self, *, buffers: bool) -> list[Mirror]:
        """Returns the edited ones of the tensors that are not being trained.

        Without `buffers` it looks only at parameters.
        """
        edited: list[_Tracked] = []
        for tracked in self._tracked:
            mirror = tracked.mirror
            rests = mirror.is_frozen or (mirror.group is None and not tracked.on_trainers)
            tracked.is_captured = rests
            if rests and (buffers or isinstance(mirror.tensor, torch.nn.Parameter)):
                self._if_edited(tracked, edited.append)
        self._staging.finish()
        return [tracked.mirror for tracked in edited]

    def write_for_checkpoint(self, *, everything: bool) -> None:
        """Gives the pservers what the trainers' optimizers have made, or at the end all edits."""
        for tracked in self._tracked:
            if everything if tracked.is_captured else tracked.on_trainers:
                self._if_edited(tracked, functools.partial(self._send, self._write))
        self._staging.finish()

    def forget_capture(self) -> None:
        for tracked in self._tracked:
            tracked.is_captured = False

    def restore_float32(self, index: int, values: torch.Tensor) -> None:
        """Replaces the float32 copy of a 16-bit parameter."""
        tracked = self._tracked[index]
        self._staging.finish()
        tracked.mirror.host.copy_(values)
        self._renewed.discard(index)
        tracked.version = tracked.checksum = None

    def _if_edited(self, tracked: _Tracked, then: Callable[[_Tracked], None]) -> None:
        def compare(checksum: Checksum) -> None:
            if checksum != tracked.checksum:
                if tracked.version == version_of(tracked.mirror.tensor):
                    tracked.version, tracked.trusts_version = None, False
                then(tracked)

        self._staging.read(Read(tracked.mirror, tracked.mirror.tensor, on_checksum=compare))

    def _send(self, send: Callable[[_Tracked, torch.Tensor], None], tracked: _Tracked) -> None:
        mirror = tracked.mirror
        self._staging.read(Read(mirror, mirror.tensor, on_values=functools.partial(send, tracked)))

    def _push_buffer(self, tracked: _Tracked, values: torch.Tensor) -> None:
        # The step's new values may land on the tensor while these are being sent.
        if tracked.mirror.tensor.is_cpu:
            values = values.clone()
        self._connection.push(tracked.index, span(values), values)

    def _write(self, tracked: _Tracked, values: torch.Tensor) -> None:
        host, dtype = tracked.mirror.host, tracked.mirror.tensor.dtype
        if values.data_ptr() != host.data_ptr():
            self._staging.await_uploads()
            if tracked.mirror.group is not None and dtype != torch.float32:
                # An element that the script has left alone keeps its float32 value.
                values = host.where(host.to(dtype) == values, values)
            host.copy_(values)
        self._renewed.add(tracked.index)
        if self._writes_weights:
            self._connection.native.write_plane(tracked.index, 0, span(host), None)
