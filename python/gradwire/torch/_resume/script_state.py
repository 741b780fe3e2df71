"""Puts a script's state together for a checkpoint, and checks that a resumed script goes on."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from gradwire.torch._loader import Batch
from gradwire.torch._remote import Remote
from gradwire.torch._resume import serialization
from gradwire.torch._resume.input_files import check_same_inputs, input_files
from gradwire.torch._resume.model_state import ModelState
from gradwire.torch._resume.objects import Objects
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
        self._folder = os.fsdecode(folder)
        self._common, self._saved = self._load()
        # A job that continues from another takes only its models' and optimizers' state.
        self._resumed = self._saved if remote.native.resumed else {}
        self.objects, self.own_checkpoint = Objects(self._resumed), OwnCheckpoint()
        self.positions = Positions(self._resumed.get("loaders", []), saves=remote.native.saves)
        for name in own.keys() & self._resumed.keys():
            own[name].load_state_dict(self._resumed[name])
        self._models: list[ModelState] = []
        self._inputs = input_files(self._folder) if remote.native.saves else {}
        # The models' state at the first forward pass after a step, if a checkpoint is coming.
        self._captured: list[State] | None = None
        # Checksums of the model's input in the job's first step, and in the coming one.
        self._first_data: int | None = self._resumed.get("first_data")
        self._next_data: int | None = None
        self._has_stepped = self._has_forwarded = self._knows_position = False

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
        return None if self._has_stepped else self._next_data

    def saved_optimizer(self, index: int) -> State | None:
        entries = self._common.get("optimizers", [])
        return entries[index] if index < len(entries) else None

    def restore_optimizer(self, update: Update, *, last_chance: bool = False) -> None:
        """Its state waits until the script has added all the groups that it had."""
        entry = self.saved_optimizer(update.index) or {}
        has_groups = len(entry.get("groups", [])) <= len(update.optimizer.param_groups)
        if "state" in entry and (has_groups or last_chance):
            update.restore(entry)
            del entry["state"], entry["weights"]
        own = self._resumed.get("optimizers", [])[update.index :]
        if own and not last_chance:
            update.steps = own[0].get("steps", self._remote.native.steps)
            update.reads_norm, update.reads_spent = own[0].get("reads", (False, False))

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

    def note_position_known(self) -> None:
        """The script has asked how far the job has come."""
        self._check_inputs()
        self._knows_position = True

    def on_batch(self, batch: Batch) -> None:
        self.positions.on_batch(batch, marks=self.checkpoint_is_coming and not self._has_forwarded)

    def before_forward(self, data: int | None, *, trains: bool) -> None:
        """Only a pass that `trains` changes the model's buffers, and begins an iteration."""
        if not self._has_stepped and not self._has_forwarded:
            self._restore_late()
        if trains and not self._has_forwarded:
            self._has_forwarded, self._next_data = True, data
            if self.checkpoint_is_coming:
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
        if self._remote.native.resumed:
            self._check_resumed()
        self.own_checkpoint.release()
        self._first_data = self._first_data or self._next_data
        self._resumed = {}

    def after_step(self) -> None:
        self.positions.after_step()
        self._has_stepped, self._has_forwarded = True, False
        self._captured = self._next_data = None
        # Any step may turn out to be the last.
        if self._remote.native.saves:
            self.objects.after_step()

    def save(self, *, finished: bool) -> None:
        """Every trainer calls it between the same two rounds."""
        remote, is_first = self._remote, self._remote.rank == 0
        if finished:
            self._captured = self._capture(buffers=True)
        self.before_checkpoint()
        if is_first:
            remote.values.write_for_checkpoint(buffers=finished)
        present = input_files(self._folder) if finished else {}
        state = {
            **self.objects.state_dict([update.optimizer for update in self._updates]),
            **{name: thing.state_dict() for name, thing in self._own.items()},
            "optimizers": [update.save(whole=is_first) for update in self._updates],
            "models": self._captured,
            "loaders": self.positions.state_dict(),
            "first_data": self._first_data,
            "next_data": None if finished else self._next_data,
            # What the script has changed meanwhile was no input.
            "inputs": dict(self._inputs.items() & present.items()),
        }
        remote.native.save_script(serialization.dump(state, "the script's state"))
        self._captured = None

    def _load(self) -> tuple[State, State]:
        """Returns trainer 0's state, and this trainer's."""
        first = self._read(0)
        own = self._read(self._remote.rank) if self._remote.rank else first
        common = first or {"models": []}
        if own:
            return common, own
        # A trainer that the earlier job did not have keeps its own generators and iterables.
        loaders = [{**entry, "generators": None} for entry in common.get("loaders", [])]
        return common, {**common, "feeders": {}, "loaders": loaders, "next_data": None}

    def _read(self, rank: int) -> State | None:
        if not (data := self._remote.native.load_script(rank)):
            return None
        state: State = {"models": [], **serialization.load(data)}
        # Release 0.1.0 saved the groups of its one optimizer, and nothing else of it.
        state.setdefault("optimizers", [{"groups": state.get("groups")}])
        return state

    def _capture(self, *, buffers: bool) -> list[State]:
        remote = self._remote
        edited = {id(mirror.tensor) for mirror in remote.values.find_edits(buffers=buffers)}
        elsewhere = {id(mirror.tensor) for mirror in remote.mirrors} - edited
        elsewhere |= {id(p) for update in self._updates for p in update.parameters()}
        return [model.capture(elsewhere, parameters=remote.rank == 0) for model in self._models]

    def _restore_late(self) -> list[str]:
        """Restores what the script may make after wrapping. Returns the names of what it lacks."""
        if self.own_checkpoint.is_loaded:
            # It may be of another step than the job's, and its schedulers must be of that step.
            self.objects.forget_attached()
        for model in self._models:
            model.restore(adds=True)
        missing = self.objects.restore_attached([update.optimizer for update in self._updates])
        if self.objects.awaits_schedulers:
            self.restore_groups()
        return missing

    def _check_inputs(self) -> None:
        check_same_inputs(self._resumed.get("inputs", {}), self._inputs)

    def _check_resumed(self) -> None:
        self._check_inputs()
        if len(saved := self._resumed.get("optimizers", [])) > len(self._updates):
            raise RuntimeError(
                f"the checkpoint has {len(saved)} optimizers, but this script has wrapped only "
                f"{len(self._updates)} before its first step"
            )
        self.own_checkpoint.check()
        told = self.positions.check_resumed()
        knows = told or self._knows_position or self.objects.may_hold_position
        knows = knows or self.own_checkpoint.is_loaded
        expected = self._resumed.get("next_data")
        begins_again = expected is not None and expected != self._next_data == self._first_data
        if self._remote.native.steps > 0 and (not knows or (begins_again and not told)):
            raise RuntimeError(
                f"the job resumes from a checkpoint of step {self._remote.native.steps}, but the "
                "script's loop would begin again on top of it. Loop over loader.epochs(n) of a "
                "gw.DataLoader, or over range(optimizer.step_count, steps). A script that resumes "
                "from checkpoints of its own, as with Lightning or Hugging Face, needs no "
                "--checkpoint_dir. To train anew on these weights, give the checkpoint as "
                "--continue_from, with a new --checkpoint_dir"
            )
