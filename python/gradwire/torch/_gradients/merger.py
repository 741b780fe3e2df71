"""Gives every trainer an optimizer's merged gradient, once a round has shown that one needs it."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence

import torch

from gradwire.torch._gradients import all_reduce
from gradwire.torch._gradients.accumulation import Stage
from gradwire.torch._gradients.watch import gradient_of, unwatched
from gradwire.torch._peers import Peers
from gradwire.torch._rounds import Claim, Note
from gradwire.torch._update import Update


def claim_of(update: Update) -> Claim:
    samples = update.gradients.samples
    guess = 0 if samples.given == 0 else samples.guess
    return Claim(samples.given, guess, samples.passes, all_reduce.checksum_of_layouts(update.dense))


class Merger:
    """Every trainer makes the same calls, with the notes of the `workers` in that round."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._sums = peers, all_reduce.GradientSums(peers)

    def merge_for_readers(
        self, update: Update, workers: Mapping[int, Note], readers: Sequence[int]
    ) -> None:
        """The step's weights may not have been given yet. If they are not, they are guessed."""
        claims = [workers[rank].claim for rank in readers]
        if len(readers) < self._peers.size:
            own = claim_of(update) if self._peers.rank in workers else Claim(0)
            claims = [Claim(*json.loads(x)) for x in self._peers.exchange(json.dumps(own).encode())]
        is_lone = len(readers) < len(workers)
        if is_lone and max(claims[r].passes for r in readers) < max(c.passes for c in claims):
            raise RuntimeError(
                f"trainer {readers[0]} has used .grad between two backward passes, while others "
                "have gone on; use it on every trainer, or only after the step's last pass"
            )
        given = [claim.given for claim in claims if claim.given is not None]
        weights = given if len(given) == len(claims) else [claim.guess for claim in claims]
        self._merge(update, workers, weights, claims)
        if is_lone:
            update.gradients.lone_reader = readers[0]

    def merge_for_step(self, update: Update, workers: Mapping[int, Note]) -> None:
        notes = [workers.get(rank) for rank in range(self._peers.size)]
        if not all(note.merged for note in workers.values()):
            weights = [note.weight if note else 0 for note in notes]
            self._merge(update, workers, weights, [note.claim for note in workers.values()])
        elif readers := [n.lone_reader for n in workers.values() if n.lone_reader is not None]:
            with self._merging(update, workers):
                self._sums.copy(update.dense, update.tables, readers[0])
        update.gradients.lone_reader = None

    def _merge(
        self,
        update: Update,
        workers: Mapping[int, Note],
        weights: Sequence[float],
        claims: Sequence[Claim],
    ) -> None:
        gradients, rank, total = update.gradients, self._peers.rank, sum(weights)
        shares = [weight / (total or 1) for weight in weights]
        same_layouts = all(shares) and len({claim.layouts for claim in claims}) == 1
        with self._merging(update, workers):
            gradients.samples.settle()
            self._sums.merge(update.dense, shares, same_layouts=same_layouts)
            for table in update.tables:
                self._sums.show_merged_norm(table, shares[rank])
        if rank in workers:
            gradients.stage, gradients.share = Stage.MERGED, shares[rank]
            gradients.shares_were_equal = len(set(shares) - {0}) <= 1

    @contextlib.contextmanager
    def _merging(self, update: Update, workers: Mapping[int, Note]) -> Iterator[None]:
        """A trainer that sits the step out joins in with no gradients, and keeps none."""
        update.gradients.unmark()
        is_idle = self._peers.rank not in workers
        own = {p: gradient_of(p) for p in update.dense} if is_idle else {}
        with unwatched(), torch.no_grad():
            for parameter in own:
                parameter.grad = None
            yield
            for parameter, gradient in own.items():
                parameter.grad = gradient
            for table in update.tables if is_idle else []:
                table._clear_gradient()
