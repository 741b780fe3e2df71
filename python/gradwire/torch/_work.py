"""Calls that are under way, as `torch.distributed` wants them."""

import contextlib
import datetime
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as c10d

from gradwire._errors import CollectiveError
from gradwire._group import Handle


class Completer:
    """Runs jobs that wait for a call and complete its future, in order, on a thread of its own."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._spawn(self._serve)

    def _spawn(self, job: Callable[[], None]) -> None:
        thread = threading.Thread(target=job, name="gradwire", daemon=True)
        thread.start()
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job

    def submit(self, job: Callable[[], None]) -> None:
        # A future's callback may make a call and wait for it, as PowerSGD's does. That job must not
        # queue behind the callback itself.
        if threading.current_thread() in self._threads:
            self._spawn(job)
        else:
            self._jobs.put(job)

    def stop(self) -> None:
        self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(5)


class Work(c10d.Work):  # type: ignore[misc]
    def __init__(
        self,
        handles: list[Handle],
        outputs: list[torch.Tensor],
        completer: Completer,
        deadline: float,
    ) -> None:
        super().__init__()
        self._handles, self._outputs = handles, outputs
        self._completer, self._deadline = completer, deadline
        self._error: CollectiveError | None = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        for handle in self._handles:
            if timeout:
                handle.wait(timeout.total_seconds())
            else:
                self._wait_or_give_up(handle)
        return True

    def _wait_or_give_up(self, handle: Handle) -> None:
        # Each PyTorch group has connections of its own, so none can see a deadlock between two.
        if self._error is not None:
            raise self._error
        with contextlib.suppress(TimeoutError):
            handle.wait(self._deadline)
            return
        handle._work.cancel()
        try:
            handle.wait()
        except CollectiveError as error:
            self._error = CollectiveError(f"timed out after {self._deadline:g} s: {error}")
            raise self._error from None

    def is_completed(self) -> bool:
        return all(handle.is_completed() for handle in self._handles)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        # Only an exception in a `then` makes a future that C++ sees as failed.
        started = torch.futures.Future()
        future = started.then(lambda _: self.result())
        self._completer.submit(lambda: started.set_result(None))
        return future
