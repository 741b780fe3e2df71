"""PyTorch models on Gradwire's pservers.

    import gradwire.torch as gw
    optimizer = gw.DistributedOptimizer(optimizer, model)

Importing this also registers the `torch.distributed` back end "gradwire".
"""

import torch.distributed

from gradwire.torch import _version  # noqa: F401
from gradwire.torch._backend import NAME, ProcessGroup
from gradwire.torch._collection import EmbeddingBagCollection, EmbeddingCollection
from gradwire.torch._embedding import Embedding, EmbeddingBag
from gradwire.torch._export import export_onnx
from gradwire.torch._follow import Follower, follow
from gradwire.torch._loader import DataLoader
from gradwire.torch._loader_workers import outlive_stop_signals
from gradwire.torch._optimizer import DistributedOptimizer

__all__ = [
    "DataLoader",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Follower",
    "export_onnx",
    "follow",
]

torch.distributed.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])
outlive_stop_signals()
