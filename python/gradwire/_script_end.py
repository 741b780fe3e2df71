"""Calls a function when the script ends, with the exception that has made it fail, if any."""

import atexit
import contextlib
import dis
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from gradwire import _system_exit

Callback = Callable[[BaseException | None], None]

# These modules end the children that they fork with `os._exit`, and tell no exit handler why.
_FORKING_MODULES = ("multiprocessing.popen_fork", "multiprocessing.forkserver")

# Functions to call before a process ends here by `os._exit`, which runs no destructors.
destructors: list[Callable[[], None]] = []

# Each callback, with the threads whose failure it hears of.
_callbacks: dict[Callback, weakref.WeakSet[threading.Thread]] = {}
# The exceptions that have ended such threads.
_thread_errors: list[BaseException] = []


def is_failure(error: BaseException | None) -> bool:
    """Whether a program that ends with `error` has failed. `sys.exit(0)` is no failure."""
    if isinstance(error, SystemExit):
        return not (error.code is None or (isinstance(error.code, int) and error.code == 0))
    return error is not None


def register(callback: Callback) -> None:
    """Calls `callback` once: when the process ends, or as soon as this thread fails.

    It is not called after the script's own `os._exit` or a fatal signal. If it raises, or the
    thread has failed, the process's exit status is not 0.
    """
    _callbacks[callback] = weakref.WeakSet()
    _watch_process()
    include_this_thread(callback)


def include_this_thread(callback: Callback) -> None:
    """If `callback` is registered, a failure of this thread calls it too."""
    thread = threading.current_thread()
    if thread is not threading.main_thread() and callback in _callbacks:
        _callbacks[callback].add(thread)
        _watch_threads()


def unregister(callback: Callback) -> None:
    _callbacks.pop(callback, None)


@functools.cache
def _watch_process() -> None:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [frame for frame, _ in traceback.walk_stack(innermost)]
    hidden_error = _watch_torch_spawn(stack)
    if any(_module_of(frame) in _FORKING_MODULES for frame in stack):
        plain_exit = os._exit

        def end_then_exit(status: int) -> NoReturn:
            if _module_of(sys._getframe(1)) in _FORKING_MODULES:
                _end(hidden_error() or SystemExit(status))
                _destroy()
            plain_exit(status)

        os._exit = end_then_exit
    else:
        _system_exit.watch()
        process = os.getpid()

        @atexit.register
        def end() -> None:
            if os.getpid() == process:
                _end(_uncaught_exception() or hidden_error() or _system_exit.uncaught())


def _uncaught_exception() -> BaseException | None:
    # At an interactive prompt, an exception ends nothing.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")


def _watch_torch_spawn(stack: list[FrameType]) -> Callable[[], BaseException | None]:
    """`torch.multiprocessing.spawn` can swallow a trainer's KeyboardInterrupt and exit with 0.

    Returns a function that gives that exception afterwards, if there was one.
    """
    for frame in stack:
        if _module_of(frame) == "torch.multiprocessing.spawn" and frame.f_code.co_name == "_wrap":
            break
    else:
        return lambda: None
    line_of_call = frame.f_lineno

    def swallowed() -> BaseException | None:
        returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return KeyboardInterrupt() if returned and frame.f_lineno != line_of_call else None

    return swallowed


@functools.cache
def _watch_threads() -> None:
    earlier_hook = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        try:
            earlier_hook(failure)
        finally:
            error = failure.exc_value
            for callback, threads in list(_callbacks.items()):
                if failure.thread in threads and error is not None and is_failure(error):
                    _thread_errors.append(error)
                    unregister(callback)
                    callback(error)

    threading.excepthook = hook


def _end(error: BaseException | None) -> None:
    # Python would exit with 0 after a thread's exception, and after a callback's.
    unreported = _thread_errors[0] if _thread_errors and not is_failure(error) else None
    while _callbacks:
        try:
            _callbacks.popitem()[0](unreported or error)
        except BaseException as raised:
            unreported = raised
            if not isinstance(raised, SystemExit):
                traceback.print_exc()
    if unreported is not None:
        _destroy()
        code = unreported.code if isinstance(unreported, SystemExit) else 1
        os._exit(code if isinstance(code, int) else 1)


def _destroy() -> None:
    for destructor in destructors:
        destructor()
    with contextlib.suppress(Exception):
        sys.stdout.flush()


def _forget_the_parents() -> None:
    _callbacks.clear()
    _thread_errors.clear()
    _watch_process.cache_clear()


os.register_at_fork(after_in_child=_forget_the_parents)
