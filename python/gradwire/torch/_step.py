"""One call of an optimizer's `step`, on a trainer that works."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from gradwire.torch._agreement import (
    check_updates,
    check_whole_batch,
    uneven_parts,
    warn_of_equal_inputs,
)
from gradwire.torch._gradients.accumulation import Stage
from gradwire.torch._gradients.merger import claim_of
from gradwire.torch._gradients.norm import norm_of
from gradwire.torch._gradients.samples import Basis
from gradwire.torch._gradients.watch import gradient_of, unwatched
from gradwire.torch._job import Job
from gradwire.torch._rounds import Claim, Note, Want
from gradwire.torch._update import Update

Loss: TypeAlias = torch.Tensor | float | None


class Step:
    """On the pservers a step is one round. On the trainers it is a merge, the optimizer's own step,
    and a round for the tables, the buffers and the loss.
    """

    def __init__(self, job: Job, update: Update, max_norm: Callable[[], float | None]) -> None:
        """`max_norm` returns the bound for clipping. An infinite one only measures the norm."""
        self._remote, self._meetings, self._script = job.remote, job.meetings, job.script
        self._update = update
        self._gradients, self._max_norm = update.gradients, max_norm
        self._begins = job.iterations.begins_with(update.index)
        # A GradScaler has found an overflow.
        self._is_skipped = False
        # The pservers keep the merged gradient, for a script that reads `.grad` after the step.
        self._keeps = False
        self._loss: Loss = None
        self._copies: list[int] | None = None
        # The norm of `.grad`, if that is the merged gradient.
        self._own_norm: float | None = None
        # The results: the closure's, the merged gradient's norm, and the loss over all trainers.
        self.result: Any = None
        self.norm: float | None = None
        self.mean_loss: float | None = None

    @property
    def given_loss(self) -> float | None:
        """The loss over all trainers, if this one has given its own."""
        return None if self._loss is None else self.mean_loss

    def unscale(self, scale: torch.Tensor | None, overflowed: bool) -> None:
        """Takes what a GradScaler has found. It has read the gradients, so they are merged."""
        self._script.objects.uses_scaler = True
        self._is_skipped = overflowed
        if scale is not None and not overflowed:
            self._gradients.scale(1 / float(scale))

    def run(self, closure: Callable[[], Any] | None, loss: Loss, *, is_first: bool) -> None:
        """A process's first step keeps its gradient and norm, to see whether the script asks."""
        update, self._loss = self._update, loss
        if self._begins:
            self._begin_iteration()
        if closure and update.on_pservers:
            self._evaluate(closure)
            closure = None
        self._meetings.meet_for_state_edits(update)
        # A round may end with the optimizer on the trainers, because another has read `.grad`.
        agreed, has_run = False, False
        while True:
            if update.on_pservers:
                self._prepare(meets=self._gradients.lone_reader is not None)
            elif not has_run:
                self._run_here(closure)
                has_run = True
            if self._commit(agreed=agreed, is_first=is_first):
                break
            agreed = self._meetings.serve()[0] is Want.STEP
        self._end()

    def _begin_iteration(self) -> None:
        self._remote.connection.stop_if_asked()
        if self._remote.native.script_due:
            self._meetings.checkpoint()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            result = closure()
        if self.result is None:
            self.result = result
            self._loss = result if self._loss is None and _is_number(result) else self._loss
        return result

    def _run_here(self, closure: Callable[[], Any] | None) -> None:
        update, gradients = self._update, self._gradients

        def prepare(loss: Loss = None) -> None:
            is_ready = gradients.stage is Stage.MERGED and gradients.lone_reader is None
            self._prepare(
                meets=self._meetings.shared and (loss is not None or not is_ready), loss=loss
            )
            self._clip()

        def evaluate() -> Any:
            """The optimizer may decide by the loss, as LBFGS does, so it gets the global one."""
            result: Any = self._evaluate(closure) if closure else None
            prepare(result if _is_number(result) else None)
            if not self._meetings.shared or not _is_number(result):
                return result
            notes = self._meetings.rounds.workers.values()
            total = sum(note.weight for note in notes) or 1
            mean = sum(note.weight * note.loss for note in notes if note.weight) / total
            return result.detach().new_tensor(mean) if torch.is_tensor(result) else mean

        if closure:
            update.run(evaluate)
        else:
            prepare()
            if not self._is_skipped and (self._meetings.shared or gradients.samples.weight):
                update.run(None)
        if self._meetings.shared:
            self._copies = self._meetings.copies.checksums(update)

    def _prepare(self, *, meets: bool, loss: Loss = None) -> None:
        """Leaves `.grad` as the step will use it. With `meets` that is the merged gradient."""
        gradients = self._gradients
        gradients.before_step()
        if meets:
            number = float(loss.detach()) if isinstance(loss, torch.Tensor) else float(loss or 0)
            self._meetings.meet(lambda: self._note(Want.MERGE, number))
        is_merged = gradients.stage is Stage.MERGED
        if (
            is_merged
            and not gradients.shares_were_equal
            and gradients.samples.basis is Basis.DEFAULT
        ):
            raise uneven_parts(f"{gradients.samples.rows} on this trainer")
        if (is_merged or not self._update.on_pservers) and not self._is_skipped:
            self._own_norm = self._measure()

    def _measure(self) -> float:
        with unwatched(), torch.no_grad():
            norm = norm_of(self._gradients.tensors())
            for parameter in self._update.parameters() if not math.isfinite(norm) else []:
                if (x := gradient_of(parameter)) is not None and not x.to_dense().isfinite().all():
                    raise RuntimeError(
                        f"the merged gradient of {self._name_of(parameter)} is NaN or infinite at "
                        f"step {self._update.steps + 1}"
                    )
        return norm

    def _name_of(self, parameter: torch.Tensor) -> str:
        named = self._meetings.copies.named_tensors()
        named |= {mirror.name: mirror.tensor for mirror in self._remote.mirrors}
        named |= {f"table {table.name}": table.handle for table in self._remote.tables}
        return next((name for name, x in named.items() if x is parameter), "a parameter")

    def _clip(self) -> None:
        norm, bound = self._own_norm, self._max_norm()
        self.norm = norm if self.norm is None else self.norm
        if norm is not None and bound and bound < norm + 1e-6:
            self._gradients.scale(bound / (norm + 1e-6))

    def _note(self, want: Want, loss: float = 0) -> Note:
        gradients, samples = self._gradients, self._gradients.samples
        return Note(
            want,
            self._update.index,
            claim_of(self._update) if want is Want.MERGE else Claim(),
            weight=0 if self._is_skipped else samples.weight,
            basis=samples.basis,
            rows=samples.rows,
            source=samples.source,
            loss=loss,
            begins=self._begins,
            rates=sum(float(group.get("lr") or 0) for group in self._update.optimizer.param_groups),
            merged=gradients.stage is Stage.MERGED,
            lone_reader=gradients.lone_reader,
            norm=self._own_norm,
            copies=self._copies,
            data=self._script.first_step_data,
        )

    def _commit(self, *, agreed: bool, is_first: bool) -> bool:
        """With `agreed`, the trainers have seen that their weights fit together."""
        update, remote, rounds = self._update, self._remote, self._meetings.rounds
        if rounds.expects_merge and not rounds.may_commit(self._note(Want.STEP)):
            return False
        bound = self._max_norm() if update.on_pservers else None
        clip_norm = 0 if bound in (None, math.inf) else bound or 0
        works = not self._is_skipped and self._gradients.samples.weight > 0
        loss = self._loss if isinstance(self._loss, torch.Tensor) else float(self._loss or 0)
        update.send_changes()
        with unwatched():
            number = remote.send_step(update.pushes, clip_norm, loss, works=works)
            if update.tables:
                remote.send_rows()
        note = self._note(Want.STEP)
        is_own = self._meetings.shared and self._gradients.stage is not Stage.MERGED
        self._keeps = is_own and update.on_pservers and (is_first or update.reads_after_step)
        return rounds.commit(
            note,
            number,
            b"agreed" if agreed else note.agenda(),
            continues=not self._begins,
            skips_tables=update.index > 0,
            keep_gradient=self._keeps,
            measure=update.on_pservers and (is_first or update.reads_norm or bound is not None),
        )

    def _end(self) -> None:
        update, gradients, native = self._update, self._gradients, self._remote.native
        all_weights, losses = native.totals
        weight = 0 if self._is_skipped else gradients.samples.weight
        if update.on_pservers:
            self.norm = self._own_norm if native.grad_norm is None else native.grad_norm
            trained = [p for p in update.dense if p.requires_grad and gradient_of(p) is not None]
            torch.autograd.graph.increment_version(trained)
            on_merged = gradients.stage is Stage.MERGED
            update.announce(f"on the pservers{', on the merged gradient' * on_merged}")
        if self._is_skipped:
            self.norm = math.inf
        if self._loss is not None or weight == 0:
            self.mean_loss = losses / all_weights if all_weights else math.nan
        if self._meetings.shared:
            self._check(weight / all_weights if all_weights else None)
        self._meetings.conclude_step()
        for table in update.tables:
            table._clear_gradient()
        update.kept_step = native.steps if self._keeps else None
        gradients.end_step(can_fetch=self._keeps)
        self._script.after_step()

    def _check(self, share: float | None) -> None:
        """Raises if the step's weights, which are known only now, show that it went wrong."""
        gradients, workers = self._gradients, self._meetings.rounds.workers
        is_scaled = gradients.samples.basis is Basis.SCALED
        self._meetings.statistics.check_share(None if is_scaled else share)
        if (
            share is not None
            and gradients.share is not None
            and abs(gradients.share - share) > 1e-6
        ):
            raise RuntimeError(
                f".grad was used before step() had its samples, and was merged as if this trainer "
                f"had {gradients.share:.0%} of the batch, not {share:.0%}; set optimizer.samples "
                "before the gradients are used"
            )
        check_whole_batch(workers, len(self._meetings.rounds.notes))
        check_updates(workers)
        if self._remote.rank == 0:
            warn_of_equal_inputs(workers)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)  # type: ignore[attr-defined]
