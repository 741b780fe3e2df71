"""Puts a script's state together for a checkpoint, and gives it back piece by piece."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from gradwire.torch._loader import Batch, Cursor, DataLoader
from gradwire.torch._local_state import settings_of
from gradwire.torch._remote import Remote
from gradwire.torch._resume import serialization
from gradwire.torch._resume.loop_check import LoopCheck
from gradwire.torch._resume.model_state import ModelState
from gradwire.torch._resume.objects import Objects
from gradwire.torch._resume.optimizers import restore_counts, restore_state, save_optimizer
from gradwire.torch._resume.own_checkpoint import OwnCheckpoint
from gradwire.torch._resume.positions import Positions
from gradwire.torch._update import Update

State = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


class ScriptState:
    """Each trainer saves its own. What all have in common is only in trainer 0's."""

    def __init__(
        self, remote: Remote, updates: Sequence[Update], folder: bytes, own: dict[str, Stateful]
    ) -> None:
        """`updates` grows with the job. `own` has Gradwire's own state to keep."""
        self._remote, self._updates, self._own = remote, updates, own
        # Trainer 0's state in the checkpoint, and this trainer's.
        self._common, self._saved = self._load()
        # The same until the first step, but empty with --continue_from. Such a job takes only the
        # models' and optimizers' state.
        self._resumed = self._saved if remote.native.resumed else {}
        self.objects, self.own_checkpoint = Objects(self._resumed), OwnCheckpoint()
        self.positions = Positions(self._resumed.get("loaders", []), saves=remote.native.saves)
        for name in own.keys() & self._resumed.keys():
            own[name].load_state_dict(self._resumed[name])
        self._models: list[ModelState] = []
        self.loop_check = LoopCheck(self._resumed.get("loop", {}), os.fsdecode(folder))
        # The groups' settings when a resumed loader's loop began.
        self._before_loop: list[tuple[State, State]] = []
        # If a checkpoint is coming: the models' state at the top of the loop. That is a loader's
        # next batch, or else the next forward pass.
        self._captured: list[State] | None = None
        self._has_stepped = self._has_forwarded = False

    @property
    def checkpoint_is_coming(self) -> bool:
        native = self._remote.native
        return native.script_due or native.stopping

    @property
    def wants_data(self) -> bool:
        """Whether `before_forward` should get a checksum of the model's input."""
        return not self._has_forwarded and (not self._has_stepped or self.checkpoint_is_coming)

    @property
    def first_step_data(self) -> int | None:
        return None if self._has_stepped else self.loop_check.next_data

    def saved_optimizer(self, index: int) -> State | None:
        entries = self._common.get("optimizers", [])
        return entries[index] if index < len(entries) else None

    def restore_optimizer(self, update: Update, *, last_chance: bool = False) -> None:
        """Its state waits until the script has added all the groups that it had."""
        entry = self.saved_optimizer(update.index) or {}
        has_groups = len(entry.get("groups", [])) <= len(update.optimizer.param_groups)
        if "state" in entry and (has_groups or last_chance):
            restore_state(update, entry, with_settings=self._remote.native.resumed)
        own = self._resumed.get("optimizers", [])[update.index :]
        if own and not last_chance:
            restore_counts(update, own[0])

    def add_model(self, model: torch.nn.Module) -> bool:
        """Restores a model, and returns whether the checkpoint had it."""
        place = next((i for i, m in enumerate(self._models) if m.model is model), len(self._models))
        states = [s["models"][place] for s in (self._common, self._saved) if s["models"][place:]]
        if place == len(self._models):
            self._models.append(ModelState(model, {k: x for s in states for k, x in s.items()}))
        return bool(states)

    def restore_groups(self) -> None:
        """Again after each registration, since making a scheduler or a loader changes these."""
        for update, entry in zip(self._updates, self._resumed.get("optimizers", []), strict=False):
            for group, saved in zip(update.optimizer.param_groups, entry["groups"], strict=False):
                group.update(saved)

    def register(self, things: dict[str, Any]) -> None:
        self.objects.register(things)
        self.restore_groups()
        self.objects.restore_generators()

    def resume_point(self, loader: DataLoader) -> Cursor | None:
        point = self.positions.resume_point(loader)
        if point and self._resumed and not self._before_loop:
            groups = [group for update in self._updates for group in update.optimizer.param_groups]
            self._before_loop = [(group, settings_of(group)) for group in groups]
        return point

    def on_batch(self, batch: Batch) -> None:
        if self.checkpoint_is_coming and not self._has_forwarded and self.positions.mark(batch):
            self._captured = self._capture(buffers=True)
        if self.positions.on_batch(batch) and self._resumed:
            # The checkpoint has what the top of this epoch does to the rates, which has run again.
            had_begun = batch.cursor.index > 1 or not self._resumed["loop"]["finished"]
            for group, settings in self._before_loop if had_begun else []:
                group.update(settings)

    def before_forward(self, data: int | None, *, trains: bool) -> None:
        """Only a pass that `trains` changes the model's buffers, and begins an iteration."""
        if not self._has_stepped and not self._has_forwarded:
            self._restore_late()
        if trains and not self._has_forwarded:
            self._has_forwarded, self.loop_check.next_data = True, data
            if self.checkpoint_is_coming and self._captured is None:
                self._captured = self._capture(buffers=True)

    def before_checkpoint(self) -> None:
        """If no forward pass was seen, the buffers may have had one, so the pservers' count."""
        if self._captured is None:
            self._captured = self._capture(buffers=False)

    def before_step(self) -> None:
        if self._has_stepped or not (self._remote.native.saves or self._common["models"]):
            return
        self.objects.check_restored(self._restore_late())
        for model in self._models:
            model.begin_training()
        for update in self._updates:
            self.restore_optimizer(update, last_chance=True)
        self._check_resumed()
        self.own_checkpoint.release()
        self._resumed = {}

    def after_step(self) -> None:
        self.positions.after_step()
        # Any step may turn out to be the last.
        if self._remote.native.saves:
            self.objects.after_step()
            if not self._has_stepped:
                self.objects.hold_attached(self._optimizers())
        self._has_stepped, self._has_forwarded = True, False
        self.loop_check.next_data = None
        self._forget_capture()

    def save(self, *, finished: bool) -> None:
        """Every trainer calls it between the same two rounds."""
        remote, is_first = self._remote, self._remote.rank == 0
        if finished:
            self._captured = self._capture(buffers=True, finished=True)
        self.before_checkpoint()
        if is_first:
            remote.values.write_for_checkpoint(everything=finished)
        state = {
            **self.objects.state_dict(self._optimizers(), finished=finished),
            **{name: thing.state_dict() for name, thing in self._own.items()},
            "optimizers": [save_optimizer(update, whole=is_first) for update in self._updates],
            "models": self._captured,
            "loaders": self.positions.state_dict(),
            "loop": self.loop_check.state_dict(finished=finished),
        }
        remote.native.save_script(serialization.dump(state, "the script's state"))
        self._forget_capture()

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [update.optimizer for update in self._updates]

    def _forget_capture(self) -> None:
        if self._captured is not None:
            self._captured = None
            self._remote.values.forget_capture()

    def _load(self) -> tuple[State, State]:
        """Returns trainer 0's state, and this trainer's."""
        first = self._read(0)
        own = self._read(self._remote.rank) if self._remote.rank else first
        common = first or {"models": []}
        if own:
            return common, own
        # A trainer that the earlier job did not have keeps its own generators and iterables.
        loaders = [{**entry, "generators": None} for entry in common.get("loaders", [])]
        return common, {**common, "feeders": {}, "loaders": loaders}

    def _read(self, rank: int) -> State | None:
        if not (data := self._remote.native.load_script(rank)):
            return None
        state: State = {"models": [], **serialization.load(data)}
        # Release 0.1.0 saved the groups of its one optimizer, and nothing else of it.
        state.setdefault("optimizers", [{"groups": state.get("groups")}])
        return state

    def _capture(self, *, buffers: bool, finished: bool = False) -> list[State]:
        remote = self._remote
        edited = {id(mirror.tensor) for mirror in remote.values.capture(buffers=buffers)}
        elsewhere = {id(mirror.tensor) for mirror in remote.mirrors} - edited
        elsewhere |= {id(table.handle) for table in remote.tables}
        elsewhere |= {id(p) for update in self._updates for p in update.dense if p.requires_grad}
        is_first = remote.rank == 0
        return [m.capture(elsewhere, parameters=is_first, finished=finished) for m in self._models]

    def _restore_late(self) -> list[str]:
        """Restores what the script may make after wrapping. Returns the names of what it lacks."""
        if self.own_checkpoint.is_loaded:
            # It may be of another step than the job's, and its schedulers must be of that step.
            self.objects.forget_attached()
        for model in self._models:
            model.restore(adds=True)
        missing = self.objects.restore_attached(self._optimizers())
        if self.objects.awaits_schedulers:
            self.restore_groups()
        return missing

    def _check_resumed(self) -> None:
        if len(saved := self._resumed.get("optimizers", [])) > len(self._updates):
            raise RuntimeError(
                f"the checkpoint has {len(saved)} optimizers, but this script has wrapped only "
                f"{len(self._updates)} before its first step"
            )
        self.own_checkpoint.check()
        self.loop_check.before_first_step(
            self._remote.native.steps,
            has_loader=self.positions.check_resumed(),
            has_own_position=self.own_checkpoint.is_loaded or self.objects.may_hold_position,
        )
