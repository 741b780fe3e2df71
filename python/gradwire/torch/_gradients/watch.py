"""Notices when a script uses a gradient that is still only this trainer's part.

Such a gradient has a subclass of `torch.Tensor` as its class, so PyTorch reports each operation on
it. A parameter with no gradient here may have one on another trainer, so its class is changed too,
to one that reports `.grad`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# These give the same result for a trainer's part as for the merged gradient.
_BLIND = frozenset(
    {
        *("shape", "size", "dim", "ndim", "numel", "nelement", "stride", "is_contiguous"),
        *("dtype", "element_size", "is_floating_point", "is_complex", "layout", "is_sparse"),
        *("device", "is_cpu", "is_cuda", "is_meta", "__len__", "zeros_like", "empty_like"),
        *("__hash__", "grad_fn", "is_leaf", "requires_grad", "requires_grad_", "detach_"),
    }
)
_ALIASES = ("data", "detach")
# The modules through which an operation comes here, and those that only clear, move or trace.
_RELAYS = (__name__, "torch.overrides", "torch._tensor", "torch._compile", "torch._dynamo.eval_")
_HOUSEKEEPERS = ("torch.nn.modules.module", "torch._dynamo", "torch._subclasses", "torch._guards")

# Returns `parameter.grad`, which does not count as a use.
gradient_of: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.grad.__get__
# Within this context, no operation of this thread counts as a use.
unwatched: Callable[[], contextlib.AbstractContextManager[None]]
unwatched = torch._C.DisableTorchFunctionSubclass


def _comes_from_the_script() -> bool:
    # A hook sees the trainer's own part, as it does under DistributedDataParallel.
    if torch._C._current_graph_task_id() != -1:
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_RELAYS):
        frame = frame.f_back
    return frame is None or not (
        frame.f_code.co_name == "zero_grad"
        or frame.f_globals.get("__name__", "").startswith(_HOUSEKEEPERS)
    )


def _clears(name: str, args: Sequence[Any]) -> bool:
    by_zero = name in ("fill_", "mul_") and len(args) == 2 and type(args[1]) in (int, float)
    return name in ("zero_", "_foreach_zero_") or (by_zero and args[1] == 0)


class _Unmerged(torch.Tensor):  # type: ignore[misc]
    """Each Watch has a subclass of its own."""

    watch: "Watch"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        with unwatched():
            if name in _ALIASES:
                return args[0].watch.mark_alias(func(*args))
            if name not in _BLIND:
                operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _Unmerged)]
                if _clears(name, args):
                    _unmark(operands)
                elif _comes_from_the_script():
                    for x in operands:
                        if isinstance(x, _Unmerged):
                            x.watch.on_use(x)
                            _unmark([x])
            return func(*args, **kwargs or {})


def _unmark(tensors: Iterable[torch.Tensor | None]) -> None:
    for x in tensors:
        if isinstance(x, _Unmerged):
            x.__class__ = torch.Tensor


class Watch:
    """Watches the gradients of one optimizer."""

    def __init__(
        self, on_use: Callable[[torch.Tensor | None], None], on_assignment: Callable[[], None]
    ) -> None:
        """`on_use` gets the gradient that is about to be used, or None for one that is missing.

        `on_assignment` follows when the script has given a parameter a gradient by hand.
        """
        self.on_use, self._on_assignment = on_use, on_assignment
        self._class = type("Tensor", (_Unmerged,), {"watch": self})
        self._aliases: list[torch.Tensor] = []
        self._missing: dict[torch.Tensor, type] = {}
        self._subclass_of: Callable[[Any], type] = functools.cache(self._new_subclass)

    def mark(self, gradient: torch.Tensor) -> bool:
        """Returns whether it was marked already, and so has an earlier backward pass in it."""
        marked = isinstance(gradient, _Unmerged)
        if type(gradient) is torch.Tensor:
            gradient.__class__ = self._class
        return marked

    def mark_alias(self, alias: torch.Tensor) -> torch.Tensor:
        self.mark(alias)
        self._aliases.append(alias)
        return alias

    def unmark(self, parameters: Iterable[torch.Tensor]) -> None:
        """Leaves their gradients plain tensors."""
        self.forget_missing()
        _unmark([*map(gradient_of, parameters), *self._aliases])
        self.forget_aliases()

    def forget_aliases(self) -> None:
        self._aliases.clear()

    def watch_missing(self, parameters: Iterable[torch.Tensor], *, stale: bool = False) -> None:
        """Until `forget_missing`, watches those with no gradient, or all if theirs are `stale`."""
        self.forget_missing()
        with unwatched():
            watched = [
                p for p in parameters if (stale or gradient_of(p) is None) and p.requires_grad
            ]
        for parameter in watched:
            self._missing[parameter] = kind = type(parameter)
            parameter.__class__ = self._subclass_of(kind)

    def forget_missing(self) -> None:
        for parameter, kind in self._missing.items():
            parameter.__class__ = kind
        self._missing.clear()

    def _new_subclass(self, kind: Any) -> type:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def get(parameter: torch.Tensor) -> torch.Tensor | None:
            if gradient_of(parameter) is None and _comes_from_the_script():
                with unwatched():
                    self.on_use(None)
            return gradient_of(parameter)

        def put(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
            torch.Tensor.grad.__set__(parameter, gradient)
            if gradient is not None:
                self.mark(gradient)
                self._on_assignment()

        def copy(parameter: torch.Tensor, memo: dict[int, Any]) -> Any:
            with self._as_plain(parameter, kind):
                return parameter.__deepcopy__(memo)

        return type(kind.__name__, (kind,), {"grad": property(get, put), "__deepcopy__": copy})

    @staticmethod
    @contextlib.contextmanager
    def _as_plain(parameter: torch.Tensor, kind: type) -> Iterator[None]:
        watched, parameter.__class__ = type(parameter), kind
        try:
            yield
        finally:
            parameter.__class__ = watched
