"""Copies between the host and a GPU that do not block. All streams and events are in this file."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch


def pinned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Host memory that a device can copy from and to while the host goes on.

    PyTorch keeps such memory for reuse, and hands it out again only after its copies have ended.
    """
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


@dataclass
class _Download:
    done: Any
    # PyTorch would reuse a freed source without regard to the side stream that still reads it.
    source: torch.Tensor
    host: torch.Tensor
    on_arrival: Callable[[torch.Tensor], None]


class Device:
    """The copies under way for one device. Only `wait` and `await_uploads` block."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._side_stream = self._module.Stream(device)
        self._downloads: deque[_Download] = deque()
        self._uploads: list[Any] = []

    @property
    def is_downloading(self) -> bool:
        return bool(self._downloads)

    def current_stream(self) -> Any:
        return self._module.current_stream(self._device)

    def use_stream(self, stream: Any) -> AbstractContextManager[None]:
        """A `stream` of None leaves the current one."""
        context: AbstractContextManager[None] = self._module.stream(stream)
        return context

    def download(self, source: torch.Tensor, on_arrival: Callable[[torch.Tensor], None]) -> None:
        """Copies `source`, once the current stream has computed it, beside that stream's next work.

        `source` must stay as it is until `poll` or `wait` has given the copy to `on_arrival`.
        Copies arrive in the order in which they were begun.
        """
        host = pinned(source.shape, source.dtype)
        self._side_stream.wait_stream(self.current_stream())
        with self.use_stream(self._side_stream):
            host.copy_(source, non_blocking=True)
        done = self._side_stream.record_event()
        self._downloads.append(_Download(done, source, host, on_arrival))

    def poll(self) -> None:
        """Delivers the downloads that have ended."""
        while self._downloads and self._downloads[0].done.query():
            download = self._downloads.popleft()
            download.on_arrival(download.host)

    def wait(self, share: float) -> None:
        """Blocks once, until this share of the bytes on their way has come, and delivers them."""
        ends = list(itertools.accumulate(download.host.nbytes for download in self._downloads))
        self._downloads[bisect.bisect_left(ends, share * ends[-1])].done.synchronize()
        self.poll()

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """`host` must stay as it is until `await_uploads` has returned.

        The copy is on the current stream, since the next kernels there need it anyway.
        """
        copy = host.to(self._device, non_blocking=True)
        self._uploads.append(self.current_stream().record_event())
        return copy

    def await_uploads(self) -> None:
        while self._uploads:
            if not (done := self._uploads.pop()).query():
                done.synchronize()
