"""What all trainers do together between two rounds, as the rounds' notes ask."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from gradwire import _native
from gradwire._rows import TRAINING, Rows, write_rows
from gradwire.torch._agreement import check_updates, check_weights, common_want
from gradwire.torch._batch_norm import Statistics
from gradwire.torch._copies import TrainerCopies
from gradwire.torch._dropout import Dropout
from gradwire.torch._gradients.merger import Merger, claim_of
from gradwire.torch._iterations import Iterations
from gradwire.torch._peers import Peers
from gradwire.torch._remote import Remote
from gradwire.torch._resume.script_state import ScriptState
from gradwire.torch._rounds import Note, Rounds, Want
from gradwire.torch._update import Update

_REMINDER_SECONDS = 20
_READ_REMINDER = (
    "gradwire: this trainer has used .grad, and waits for the others to use it or to step. If they "
    "are waiting for this one, as in a collective, use .grad on every trainer"
)
_LOAD_REMINDER = (
    "gradwire: this trainer is loading a table, and waits for the others to load it or to step. If "
    "they are waiting for this one, as in a collective, load it on every trainer"
)


@contextlib.contextmanager
def _reminding(text: str) -> Iterator[None]:
    """Prints the text if the block takes long."""
    timer = threading.Timer(_REMINDER_SECONDS, print, [text], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Meetings:
    """Every trainer sees the same notes, and so does the same, even one that sits the step out.

    A trainer that reads `.grad` or loads a table is served first, wherever the others are waiting.
    """

    def __init__(
        self,
        remote: Remote,
        description: _native.Description,
        updates: Sequence[Update],
        script: ScriptState,
        iterations: Iterations,
        dropout: Dropout,
        samples: Callable[[], float | None],
    ) -> None:
        """`updates` grows with the job. `samples` is for batch normalization."""
        self._remote, self._updates = remote, updates
        # Whether several trainers step together. If not, nobody ever meets.
        self.shared = description.sync and description.world_size > 1
        self.peers = Peers(remote.connection, description, self._exchange_addresses)
        self.statistics = Statistics(self.peers, samples)
        self.rounds = Rounds(remote, self.peers.exchange, self.statistics.end_step)
        self._merger = Merger(self.peers)
        self.copies = TrainerCopies(remote, self.peers if self.shared else None)
        # The optimizers whose gradients every trainer has read, when any last did.
        self._read_by_all: set[int] = set()
        # What this trainer has come to write into a table, by the contents of each part.
        self._to_load: Mapping[str, Rows] = {}
        self._script, self._iterations, self._dropout = script, iterations, dropout

    def set_up(self, index: int, layers: int = 0) -> None:
        """Waits until every trainer is setting up the same optimizer."""
        if self.shared:
            self.meet(lambda: Note(Want.SETUP, index, layers=layers))

    def meet(self, note: Callable[[], Note]) -> None:
        """Returns when what the note wants has been done. It is made anew for each round."""
        while True:
            self._withdraw()
            self.rounds.meet(own := note())
            if self.serve() == (own.want, own.subject):
                return

    def read(self, update: Update) -> None:
        """Merges an optimizer's gradients for this trainer, whose script is about to use them."""
        is_usual = update.index in self._read_by_all
        with contextlib.nullcontext() if is_usual else _reminding(_READ_REMINDER):
            self.meet(lambda: Note(Want.READ, update.index, claim_of(update)))

    def meet_for_state_edits(self, update: Update) -> None:
        """Has trainer 0 write its edits of the state, once no trainer can be fetching that."""
        if self.shared and update.has_state_edits():
            self.meet(lambda: Note(Want.EDIT, update.index))

    def load_table(self, table: int, parts: Mapping[str, Rows]) -> bool:
        """Has one trainer write its rows. Returns whether they are sure to be there by now.

        Trainers that step together wait meanwhile, so each of their reads comes wholly before or
        after. In mode geo each writes its own optimizer's state. In any other job trainer 0 writes,
        in its own time.
        """
        if self._remote.is_geo:
            if TRAINING not in parts:
                raise RuntimeError(
                    'with mode="geo" each trainer has a copy of the tables; load their rows before '
                    "you wrap the optimizer"
                )
            self._write_table(table, {TRAINING: parts[TRAINING]})
            return True
        if not self.shared:
            if self._remote.rank == 0:
                self._write_table(table, parts)
            return self._remote.rank == 0
        self._to_load = parts
        try:
            with _reminding(_LOAD_REMINDER):
                self.meet(lambda: Note(Want.LOAD, table=table))
        finally:
            self._to_load = {}
        return True

    def serve(self) -> tuple[Want, int]:
        """Follows a round that was postponed. Returns what it has done, and its subject."""
        workers = self.rounds.workers
        if reads := {rank: n.optimizer for rank, n in workers.items() if n.want is Want.READ}:
            index = min(reads.values())
            self._serve_read(self._updates[index], workers, [r for r in reads if reads[r] == index])
            return Want.READ, index
        if edited := [note.optimizer for note in workers.values() if note.want is Want.EDIT]:
            self._updates[min(edited)].send_changes()
            return Want.EDIT, min(edited)
        if loads := [(n.table, rank) for rank, n in workers.items() if n.want is Want.LOAD]:
            table, writer = min(loads)
            self._serve_load(table, writer)
            return Want.LOAD, table
        first = common_want(workers)
        if first.want is Want.SETUP:
            if len(workers) < len(self.rounds.notes):
                raise RuntimeError("every trainer must wrap each optimizer, and add each group")
            if len({note.layers for note in workers.values()}) > 1:
                raise RuntimeError(
                    "the trainers differ in their batch normalizations, or batch_norm="
                )
            if not self._remote.native.resumed:
                self._dropout.take_seeds([note.seed for note in workers.values()])
        elif first.want is Want.CHECKPOINT:
            self._take_checkpoint()
        else:
            check_weights(workers)
            check_updates(workers)
            if first.want is Want.MERGE:
                self.rounds.expects_merge = False
                self._merger.merge_for_step(self._updates[first.optimizer], workers)
        return first.want, first.optimizer

    def checkpoint(self) -> None:
        """Takes the checkpoint that is due, at the start of an iteration's first step."""
        self._script.before_checkpoint()
        self._send_edits()
        if self.shared:
            self.meet(lambda: Note(Want.CHECKPOINT))
        else:
            self._take_checkpoint()

    def conclude_step(self) -> None:
        """Follows a round that was applied."""
        notes, first = self.rounds.notes, next(iter(self.rounds.workers.values()))
        update = self._updates[first.optimizer]
        self._iterations.record(update.index, began=first.begins)
        update.steps += 1
        self._dropout.take_seeds([note.seed for note in notes])
        if first.copies:
            self.copies.align(update, [note.copies for note in notes])
            self.rounds.expects_merge = not any(each.on_pservers for each in self._updates)

    def sit_out(self, *, finished: bool) -> None:
        """Until no other trainer has a step to make, or with `finished` ever will."""
        self._send_edits()
        self._withdraw()
        while self.rounds.sit_out(finished=finished):
            if self.rounds.postponed:
                # In mode geo, that means that the others go on, and take the checkpoint first.
                self.serve() if self.shared else self.checkpoint()
            elif self.rounds.workers:
                self.conclude_step()

    def _send_edits(self) -> None:
        for update in self._updates:
            self.meet_for_state_edits(update)
            update.send_changes()
        self._remote.values.send_edits(buffers=False)
        self._remote.staging.finish()

    def _withdraw(self) -> None:
        """Takes back the gradients that have left during backward."""
        self._remote.staging.finish()
        for update in self._updates:
            if update.pushes:
                update.pushes.withdraw()

    def _exchange_addresses(self, address: str) -> list[str]:
        """It comes within the work on a round, whose notes must stay."""
        rounds, last = self.rounds, (self.rounds.notes, self.rounds.workers)
        rounds.meet_at_pservers(Note(Want.CONNECT, address=address))
        addresses = [note.address for note in rounds.notes]
        rounds.notes, rounds.workers = last
        return addresses

    def _take_checkpoint(self) -> None:
        native = self._remote.native
        self._script.save(finished=False)
        native.take_checkpoint()
        # No edit of another trainer's may overtake trainer 0's snapshot. And what trainer 0 has
        # written comes back in the next round, where it must not undo a step.
        if self.shared or not all(update.on_pservers for update in self._updates):
            self._withdraw()
            self.rounds.meet_at_pservers(Note(Want.CHECKPOINT))

    def _write_table(self, table: int, parts: Mapping[str, Rows]) -> None:
        for contents, rows in parts.items():
            write_rows(self._remote.native, table, contents, rows)

    def _serve_load(self, table: int, writer: int) -> None:
        self._remote.tables[table]._forget_padding_row()
        try:
            if self._remote.rank == writer:
                self._write_table(table, self._to_load)
        finally:
            # The others wait for this round, even if the rows were refused.
            self._withdraw()
            self.rounds.meet_at_pservers(Note(Want.LOAD, table=table))

    def _serve_read(self, update: Update, workers: dict[int, Note], readers: Sequence[int]) -> None:
        self.rounds.expects_merge = False
        self._merger.merge_for_readers(update, workers, readers)
        self._read_by_all.discard(update.index)
        if len(readers) == len(workers):
            self._read_by_all.add(update.index)
        if update.on_pservers and update.placement.moves_when_read:
            update.move_to_trainers("the script reads .grad")
        elif update.pushes:
            update.pushes.send_late()
