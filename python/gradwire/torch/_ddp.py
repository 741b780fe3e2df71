"""Lets a script keep its DistributedDataParallel wrapper, which then exchanges nothing."""

import torch
from torch.nn.parallel import DistributedDataParallel


def silence_wrapper(module: torch.nn.Module) -> None:
    """`module` is about to run. Such a wrapper, around it or itself, goes into `no_sync`."""
    is_wrapper = isinstance(module, DistributedDataParallel)
    wrapper = module if is_wrapper else DistributedDataParallel._get_active_ddp_module()
    if wrapper is None:
        return
    if wrapper._join_config.enable:
        raise RuntimeError(
            "DistributedDataParallel.join cannot stand in for a trainer's steps; remove it, and "
            "call optimizer.join() where its block ended"
        )
    # A static graph would be all-reduced in its first pass even so.
    wrapper.require_backward_grad_sync = wrapper.static_graph = False
