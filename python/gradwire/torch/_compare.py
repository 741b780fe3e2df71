"""A script's part in `gradwire compare`."""

import json
import math
import os
from pathlib import Path

import torch

from gradwire import _native
from gradwire.torch._job import Job
from gradwire.torch._mirror import span


class Comparison:
    """It does nothing unless the script runs under that command."""

    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, os.environ.get("GRADWIRE_COMPARE_DIR")
        self._steps = float(os.environ.get("GRADWIRE_COMPARE_STEPS", math.inf))
        self._lines: list[str] = []

    def record(self, step: int, loss: float | None) -> bool:
        """Returns whether that was the last step."""
        if self._folder is None:
            return False
        given = {} if loss is None else {"loss": loss if math.isfinite(loss) else None}
        self._lines.append(json.dumps({"event": "step", "step": step, **given}) + "\n")
        return step >= self._steps

    def write(self, steps: int) -> None:
        if self._folder is None or self._job.rank != 0:
            return
        # Trainer 0 may have sat some out.
        lines = [json.dumps({"event": "step", "step": step + 1}) + "\n" for step in range(steps)]
        Path(self._folder, "metrics.jsonl").write_text("".join(lines + self._lines))
        tensors = {
            mirror.name: mirror.tensor.detach().to("cpu", torch.float32).contiguous()
            for mirror in self._job.mirrors
            if mirror.tensor.is_floating_point()
        }
        tables = {table.name: table.export() for table in self._job.tables}
        _native.save(
            str(Path(self._folder, "model.safetensors")),
            {name: (x.shape, span(x)) for name, x in tensors.items()},
            {name: (rows.shape[1], span(ids), span(rows)) for name, (ids, rows) in tables.items()},
        )
