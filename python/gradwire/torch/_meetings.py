"""What all trainers do together between two rounds, as the rounds' notes ask."""

import math
import sys
import threading
from collections.abc import Callable, Sequence

import torch

from gradwire import _native
from gradwire.torch._agreement import check_updates, check_weights, common_want
from gradwire.torch._batch_norm import Statistics
from gradwire.torch._copies import TrainerCopies
from gradwire.torch._dropout import Dropout
from gradwire.torch._gradients import merge
from gradwire.torch._gradients.accumulation import Stage
from gradwire.torch._gradients.watch import gradient_of, unwatched
from gradwire.torch._iterations import Iterations
from gradwire.torch._peers import Peers
from gradwire.torch._remote import Remote
from gradwire.torch._resume.script_state import ScriptState
from gradwire.torch._rounds import Note, Rounds, Want
from gradwire.torch._update import Update

_REMINDER_SECONDS = 20
_REMINDER = (
    "gradwire: this trainer has used .grad, and waits for the others to use it or to step. If they "
    "are waiting for this one, as in a collective, use .grad on every trainer"
)


class Meetings:
    """Every trainer sees the same notes, and so does the same, even one that sits the step out.

    A trainer that reads `.grad` is served first, wherever the others are waiting.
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
        self._remote, self._updates, self._rank = remote, updates, description.rank
        # Whether several trainers step together. If not, nobody ever meets.
        self.shared = description.sync and description.world_size > 1
        self.rounds = Rounds(remote.connection, self._before_round, remote.land)
        self.peers = Peers(remote.connection, description, self._exchange_addresses)
        self.statistics = Statistics(self.peers, samples)
        self.copies = TrainerCopies(remote, self.peers if self.shared else None)
        # The optimizers whose gradients every trainer has read, when any last did.
        self._read_by_all: set[int] = set()
        self._script, self._iterations, self._dropout = script, iterations, dropout

    def set_up(self, index: int, layers: int = 0) -> None:
        """Waits until every trainer is setting up the same optimizer."""
        if self.shared:
            self.meet(lambda: Note(Want.SETUP, index, layers=layers))

    def meet(self, note: Callable[[], Note]) -> None:
        """Returns when what the note wants has been done. It is made anew for each round."""
        while True:
            self._meet_once(own := note())
            if self.serve() == (own.want, own.optimizer):
                return

    def read(self, update: Update) -> None:
        """Merges an optimizer's gradients for this trainer, whose script is about to use them."""
        reminder = threading.Timer(_REMINDER_SECONDS, print, [_REMINDER], {"file": sys.stderr})
        reminder.daemon = True
        if update.index not in self._read_by_all:
            reminder.start()
        try:
            self.meet(lambda: Note(Want.READ, update.index))
        finally:
            reminder.cancel()

    def serve(self) -> tuple[Want, int]:
        """Follows a round that was postponed. Returns what it has done, and for which optimizer."""
        workers = self.rounds.workers
        if reads := {rank: n.optimizer for rank, n in workers.items() if n.want is Want.READ}:
            index = min(reads.values())
            self._serve_read(self._updates[index], [r for r in reads if reads[r] == index])
            return Want.READ, index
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
                self._serve_merge(self._updates[first.optimizer])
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

    def sit_out(self, *, finished: bool) -> None:
        """Until no other trainer has a step to make, or with `finished` ever will."""
        self._send_edits()
        self._withdraw()
        while self.rounds.sit_out(finished=finished):
            if self._remote.native.postponed:
                self.serve()
            elif self.rounds.workers:
                self.conclude_step()

    def _send_edits(self) -> None:
        for update in self._updates:
            update.send_changes()
        self._remote.values.send_edits(buffers=False)
        self._remote.staging.finish()

    def _withdraw(self) -> None:
        """Takes back the gradients that have left during backward."""
        self._remote.staging.finish()
        for update in self._updates:
            if update.pushes:
                update.pushes.withdraw()

    def _meet_once(self, note: Note) -> None:
        self._withdraw()
        self.rounds.meet(note)

    def _before_round(self) -> None:
        self.statistics.end_step()

    def _exchange_addresses(self, address: str) -> list[str]:
        notes = self.rounds.notes
        self._meet_once(Note(Want.CONNECT, address=address))
        addresses = [note.address for note in self.rounds.notes]
        self.rounds.notes = notes
        return addresses

    def _take_checkpoint(self) -> None:
        native = self._remote.native
        self._script.save(finished=False)
        native.take_checkpoint()
        # No edit of another trainer's may overtake trainer 0's snapshot. And what trainer 0 has
        # written comes back in the next round, where it must not undo a step.
        if self.shared or not all(update.on_pservers for update in self._updates):
            self._meet_once(Note(Want.CHECKPOINT))

    def _serve_read(self, update: Update, readers: Sequence[int]) -> None:
        """The step's weights may not have been given yet. If they are not, they are guessed."""
        samples, workers = update.gradients.samples, self.rounds.workers
        given = samples.given if self._rank in workers else 0
        own = [
            math.nan if given is None else given,
            0 if given == 0 else samples.guess,
            samples.passes,
        ]
        claims = self.peers.all_gather(torch.tensor([own], dtype=torch.float64, device="cpu"))
        if len(readers) < len(workers) and claims[readers, 2].max() < claims[:, 2].max():
            raise RuntimeError(
                f"trainer {readers[0]} has used .grad between two backward passes, while others "
                "have gone on; use it on every trainer, or only after the step's last pass"
            )
        weights = claims[:, 1] if claims[:, 0].isnan().any() else claims[:, 0]
        self._merge(update, weights.tolist())
        self._read_by_all.add(update.index)
        if len(readers) < len(workers):
            self._read_by_all.remove(update.index)
            update.gradients.lone_reader = readers[0]
        if update.on_pservers and update.placement.moves_when_read:
            update.move_to_trainers("the script reads .grad")
        elif update.pushes:
            update.pushes.send_late()

    def _serve_merge(self, update: Update) -> None:
        notes, workers = self.rounds.notes, self.rounds.workers.values()
        if not all(note.merged for note in workers):
            self._merge(update, [note.weight for note in notes])
        elif readers := [note.lone_reader for note in workers if note.lone_reader is not None]:
            self._as_merging(
                update,
                lambda: merge.copy_gradients(self.peers, update.dense, update.tables, readers[0]),
            )
        update.gradients.lone_reader = None

    def _merge(self, update: Update, weights: Sequence[float]) -> None:
        gradients, total = update.gradients, sum(weights)
        shares = [weight / (total or 1) for weight in weights]

        def add_up() -> None:
            gradients.samples.settle()
            merge.merge_parameters(self.peers, update.dense, shares)
            for table in update.tables:
                merge.show_merged_norm(self.peers, table, shares[self._rank])

        self._as_merging(update, add_up)
        if self._rank in self.rounds.workers:
            gradients.stage, gradients.share = Stage.MERGED, shares[self._rank]
            gradients.shares_were_equal = len(set(shares) - {0}) <= 1

    def _as_merging(self, update: Update, work: Callable[[], None]) -> None:
        """A trainer that sits the step out joins in with no gradients, and keeps none."""
        update.gradients.unmark()
        is_idle = self._rank not in self.rounds.workers
        own = {p: gradient_of(p) for p in update.dense} if is_idle else {}
        with unwatched(), torch.no_grad():
            for parameter in own:
                parameter.grad = None
            work()
            for parameter, gradient in own.items():
                parameter.grad = gradient
            for table in update.tables if is_idle else []:
                table._take_gradient()
