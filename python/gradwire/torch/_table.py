"""What a module keeps of a table whose rows live on the pservers: its handle and its state."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradwire import _native, _specs
from gradwire._connection import Connection
from gradwire._rows import WEIGHTS, Rows, read_rows
from gradwire.torch._callers import argument_of_caller
from gradwire.torch._followed_rows import FollowedRows
from gradwire.torch._handle import Handle, new_handle
from gradwire.torch._ids import Ids, signed, unsigned
from gradwire.torch._lookup_guesses import LookupGuesses
from gradwire.torch._mirror import span
from gradwire.torch._row_gradients import RowGradients


@dataclass
class Link:
    """Where a table's rows are, once an optimizer has it."""

    connection: Connection
    index: int
    # The job's tables share it. With no pservers there is no exchange to save, and it is None.
    guesses: "LookupGuesses[Table] | None"
    # Replaces parts of the table, by their contents. It returns False if it leaves that to another
    # trainer, which may do so at any time.
    load: Callable[[Mapping[str, Rows]], bool]
    may_keep_padding_row: bool = True


class Table(torch.nn.Module):  # type: ignore[misc]
    """What Embedding and EmbeddingBag share."""

    # If it is set, it has the rows in place of `_own_rows`.
    _followed: FollowedRows | None = None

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
        row_type: str = "float32",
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
                "a table's optimizer must be gradwire.SGD, Adam, AdamW, Adagrad, RowwiseAdagrad "
                "or Ftrl"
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
            row_type=row_type,
        )
        self._may_drop_rows = bool(expire_after or max_rows)
        self._parameters["handle"] = new_handle(name, device, dtype)
        self._link: Link | None = None
        # Until there is a link. In order of unsigned id.
        self._own_ids = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._own_rows = torch.zeros(0, dim, dtype=torch.float32, device="cpu")
        # In a job only `load` changes the padding id's row, so it is fetched once.
        self._padding_row: torch.Tensor | None = None
        self._row_gradients = RowGradients(self.name, self.dim)
        self._hook_handle()

    @property
    def handle(self) -> Handle:
        """The one parameter. A step needs it often, and a module's own way to find it is slow."""
        handle: Handle = self._parameters["handle"]
        return handle

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, dim={self.dim}{padding}"

    def export(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All the ids, as int64 in unsigned order, and their rows."""
        if self._followed:
            return self._followed.export()
        if self._link is None:
            return self._own_ids.clone(), self._own_rows.clone()
        rows = read_rows(self._link.connection.native, self._link.index, WEIGHTS)
        return signed(rows.ids), torch.from_numpy(rows.records).view(-1, self.dim)

    def load(self, ids: Ids, rows: torch.Tensor) -> None:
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
        self._forget_padding_row()
        if self._link is None:
            self._own_ids, self._own_rows, self._followed = signed(keys), values, None
        else:
            given = Rows(keys, values.numpy(), keys[:0])
            self._link.may_keep_padding_row = self._link.load({WEIGHTS: given})

    def _attach(self, link: Link) -> None:
        self._link, self._padding_row, self._followed = link, None, None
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

    def _own_handle(self) -> Handle:
        """The handle, which must still be the one whose gradient stands for the rows'."""
        handle = self.handle
        if id(handle) != self._hooked_id:
            raise RuntimeError(
                f"the handle of the table {self.name!r} was replaced, as by functional_call or "
                "DataParallel, which cannot replace its rows"
            )
        return handle

    def _read_padding_row(self) -> torch.Tensor:
        """A matrix of one row, for a table that has a `padding_idx`."""
        if self._padding_row is not None:
            return self._padding_row
        assert self.padding_idx is not None
        ids = signed(np.array([self.padding_idx % 2**64], np.uint64))
        if self._link is None:
            return self._read_own(ids)
        row = torch.empty(1, self.dim, dtype=torch.float32, device="cpu")
        self._link.connection.native.pull_rows(self._link.index, span(ids), span(row), False)
        if self._link.may_keep_padding_row:
            self._padding_row = row
        return row

    def _forget_padding_row(self) -> None:
        self._padding_row = None

    def _read_own(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of ids from `as_ids`, for a table that is in no job."""
        if self._followed:
            return self._followed.read(ids)
        if len(self._own_ids) == 0:
            return self._own_rows.new_zeros(len(ids), self.dim)
        places = torch.from_numpy(unsigned(self._own_ids)[:-1].searchsorted(unsigned(ids)))
        return torch.where((self._own_ids[places] == ids)[:, None], self._own_rows[places], 0)

    def _gradient(self) -> _native.RowGradient | None:
        """This trainer's gradient for the rows, after the edits of the handle's gradient."""
        return self._row_gradients.current(self.handle)

    def _show_norm(self, norm: float | None) -> None:
        """Makes the handle's gradient stand for `norm`, and leaves the rows' gradients alone."""
        self._row_gradients.show(self.handle, norm)

    def _clear_gradient(self) -> None:
        self._row_gradients.clear(self.handle)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        # Outside a job the rows are the table's own, since scripts edit a state in place.
        is_own = not self._link and not self._followed
        saved = (self._own_ids.clone(), self._own_rows) if is_own else self.export()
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
        state["_padding_row"] = state["_followed"] = None
        del state["_row_gradients"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._row_gradients = RowGradients(self.name, self.dim)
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


def tables_of(model: torch.nn.Module) -> list[Table]:
    tables: dict[str, Table] = {}
    for module in model.modules():
        if isinstance(module, Table) and tables.setdefault(module.name, module) is not module:
            raise ValueError(f"two tables are named {module.name!r}; to share one, use one module")
    return list(tables.values())
