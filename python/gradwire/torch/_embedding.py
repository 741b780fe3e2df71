"""Modules whose rows live on the pservers."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from gradwire import _specs
from gradwire._connection import Connection
from gradwire._rows import WEIGHTS, Rows, read_rows, write_rows
from gradwire.torch._callers import argument_of_caller
from gradwire.torch._handle import SHAPE, Handle, new_handle
from gradwire.torch._mirror import span
from gradwire.torch._row_gradients import Gradient, RowGradients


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
        padding_idx: int | None = None,
        *,
        uniform: float = 0.01,
        optimizer: _specs.Optimizer | None = None,
        admit_after: int = 0,
        expire_after: int = 0,
        max_rows: int = 0,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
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
        if max_norm is not None or scale_grad_by_freq:
            keyword = "scale_grad_by_freq" if scale_grad_by_freq else "max_norm"
            raise ValueError(f"Gradwire does not implement the {keyword} of the table {name!r}")
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"the table {name!r} needs a floating-point dtype, not {dtype}")
        if padding_idx is not None and not -(2**63) <= operator.index(padding_idx) < 2**64:
            raise ValueError(f"the padding_idx of {name!r} must fit in 64 bits, not {padding_idx}")
        self.name, self.dim, self.optimizer = name, dim, optimizer
        self.padding_idx = None if padding_idx is None else operator.index(padding_idx)
        self._spec = _specs.Table(
            dim,
            uniform=uniform,
            admit_after=admit_after,
            expire_after=expire_after,
            max_rows=max_rows,
        )
        self._may_drop_rows = bool(expire_after or max_rows)
        self.handle = new_handle(name, device, dtype)
        self._link: Link | None = None
        # Until there is a link. In order of unsigned id.
        self._own_ids = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._own_rows = torch.zeros(0, dim, dtype=torch.float32, device="cpu")
        # In a job only `load` changes the padding id's row, so it is fetched once.
        self._padding_row: torch.Tensor | None = None
        self._row_gradients = RowGradients(self.name)
        self._hook_handle()

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, dim={self.dim}{padding}"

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
        padding = self._find_padding(signed(keys))
        if padding is not None and self._may_drop_rows and values[padding].any():
            raise ValueError(
                f"the padding row of {self.name!r} must be zeros, since expire_after or max_rows "
                "would drop it"
            )
        self._padding_row = None
        if self._link is None:
            self._own_ids, self._own_rows = signed(keys), values
        else:
            given = Rows(keys, values.numpy(), keys[:0])
            write_rows(self._link.connection.native, self._link.index, WEIGHTS, given)

    def _attach(self, link: Link) -> None:
        self._link, self._padding_row = link, None
        self._own_ids, self._own_rows = self._own_ids[:0].clone(), self._own_rows[:0].clone()

    def _hook_handle(self) -> None:
        """A new handle is hooked at once, so that a script's hooks come after this one."""
        handle = self.handle
        self._hooked_id, learns = id(handle), handle.requires_grad
        handle.requires_grad_().register_post_accumulate_grad_hook(self._row_gradients.end_backward)
        # After `swap_tensors`, a tensor's hooks run only once they have been assigned again.
        handle._post_accumulate_grad_hooks = handle._post_accumulate_grad_hooks
        handle.requires_grad_(learns)

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Serves `.to()` and the like, some of which replace the handle by a plain parameter."""
        with torch._C.DisableTorchFunctionSubclass():
            super()._apply(convert, recurse)
        if not isinstance(plain := self.handle, Handle):
            plain.__class__, plain.table_name = Handle, self.name
            self._hook_handle()
        return self

    def _find_padding(self, ids: torch.Tensor) -> torch.Tensor | None:
        """A mask of the padding among ids from `as_ids`, or None if there is none."""
        if self.padding_idx is None:
            return None
        mask = ids.numpy().view(np.uint64) == np.uint64(self.padding_idx % 2**64)
        return torch.from_numpy(mask) if mask.any() else None

    def _look_up(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A matrix with a row for each id, and the mask of the padding."""
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError(
                f"{self.name!r} cannot be traced; make a plain module of its export()"
            )
        handle = self.handle
        if id(handle) != self._hooked_id:
            raise RuntimeError(
                f"the handle of the table {self.name!r} was replaced, as by functional_call or "
                "DataParallel, which cannot replace its rows"
            )
        # The caller may refill its tensor before the step.
        flat = as_ids(ids).clone()
        padding = self._find_padding(flat)
        with torch._C.DisableTorchFunctionSubclass():
            return _Lookup.apply(handle, self, flat, padding), padding

    def _read_padding_row(self, ids: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        if self._padding_row is None or self._link is None:
            self._padding_row = self._read(ids[padding][:1], learns=False)
        return self._padding_row

    def _read(self, ids: torch.Tensor, *, learns: bool) -> torch.Tensor:
        if self._link is not None:
            rows = torch.empty(len(ids), self.dim, dtype=torch.float32, device="cpu")
            self._link.connection.native.pull_rows(self._link.index, span(ids), span(rows), learns)
            return rows
        if len(self._own_ids) == 0:
            return self._own_rows.new_zeros(len(ids), self.dim)
        places = torch.from_numpy(unsigned(self._own_ids)[:-1].searchsorted(unsigned(ids)))
        return torch.where((self._own_ids[places] == ids)[:, None], self._own_rows[places], 0)

    def _gradient(self) -> Gradient | None:
        """This trainer's ids and row gradients, after the edits of the handle's gradient."""
        return self._row_gradients.current(self.handle)

    def _show_norm(self, norm: float | None) -> None:
        """Makes the handle's gradient stand for `norm`, and leaves the rows' gradients alone."""
        self._row_gradients.show(self.handle, norm)

    def _take_gradient(self) -> Gradient | None:
        return self._row_gradients.take(self.handle)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        # Outside a job the rows are the table's own, since scripts edit a state in place.
        saved = self.export() if self._link else (self._own_ids.clone(), self._own_rows)
        destination[prefix + "ids"], destination[prefix + "rows"] = saved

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
        exported = _claim_exported_rows(self.name)
        own = [prefix + "ids", prefix + "rows"]
        unexpected += [key for key in state if key.startswith(prefix) and key not in own]
        if exported:
            unexpected[:] = [key for key in unexpected if key not in exported]
            self.load(*exported.values())
        elif lacking := [key for key in own if key not in state]:
            missing += lacking
        else:
            self.load(*(state[key] for key in own))

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise self._no_weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise self._no_weight()
        super().__setattr__(name, value)

    def _no_weight(self) -> AttributeError:
        return AttributeError(
            f"the table {self.name!r} has no weight, since its rows are on the pservers. Its "
            "export() and load() read and write them, and its handle has their device, dtype and "
            "requires_grad"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the rows of this moment, and no part in the job."""
        ids, rows = self.export()
        state = {**super().__getstate__(), "_link": None, "_own_ids": ids, "_own_rows": rows}
        del state["_row_gradients"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._row_gradients = RowGradients(self.name)
        self._hook_handle()


def _claim_exported_rows(name: str) -> dict[str, torch.Tensor]:
    """A table's ids and rows in the state being loaded, if `gradwire export` wrote that state.

    There they have the table's name for a prefix, and the ids are unsigned. PyTorch shows a module
    only the keys with its own prefix, so they are taken from the copy of the whole state that
    `load_state_dict` has made. They leave it, or a module of the same name would find them.
    """
    whole = argument_of_caller(torch.nn.modules.module, "load_state_dict", "state_dict")
    if whole is None:
        return {}
    # A table that the model has in two places is loaded twice.
    claimed: dict[str, dict[str, torch.Tensor]] = vars(whole).setdefault("_claimed_tables", {})
    ids, rows = f"{name}.ids", f"{name}.rows"
    if getattr(whole.get(ids), "dtype", None) == torch.uint64 and rows in whole:
        claimed[name] = {key: whole.pop(key) for key in (ids, rows)}
    return claimed.get(name, {})


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        handle: torch.Tensor,
        table: Table,
        ids: torch.Tensor,
        padding: torch.Tensor | None,
    ) -> torch.Tensor:
        context.table, context.ids, context.places = table, ids, None
        learns = table.training and handle.requires_grad
        if padding is None:
            return table._read(ids, learns=learns).to(handle)
        # The pservers do not hear of the padding.
        context.places = torch.from_numpy(np.flatnonzero(~padding.numpy()))
        context.ids = ids.index_select(0, context.places)
        rows = table._read_padding_row(ids, padding).expand(len(ids), -1).clone()
        rows.index_copy_(0, context.places, table._read(context.ids, learns=learns))
        return rows.to(handle)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        table = context.table
        if table._link is None:
            raise RuntimeError(
                f"the table {table.name!r} is trained only by a DistributedOptimizer; wrap the "
                "optimizer, or freeze the table"
            )
        rows = gradient.detach().to("cpu", torch.float32)
        if context.places is not None:
            rows = rows.index_select(0, context.places)
        table._row_gradients.add(context.ids, rows)
        return gradient.new_zeros(SHAPE), None, None, None


class Embedding(Table):
    """As `torch.nn.Embedding`, with a row for any 64-bit id.

    New rows are uniform in [-uniform, uniform). With no `optimizer` of its own, the table is
    trained as its parameter group says. The limits mean what the job flags of the same names do.

    A negative `padding_idx` is the id with the same bits. `sparse` and `norm_type` change nothing,
    and `max_norm` and `scale_grad_by_freq` are refused.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._look_up(ids)[0].view(*ids.shape, self.dim)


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

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, padding = self._look_up(ids)
        places, padding_place = torch.arange(len(rows), device=rows.device), None
        if padding is not None:
            # PyTorch leaves out one index, so all the padding takes the place of the first.
            padding_place = int(padding.numpy().argmax())
            places.masked_fill_(padding.to(rows.device), padding_place)
        return functional.embedding_bag(
            places.view(ids.shape),
            rows,
            None if offsets is None else offsets.to(rows.device, torch.int64),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding_place,
        )


def tables_of(model: torch.nn.Module) -> list[Table]:
    tables: dict[str, Table] = {}
    for module in model.modules():
        if isinstance(module, Table) and tables.setdefault(module.name, module) is not module:
            raise ValueError(f"two tables are named {module.name!r}; to share one, use one module")
    return list(tables.values())
