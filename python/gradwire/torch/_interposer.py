"""Puts a function around a module's calls, and keeps it out of the module's copies."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

_PLACE = "_compiled_call_impl"
# TorchScript, which later PyTorch lacks, would fail to find a type for that attribute.
if hasattr(torch.jit, "script"):
    torch.jit._recursive.ignored_attributes.append(_PLACE)


class Interposer:
    """It stands where `Module.compile` puts its function, and not among the module's hooks.

    Hooks would go into copies and exports, and would break the graph of a compiled module.
    """

    def __init__(
        self, module: torch.nn.Module, around: Callable[..., Any], *, in_graphs: bool
    ) -> None:
        """`around` gets the module, a function that runs it, and the call's arguments.

        With `in_graphs` the compiler meets it too, when it traces a function that calls the module.
        """
        self._module, self._around, self._in_graphs = module, around, in_graphs
        self._attach()

    def detach(self) -> None:
        own = vars(self._module)
        for name, value in self._attributes.items():
            if own.get(name) is value:
                del own[name]
        if self._earlier:
            own.setdefault(_PLACE, self._earlier)

    def _attach(self) -> None:
        module = self._module
        self._earlier: Callable[..., Any] | None = module._compiled_call_impl
        self._attributes: dict[str, Any] = {
            _PLACE: self._call,
            "__reduce_ex__": functools.partial(self._run_detached, module.__reduce_ex__),
        }
        # A wrapper that delegates its attributes would take any other `__deepcopy__` for its own.
        if hasattr(type(module), "__deepcopy__"):
            self._attributes["__deepcopy__"] = functools.partial(
                self._run_detached, copy.deepcopy, module
            )
        if getattr(module.compile, "__func__", None) is torch.nn.Module.compile:
            self._attributes["compile"] = functools.partial(self._run_detached, module.compile)
        # The compiler skips a module's `__call__`, unless the module has a `forward` of its own.
        is_script = isinstance(module, torch.jit.ScriptModule)
        if self._in_graphs and "forward" not in vars(module) and not is_script:
            self._attributes["forward"] = _own_forward(module)
        vars(module).update(self._attributes)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        return self._around(module, self._earlier or module._call_impl, *args, **kwargs)

    def _run_detached(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.detach()
        try:
            return function(*args, **kwargs)
        finally:
            self._attach()


def _own_forward(module: torch.nn.Module) -> Callable[..., Any]:
    """The compiler begins no graph in PyTorch's own code, so such a `forward` gets a caller."""
    forward: Callable[..., Any] = module.forward
    is_pytorchs = str(getattr(forward, "__module__", "")).startswith("torch.")
    if is_pytorchs or isinstance(module, torch.fx.GraphModule):
        return types.MethodType(_caller_of(type(module).forward), module)
    return forward


@functools.cache
def _caller_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Exporters need the signature, source and globals of `forward`, and the compiler new code."""

    def caller(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    own = types.FunctionType(caller.__code__.replace(), forward.__globals__)
    return functools.wraps(forward)(own)


# Under `torch.compile(model)` it runs as it is, and only the model within it is compiled.
skip_code(Interposer._call.__code__)
