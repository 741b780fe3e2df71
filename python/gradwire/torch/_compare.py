"""A script's part in `gradwire compare`."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from gradwire import _native
from gradwire.torch._mirror import span
from gradwire.torch._table import Table


class Comparison:
    """It does nothing unless the script runs under that command."""

    def __init__(self) -> None:
        self.folder = os.environ.get("GRADWIRE_COMPARE_DIR")
        self._steps = float(os.environ.get("GRADWIRE_COMPARE_STEPS", math.inf))
        self._lines: list[str] = []

    def record(self, step: int, loss: float | None) -> bool:
        """Returns whether that was the last step."""
        if self.folder is None:
            return False
        given = {} if loss is None else {"loss": loss if math.isfinite(loss) else None}
        self._lines.append(json.dumps({"event": "step", "step": step, **given}) + "\n")
        return step >= self._steps

    def write(self, steps: int, named: Mapping[str, torch.Tensor], of_job: Sequence[Table]) -> None:
        """Trainer 0 calls this at the job's end."""
        if self.folder is None:
            return
        # Trainer 0 may have sat some out.
        lines = [json.dumps({"event": "step", "step": step + 1}) + "\n" for step in range(steps)]
        Path(self.folder, "metrics.jsonl").write_text("".join(lines + self._lines))
        tensors = {
            name: x.detach().to("cpu", torch.float32).contiguous()
            for name, x in named.items()
            if x.is_floating_point()
        }
        tables = {table.name: table.export() for table in of_job}
        _native.save(
            str(Path(self.folder, "model.safetensors")),
            {name: (x.shape, span(x)) for name, x in tensors.items()},
            {name: (rows.shape[1], span(ids), span(rows)) for name, (ids, rows) in tables.items()},
        )
