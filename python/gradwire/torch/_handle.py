"""The parameter that stands for a table's rows, and refuses what would need their values."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad

from gradwire.torch._callers import argument_of_caller

# A handle is a matrix, as nn.Embedding's weight is, since scripts sort parameters by `ndim`.
SHAPE = (1, 2)

# PyTorch's functions that neither read nor write a tensor's values, by their names.
_HARMLESS_PREFIXES = ("is_", "_is_", "has_", "new", "storage")
_HARMLESS = {
    *("dim", "ndimension", "size", "numel", "nelement", "element_size", "stride", "dim_order"),
    *("data_ptr", "untyped_storage", "_typed_storage", "get_device", "result_type"),
    *("requires_grad_", "retain_grad", "detach_", "register_post_accumulate_grad_hook"),
    *("share_memory_", "record_stream", "_has_compatible_shallow_copy_type"),
    *("__len__", "__dir__", "__format__", "__delete__", "backward"),
    # All trainers get trainer 0's rows anyway.
    "broadcast",
}
# Those that return the values of their first argument, in the same or other memory.
_COPYING = {
    *("__get__", "detach", "clone", "contiguous", "view_as", "expand_as", "pin_memory"),
    *("to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16"),
}


class _StandIn(torch.Tensor):  # type: ignore[misc]
    """A handle, or a view or copy of one. Arithmetic on it would miss the rows, and so raises."""

    table_name: str

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        if not (
            name in _HARMLESS
            or name in _COPYING
            or name.startswith(_HARMLESS_PREFIXES)
            or name.endswith("_like")
            or attribute not in (None, "data")
        ):
            stand_in = next(_stand_ins([args, list(kwargs.values())]))
            raise RuntimeError(_refusal(function, attribute or name, stand_in.table_name))
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
        if attribute == "grad" and result is not None:
            _check_norm_type(args[0].table_name)
        copies = name in _COPYING and attribute not in ("grad", "_grad", "_base")
        if copies and type(result) is torch.Tensor and isinstance(args[0], _StandIn):
            result.__class__, result.table_name = _StandIn, args[0].table_name
        return result

    def __repr__(self) -> str:
        return f"<the handle of the table {self.table_name!r}>"


class Handle(_StandIn, torch.nn.Parameter):  # type: ignore[misc]
    """Through it groups, freezing, `.to()`, `zero_grad` and `clip_grad_norm_` reach a table."""

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
        """The hook may watch backward, but is not given the rows' gradients to change."""
        name = self.table_name

        def watch(gradient: torch.Tensor) -> None:
            if hook(gradient) is not None:
                raise RuntimeError(
                    f"a hook on the handle of the table {name!r} cannot change the gradients of "
                    "its rows; put the hook on the table's output"
                )

        with torch._C.DisableTorchFunctionSubclass():
            return super().register_hook(watch)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        return new_handle(self.table_name, self.device, self.dtype, self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Its values are pickled as a tensor, so that `map_location` moves them.
        with torch._C.DisableTorchFunctionSubclass():
            return _handle_of, (self.table_name, self.detach(), self.requires_grad)


def new_handle(
    table_name: str,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    requires_grad: bool = True,
) -> Handle:
    # With zeros, weight decay that reached the handle's gradient would leave no trace there.
    return _handle_of(table_name, torch.ones(SHAPE, device=device, dtype=dtype), requires_grad)


def _handle_of(table_name: str, values: torch.Tensor, requires_grad: bool) -> Handle:
    handle = Handle(values, requires_grad)
    handle.table_name = table_name
    return handle


def _stand_ins(value: object) -> Iterator[_StandIn]:
    if isinstance(value, _StandIn):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _stand_ins(each)


def _refusal(function: Callable[..., Any], name: str, table_name: str) -> str:
    if function is torch.autograd.grad:
        return (
            f"torch.autograd.grad cannot return the gradient of the table {table_name!r}; call "
            "backward(), or leave the table's handle out of the inputs"
        )
    return (
        f"`{name}` would reach only the handle of the table {table_name!r}, and not its rows. "
        "Leave the handle out of moving averages, penalties, initialization and other arithmetic "
        "on parameters(); the table's export() and load() read and write the rows"
    )


def _check_norm_type(table_name: str) -> None:
    """Clipping by another norm is a scaling too, so the gradient would not show the mistake."""
    norm_type = argument_of_caller(clip_grad, "clip_grad_norm_", "norm_type")
    if norm_type is not None and float(norm_type) != 2:
        raise RuntimeError(
            f"the table {table_name!r} can be clipped only by the 2-norm, not with "
            f"norm_type={norm_type}"
        )
