"""Reads and writes a model's tensors: on the CPU at once, and on a GPU bucket by bucket."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradwire.torch._buckets import Bucket, row_checksums
from gradwire.torch._device import Device
from gradwire.torch._mirror import Mirror

# A number on the CPU, and bytes on a device.
Checksum = int | bytes

# `finish` waits for a device's downloads in so many parts. The gradients of one part are on the
# network while the device computes the next.
_PARTS = 5


class Read(NamedTuple):
    """A request for the values of a tensor that has the mirror's shape, its checksum, or both."""

    mirror: Mirror
    tensor: torch.Tensor
    # Gets the values in the mirror's form. On the CPU they may be the tensor's own memory.
    on_values: Callable[[torch.Tensor], None] | None = None
    on_checksum: Callable[[Checksum], None] | None = None


class _Kind(NamedTuple):
    """What the reads of one bucket have in common."""

    device: torch.device
    # None stands for the stream that is current when the bucket is packed.
    stream: Any
    values: bool
    checksum: bool


@dataclass
class _Batch:
    """The reads of one bucket."""

    bucket: Bucket = field(default_factory=Bucket)
    reads: list[Read] = field(default_factory=list)


class Staging:
    """A read of a tensor on a device joins a bucket, and its callbacks run in a later call.

    The tensor is read when that bucket is full, or at the next `flush`. What was flushed earlier is
    delivered earlier. A callback may ask for further reads.
    """

    def __init__(self, mirrors: Sequence[Mirror]) -> None:
        """Moves the mirrors of tensors that are on a device into pinned memory."""
        self._devices: dict[torch.device, Device] = {}
        # Backward has a thread for each device. The lock guards the open batches.
        self._lock = threading.Lock()
        self._open: dict[_Kind, _Batch] = {}
        self._backward_pass = -1
        # A frozen model outside the optimizer may be large, and seldom moves.
        moving = [m for m in mirrors if m.group is not None or not m.is_frozen]
        for bucket in _fill([m for m in moving if not m.tensor.is_cpu], Bucket.has_room_for):
            bucket.pin()

    def read(self, read: Read) -> None:
        if not read.tensor.is_cpu:
            self._add(read, None)
            return
        if read.on_checksum:
            read.on_checksum(read.mirror.checksum(read.tensor))
        if read.on_values:
            read.on_values(read.mirror.to_host(read.tensor))

    def read_in_backward(self, read: Read) -> None:
        """As `read`, for a gradient's hook. It delivers what has arrived, and never blocks."""
        if read.tensor.is_cpu:
            self.read(read)
            return
        # A hook's stream is the one that computes its gradient, and a model may use several.
        device = self._device(read.tensor.device)
        self._add(read, device.current_stream())
        if (backward_pass := torch._C._current_graph_task_id()) not in (-1, self._backward_pass):
            self._backward_pass = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(self.flush)
        device.poll()

    def read_number(self, x: torch.Tensor | float, on_value: Callable[[float], None]) -> None:
        if isinstance(x, torch.Tensor) and not x.is_cpu:
            self._device(x.device).download(x.detach().view(()), lambda y: on_value(y.item()))
        else:
            on_value(x.item() if isinstance(x, torch.Tensor) else x)

    def flush(self) -> None:
        """Queues the open reads on their devices, so that later edits do not reach them."""
        with self._lock:
            for kind in list(self._open):
                self._launch(kind)

    def finish(self) -> None:
        """Returns when all reads have been delivered, and no device reads a mirror any more."""
        self.flush()
        parts = _PARTS
        while busy := [device for device in self._devices.values() if device.is_downloading]:
            for device in busy:
                device.wait(1 / parts)
            parts = max(1, parts - 1)
            self.flush()
        self.await_uploads()

    def write(self, mirrors: Iterable[Mirror]) -> None:
        """Brings the tensors up to their mirrors, which must then stay until `await_uploads`."""
        on_devices = []
        for mirror in mirrors:
            if mirror.tensor.is_cpu:
                mirror.land()
            else:
                on_devices.append(mirror)
        for bucket in _fill(on_devices, Bucket.is_followed_by):
            bucket.unpack(self._device(bucket.mirrors[0].tensor.device).upload(bucket.host()))

    def await_uploads(self) -> None:
        for device in self._devices.values():
            device.await_uploads()

    def _device(self, device: torch.device) -> Device:
        if device not in self._devices:
            self._devices[device] = Device(device)
        return self._devices[device]

    def _add(self, read: Read, stream: Any) -> None:
        kind = _Kind(read.tensor.device, stream, bool(read.on_values), bool(read.on_checksum))
        with self._lock:
            if kind in self._open and not self._open[kind].bucket.has_room_for(read.mirror):
                self._launch(kind)
            batch = self._open.get(kind) or self._open.setdefault(kind, _Batch())
            batch.bucket.add(read.mirror)
            batch.reads.append(read)
            if batch.bucket.is_full:
                self._launch(kind)

    def _launch(self, kind: _Kind) -> None:
        batch, device = self._open.pop(kind), self._device(kind.device)
        bucket = batch.bucket
        # The callbacks alone are kept, so that the tensors can be freed.
        on_values = [read.on_values for read in batch.reads if read.on_values]
        on_checksums = [read.on_checksum for read in batch.reads if read.on_checksum]
        with device.use_stream(kind.stream):
            array = bucket.pack([read.tensor for read in batch.reads])
            if kind.values:
                device.download(array, lambda host: _deliver(on_values, bucket.split(host)))
            if kind.checksum:
                sums = row_checksums(array)
                device.download(sums, lambda x: _deliver(on_checksums, bucket.split_checksums(x)))


def _deliver(callbacks: Sequence[Callable[[Any], None]], results: Sequence[Any]) -> None:
    for callback, result in zip(callbacks, results, strict=True):
        callback(result)


def _fill(mirrors: Iterable[Mirror], takes: Callable[[Bucket, Mirror], bool]) -> list[Bucket]:
    """Puts each mirror in its device's latest bucket if that `takes` it, or else in a new one."""
    buckets: list[Bucket] = []
    latest: dict[torch.device, Bucket] = {}
    for mirror in mirrors:
        device = mirror.tensor.device
        if device not in latest or not takes(latest[device], mirror):
            latest[device] = Bucket()
            buckets.append(latest[device])
        latest[device].add(mirror)
    return buckets
