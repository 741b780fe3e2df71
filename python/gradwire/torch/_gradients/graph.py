"""Finds the number of samples in the autograd graph, for a script that calls no module."""

import sys
import traceback
from collections import deque
from collections.abc import Collection, Iterator

import torch
from torch.autograd.graph import Node, _engine_run_backward


def rows_near_loss(ignored: Collection[torch.Size]) -> int:
    """The first axis of the tensor nearest to the running pass's loss, but for these shapes."""
    results = (x for node in _nodes() for x in node._input_metadata if not x.is_nested_tensor)
    shapes = (torch.Size(x.shape) for x in results)
    return next((shape[0] for shape in shapes if shape and shape not in ignored), 1)


def _nodes() -> Iterator[Node]:
    """In breadth-first order from the losses."""
    waiting = deque(loss.grad_fn for loss in _losses() if isinstance(loss, torch.Tensor))
    seen = {None}
    while waiting:
        if (node := waiting.popleft()) not in seen:
            seen.add(node)
            yield node
            waiting.extend(earlier for earlier, _ in node.next_functions)


def _losses() -> Collection[object]:
    """PyTorch tells a hook nothing of them, and a GPU's hooks run in a thread of their own."""
    for top in [sys._getframe(), *sys._current_frames().values()]:
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is _engine_run_backward.__code__:
                return tuple(frame.f_locals["t_outputs"])
    return ()
