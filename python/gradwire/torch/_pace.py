"""Finds the iterations of a script's loop in the steps of its optimizers."""

# An optimizer that has sat out this many steps of the others is taken to be resting.
_REST = 100


class Pace:
    """A step of the job is one iteration, so that a checkpoint never falls between two optimizers.

    An iteration begins when the optimizer that stepped first steps again after another one. So a
    critic's five steps and its generator's one are one iteration.
    """

    def __init__(self) -> None:
        self._leader: int | None = None
        # By optimizer: how many steps of the others have followed its last one.
        self._ages: list[int] = []

    def add_optimizer(self, index: int) -> None:
        if index == len(self._ages):
            self._ages.append(1)

    def begins_iteration(self, index: int) -> bool:
        if self._leader is None or self._ages[self._leader] > _REST:
            return True
        others_rest = all(age > _REST for i, age in enumerate(self._ages) if i != index)
        return index == self._leader and (self._ages[index] > 0 or others_rest)

    def record(self, index: int) -> None:
        if self.begins_iteration(index):
            self._leader = index
        self._ages = [0 if i == index else age + 1 for i, age in enumerate(self._ages)]

    def state_dict(self) -> dict[str, object]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update(state)
