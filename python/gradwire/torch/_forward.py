"""Observes the outermost calls of a model's modules."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch._dynamo.eval_frame import skip_code

Context = contextlib.AbstractContextManager[None]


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


class ForwardCalls:
    """It stands where `Module.compile` puts its function, and not among the module's hooks.

    PyTorch leaves that place out of copies, pickles, TorchScript and compiled graphs. A script may
    call any module first, so all are observed until they turn out to lie within another.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # What each module had in that place.
        self._observed: dict[torch.nn.Module, Callable[..., Any] | None] = {}
        self._outermost: set[torch.nn.Module] = set()
        self._is_within = False

    def observe(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            if module not in self._observed and not isinstance(module, torch.jit.ScriptModule):
                self._observed[module] = earlier = module._compiled_call_impl
                call = functools.partial(self._call, module, earlier or module._call_impl)
                vars(module)["_compiled_call_impl"] = call

    def release(self) -> None:
        for module in list(self._observed):
            self._forget(module)

    def _forget(self, module: torch.nn.Module) -> None:
        if module in self._observed:
            earlier, now = self._observed.pop(module), module._compiled_call_impl
            if getattr(now, "func", None) == self._call:
                vars(module)["_compiled_call_impl"] = earlier

    def _call(
        self, module: torch.nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_within or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return call(*args, **kwargs)
        context, output = self._enter(module, (args, kwargs)), None
        try:
            output = call(*args, **kwargs)
        finally:
            self._leave(context, (args, kwargs), output)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, module: torch.nn.Module, inputs: object) -> Context:
        if module not in self._outermost and module.training and torch.is_grad_enabled():
            self._outermost.add(module)
            for inner in module.modules():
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
