"""Gradwire's pservers and collectives, for NumPy arrays and PyTorch tensors.

`gradwire.Client` pushes and pulls, and `gradwire.load` scores rows with a saved click model.
`gradwire.dist` has mmengine's names, `gradwire.functional` MegEngine's, and importing
`gradwire.torch` registers a `torch.distributed` back end. Names that begin with an underscore are
internal.
"""

from gradwire._cells import hash_ids
from gradwire._client import Client
from gradwire._errors import CollectiveError, InvalidCallError, JobError, LaunchError
from gradwire._model import Model, load
from gradwire._specs import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad, Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Client",
    "CollectiveError",
    "Ftrl",
    "InvalidCallError",
    "JobError",
    "LaunchError",
    "Model",
    "RowwiseAdagrad",
    "Table",
    "hash_ids",
    "load",
]
