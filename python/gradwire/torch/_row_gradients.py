"""The gradients of a table's rows, and the gradient of its handle that stands for them."""

import math

import torch

from gradwire import _native
from gradwire.torch._handle import SHAPE
from gradwire.torch._mirror import span

# The square of so small a ratio adds nothing to a float32 norm.
_LARGEST_RATIO = 2**-12
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class RowGradients:
    """Adds up the rows' gradients, and does to them what a script does to the handle's gradient.

    The handle's gradient is the pair (norm, -ratio * norm), with a tiny ratio. Its 2-norm is the
    rows', and a bound that leaves it alone would leave every row alone. Scaling keeps the ratio,
    while clamping, adding and the like break it, and are refused. Each new pair has another ratio,
    so that adding an earlier gradient does not pass for a scaling.
    """

    def __init__(self, table_name: str, width: int) -> None:
        self._table_name, self._width = table_name, width
        # By backward pass, until that pass reaches the handle.
        self._arriving: dict[int, list[tuple[_native.IdList, torch.Tensor]]] = {}
        self._held: _native.RowGradient | None = None
        # The pair that `_held` corresponds to.
        self._shown: list[float] | None = None
        self._pairs_shown = 0

    def add(self, ids: _native.IdList, rows: torch.Tensor) -> None:
        """Takes one lookup's gradient during backward, as a float32 matrix on the CPU."""
        self._arriving.setdefault(torch._C._current_graph_task_id(), []).append((ids, rows))

    def end_backward(self, handle: torch.Tensor) -> None:
        """The handle's post-accumulate hook."""
        new = self._arriving.pop(torch._C._current_graph_task_id(), [])
        if not new:
            return
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the gradient of the table {self._table_name!r} cannot be differentiated, as "
                "backward(create_graph=True) asks; use torch.autograd.grad for the other tensors"
            )
        self._held = held = self.current(handle) or _native.RowGradient(self._width)
        for ids, rows in new:
            add_rows(held, ids, rows)
        self.show(handle, held.norm())

    def show(self, handle: torch.Tensor, norm: float | None) -> None:
        """Makes the handle's gradient stand for `norm`, and leaves the rows' gradients alone."""
        with torch._C.DisableTorchFunctionSubclass():
            if norm is None:
                self._shown = None
                torch.Tensor.grad.__set__(handle, None)
                return
            self._pairs_shown += 1
            ratio = _LARGEST_RATIO / (1 + self._pairs_shown * _GOLDEN_RATIO % 1)
            # Beside a NaN stands an infinity, so that `nan_to_num` does not pass for a clearing.
            second = -math.inf if math.isnan(norm) else -ratio * norm
            pair = torch.tensor([norm, second], dtype=handle.dtype, device="cpu")
            self._shown = pair.tolist()
            gradient = torch.Tensor.grad.__get__(handle)
            if gradient is None:
                torch.Tensor.grad.__set__(handle, pair.view(SHAPE).to(handle.device, copy=True))
            else:
                gradient.detach().copy_(pair)

    def current(self, handle: torch.Tensor) -> _native.RowGradient | None:
        """The sum so far, after the script's edits. Raises for an edit that rows cannot follow."""
        with torch._C.DisableTorchFunctionSubclass():
            gradient = torch.Tensor.grad.__get__(handle)
            now = None if gradient is None else gradient.tolist()[0]
            dtype = handle.dtype
        if now == self._shown:
            return self._held
        if now is None or now == [0, 0]:
            self._held = None
        elif (factor := _factor_between(self._shown, now, dtype)) is None:
            raise RuntimeError(
                f"the gradient of the table {self._table_name!r} was set or edited in a way that "
                "its rows cannot follow, as by clip_grad_value_. It can only be scaled, as by "
                "clip_grad_norm_, or cleared; leave the table's handle out of other edits"
            )
        elif self._held is not None:
            self._held.scale(factor)
        self._shown = now
        return self._held

    def clear(self, handle: torch.Tensor) -> None:
        self._held, self._arriving = None, {}
        self.show(handle, None)


def add_rows(gradient: _native.RowGradient, ids: _native.IdList, rows: torch.Tensor) -> None:
    """`rows` is a float32 matrix on the CPU. It is read where it lies, if its layout allows."""
    # PyTorch has tensors of zeros with no memory, and tensors that are negated only when read.
    if rows.stride(1) != 1 or rows._is_zerotensor() or rows.is_neg():
        rows = torch.empty(rows.shape, dtype=torch.float32, device="cpu").copy_(rows)
    gradient.add(ids, span(rows), rows.stride(0))


def ids_and_rows(
    gradient: _native.RowGradient | None, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy of the gradient's distinct ids, and of the sum for each."""
    count = gradient.distinct_count if gradient else 0
    ids = torch.empty(count, dtype=torch.int64, device="cpu")
    rows = torch.empty(count, width, dtype=torch.float32, device="cpu")
    if gradient:
        gradient.copy_to(span(ids), span(rows))
    return ids, rows


def _factor_between(old: list[float] | None, new: list[float], dtype: torch.dtype) -> float | None:
    """What the pair was multiplied by, or None if something else was done to it."""
    if old is None or old[0] == 0:
        return None
    overflowed = not any(map(math.isfinite, new))
    if not math.isfinite(old[0]):
        return 1 if overflowed else None
    factor = new[0] / old[0]
    if overflowed:
        return factor
    # A few roundings are allowed for, among subnormal numbers too.
    limits = torch.finfo(dtype)
    relative, absolute = max(4 * limits.eps, 1e-5), max(2 * limits.tiny * limits.eps, 1e-37)
    is_scaled = math.isclose(new[1], old[1] * factor, rel_tol=relative, abs_tol=absolute)
    return factor if is_scaled else None
