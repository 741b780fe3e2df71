"""The life of a native client: from joining a job, through forks, to the program's end."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from gradwire import _native, _script_end, _world
from gradwire._errors import JobError
from gradwire._sockets import let_go, new_sockets, open_sockets

# Holds the id of a process whose job has checkpoints, so that its children can tell.
_SAVER = "GRADWIRE_SAVING_PROCESS"
# A scheduler signals every process, and the launcher passes the signal on as well. So one that
# follows the first within this time is a copy of it.
_SIGNAL_COPY_SECONDS = 1
# The signals that bring a checkpoint, unless the program has another handler than this.
_USUAL_HANDLERS: dict[int, signal.Handlers | Callable[[int, FrameType | None], object]] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


def saves_checkpoints(parent: int) -> bool:
    """Tells a child process whether its parent's job has checkpoints, or will have them."""
    return os.environ.get(_SAVER) == str(parent) or bool(os.environ.get("GRADWIRE_CHECKPOINT_DIR"))


class Connection:
    """It lives until it is ended, which the program's end does at the latest."""

    def __init__(self, job: _native.Description, hyperparameters: str, memory: object) -> None:
        """`memory` holds the tensors that the job describes."""
        if folder := os.fsdecode(job.checkpoint_dir):
            if os.path.abspath(folder) in _folders:
                raise RuntimeError(
                    f"another optimizer of this program has its checkpoints in {folder}"
                )
            _folders.add(os.path.abspath(folder))
            os.environ[_SAVER] = str(os.getpid())
        # A restarted trainer would wait in its own process group for others that are waiting here.
        if _world.is_initialized() and (together := os.environ.get("GRADWIRE_TOGETHER_FILE")):
            Path(together).touch()
        before = open_sockets()
        self._native = _native.Client(job, hyperparameters)
        self._sockets = new_sockets(before, job.endpoints)
        self._memory, self._process, self._hyperparameters = memory, os.getpid(), hyperparameters
        self._in_flight: list[object] = []
        self.before_finish: Callable[[], None] = lambda: None
        self.ended = self._interrupted = False
        _open.add(self)
        if self._native.saves:
            self._stop_on_signals()
        # One that nothing else waits for may simply be collected.
        if job.endpoints or folder or "GRADWIRE_COMPARE_DIR" in os.environ:
            _script_end.register(self._end_with_the_program)

    @property
    def native(self) -> _native.Client:
        if self._process != os.getpid():
            raise JobError("a connection to the pservers cannot be used in a forked process")
        return self._native

    def push(self, tensor: int, values: tuple[int, int], owner: object) -> None:
        self._in_flight.append(owner)
        self.native.push(tensor, values)

    def set_hyperparameters(self, text: str) -> None:
        if text != self._hyperparameters:
            self.native.set_hyperparameters(text)
            self._hyperparameters = text

    def wait(self, weight: float, loss: float = 0, **round: Any) -> None:
        _script_end.include_this_thread(self._end_with_the_program)
        self.native.wait(weight, loss, **round)
        self._in_flight.clear()

    def stop_if_asked(self) -> None:
        """Ends the job with a checkpoint, and the program, once the trainers have agreed to."""
        if self.native.stopping and not self.ended:
            self.end(None)
            message = f"stopped on request, with a checkpoint of step {self._native.steps}"
            raise KeyboardInterrupt(message) if self._interrupted else SystemExit(message)

    def end(self, error: BaseException | None) -> None:
        """Finishes the job, or fails it because of `error`."""
        if self.ended or self._process != os.getpid():
            return
        if not _script_end.is_failure(error):
            error = None
        try:
            if error is None:
                self.before_finish()
                self._native.finish()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.ended = True
            _script_end.unregister(self._end_with_the_program)
            if error is not None:
                self._native.abort(f"{type(error).__name__}: {error}")

    def _stop_on_signals(self) -> None:
        times: list[float] = []

        def ask(number: int, _: object) -> None:
            times.append(time.monotonic())
            insists = times[-1] - times[0] > _SIGNAL_COPY_SECONDS
            if insists or self.ended or self._process != os.getpid():
                signal.signal(number, _USUAL_HANDLERS[number])
                os.kill(os.getpid(), number)
                return
            self._interrupted |= number == signal.SIGINT
            self._native.ask_to_stop()

        if threading.current_thread() is threading.main_thread():
            for number, usual in _USUAL_HANDLERS.items():
                if signal.getsignal(number) == usual:
                    signal.signal(number, ask)

    def _end_with_the_program(self, error: BaseException | None) -> None:
        if not self._native.failed:
            self.end(error)

    def __del__(self) -> None:
        # First, since its thread may still be reading the memory.
        self.__dict__.pop("_native", None)


_open: weakref.WeakSet[Connection] = weakref.WeakSet()
_folders: set[str] = set()


def _abandon_all() -> None:
    for connection in _open:
        connection._native.abandon()
        let_go(connection._sockets)


def _destroy_all() -> None:
    # An abort is sent in the background, and only the native client's destructor waits for it.
    for connection in list(_open):
        connection.__del__()


os.register_at_fork(after_in_child=_abandon_all)
_script_end.destructors.append(_destroy_all)
