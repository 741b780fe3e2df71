"""The rounds in which the trainers of a script's job hear from each other through the pservers.

A round is one commit of every trainer, and brings each the notes of all. The pservers apply it only
if all working trainers have committed the same step. Otherwise they postpone it, and the trainers
see from the notes what to do first.
"""

import enum
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from gradwire._connection import Connection
from gradwire.torch._gradients.samples import Basis


class Want(str, enum.Enum):
    """What a trainer has come to a round for. The values are for error messages."""

    WAIT = "waiting in join()"
    FINISH = "finishing"
    SETUP = "wrapping an optimizer or adding a group"
    CONNECT = "connecting to the other trainers"
    READ = "reading .grad"
    MERGE = "about to run its optimizer"
    STEP = "ending a step"
    CHECKPOINT = "taking a checkpoint"


_IDLE = (Want.WAIT, Want.FINISH)


@dataclass
class Note:
    want: Want
    # The optimizer that it is about, by the order of wrapping.
    optimizer: int = 0
    # For MERGE and STEP: the step's weight, what that rests on, and the loss.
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

    @staticmethod
    def decode(data: bytes) -> "Note":
        note = Note(*json.loads(data))
        note.want, note.basis = Want(note.want), Basis(note.basis)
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
        self, connection: Connection, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        """`before` and `after` are called around each round."""
        self._connection, self._before, self._after = connection, before, after
        # The last round's, by trainer.
        self.notes: list[Note] = []

    @property
    def workers(self) -> dict[int, Note]:
        """The notes of the trainers that did not sit the last round out."""
        return {rank: note for rank, note in enumerate(self.notes) if note.want not in _IDLE}

    def meet(self, note: Note) -> None:
        """Has a round that applies nothing."""
        self._before()
        self._connection.wait(0, note=note.encode(), meeting=True)
        self._end()

    def commit(self, note: Note, agenda: bytes, **options: Any) -> bool:
        """Ends a step with what has been pushed. Returns False if it was postponed."""
        self._before()
        self._connection.wait(note.weight, note.loss, note=note.encode(), agenda=agenda, **options)
        self._end()
        return not self._connection.native.postponed

    def sit_out(self, *, finished: bool) -> bool:
        """Returns whether any trainer still works, or with `finished` may work again."""
        self._before()
        note = Note(Want.FINISH if finished else Want.WAIT)
        again = self._connection.native.sit_out(finished, note=note.encode())
        self._end()
        return again

    def _end(self) -> None:
        self.notes = [Note.decode(data) for data in self._connection.native.notes if data]
        self._after()
