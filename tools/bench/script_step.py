"""Trains a PyTorch model with AdamW as one rank, and prints its median step as a line of JSON."""

import argparse
import json
import statistics
import time
from functools import partial

import torch
from torch import nn

import gradwire.torch as gw


def mlp(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def transformer(width: int) -> nn.Module:
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(6)
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * width, 10))


# By name: the model, the shape of a trainer's input, and the number of steps.
MODELS = {
    "small_mlp": (partial(mlp, 784, 256), (64, 784), 1000),
    "small_transformer": (partial(transformer, 128), (8, 32, 128), 40),
    "transformer": (partial(transformer, 512), (4, 32, 512), 12),
    "wide_mlp": (partial(mlp, 3 * 224 * 224, 500), (64, 3 * 224 * 224), 8),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "path",
        choices=["fast", "merged", "ddp", "tuned_ddp"],
        help="The first leaves .grad alone, and the others call clip_grad_norm_.",
    )
    flags = parser.parse_args()
    make, shape, steps = MODELS[flags.model]
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    if flags.path.endswith("ddp"):
        torch.distributed.init_process_group("gloo")
        is_tuned = flags.path == "tuned_ddp"
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=is_tuned)
    else:
        optimizer = gw.DistributedOptimizer(optimizer, model)

    x, y = torch.randn(shape), torch.randint(10, shape[:1])
    seconds = []
    for _ in range(steps):
        start = time.monotonic()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        if flags.path != "fast":
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        seconds.append(time.monotonic() - start)
    print(json.dumps({"median_ms": round(1e3 * statistics.median(seconds[2:]), 3)}))
    if flags.path.endswith("ddp"):
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
