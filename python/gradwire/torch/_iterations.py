"""Finds the iterations of a script's loop in the steps of its optimizers."""

from gradwire.torch._loader import Batch, Cursor

# An optimizer that has sat out this many steps of the others is taken to be resting.
_REST = 100


class Iterations:
    """A step of the job is one iteration, so that a checkpoint never falls between two optimizers.

    In the `epochs` of a `gw.DataLoader`, an iteration begins with the first step after a new batch.
    Elsewhere it begins when the optimizer that stepped first steps again after another one, so a
    critic's five steps and its generator's one are one iteration.
    """

    def __init__(self) -> None:
        self._leader: int | None = None
        # By optimizer: how many steps of the others have followed its last one.
        self._ages: list[int] = []
        # The pass of the latest `epochs` loop, and whether it has moved since the last step.
        self._cursor: Cursor | None = None
        self._has_new_batch = False

    def add_optimizer(self, index: int) -> None:
        if index == len(self._ages):
            self._ages.append(1)

    def retire(self, index: int) -> None:
        self._ages[index] = _REST + 1

    def on_batch(self, batch: Batch) -> None:
        if batch.cursor.run > 0:
            self._cursor, self._has_new_batch = batch.cursor, True

    def begins_with(self, index: int) -> bool:
        """Whether a step of this optimizer would now be the first of an iteration."""
        if self._has_new_batch or (self._cursor and self._cursor.is_open):
            return self._has_new_batch
        if self._leader is None or self._ages[self._leader] > _REST:
            return True
        others_rest = all(age > _REST for i, age in enumerate(self._ages) if i != index)
        return index == self._leader and (self._ages[index] > 0 or others_rest)

    def record(self, index: int, *, began: bool) -> None:
        self._leader = index if began else self._leader
        self._ages = [0 if i == index else age + 1 for i, age in enumerate(self._ages)]
        self._has_new_batch = False

    def state_dict(self) -> tuple[int | None, list[int]]:
        return self._leader, self._ages

    def load_state_dict(self, state: tuple[int | None, list[int]]) -> None:
        self._leader, self._ages = state
