"""One trainer's part in a job: its model's tensors and tables, step by step."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from gradwire import _native, _specs
from gradwire._connection import Connection
from gradwire._errors import CollectiveError
from gradwire._group import World
from gradwire.torch._batch_norm import Statistics, layers_of
from gradwire.torch._embedding import Link, tables_of
from gradwire.torch._gradients import Gradients
from gradwire.torch._mirror import mirrors_of, span
from gradwire.torch._script_state import ScriptState
from gradwire.torch._staging import Staging
from gradwire.torch._values import Values


class Job:
    def __init__(
        self,
        description: _native.Description,
        model: torch.nn.Module,
        groups: list[dict[str, Any]],
        rules: Sequence[_specs.Optimizer],
        *,
        global_batch_norm: bool,
    ) -> None:
        """Returns when all trainers have joined, with trainer 0's values in the model."""
        self.rank, self.world_size = description.rank, description.world_size
        for name, module in model.named_modules():
            if (
                self.world_size > 1
                and getattr(module, "max_norm", None)
                and hasattr(module, "sparse")
            ):
                raise ValueError(
                    f"Gradwire does not implement the max_norm of {name or 'a module'}"
                )
        self.tables = tables_of(model)
        self.mirrors = mirrors_of(model, groups, {id(table.handle) for table in self.tables})
        self._staging = Staging(self.mirrors)
        self._warned = False
        self._describe(description, groups)
        layers = (
            layers_of(model)
            if global_batch_norm and description.sync and self.world_size > 1
            else {}
        )
        description.add_setting("the number of batch normalizations to share", str(len(layers)))

        def connect(address: str) -> list[str]:
            hyperparameters = self._hyperparameters(rules, 0)
            self.connection = Connection(description, hyperparameters, self.mirrors, address)
            return self.connection.native.addresses()

        self._statistics = None
        if layers and description.endpoints:
            options = _native.Options.from_environment()
            options.master_addr = description.endpoints[0].rpartition(":")[0].strip("[]")
            self._patience = options.timeout + 1
            try:
                world = World(options, options.timeout, connect)
            except CollectiveError:
                self._await_verdict()
                raise
            self._statistics = Statistics(world, layers, self._await_verdict)
        else:
            connect("")
        self.connection.native.take_changed()
        self.initial = self.connection.native.initial
        self._values = Values(
            self.connection,
            self._staging,
            self.mirrors,
            alone=self.world_size == 1,
            writes_weights=self.rank == 0 or description.sync,
        )
        keeps_its_own = self.rank == 0 and self.initial and not description.compresses
        self._values.land([] if keeps_its_own else range(len(self.mirrors)))
        self.script = ScriptState(self.connection, groups, self.rank)
        for index, table in enumerate(self.tables):
            table._attach(Link(self.connection, index))
        self.gradients = Gradients(
            self.connection, self._staging, self.mirrors, early=bool(description.endpoints)
        )

    def step(
        self,
        rules: Sequence[_specs.Optimizer],
        clip_norm: float | None,
        *,
        weight: float,
        loss: torch.Tensor | float,
        scale: float | None,
    ) -> float:
        """`scale` multiplies the gradients, if a GradScaler is in use. Returns the global loss."""
        if not 0 <= weight < math.inf:
            raise ValueError(f"samples must be finite and not negative, not {weight}")
        self.connection.stop_if_asked()
        if scale is not None and self._statistics:
            raise RuntimeError(
                "each trainer's GradScaler finds its own scale, so their gradients cannot meet in "
                'batch normalization; use bfloat16 with no scaler, or batch_norm="local"'
            )
        self.connection.set_hyperparameters(self._hyperparameters(rules, clip_norm))
        # A backward pass that raised has left its last reads open.
        self._staging.flush()
        own_loss: list[float] = []
        self._staging.read_number(loss, own_loss.append)
        self._values.send_edits(buffers=weight > 0)
        if scale is not None:
            self.gradients.send_late()
        self.gradients.push(1 if scale is None else scale)
        self._staging.finish()
        edited = self.gradients.end_step()
        if scale == 1:
            edited = "the model, by unscale_(),"
        if edited and scale in (None, 1) and self.world_size > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"the gradient of {edited} was changed after backward. That counts, but each "
                "trainer changes only its own part; to clip as one process does, pass clip_norm= "
                "instead",
                stacklevel=2,
            )
        for index, table in enumerate(self.tables):
            if held := table._take_gradient():
                rows = held[1] if scale is None else held[1].mul_(scale)
                self.connection.native.push_rows(index, span(held[0]), span(rows))
        if self._statistics:
            self._statistics.end_step()
        self.script.before_step()
        self.connection.wait(weight, own_loss[0])
        self._land()
        self.script.after_step()
        all_weights, losses = self.connection.native.totals
        if all_weights == 0:
            return math.nan
        self._check_share(weight / all_weights)
        return losses / all_weights

    def sit_out(self, *, finished: bool) -> None:
        """Until no other trainer has a step to make, or with `finished` ever will."""
        self._values.send_edits(buffers=False)
        self._staging.finish()
        self.gradients.withdraw()
        again = True
        while again:
            if self._statistics:
                self._statistics.end_step()
            self.script.before_commit()
            again = self.connection.native.sit_out(finished)
        self._land()
        if finished:
            self._staging.finish()
            self.script.before_commit(last=True)
        else:
            self.connection.stop_if_asked()

    def release(self) -> None:
        """Leaves the model a plain one, but for its tables."""
        self.gradients.send_late()
        if self._statistics:
            self._statistics.release()
            self._statistics.close()

    def _describe(self, description: _native.Description, groups: Sequence[dict[str, Any]]) -> None:
        for mirror in self.mirrors:
            description.add_tensor(mirror.name, span(mirror.host), mirror.group or 0, mirror.spec())
        group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        self._table_groups = [group_of.get(id(table.handle)) for table in self.tables]
        for i, (table, group) in enumerate(zip(self.tables, self._table_groups, strict=True)):
            if table._link is not None:
                raise ValueError(
                    f"the rows of {table.name!r} belong to an earlier DistributedOptimizer"
                )
            if group is None and table.optimizer is None and table.handle.requires_grad:
                raise ValueError(
                    f"no optimizer trains the table {table.name!r}; give it one, put its "
                    "parameters() in a group, or freeze it"
                )
            rows = span(table._own_ids), span(table._own_rows)
            description.add_table(table.name, table._spec._text(), len(groups) + i, *rows)

    def _hyperparameters(self, rules: Sequence[_specs.Optimizer], clip_norm: float | None) -> str:
        of_tables = [
            table.optimizer or (_specs.SGD(0) if group is None else rules[group])
            for table, group in zip(self.tables, self._table_groups, strict=True)
        ]
        return _specs.hyperparameters([*rules, *of_tables], clip_norm)

    def _await_verdict(self) -> None:
        """A trainer has left the collectives. Whether it comes back is for the pservers to say."""
        if hasattr(self, "connection"):
            self.connection.native.await_trouble(self._patience)

    def _land(self) -> None:
        self._values.land(self.connection.native.take_changed())

    def _check_share(self, share: float) -> None:
        if not self._statistics:
            return
        rows, all_rows = self._statistics.rows, self._statistics.all_rows
        self._statistics.rows = self._statistics.all_rows = 0
        if all_rows and abs(rows / all_rows - share) > 1e-3:
            raise RuntimeError(
                f"this trainer had {rows / all_rows:.0%} of the batch but {share:.0%} of the "
                "weight, so the step differs from one process's; call step(samples=len(batch))",
            )
