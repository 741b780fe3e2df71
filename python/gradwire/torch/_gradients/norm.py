"""The Euclidean norm of several gradients together."""

import math
from collections.abc import Iterable

import torch

from gradwire import _native
from gradwire.torch._mirror import span


def norm_of(gradients: Iterable[torch.Tensor]) -> float:
    """Those of float32 in host memory take one native call, where PyTorch has one for each."""
    spans, others = [], []
    for x in gradients:
        if x.is_sparse:
            others.append(x.coalesce().values())
        elif x.is_cpu and x.dtype is torch.float32 and x.is_contiguous():
            spans.append(span(x))
        else:
            others.append(x)
    of_others = float(torch.nn.utils.get_total_norm(others)) if others else 0
    return math.hypot(_native.norm(spans), of_others)
