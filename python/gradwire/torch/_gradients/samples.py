"""How much a trainer's gradients weigh in a step."""

import enum
import math
from collections.abc import Callable, Collection

from gradwire.torch._gradients.parts import Part, Parts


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
        # One backward pass has had batches in which this trainer's shares differ.
        self._is_mixed = False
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
    def passes(self) -> int:
        return len(self._held)

    @property
    def rows(self) -> int:
        """How many samples the model seems to have had."""
        return sum(part.rows for part in self._held)

    @property
    def guess(self) -> float:
        """The likeliest weight, for a merge that comes before `step` has been given one."""
        basis = self._implied_basis()
        if basis is Basis.LOADER:
            batches = {part.batch for part in self._held or [self._parts.current]}
            return sum(batch.size for batch in batches if batch)
        return 1 if basis is Basis.SCALED else self.rows

    @property
    def weight(self) -> float:
        if self._given is not None:
            return self._given
        return 1 if self.basis is Basis.DEFAULT else self.guess

    @property
    def source(self) -> list[int]:
        """The loader's order and position, and the size of the step's global batches together."""
        last = (self._held or [self._parts.current])[-1].batch
        if last is None or self.basis in (Basis.GIVEN, Basis.DEFAULT):
            return []
        total = sum(batch.total for batch in {part.batch for part in self._held} if batch)
        return [last.cursor.order, last.cursor.index, total or last.total]

    def follow_part(self) -> None:
        """The next backward pass will be of the current part."""
        if self._held and not self._was_given and self._given is None:
            self._convert(self._parts.current.share)

    def add_pass(self, *, accumulates: bool, reached: Collection[Part] = ()) -> None:
        """`reached` has the part of each forward pass that this backward pass has gone through."""
        self._is_mixed |= len({part.share for part in reached if part.batch}) > 1
        if self._held and self._serial == self._parts.serial:
            return
        self._serial, part = self._parts.serial, self._parts.current
        if not accumulates or not self._held:
            self._held, self._unit = [], part.share
        self._held.append(part)
        self._unit = self._unit or part.share

    def settle(self) -> None:
        """Makes the gradients right for `weight`."""
        if self._is_mixed and self._given is None:
            raise RuntimeError(
                "one backward pass has had several batches that divide differently among the "
                "trainers, so no one weight is right for them; call backward for each batch, or "
                "make their sizes multiples of the number of trainers, with drop_last=True"
            )
        if self.basis is Basis.SCALED:
            if not self._unit:
                self._scale(0)
                self._unit = 1 / self._trainers
            self._convert(1 / self._trainers)
        elif self._held:
            self._convert(self._held[0].share)

    def clear(self) -> None:
        self._held, self._unit, self._is_mixed = [], 0, False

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
