"""Trains `wide_mlp` in PyTorch as one rank, and prints its speed and memory as a line of JSON."""

import argparse
import json
import resource
import statistics
import time

import torch
from torch import nn

import gradwire.torch as gw

INPUTS, HIDDEN, CLASSES, SAMPLES = 3 * 224 * 224, 500, 10, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", default="gradwire", choices=["gradwire", "ddp"])
    parser.add_argument("--optimizer", default="sgd", choices=["sgd", "adamw"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    flags = parser.parse_args()

    model = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    if flags.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    else:
        # The fused one needs no temporary arrays.
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    if flags.system == "ddp":
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        optimizer = gw.DistributedOptimizer(optimizer, model)
    if flags.compile:
        model = torch.compile(model)

    x, y = torch.randn(SAMPLES, INPUTS), torch.randint(CLASSES, (SAMPLES,))
    losses, seconds = [], []
    for _ in range(flags.steps):
        start = time.monotonic()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        seconds.append(time.monotonic() - start)
        losses.append(loss.item())
    figures = {
        "median_ms": round(1e3 * statistics.median(seconds), 1),
        "peak_rss_mib": {"worker": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024},
        "losses": losses,
    }
    print(json.dumps(figures))
    if flags.system == "ddp":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
