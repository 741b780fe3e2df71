"""How much a trainer's gradients weigh in a step."""

import enum
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradwire.torch._loader import Batch


@dataclass(frozen=True)
class Part:
    """What a forward pass has trained on."""

    # Its number of samples. Without a `batch` that is a guess from the model's output.
    size: int
    batch: Batch | None = None

    @property
    def share(self) -> float:
        """Its fraction of the global batch, or 0 if that is not known."""
        return self.size / self.batch.total if self.batch else 0


class Parts:
    """Tells which of the loaders' batches a forward pass has, though a script may fetch ahead."""

    def __init__(self) -> None:
        self.current = Part(1)
        # Counts the changes of `current`, so that a part is counted once in a step.
        self.serial = 0
        self._waiting: deque[Batch] = deque(maxlen=256)
        self._latest: Batch | None = None

    def fetch(self, batch: Batch) -> None:
        self._waiting.append(batch)
        self._latest = batch
        self._set(Part(batch.size, batch))

    def forward(self, rows: Sequence[int]) -> None:
        """`rows` are the first axes of the output and of the input, where they have one."""
        for place, batch in enumerate(self._waiting):
            if batch.size in rows:
                for _ in range(place + 1):
                    self._waiting.popleft()
                return self._set(Part(batch.size, batch))
        if self.current.batch and self.current.size in rows:
            return self._set(self.current)
        if self._latest and self._latest.cursor.is_open:
            return self._set(Part(self._latest.size, self._latest))
        return self._set(Part(rows[0] if rows else 1))

    def _set(self, part: Part) -> None:
        self.current = part
        self.serial += 1


class Basis(str, enum.Enum):
    """Where a trainer's weight comes from."""

    GIVEN = "given"
    LOADER = "loader"
    # Batches of several sizes have been accumulated. The gradients are scaled, and weigh the same.
    SCALED = "scaled"
    # Nothing has told it, so it is 1, and the trainers' parts must be equal.
    DEFAULT = "default"


class Samples:
    """The parts that one optimizer's gradients hold.

    A part's loss is a mean over its own samples, so its gradient counts by the part's share of the
    batch. If the share changes while gradients accumulate, those so far are converted to the new
    share.
    """

    def __init__(self, parts: Parts, trainers: int, scale: Callable[[float], None]) -> None:
        """`trainers` is how many step together, and `scale` multiplies the gradients."""
        self._parts, self._trainers, self._scale = parts, trainers, scale
        self._given: float | None = None
        self._was_given = False
        self._held: list[Part] = []
        self._serial = -1
        # The share by which the gradients count as they are now, or 0 if that does not matter.
        self._unit = 0.0

    @property
    def given(self) -> float | None:
        """The weight that the script has given for this step."""
        return self._given

    @given.setter
    def given(self, samples: float | None) -> None:
        if samples is not None and not 0 <= samples < math.inf:
            raise ValueError(f"samples must be finite and not negative, not {samples}")
        self._given = None if samples is None else float(samples)

    @property
    def basis(self) -> Basis:
        return self._implied_basis() if self._given is None else Basis.GIVEN

    @property
    def rows(self) -> int:
        """How many samples the gradients seem to hold."""
        return sum(part.size for part in self._held)

    @property
    def guess(self) -> float:
        """The likeliest weight, for a merge that comes before `step` has been given one."""
        basis = self._implied_basis()
        if basis is Basis.LOADER and not self._held:
            return self._parts.current.size
        return 1 if basis is Basis.SCALED else self.rows

    @property
    def weight(self) -> float:
        if self._given is not None:
            return self._given
        return 1 if self.basis is Basis.DEFAULT else self.guess

    @property
    def source(self) -> list[int]:
        """What all trainers have in common if their loaders have divided the same batches."""
        last = (self._held or [self._parts.current])[-1].batch
        if last is None or self.basis in (Basis.GIVEN, Basis.DEFAULT):
            return []
        total = sum(part.batch.total for part in self._held if part.batch)
        return [last.cursor.order, total if self.basis is Basis.SCALED else 0]

    def follow_part(self) -> None:
        """The next backward pass will be of the current part."""
        if self._held and not self._was_given and self._given is None:
            self._convert(self._parts.current.share)

    def add_pass(self, *, accumulates: bool) -> None:
        if self._serial == self._parts.serial:
            return
        self._serial, part = self._parts.serial, self._parts.current
        if not accumulates or not self._held:
            self._held, self._unit = [], part.share
        self._held.append(part)
        self._unit = self._unit or part.share

    def settle(self) -> None:
        """Makes the gradients right for `weight`."""
        if self.basis is Basis.SCALED:
            if not self._unit:
                self._scale(0)
                self._unit = 1 / self._trainers
            self._convert(1 / self._trainers)
        elif self._held:
            self._convert(self._held[0].share)

    def clear(self) -> None:
        self._held, self._unit = [], 0

    def end_step(self) -> None:
        self._was_given, self._given = self._given is not None, None
        self.clear()

    def _implied_basis(self) -> Basis:
        batches = [part.batch for part in self._held or [self._parts.current]]
        totals = {batch.total for batch in batches if batch}
        if not all(batches):
            return Basis.DEFAULT
        return Basis.LOADER if len(totals) == 1 or self._trainers == 1 else Basis.SCALED

    def _convert(self, unit: float) -> None:
        if unit and self._unit and unit != self._unit:
            self._scale(self._unit / unit)
            self._unit = unit
