"""Modules whose rows live on the pservers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from gradwire import _native, _specs
from gradwire._connection import Connection
from gradwire._rows import WEIGHTS, Rows, read_rows, write_rows
from gradwire.torch._mirror import span


def as_ids(ids: torch.Tensor) -> torch.Tensor:
    """Flat int64 on the CPU, with the bits of the ids."""
    if (
        not isinstance(ids, torch.Tensor)
        or ids.is_floating_point()
        or ids.is_complex()
        or ids.dtype == torch.bool
    ):
        raise TypeError(
            f"ids must be a tensor of integers, not {getattr(ids, 'dtype', type(ids).__name__)}"
        )
    signed = ids.view(torch.int64) if ids.dtype == torch.uint64 else ids
    return signed.to("cpu", torch.int64).contiguous().view(-1)


def unsigned(ids: torch.Tensor) -> NDArray[np.uint64]:
    array: NDArray[np.uint64] = as_ids(ids).numpy().view(np.uint64)
    return array


def signed(ids: NDArray[np.uint64]) -> torch.Tensor:
    return torch.from_numpy(ids.view(np.int64))


@dataclass
class Link:
    """Where a table's rows are, once an optimizer has it."""

    connection: Connection
    index: int


class Table(torch.nn.Module):  # type: ignore[misc]
    """What Embedding and EmbeddingBag share."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        uniform: float = 0.01,
        optimizer: _specs.Optimizer | None = None,
        admit_after: int = 0,
        expire_after: int = 0,
        max_rows: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(name, str) or not name:
            raise TypeError("a table's first argument is its name, since it needs no size")
        if dim < 1:
            raise ValueError(f"dim must be at least 1, not {dim}")
        if optimizer is not None and not isinstance(optimizer, _specs.Optimizer):
            raise TypeError(
                "a table's optimizer must be gradwire.SGD, Adam, AdamW, Adagrad or Ftrl"
            )
        self.name, self.dim, self.optimizer = name, dim, optimizer
        self._spec = _specs.Table(
            dim,
            uniform=uniform,
            admit_after=admit_after,
            expire_after=expire_after,
            max_rows=max_rows,
        )
        # It stands for the rows among the parameters, and its gradient is the norm of theirs. So
        # groups, freezing, `.to()`, `zero_grad` and `clip_grad_norm_` all reach the table.
        self.handle = torch.nn.Parameter(torch.zeros(1))
        self._link: Link | None = None
        # Until there is a link. In order of unsigned id.
        self._own_ids, self._own_rows = torch.zeros(0, dtype=torch.int64), torch.zeros(0, dim)
        # Ids and gradients: by backward pass until that reaches the handle, and then added up.
        self._arriving: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._hooked: torch.Tensor | None = None
        self._held: tuple[torch.Tensor, torch.Tensor] | None = None
        self._norm = 0.0

    def extra_repr(self) -> str:
        return f"{self.name!r}, dim={self.dim}"

    def export(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All the ids, as int64 in unsigned order, and their rows."""
        if self._link is None:
            return self._own_ids.clone(), self._own_rows.clone()
        rows = read_rows(self._link.connection.native, self._link.index, WEIGHTS)
        return signed(rows.ids), torch.from_numpy(rows.records).view(-1, self.dim)

    def load(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Makes these the table's only rows."""
        keys = unsigned(ids)
        if rows.shape != (len(keys), self.dim):
            shape = (len(keys), self.dim)
            raise ValueError(f"{self.name!r} needs rows of the shape {shape}, not {rows.shape}")
        keys, order = np.unique(keys, return_index=True)
        if len(keys) < len(rows):
            raise ValueError(f"an id of {self.name!r} has two rows")
        values = rows.detach().to("cpu", torch.float32)[torch.from_numpy(order)].contiguous()
        if self._link is None:
            self._own_ids, self._own_rows = signed(keys), values
        else:
            given = Rows(keys, values.numpy(), keys[:0])
            write_rows(self._link.connection.native, self._link.index, WEIGHTS, given)

    def _attach(self, link: Link) -> None:
        self._link = link
        self._own_ids, self._own_rows = self._own_ids[:0].clone(), self._own_rows[:0].clone()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError(
                f"{self.name!r} cannot be traced; make a plain module of its export()"
            )
        if self._link and self.handle.requires_grad and self._hooked is not self.handle:
            self.handle.register_post_accumulate_grad_hook(self._end_backward)
            self.__dict__["_hooked"] = self.handle
        # The caller may refill its tensor before the step.
        rows = _Lookup.apply(self.handle, self, as_ids(ids).clone())
        return rows.view(*ids.shape, self.dim)

    def _read(self, ids: torch.Tensor) -> torch.Tensor:
        if self._link is not None:
            rows = torch.empty(len(ids), self.dim, dtype=torch.float32, device="cpu")
            learns = self.training and self.handle.requires_grad
            self._link.connection.native.pull_rows(self._link.index, span(ids), span(rows), learns)
            return rows
        if len(self._own_ids) == 0:
            return self._own_rows.new_zeros(len(ids), self.dim)
        places = torch.from_numpy(unsigned(self._own_ids)[:-1].searchsorted(unsigned(ids)))
        return torch.where((self._own_ids[places] == ids)[:, None], self._own_rows[places], 0)

    def _add_gradient(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._link is None:
            raise RuntimeError(
                f"the table {self.name!r} is trained only by a DistributedOptimizer; wrap the "
                "optimizer, or freeze the table"
            )
        parts = self._arriving.setdefault(torch._C._current_graph_task_id(), [])
        parts.append((ids, gradient.to("cpu", torch.float32)))

    def _end_backward(self, _: torch.Tensor) -> None:
        new = self._arriving.pop(torch._C._current_graph_task_id(), [])
        parts = [*filter(None, [self._gradient()]), *new]
        if not parts:
            return
        ids, gradients = self._held = (
            torch.cat([p[0] for p in parts]),
            torch.cat([p[1] for p in parts]),
        )
        self._show_norm(_native.norm_of_rows(span(ids), span(gradients)))

    def _show_norm(self, norm: float | None) -> None:
        """Makes the handle's gradient stand for `norm`, and leaves the rows' gradients alone."""
        with torch._C.DisableTorchFunctionSubclass():
            shown = torch.Tensor.grad.__get__(self.handle)
            if norm is None:
                shown = None
            elif shown is None:
                shown = torch.full_like(self.handle, norm)
            else:
                shown.detach().fill_(norm)
            torch.Tensor.grad.__set__(self.handle, shown)
            self._norm = 0.0 if shown is None else shown.item()

    def _gradient(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """This trainer's ids and row gradients, after the edits of the handle's gradient."""
        with torch._C.DisableTorchFunctionSubclass():
            shown = torch.Tensor.grad.__get__(self.handle)
            now = None if shown is None else shown.item()
        if now is None or (now == 0 and self._norm != 0):
            self._held = None
        elif self._held is not None and now != self._norm and 0 < self._norm < math.inf:
            self._held[1].mul_(now / self._norm)
            self._norm = now
        return self._held

    def _take_gradient(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        held, self._held, self._arriving = self._gradient(), None, {}
        self._show_norm(None)
        return held

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + "ids"], destination[prefix + "rows"] = self.export()

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = [prefix + "ids", prefix + "rows"]
        unexpected += [key for key in state if key.startswith(prefix) and key not in own]
        if lacking := [key for key in own if key not in state]:
            missing += lacking
        else:
            self.load(*(state[key] for key in own))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the rows of this moment, and no part in the job."""
        ids, rows = self.export()
        return {
            **super().__getstate__(),
            "_link": None,
            "_held": None,
            "_hooked": None,
            "_arriving": {},
            "_own_ids": ids,
            "_own_rows": rows,
        }


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, handle: torch.Tensor, table: Table, ids: torch.Tensor
    ) -> torch.Tensor:
        context.table, context.ids = table, ids
        return table._read(ids).to(handle)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        context.table._add_gradient(context.ids, gradient.detach())
        return gradient.new_zeros(1), None, None


class Embedding(Table):
    """As `torch.nn.Embedding`, with a row for any 64-bit id.

    New rows are uniform in [-uniform, uniform). With no `optimizer` of its own, the table is
    trained as its parameter group says. The limits mean what the job flags of the same names do.
    """

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._look_up(ids)


class EmbeddingBag(Table):
    """As `torch.nn.EmbeddingBag`, with the further arguments of `Embedding`."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **table: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be sum, mean or max, not {mode!r}")
        super().__init__(name, dim, **table)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows = self._look_up(ids).view(-1, self.dim)
        return functional.embedding_bag(
            torch.arange(len(rows), device=rows.device).view(ids.shape),
            rows,
            None if offsets is None else offsets.to(rows.device, torch.int64),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
        )


def tables_of(model: torch.nn.Module) -> list[Table]:
    tables: dict[str, Table] = {}
    for module in model.modules():
        if isinstance(module, Table) and tables.setdefault(module.name, module) is not module:
            raise ValueError(f"two tables are named {module.name!r}; to share one, use one module")
    return list(tables.values())
