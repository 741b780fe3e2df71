"""The rows of a table that `follow` keeps fresh."""

from dataclasses import dataclass

import numpy as np
import torch

from gradwire import _native
from gradwire.torch._ids import signed
from gradwire.torch._mirror import span
from gradwire.torch._step_lock import StepLock


@dataclass
class FollowedRows:
    job: _native.FollowedJob
    lock: StepLock
    index: int
    width: int

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of ids from `as_ids`."""
        rows = torch.empty(len(ids), self.width, dtype=torch.float32, device="cpu")
        with self.lock.reading():
            self.job.read(self.index, span(ids), span(rows))
        return rows

    def export(self) -> tuple[torch.Tensor, torch.Tensor]:
        with self.lock.reading():
            ids = signed(np.sort(np.frombuffer(self.job.ids(self.index), np.uint64)))
            return ids, self.read(ids)
