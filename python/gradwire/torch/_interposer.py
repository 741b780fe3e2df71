"""Puts a function around a module's calls, and keeps it out of the module's copies."""

import copy
import functools
import inspect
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

    Hooks would go into copies and exports, and would break the graph of a compiled module. This
    detaches itself while the module is pickled or copied, and while `Module.compile` fills that
    place, so it shadows those methods too.
    """

    def __init__(
        self, module: torch.nn.Module, around: Callable[..., Any], *, in_graphs: bool
    ) -> None:
        """`around` gets the module, a function that runs it, and the call's arguments.

        With `in_graphs` the compiler meets it too, when it traces a function that calls the module.
        """
        self._module, self._around, self._in_graphs = module, around, in_graphs
        self._attach()

    def detach(self, *, is_compiled: bool = False) -> None:
        """A module that `torch.compile` has wrapped keeps the `forward` where its graph begins."""
        own = vars(self._module)
        for name, value in self._attributes.items():
            if own.get(name) is value and not (is_compiled and name == "forward"):
                del own[name]
        if self._earlier:
            own.setdefault(_PLACE, self._earlier)

    def _attach(self) -> None:
        module = self._module
        self._earlier: Callable[..., Any] | None = module._compiled_call_impl
        self._attributes: dict[str, Any] = {_PLACE: self._call}
        shadowed = {"__reduce_ex__": functools.partial(_reduce, module)}
        # A wrapper that delegates its attributes would take any other `__deepcopy__` for its own.
        if hasattr(type(module), "__deepcopy__"):
            shadowed["__deepcopy__"] = functools.partial(copy.deepcopy, module)
        if getattr(module.compile, "__func__", None) is torch.nn.Module.compile:
            shadowed["compile"] = module.compile
        for name, method in shadowed.items():
            self._attributes[name] = functools.partial(self._run_detached, method)
        # The compiler skips a module's `__call__`, unless the module has a `forward` of its own.
        forward = inspect.getattr_static(module, "forward")
        if self._in_graphs and "forward" not in vars(module) and inspect.isfunction(forward):
            self._attributes["forward"] = types.MethodType(_relay_to(forward), module)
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


def _reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
    """A class may give its very `__dict__` as its state, which is about to change again."""
    return tuple(dict(x) if x is vars(module) else x for x in module.__reduce_ex__(protocol))


@functools.cache
def _relay_to(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a method that calls the class's `forward`, even if a script replaces that later."""

    def relay(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    # The compiler keeps its graphs on the code object, so each class gets a copy. TorchScript reads
    # the source of `forward` through the relay, and looks its names up in the relay's globals.
    own = types.FunctionType(relay.__code__.replace(), forward.__globals__)
    return functools.wraps(forward)(own)


# Under `torch.compile(model)` it runs as it is, and only the model within it is compiled.
skip_code(Interposer._call.__code__)
