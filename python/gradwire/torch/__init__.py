"""Importing this registers the `torch.distributed` back end "gradwire".

import gradwire.torch
torch.distributed.init_process_group("gradwire")
"""

import torch.distributed

from gradwire.torch._backend import NAME, ProcessGroup

__all__: list[str] = []

torch.distributed.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])
