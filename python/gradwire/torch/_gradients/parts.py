"""Tells how many samples a forward pass has had, and of which loader's batch."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gradwire.torch._gradients.graph import rows_in_graph
from gradwire.torch._loader import Batch, Cursor


@dataclass(frozen=True)
class Part:
    """What a forward pass has trained on."""

    # How many samples the model's output or input seems to have.
    rows: int
    batch: Batch | None = None

    @property
    def share(self) -> float:
        """This trainer's fraction of the global batch, or 0 if that is not known."""
        return self.batch.size / self.batch.total if self.batch else 0


class Parts:
    """A script may fetch batches ahead, so they are matched to forward passes by their sizes."""

    def __init__(self) -> None:
        self.current = Part(1)
        # Counts the changes of `current`, so that a backward pass is counted once.
        self.serial = 0
        # For each pass over a loader, with the latest last: the batches that no model has had.
        self._waiting: dict[Cursor, deque[Batch]] = {}
        self._latest: Batch | None = None
        self._has_seen_forward = False
        # How many batches have been fetched since the last backward pass.
        self._fetched = 0

    def fetch(self, batch: Batch) -> None:
        waiting = self._waiting.pop(batch.cursor, None) or deque(maxlen=256)
        self._waiting = {cursor: each for cursor, each in self._waiting.items() if cursor.is_open}
        self._waiting[batch.cursor], self._latest = waiting, batch
        waiting.append(batch)
        self._fetched += 1
        self._set(Part(batch.size, batch))

    def forward(self, shapes: Sequence[Sequence[int]]) -> None:
        """`shapes` are those of the model's output and input. Samples are usually their rows."""
        self._has_seen_forward = True
        rows = [shape[0] for shape in shapes]
        batch = self._take_waiting(rows)
        if batch is None and self.current.batch and self.current.batch.size in rows:
            batch = self.current.batch
        if batch is None and self._latest and self._latest.cursor.is_open:
            batch = self._latest
        if batch and any(batch.size in shape for shape in shapes):
            self._set(Part(batch.size, batch))
        else:
            self._set(Part(rows[0] if rows else batch.size if batch else 1, batch))

    def backward(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        """A pass is under way. If the script calls no module, only its graph shows the samples."""
        batch = self.current.batch
        # A script that has fetched many batches at once may be at any of them.
        is_of_batch = batch and (batch.cursor.is_open or self._fetched <= 1)
        self._fetched = 0
        if not self._has_seen_forward and not is_of_batch:
            self._set(Part(rows_in_graph(parameters())))

    def _take_waiting(self, rows: Sequence[int]) -> Batch | None:
        for waiting in reversed(self._waiting.values()):
            if any(batch.size in rows for batch in waiting):
                while (batch := waiting.popleft()).size not in rows:
                    pass
                return batch
        return None

    def _set(self, part: Part) -> None:
        self.current = part
        self.serial += 1
