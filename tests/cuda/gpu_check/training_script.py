"""Trains a model with a table, convolutions and a large layer through `DistributedOptimizer`.

Usage: training_script PRECISION DEVICE PREFIX. Each trainer saves its updates as PREFIX-RANK.pt.
"""

import importlib
import sys

import torch
from torch import nn
from torch.nn import functional

from tests.cuda.gpu_check import accuracy

STEPS, ROWS, WORDS, WIDTH = 4, 32, 50, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False),
            nn.BatchNorm2d(16),
            nn.Tanh(),
            nn.Conv2d(16, 32, 3, groups=2, bias=False),
            nn.BatchNorm2d(32),
            nn.Tanh(),
            nn.Flatten(),
            # Copying its 16 MB takes long enough for a missing wait to show.
            nn.Linear(32 * 8 * 8, 2048),
            nn.Tanh(),
        )
        self.words = nn.Embedding(WORDS, WIDTH)
        self.head = nn.Linear(2048 + WIDTH, 10)

    def forward(self, images, words):
        return self.head(torch.cat([self.images(images), self.words(words)], 1))


def make_model():
    """Returns the same model in every process, and a copy of its tensors."""
    torch.manual_seed(0)
    model = Model().to(memory_format=torch.channels_last)
    return model, {name: x.clone() for name, x in model.state_dict().items()}


def make_optimizer(model):
    """A table's rows have no momentum while they are absent, so they get none here at all."""
    dense = [*model.images.parameters(), *model.head.parameters()]
    rows = {"params": model.words.parameters(), "momentum": 0, "lr": 10}
    return torch.optim.SGD([{"params": dense}, rows], lr=0.1, momentum=0.9)


def compute_gradients(model, step, share, precision, device):
    """Runs backward on one trainer's share of a step's batch, which is (rank, trainers)."""
    random = torch.Generator().manual_seed(step)
    drift = torch.linspace(-2, 2, ROWS).view(-1, 1, 1, 1)
    images = torch.randn(ROWS, 3, 12, 12, generator=random) + drift
    batch = [images.to(accuracy.dtype_of(precision))]
    batch += [torch.randint(limit, (ROWS,), generator=random) for limit in (WORDS, 10)]
    *inputs, labels = (x.tensor_split(share[1])[share[0]].to(device) for x in batch)
    with accuracy.forward_in(precision, device):
        loss = functional.cross_entropy(model(*inputs), labels)
    loss.backward()
    return len(labels)


def updates_of(state, start):
    floats = {name: x for name, x in start.items() if x.is_floating_point()}
    return {name: state[name].cpu().double() - x.double() for name, x in floats.items()}


def train_alone(precision, device):
    """Returns the updates of plain PyTorch on the whole batches."""
    model, start = make_model()
    optimizer = make_optimizer(model.to(device, accuracy.dtype_of(precision)))
    for step in range(STEPS):
        optimizer.zero_grad()
        compute_gradients(model, step, (0, 1), precision, device)
        optimizer.step()
    return updates_of(model.state_dict(), start)


def main(precision, device, prefix):
    # The reference above must work even where the package does not load.
    gw = importlib.import_module("gradwire.torch")
    model, start = make_model()
    model.words = gw.Embedding("words", WIDTH)
    model.words.load(torch.arange(WORDS), start["words.weight"])
    with gw.DistributedOptimizer(make_optimizer(model.to(device)), model) as optimizer:
        share = optimizer.rank, optimizer.world_size
        for step in range(STEPS):
            optimizer.zero_grad()
            optimizer.step(samples=compute_gradients(model, step, share, precision, device))
        if {parameter.device.type for parameter in model.parameters()} != {device}:
            sys.exit(f"a parameter has left {device}")
        state = model.state_dict() | {"words.weight": model.words.export()[1]}
        torch.save(updates_of(state, start), f"{prefix}-{optimizer.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
