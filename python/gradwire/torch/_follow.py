"""Keeps a serving process's model at the newest checkpoint of a job."""

import atexit
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwire import _native
from gradwire.torch._followed_rows import FollowedRows
from gradwire.torch._handle import Handle
from gradwire.torch._mirror import check_plain, slots_of
from gradwire.torch._step_lock import StepLock
from gradwire.torch._table import tables_of

_POLL_SECONDS = 0.02
_log = logging.getLogger("gradwire")


class Follower:
    """What `follow` returns. As a context manager it closes itself."""

    def __init__(self, model: torch.nn.Module, checkpoint_dir: str | os.PathLike[str]) -> None:
        self._model, self._folder = model, os.path.join(os.getcwd(), checkpoint_dir)
        self._tables = tables_of(model)
        if any(table._link for table in self._tables):
            raise ValueError("this model is being trained; follow with a copy of it")
        if any(isinstance(module.forward, _PinnedForward) for module in model.modules()):
            raise ValueError("this model already follows a job; close that follower first")
        self._closed = False
        self._first_use = threading.Lock()
        self._start()
        self._forwards = {
            module: _PinnedForward(self, module.forward, vars(module).get("forward"))
            for module in model.modules()
        }
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        atexit.register(self.close)

    @property
    def step(self) -> int | None:
        """The step that the model is at, or None before the first checkpoint."""
        self._follow_after_fork()
        return self._step

    def wait(self, step: int = 0, timeout: float | None = None) -> bool:
        """Waits until the model is at this step or a later one, and returns whether it is."""
        self._follow_after_fork()
        if self._lock.is_reading():
            raise RuntimeError("no update can come while this thread has the model pinned")

        def is_there() -> bool:
            return self._step is not None and self._step >= step

        with self._updated:
            self._updated.wait_for(lambda: is_there() or self._closed or self._misfit, timeout)
            if self._misfit and not is_there():
                raise ValueError(self._misfit)
            return is_there()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[int]:
        """Holds the model at its present step, which it yields. Updates wait meanwhile."""
        self._follow_after_fork()
        with self._lock.reading():
            if self._step is None:
                raise RuntimeError(
                    self._misfit or f"{self._folder} has no checkpoint yet; call wait() first"
                )
            yield self._step

    def close(self) -> None:
        """Stops following. The model stays at its step."""
        if self._lock.is_reading():
            raise RuntimeError("a follower cannot close while this thread has the model pinned")
        with self._first_use:
            self._closed = True
        if self._pid == os.getpid():
            with self._updated:
                self._updated.notify_all()
            self._thread.join()
        while self._forwards:
            module, forward = self._forwards.popitem()
            del vars(module)["forward"]
            if forward.own is not None:
                vars(module)["forward"] = forward.own
        atexit.unregister(self.close)

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._job = _native.FollowedJob(os.fsencode(self._folder))
        self._lock, self._updated = StepLock(), threading.Condition()
        self._step: int | None = None
        # Why the newest checkpoint does not fit the model, if it does not.
        self._misfit = ""
        self._catch_up()
        self._thread = threading.Thread(target=self._run, name="gradwire.follow", daemon=True)
        self._thread.start()
        self._pid = os.getpid()

    def _follow_after_fork(self) -> None:
        """A forked child has no thread, and its copy may be half way through an update."""
        if self._pid != os.getpid():
            with self._first_use:
                if self._pid != os.getpid() and not self._closed:
                    self._start()

    def _run(self) -> None:
        last_error = ""
        while not self._closed:
            try:
                if self._catch_up():
                    last_error = ""
            except Exception as error:
                if str(error) != last_error:
                    _log.warning("the model is not updated: %s", error)
                last_error = str(error)
                if isinstance(error, ValueError):
                    self._misfit = last_error
            with self._updated:
                self._updated.notify_all()
                self._updated.wait_for(lambda: self._closed, _POLL_SECONDS)

    def _catch_up(self) -> bool:
        try:
            step = self._job.next()
        finally:
            for line in self._job.take_damage():
                _log.warning("%s", line.decode(errors="replace"))
        if step is None:
            return False
        try:
            self._apply(step)
        except BaseException:
            self._job.forget()
            raise
        return True

    def _apply(self, step: int) -> None:
        where = f"the checkpoint of step {step} in {self._folder}"
        copies, tables = _match_tensors(self._model, self._job, where), self._job.tables()
        for table in self._tables:
            if table.name not in tables or tables[table.name][1] != table.dim:
                raise ValueError(f"{where} has no table {table.name!r} of the width {table.dim}")
        gpus = {x.device for x, _ in copies if x.is_cuda}
        with self._lock.writing(), torch.inference_mode():
            try:
                self._job.apply()
                for table in self._tables:
                    table._followed = FollowedRows(self._job, self._lock, *tables[table.name])
                # A call that has returned may still be running on another stream.
                for gpu in gpus:
                    torch.cuda.synchronize(gpu)
                for x, values in copies:
                    x.copy_(values)
            except BaseException:
                # The model is of no one step.
                self._step = None
                raise
            self._step, self._misfit = step, ""


def _match_tensors(
    model: torch.nn.Module, job: _native.FollowedJob, where: str
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of the model's tensors, with its values in the checkpoint. A tied one has many names."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, holder, key in slots_of(model):
        if (x := holder[key]) is not None and not isinstance(x, Handle):
            check_plain(name, x)
            if x.numel() > 0:
                names.setdefault(x, []).append(name)
    saved, copies = job.tensors(), []
    for x, own in names.items():
        shape, dtype, data = next((saved[name] for name in own if name in saved), (None, "", None))
        if shape != list(x.shape):
            raise ValueError(f"{where} has no tensor {own[0]} of the shape {list(x.shape)}")
        values = torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)
        # An expanded axis is written once.
        once = tuple(slice(0, 1 if stride == 0 else None) for stride in x.stride())
        copies.append((x.detach()[once], values[once]))
    return copies


class _PinnedForward:
    """Stands in for a module's `forward`. A copy of the module gets the plain one."""

    def __init__(self, follower: Follower, forward: Callable[..., Any], own: object) -> None:
        """`own` is the module's attribute of that name, if it has had one beside its class's."""
        self._follower, self.__wrapped__, self.own = follower, forward, own

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._follower._lock.is_reading():
            return self.__wrapped__(*arguments, **keywords)
        with self._follower.pinned():
            return self.__wrapped__(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


def follow(model: torch.nn.Module, checkpoint_dir: str | os.PathLike[str]) -> Follower:
    """Loads a job's newest checkpoint into `model`, and then each later one in the background.

    Each call of the model or of a submodule sees one whole step. It raises an error until the
    folder has a checkpoint. The model is put in evaluation mode.
    """
    follower = Follower(model, checkpoint_dir)
    model.eval()
    return follower
