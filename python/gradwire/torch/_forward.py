"""Observes the outermost calls of a model's modules."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch._dynamo.eval_frame import OptimizedModule, _is_in_optimized_module, skip_code

from gradwire.torch._interposer import Interposer

Context = contextlib.AbstractContextManager[None]
_WHY_GRAPHS_BREAK = (
    "Gradwire counts the samples and seeds dropout at each call of the model, so a graph must end "
    "there; keep fullgraph=True for the model itself, and give the optimizer that compiled model"
)


class Listener(Protocol):
    def before_forward(self, module: torch.nn.Module, inputs: object) -> Context:
        """Returns a context for the call."""

    def after_forward(self, inputs: object, output: object) -> None: ...


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, (list, tuple, dict, Mapping)):
        return []
    items = value if isinstance(value, (list, tuple)) else value.values()
    return [x for item in items for x in tensors_in(item)]


def first_shape(tensors: list[torch.Tensor]) -> list[torch.Size]:
    """The shape of the first one that has an axis, if there is such a one."""
    for x in tensors:
        if x.dim() and not x.is_nested:
            return [x.shape]
    return []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """PyTorch 2.10 answers True in any graph that it traces, so this asks outside the graph."""
    return bool(torch.compiler.is_exporting())


class ForwardCalls:
    """A script may call any module first, so each is observed until it turns out to be inner."""

    def __init__(self, listener: Listener, *, breaks_graphs: bool) -> None:
        """With `breaks_graphs` it also sees the calls that a compiled function makes."""
        self._listener, self._breaks_graphs = listener, breaks_graphs
        self._observed: dict[torch.nn.Module, Interposer] = {}
        self._outermost: set[torch.nn.Module] = set()
        # The modules that `torch.compile` has been seen to wrap.
        self._compiled: set[torch.nn.Module] = set()
        self._is_within = False

    def observe(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            if module not in self._observed:
                interposer = Interposer(module, self._call, in_graphs=self._breaks_graphs)
                self._observed[module] = interposer

    def release(self) -> None:
        for module in list(self._observed):
            self._forget(module)

    def _forget(self, module: torch.nn.Module) -> None:
        if interposer := self._observed.pop(module, None):
            interposer.detach(is_compiled=module in self._compiled)

    def _call(
        self, module: torch.nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_within or torch.jit.is_tracing() or self._stays_in_graph(module):
            return call(*args, **kwargs)
        context, output = self._enter(module, (args, kwargs)), None
        try:
            output = call(*args, **kwargs)
        finally:
            self._leave(context, (args, kwargs), output)
        return output

    def _stays_in_graph(self, module: torch.nn.Module) -> bool:
        """Whether a graph is being captured that may have this call in it, unobserved."""
        if not torch.compiler.is_compiling():
            return False
        may_train = module.training or torch.is_grad_enabled()
        # No graph can end within `vmap` or `jacrev`.
        cannot_break = _is_exporting() or torch._C._are_functorch_transforms_active()
        return cannot_break or not (self._breaks_graphs and may_train)

    @torch.compiler.disable(reason=_WHY_GRAPHS_BREAK)  # type: ignore[untyped-decorator]
    def _enter(self, module: torch.nn.Module, inputs: object) -> Context:
        if _is_in_optimized_module():
            self._compiled.add(module)
        if module not in self._outermost and module.training and torch.is_grad_enabled():
            self._outermost.add(module)
            for inner in module.modules():
                if isinstance(inner, OptimizedModule):
                    self._compiled.add(inner._orig_mod)
                if inner not in self._outermost:
                    self._forget(inner)
        context = self._listener.before_forward(module, inputs)
        context.__enter__()
        self._is_within = True
        return context

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, context: Context, inputs: object, output: object) -> None:
        self._is_within = False
        context.__exit__(None, None, None)
        self._listener.after_forward(inputs, output)


# Under `torch.compile(model)` it runs as it is, and only the model within it is compiled.
skip_code(ForwardCalls._call.__code__)
