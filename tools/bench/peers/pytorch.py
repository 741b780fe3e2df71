"""PyTorch's DistributedDataParallel and gloo, tuned."""

import argparse
from collections.abc import Callable
from multiprocessing.synchronize import Barrier

import peer
import torch
from torch import nn

Step = Callable[[int], object]


def trainer(model: nn.Module, **sgd: float) -> Callable[[torch.Tensor, torch.Tensor], object]:
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), **sgd)

    def train(x: torch.Tensor, y: torch.Tensor) -> object:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return train


def wide_mlp(rank: int, _: argparse.Namespace) -> Step:
    model = nn.Sequential(
        nn.Linear(peer.MLP_IN, peer.MLP_HIDDEN), nn.ReLU(), nn.Linear(peer.MLP_HIDDEN, peer.CLASSES)
    )
    train = trainer(model, lr=0.02)
    x, y = map(torch.from_numpy, peer.mlp_batch(rank))
    return lambda _: train(x, y)


def lenet(rank: int, flags: argparse.Namespace) -> Step:
    images, labels = map(torch.from_numpy, peer.fashion_mnist(flags.data, rank))
    model = nn.Sequential(
        nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(800, peer.CLASSES),
    )  # fmt: skip
    train = trainer(model.to(memory_format=torch.channels_last), lr=0.01, momentum=0.9)

    def step(i: int) -> object:
        rows = peer.rows_of(i, len(labels))
        return train(images[rows, None] / 255, labels[rows])

    return step


def all_reduce(_: int, flags: argparse.Namespace) -> Step:
    values = torch.zeros(flags.size // 4)
    return lambda _: torch.distributed.all_reduce(values)


WORKLOADS = {each.__name__: each for each in (wide_mlp, lenet, all_reduce)}


def worker(rank: int, flags: argparse.Namespace, barrier: Barrier) -> peer.Figures:
    torch.set_num_threads(1)
    torch.set_num_interop_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=f"tcp://{flags.workers[0]}", rank=rank, world_size=peer.WORKERS
    )
    step = WORKLOADS[flags.workload](rank, flags)
    return {"version": str(torch.__version__), **peer.time_steps(step, flags.steps, barrier)}


if __name__ == "__main__":
    peer.run(peer.parse_flags(__doc__, list(WORKLOADS)), worker)
