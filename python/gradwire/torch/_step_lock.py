"""Keeps a model's updates apart from the calls that use it."""

import contextlib
import threading
from collections.abc import Iterator


class StepLock:
    """Many threads read at once, or one writes. A writer that waits holds up new readers.

    A thread that is reading may begin to read again, and then never waits.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: set[int] = set()
        self._has_writer = False

    def is_reading(self) -> bool:
        return threading.get_ident() in self._readers

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if self.is_reading():
            yield
            return
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._has_writer)
                self._readers.add(threading.get_ident())
            yield
        finally:
            with self._changed:
                self._readers.discard(threading.get_ident())
                self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Only one thread ever writes."""
        try:
            with self._changed:
                self._has_writer = True
                self._changed.wait_for(lambda: not self._readers)
            yield
        finally:
            with self._changed:
                self._has_writer = False
                self._changed.notify_all()
