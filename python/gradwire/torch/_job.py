"""One trainer's part in a job: its models and optimizers, from wrapping to the end."""

import functools
import weakref
from collections.abc import Mapping

import torch

from gradwire import _native
from gradwire.torch._batch_norm import layers_of
from gradwire.torch._compare import Comparison
from gradwire.torch._dropout import Dropout
from gradwire.torch._gradients.accumulation import Gradients
from gradwire.torch._iterations import Iterations
from gradwire.torch._local_state import parameters_of
from gradwire.torch._lookup_guesses import LookupGuesses
from gradwire.torch._meetings import Meetings
from gradwire.torch._observer import Observer
from gradwire.torch._placement import Placement, place
from gradwire.torch._remote import Remote
from gradwire.torch._resume.own_checkpoint import checksum_of_weights
from gradwire.torch._resume.script_state import ScriptState, Stateful
from gradwire.torch._rounds import Want
from gradwire.torch._table import Link, Table, tables_of
from gradwire.torch._unowned import UnownedGradients
from gradwire.torch._update import Update

_jobs: weakref.WeakSet["Job"] = weakref.WeakSet()


def job_to_join(
    description: _native.Description, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> "Job | None":
    """A process has one job with pservers. Without them, unrelated models have a job each."""
    for job in _jobs:
        own = job.description
        if job.remote.connection.ended or description.endpoints != own.endpoints:
            continue
        if description.endpoints:
            return job
        saves_here = own.checkpoint_dir and description.checkpoint_dir in (b"", own.checkpoint_dir)
        is_related = job.remote.mirrors_among(model.parameters())
        if saves_here or job.comparison.folder or (is_related and not job.owners_of(optimizer)):
            return job
    return None


class Job:
    """The pservers hold the first model. They can also run the later optimizers that train it."""

    def __init__(
        self,
        description: _native.Description,
        options: Mapping[str, object],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        placement: Placement,
    ) -> None:
        """Returns when all trainers have joined, with the job's values in the model."""
        self.description, self.options = description, options
        description.takes_checkpoints = True
        own_weights = checksum_of_weights(model) if description.checkpoint_dir else 0
        self.remote = Remote(description, model, optimizer, trained=placement.starts_on_pservers)
        self.updates: list[Update] = []
        self.iterations, dropout = Iterations(), Dropout(description.rank, description.world_size)
        own: dict[str, Stateful] = {"iterations": self.iterations, "dropout": dropout}
        self.script = ScriptState(self.remote, self.updates, description.checkpoint_dir, own)
        if self.remote.native.resumed:
            self.script.own_checkpoint.watch(model, own_weights)
        parts = self.updates, self.script, self.iterations, dropout
        self._observer = Observer(description, *parts, self._after_epochs)
        self.meetings = Meetings(self.remote, description, *parts, self._observer.known_samples)
        guesses = LookupGuesses[Table]() if self.remote.steps_travel else None
        for index, table in enumerate(self.remote.tables):
            load = functools.partial(self.meetings.load_table, index)
            table._attach(Link(self.remote.connection, index, guesses, load))
        self.comparison, self._unowned = Comparison(), UnownedGradients()
        # The optimizers that have not been closed.
        self._open: set[int] = set()
        self.remote.connection.before_finish = self._finish
        _jobs.add(self)

    @property
    def is_sync(self) -> bool:
        """A job with no pservers is, whatever its options say."""
        return self.description.sync or not self.description.endpoints

    def owners_of(self, optimizer: torch.optim.Optimizer) -> list[Update]:
        """The job's optimizers that have any of this one's parameters."""
        own = set(parameters_of(optimizer))
        active = (update for update in self.updates if not update.is_retired)
        return [update for update in active if own.intersection(update.parameters())]

    def place_later(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, choice: str
    ) -> Placement:
        """Checks an optimizer that comes after the first, and chooses where it runs."""
        if not self.is_sync:
            raise ValueError('several optimizers in one job need mode="sync"; use parameter groups')
        owners = self.owners_of(optimizer)
        for owner in owners:
            if owner.tables or (owner.on_pservers and not owner.placement.can_move):
                raise ValueError(
                    f"some of these parameters belong to the wrapped {owner.name}, which cannot "
                    "hand them over since it has tables or must stay on the pservers; change its "
                    "groups' settings instead. The first optimizer steps all tables"
                )
        if strangers := set(tables_of(model)).difference(self.remote.tables):
            raise ValueError(
                f"the table {strangers.pop().name!r} is not in the model that was wrapped first; "
                "give the first DistributedOptimizer one model that contains all tables"
            )
        handles = {table.handle for table in self.remote.tables}
        own = {*parameters_of(optimizer), *model.parameters()} - handles
        is_held = len(self.remote.mirrors_among(own)) == len(own)
        obstacle = None if is_held else "the pservers hold only the model that was wrapped first"
        obstacle = f"it takes over from {owners[0].name}" if owners else obstacle
        return place(optimizer, choice, self.description, is_first=False, obstacle=obstacle)

    def add(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        placement: Placement,
        *,
        global_batch_norm: bool,
    ) -> Update:
        """Every trainer adds the same optimizers in the same order, the first one too."""
        index, meetings, native = len(self.updates), self.meetings, self.remote.native
        layers = layers_of(model) if global_batch_norm and meetings.shared else {}
        meetings.set_up(index, len(layers))
        was_saved = self.script.add_model(model)
        meetings.copies.add_model(model, f"{index}.", from_trainer_0=not was_saved)
        meetings.statistics.share(layers)
        if self.description.world_size > 1 or native.saves or native.resumed or was_saved:
            self._observer.calls.observe(model)
        for earlier in self.updates:
            if earlier.pushes:
                earlier.pushes.send_late()

        for owner in self.owners_of(optimizer):
            owner.retire()
            self.iterations.retire(owner.index)

        own_state = optimizer.state
        update = Update(index, optimizer, self.remote, placement, self._new_gradients)
        self.updates.append(update)
        self._open = {i for i in self._open if not self.updates[i].is_retired} | {index}
        self.iterations.add_optimizer(index)
        self._start(update, own_state)
        if self.description.world_size > 1:
            self._unowned.watch(model)
            active = (each for each in self.updates if not each.is_retired)
            self._unowned.leave_out(p for each in active for p in each.parameters())
        return update

    def add_group(self, update: Update, group: dict[str, object]) -> None:
        """The pservers' groups are fixed, so the trainers take the optimizer over."""
        if update.on_pservers:
            if not update.placement.can_move:
                raise NotImplementedError(
                    'add_param_group needs mode="sync", and update="trainers" with 16-bit '
                    "parameters or a compression; or give the optimizer all its groups at the start"
                )
            update.move_to_trainers("it has got another group")
        self.meetings.set_up(update.index)
        update.optimizer.add_param_group(group)
        update.follow_groups()
        update.gradients.hook()
        self.remote.values.leave_to_trainers(self.remote.mirrors_among(update.dense))
        self._unowned.leave_out(update.dense)
        self.meetings.copies.take_from(0, update, update.optimizer.param_groups[-1]["params"])
        self.script.restore_optimizer(update)
        self.script.restore_groups()

    def close(self, update: Update, error: BaseException | None) -> None:
        """The job ends with its last optimizer, or with an error."""
        self._open.discard(update.index)
        if error is not None or not self._open:
            self.remote.connection.end(error)
            self.meetings.peers.close()

    def join(self) -> None:
        """Sits out until every trainer has come here or has finished."""
        self.meetings.sit_out(finished=False)
        # While all trainers go on, a stop waits for the next step, and so for the epoch's end.
        if not self.is_sync or any(note.want is Want.FINISH for note in self.meetings.rounds.notes):
            self.remote.connection.stop_if_asked()

    def _after_epochs(self) -> None:
        """In mode geo, what the script saves after its loop is then the merged model."""
        if self.remote.is_geo:
            self.join()

    def _start(self, update: Update, own_state: Mapping[torch.Tensor, dict[str, object]]) -> None:
        """Gives a new optimizer its place, and the checkpoint's state or else trainer 0's."""
        saved, placement = self.script.saved_optimizer(update.index), update.placement
        update.steps = self.remote.native.steps if update.index == 0 else 0
        is_fresh = saved is None and (self.remote.native.initial or update.index > 0)
        if update.on_pservers and is_fresh and any(s.get("step", 1) for s in own_state.values()):
            update.optimizer.state = own_state
            update.send_changes()
        if saved and "state" not in saved and not update.on_pservers:
            raise ValueError(f"the checkpoint is of another optimizer than this {update.name}")
        # Trainer 0 has written its state before anyone reads it.
        self.meetings.set_up(update.index)
        if placement.reason:
            update.move_to_trainers(placement.reason)
            if is_fresh:
                self.meetings.copies.take_from(0, update, update.unmirrored())
        elif saved and "state" in saved and placement.can_move:
            update.move_to_trainers("it ran there before the checkpoint")
        self.script.restore_optimizer(update)
        self.script.register({})

    def _new_gradients(self, update: Update) -> Gradients:
        return Gradients(
            update.parameters,
            self._observer.parts,
            trainers=self.description.world_size if self.meetings.shared else 1,
            merge=functools.partial(self.meetings.read, update),
            fetch_spent=update.fetch_spent,
        )

    def _finish(self) -> None:
        remote, native = self.remote, self.remote.native
        self.meetings.sit_out(finished=True)
        if native.saves:
            self.script.save(finished=not native.stopping)
        remote.staging.finish()
        if remote.rank == 0:
            named = {mirror.name: mirror.tensor for mirror in remote.mirrors}
            named |= self.meetings.copies.named_tensors()
            self.comparison.write(self.updates[0].steps, named, remote.tables)
        # The models are left plain ones, but for their tables.
        for update in self.updates:
            update.release()
        self._observer.release()
        self._unowned.release()
        self.script.own_checkpoint.release()
        self.meetings.statistics.release()
        self.meetings.peers.close()
