"""Keeps a model's updates apart from the calls that use it."""

import collections
import contextlib
import threading
from collections.abc import Iterator

_FIRST_PATIENCE_SECONDS = 0.05


class StepLock:
    """Many threads read at once, or one writes. A writer that waits holds up new readers.

    A thread that is reading may begin to read again, as its coroutines do, and then never waits.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # How many reads each thread has open.
        self._readers: collections.Counter[int] = collections.Counter()
        self._has_writer = False

    def is_reading(self) -> bool:
        return threading.get_ident() in self._readers

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._has_writer or thread in self._readers)
            self._readers[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers[thread] -= 1
                if not self._readers[thread]:
                    del self._readers[thread]
                    self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Only one thread ever writes."""
        try:
            with self._changed:
                self._await_no_readers()
            yield
        finally:
            with self._changed:
                self._has_writer = False
                self._changed.notify_all()

    def _await_no_readers(self) -> None:
        """A reader may be waiting for a new one on another thread, so the writer takes turns with
        new readers. Its turns double, until one outlasts the longest read."""
        patience, self._has_writer = _FIRST_PATIENCE_SECONDS, True
        while not self._changed.wait_for(lambda: not self._readers, patience):
            self._has_writer = not self._has_writer
            patience *= 2 if self._has_writer else 1
            self._changed.notify_all()
        self._has_writer = True
