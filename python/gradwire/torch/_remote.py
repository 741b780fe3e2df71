"""The part of a script's job that is on the pservers: its first model's tensors and tables."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from gradwire import _native, _specs
from gradwire._connection import Connection
from gradwire.torch._gradients.pushes import Pushes
from gradwire.torch._gradients.watch import unwatched
from gradwire.torch._mirror import Mirror, mirrors_of, span
from gradwire.torch._rules import obstacle_of, rule_of
from gradwire.torch._staging import Staging
from gradwire.torch._table import tables_of
from gradwire.torch._values import Values

Rules = list[_specs.Optimizer]


class Remote:
    """The pservers have a rule for each of the first optimizer's groups, then one for each table,
    and then those of the later optimizers that they have adopted.
    """

    def __init__(
        self,
        description: _native.Description,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        trained: bool,
    ) -> None:
        """Returns when all trainers have joined, with the job's values in the model.

        `trained` says whether the pservers start out running the optimizer.
        """
        self.rank, self.has_pservers = description.rank, bool(description.endpoints)
        # In mode geo, this process has the model and the optimizer's state that its steps use.
        self.is_geo = self.has_pservers and description.geo
        self.steps_travel = self.has_pservers and not self.is_geo
        self.tables = tables_of(model)
        handles = {id(table.handle) for table in self.tables}
        self.mirrors = mirrors_of(model, optimizer.param_groups, handles, trained=trained)
        self._numbers = {id(mirror.tensor): i for i, mirror in enumerate(self.mirrors)}
        self.staging = Staging(self.mirrors)
        self._describe(description, optimizer)
        # The first optimizer's rules, and the later ones'. No rule is used before it is set.
        self._rules: list[Rules] = [[_specs.SGD(0)] * len(optimizer.param_groups)]
        if obstacle_of(optimizer) is None:
            self._rules[0] = [rule_of(type(optimizer), group) for group in optimizer.param_groups]
        self._adopted, self._sent = "", itertools.count()
        self.connection = Connection(description, self._hyperparameters(0), self.mirrors)
        self.native.take_changed()
        writes = self.rank == 0 or description.sync or self.is_geo
        self.values = Values(self.connection, self.staging, self.mirrors, writes_weights=writes)
        keeps_its_own = self.rank == 0 and self.native.initial and not description.compresses
        self.values.land([] if keeps_its_own else range(len(self.mirrors)))

    @property
    def native(self) -> _native.Client:
        return self.connection.native

    @property
    def table_groups(self) -> list[int]:
        """The first optimizer's groups whose settings train a table."""
        pairs = zip(self.tables, self._table_groups, strict=True)
        with unwatched():
            learning = [(table, group) for table, group in pairs if table.handle.requires_grad]
        return [group for table, group in learning if group is not None and not table.optimizer]

    def mirrors_among(self, parameters: Iterable[torch.Tensor]) -> dict[int, Mirror]:
        """The mirrors of those that the pservers hold, by their numbers."""
        numbers = (self._numbers.get(id(parameter)) for parameter in parameters)
        return {number: self.mirrors[number] for number in numbers if number is not None}

    def adopt(self, optimizer: torch.optim.Optimizer) -> int:
        """Has the pservers run a later optimizer. Returns its place for `set_rule`."""
        first = len(self.tables) + sum(map(len, self._rules))
        for number, group in enumerate(optimizer.param_groups, first):
            for index, mirror in self.mirrors_among(group["params"]).items():
                mirror.group = number
                self._adopted += f" adopted {{ key: {index} value: {number} }}"
        self._rules.append([rule_of(type(optimizer), group) for group in optimizer.param_groups])
        return len(self._rules) - 1

    def set_rule(self, place: int, group: int, rule: _specs.Optimizer) -> None:
        self._rules[place][group] = rule

    def send_step(
        self, pushes: Pushes | None, clip_norm: float, loss: torch.Tensor | float, *, works: bool
    ) -> float:
        """Sends the dense gradients and the script's edits, and returns the loss as a number."""
        self.connection.set_hyperparameters(self._hyperparameters(clip_norm))
        # A backward pass that raised has left its last reads open.
        self.staging.flush()
        number: list[float] = []
        self.staging.read_number(loss, number.append)
        # A frozen teacher that follows its student through `.data` shows that after one step.
        self.values.send_edits(buffers=works, thorough=next(self._sent) == 1)
        if pushes:
            pushes.push()
        self.staging.finish()
        if pushes:
            pushes.end_step()
        return number[0]

    def send_rows(self) -> None:
        for index, table in enumerate(self.tables):
            if held := table._gradient():
                self.native.push_row_gradient(index, held)

    def land(self) -> None:
        self.values.land(self.native.take_changed())

    def _describe(self, description: _native.Description, optimizer: torch.optim.Optimizer) -> None:
        for mirror in self.mirrors:
            description.add_tensor(mirror.name, span(mirror.host), mirror.group or 0, mirror.spec())
        groups = optimizer.param_groups
        group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        self._table_groups = [group_of.get(id(table.handle)) for table in self.tables]
        for i, (table, group) in enumerate(zip(self.tables, self._table_groups, strict=True)):
            if table._link is not None:
                raise ValueError(
                    f"the rows of {table.name!r} belong to an earlier DistributedOptimizer"
                )
            if table.optimizer is None and table.handle.requires_grad:
                if group is None:
                    raise ValueError(
                        f"no optimizer trains the table {table.name!r}; give it one, freeze it, or "
                        "put its parameters() in the optimizer that you wrap first"
                    )
                if obstacle := obstacle_of(optimizer):
                    raise ValueError(
                        f"the table {table.name!r} is trained on the pservers, but {obstacle}; "
                        "give it an optimizer of its own, such as gradwire.Adam(0.001)"
                    )
            rows = span(table._own_ids), span(table._own_rows)
            description.add_table(table.name, table._spec._text(), len(groups) + i, *rows)

    def _hyperparameters(self, clip_norm: float) -> str:
        first, *later = self._rules
        of_tables: Sequence[_specs.Optimizer] = [
            table.optimizer or (_specs.SGD(0) if group is None else first[group])
            for table, group in zip(self.tables, self._table_groups, strict=True)
        ]
        rules = [*first, *of_tables, *(rule for each in later for rule in each)]
        # Many tables may have one rule, whose text is then made once.
        texts = {key: rule._text() for key, rule in {id(rule): rule for rule in rules}.items()}
        groups = " ".join(texts[id(rule)] for rule in rules)
        return groups + _specs.hyperparameters([], clip_norm) + self._adopted
