"""Trains `wide_mlp` in PyTorch as one rank, and prints its speed and memory as a line of JSON."""

import argparse
import json
import re
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import gradwire.torch as gw

INPUTS, HIDDEN, CLASSES, SAMPLES = 3 * 224 * 224, 500, 10, 64


def own_peak_mib() -> int:
    """The peak resident memory, without the pservers' weights, which the trainer only maps."""
    kib = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return (int(kib["VmHWM"]) - int(kib["RssShmem"])) // 1024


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
        "peak_rss_mib": {"worker": own_peak_mib()},
        "losses": losses,
    }
    print(json.dumps(figures))
    if flags.system == "ddp":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
