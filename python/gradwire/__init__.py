"""Gradwire's collectives, for NumPy arrays and PyTorch tensors.

`gradwire.dist` has mmengine's names, `gradwire.functional` MegEngine's, and importing
`gradwire.torch` registers a `torch.distributed` back end. Names that begin with an underscore are
internal.
"""

from gradwire._errors import CollectiveError, InvalidCallError, LaunchError

__all__ = ["CollectiveError", "InvalidCallError", "LaunchError"]
