"""Finds the number of samples in the autograd graph, for a script that calls no module."""

import sys
import traceback
from collections.abc import Collection, Iterable

import torch
from torch.autograd.graph import Node, _engine_run_backward


def rows_in_graph(parameters: Iterable[torch.Tensor]) -> int:
    """The first axis of the earliest result that the running backward pass goes through.

    A result of a parameter's size, such as its transpose or its square, holds no samples.
    """
    of_parameters = {tuple(sorted(parameter.shape)) for parameter in parameters}
    nodes = sorted(_nodes(), key=lambda node: node._sequence_nr())
    shapes = (x.shape for node in nodes for x in node._input_metadata if not x.is_nested_tensor)
    return next((s[0] for s in shapes if s and tuple(sorted(s)) not in of_parameters), 1)


def _nodes() -> set[Node]:
    waiting = [loss.grad_fn for loss in _losses() if isinstance(loss, torch.Tensor)]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _losses() -> Collection[object]:
    """The tensors that `backward` was called on.

    A hook is not given them, so they come from that call's frame. A GPU's hooks run in another
    thread than the call.
    """
    for top in [sys._getframe(), *sys._current_frames().values()]:
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is _engine_run_backward.__code__:
                return tuple(frame.f_locals["t_outputs"])
    return ()
