"""The rounds in which the trainers of a script's job hear from each other through the pservers.

A round is one commit of every trainer, and brings each the notes of all. The pservers apply it only
if all working trainers have committed the same step. Otherwise they postpone it, and the trainers
see from the notes what to do first.

When the trainers run all optimizers themselves, each step begins with a merge. They then exchange
those notes directly, which is quicker.
"""

import enum
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradwire.torch._gradients.samples import Basis
from gradwire.torch._remote import Remote


class Want(str, enum.Enum):
    """What a trainer has come to a round for. The values are for error messages."""

    WAIT = "waiting in join()"
    FINISH = "finishing"
    SETUP = "wrapping an optimizer or adding a group"
    CONNECT = "connecting to the other trainers"
    READ = "reading .grad"
    EDIT = "sending its edits of an optimizer's state"
    LOAD = "loading a table"
    MERGE = "about to run its optimizer"
    STEP = "ending a step"
    CHECKPOINT = "taking a checkpoint"


_IDLE = (Want.WAIT, Want.FINISH)


class Claim(NamedTuple):
    """What a trainer brings to a merge."""

    # The weight that the script has given, and the likeliest one if it has not.
    given: float | None = None
    guess: float = 0
    # The backward passes in the gradients, and a checksum of which parameters have one.
    passes: int = 0
    layouts: int = 0


_NO_CLAIM = Claim()


@dataclass
class Note:
    want: Want
    # The optimizer that it is about, by the order of wrapping.
    optimizer: int = 0
    # For READ and MERGE.
    claim: Claim = _NO_CLAIM
    # For MERGE and STEP: the step's weight and what that rests on. For MERGE, a closure's loss.
    weight: float = 0
    basis: Basis = Basis.GIVEN
    rows: int = 0
    source: list[int] = field(default_factory=list)
    loss: float = 0
    # For STEP: whether it is the first of its iteration, and the sum of the groups' rates.
    begins: bool = True
    rates: float = 0
    # Whether `.grad` holds the merged gradient. If so, the trainer whose edits of it count unless
    # all have made their own, and its norm after those edits.
    merged: bool = False
    lone_reader: int | None = None
    norm: float | None = None
    # After an update on the trainers: checksums of what each has a copy of.
    copies: list[int] | None = None
    # The seed of PyTorch's generator, and in a first step a checksum of the model's input.
    seed: int = field(default_factory=torch.initial_seed)
    data: int | None = None
    # For SETUP: how many batch normalizations are to be shared. For CONNECT: an address.
    layers: int = 0
    address: str = ""
    # For LOAD: the table's number.
    table: int = 0

    @property
    def subject(self) -> int:
        """The number of the table or the optimizer that it is about."""
        return self.table if self.want is Want.LOAD else self.optimizer

    @staticmethod
    # A trainer's note is often the same in every step.
    @functools.lru_cache(1024)
    def decode(data: bytes) -> "Note":
        note = Note(*json.loads(data.decode()))
        note.want, note.basis, note.claim = Want(note.want), Basis(note.basis), Claim(*note.claim)
        return note

    def encode(self) -> bytes:
        return json.dumps(list(vars(self).values())).encode()

    def agenda(self) -> bytes:
        """What must be equal on all trainers for their step to need no closer look."""
        rows = 0 if self.basis in (Basis.GIVEN, Basis.SCALED) else self.rows / (self.weight or 1)
        return f"{self.optimizer} {self.basis.name} {rows} {self.source} {self.rates}".encode()


class Rounds:
    """In a job whose trainers do not step together, a round has only this trainer's note."""

    def __init__(
        self, remote: Remote, exchange: Callable[[bytes], list[bytes]], before: Callable[[], None]
    ) -> None:
        """`exchange` passes notes among the trainers, and `before` comes before each round."""
        self._remote, self._exchange, self._before = remote, exchange, before
        # The last round's notes by trainer, and those of the trainers that did not sit it out.
        self.notes: list[Note] = []
        self.workers: dict[int, Note] = {}
        self.postponed = False
        # Whether the next round begins among the trainers. All of them agree on it.
        self.expects_merge = False

    def meet(self, note: Note) -> None:
        """Has a round that applies nothing."""
        if self.may_commit(note):
            self.meet_at_pservers(note)

    def meet_at_pservers(self, note: Note) -> None:
        """As `meet`, and brings the values that have been written to the pservers."""
        self._before()
        self._remote.connection.wait(0, note=(data := note.encode()), meeting=True)
        self._end(note, data)

    def may_commit(self, note: Note) -> bool:
        """Comes before the pushes. Returns False if there has been a postponed round instead."""
        if not self.expects_merge:
            return True
        self._before()
        self._take_notes(self._exchange(data := note.encode()), note, data)
        self.postponed = any(other.want is not Want.STEP for other in self.workers.values())
        self.expects_merge = self.postponed
        return not self.postponed

    def commit(self, note: Note, loss: float, agenda: bytes, **options: Any) -> bool:
        """Ends a step with what has been pushed. Returns False if it was postponed."""
        self._before()
        data = note.encode()
        self._remote.connection.wait(note.weight, loss, note=data, agenda=agenda, **options)
        self._end(note, data)
        return not self.postponed

    def sit_out(self, *, finished: bool) -> bool:
        """Returns whether any trainer still works, or with `finished` may work again."""
        note = Note(Want.FINISH if finished else Want.WAIT)
        if not self.may_commit(note):
            return True
        self._before()
        again = self._remote.native.sit_out(finished, note=(data := note.encode()))
        self._end(note, data)
        return again

    def _end(self, own: Note, own_data: bytes) -> None:
        self._take_notes(self._remote.native.notes, own, own_data)
        self.postponed = self._remote.native.postponed
        self._remote.land()

    def _take_notes(self, notes: list[bytes], own: Note, own_data: bytes) -> None:
        self.notes = [own if data == own_data else Note.decode(data) for data in notes if data]
        self.workers = {rank: x for rank, x in enumerate(self.notes) if x.want not in _IDLE}
