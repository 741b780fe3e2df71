"""Runs the package's collectives on two ranks that share a device. Usage: collectives_script DEVICE

The tensors hold small whole numbers, so every result is exact in every type.
"""

import os
import sys

import torch
import torch.distributed as c10d

import gradwire.torch
from gradwire import dist
from gradwire import functional as F

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64]


def expect_equal(what, actual, expected):
    """The two must also have the same type and device."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")


def make_parts(dtype, device):
    """Each rank's tensor. They are transposed, and large enough for a missing wait to show."""
    numbers = torch.arange(1 << 20, device=device).view(1024, 1024).t()
    return [((numbers + rank) % (7 + rank)).to(dtype) for rank in range(2)]


def check_own_calls(rank, parts):
    mine, total, name = parts[rank], parts[0] + parts[1], parts[0].dtype
    dist.all_reduce(x := mine.clone())
    expect_equal(f"all_reduce of {name}", x, total)
    dist.broadcast(x := mine.clone(), src=1, async_op=True).wait()
    expect_equal(f"broadcast of {name}", x, parts[1])
    expect_equal(f"all_gather of {name}", F.all_gather(mine), torch.cat(parts))
    expect_equal(f"reduce_scatter of {name}", F.reduce_scatter_sum(mine), total.chunk(2)[rank])
    exchanged = torch.cat([part.chunk(2)[rank] for part in parts])
    expect_equal(f"all_to_all of {name}", F.all_to_all(mine), exchanged)
    F.remote_send(mine, 1 - rank)
    expect_equal(f"remote_recv of {name}", F.remote_recv(1 - rank), parts[1 - rank])


def check_torch_distributed(rank, device):
    store = c10d.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)
    c10d.init_process_group(gradwire.torch.NAME, store=store, rank=rank, world_size=2)
    parts = [part.contiguous() for part in make_parts(torch.float32, device)]
    c10d.all_reduce(x := parts[rank].clone())
    expect_equal("torch.distributed.all_reduce", x, parts[0] + parts[1])
    c10d.all_gather(gathered := [torch.empty_like(x) for _ in parts], parts[rank])
    expect_equal("torch.distributed.all_gather", gathered, parts)
    layer = torch.nn.Linear(1024, 1024, bias=False, device=device)
    parallel = torch.nn.parallel.DistributedDataParallel(layer)
    parallel(parts[rank]).sum().backward()
    mean = (parts[0] + parts[1]).sum(0) / 2
    expect_equal("DistributedDataParallel", layer.weight.grad, mean.expand(1024, -1))
    c10d.barrier()
    c10d.destroy_process_group()


@dist.launcher(2)
def run_rank(device):
    rank = dist.get_rank()
    for dtype in DTYPES:
        check_own_calls(rank, make_parts(dtype, device))
    print(f"rank {rank}: the package's own calls are right")
    check_torch_distributed(rank, device)
    dist.barrier()


if __name__ == "__main__":
    run_rank(sys.argv[1])
    print(f"{len(DTYPES)} types and DistributedDataParallel are right on {sys.argv[1]}")
