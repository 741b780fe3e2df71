"""Lets one script run on Gradwire, and also on plain PyTorch with the global batch.

Where a script calls `run.trouble`, the last trainer dies once if the job has checkpoints.
"""

import os
import signal
from pathlib import Path

import torch
import training_cases
from torch import nn
from torch.nn import functional
from torch.utils import data

import gradwire.torch as gw

# By name: the script, and where its last optimizer must end up running.
CASES, PLACES = {}, {}
# Those that call `run.trouble`.
KILLED = []


def case(place, *, killed=False):
    def add(function, name=None):
        name = name or function.__name__
        CASES[name], PLACES[name] = function, place
        KILLED.extend([name] * killed)
        return function

    return add


class PlainLoader:
    def __init__(self, dataset, batch_size):
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0

    def epochs(self, count):
        for self.epoch in range(count):
            yield self.epoch

    def __len__(self):
        return -(-len(self.dataset) // self.batch_size)

    def __iter__(self):
        order = torch.randperm(len(self.dataset), generator=generator(self.epoch)).tolist()
        return iter(data.DataLoader(self.dataset, self.batch_size, sampler=order))


class Plain(training_cases.Plain):
    loader = PlainLoader

    def wrap(self, optimizer, model, **_):
        return optimizer

    def steps(self, optimizer, count):
        return range(count)

    def clip(self, optimizer, model, bound):
        self.norm = float(nn.utils.clip_grad_norm_(model.parameters(), bound))

    def grad_norm(self, optimizer):
        return self.norm

    def trouble(self, now):
        pass

    def batch(self, step, rows=11):
        """This trainer's part of a batch that follows from the step alone."""
        return self.part(*torch.randn(rows, 7, generator=generator(step)).split([5, 2], 1))

    def backward(self, model, step, rows=11):
        x, y = self.batch(step, rows)
        functional.mse_loss(model(x), 3 * y).backward()
        return len(x)


class Wrapped(Plain, training_cases.Wrapped):
    def loader(self, dataset, batch_size):
        return gw.DataLoader(dataset, batch_size, shuffle=True)

    def wrap(self, optimizer, model, **options):
        self.optimizer = gw.DistributedOptimizer(optimizer, model, **options)
        return self.optimizer

    def steps(self, optimizer, count):
        return range(optimizer.step_count, count)

    def clip(self, optimizer, model, bound):
        optimizer.clip_grad_norm_(bound)

    def grad_norm(self, optimizer):
        return optimizer.grad_norm

    def trouble(self, now):
        if now and self.rank == self.size - 1 and os.getenv("GRADWIRE_CHECKPOINT_DIR"):
            while not any(Path("saved").glob("step-*/manifest")):
                pass
            if not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def points(count):
    return data.TensorDataset(*torch.randn(count, 7, generator=generator(0)).split([5, 2], 1))


def norm_of(model):
    return torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()
