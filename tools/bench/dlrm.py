"""Trains a click model like DLRM as one of two ranks, and prints its step as a line of JSON.

It has 26 tables of width 16 with Zipf ids, 13 numbers, 2,048 samples for each rank, and Adagrad.
The cases differ only in where the rows come from. TorchRec runs in an environment of its own, so
each case imports its library itself.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

TABLES, WIDTH, NUMBERS, BATCH, ROWS = 26, 16, 13, 2048, 200_000
NAMES = [f"C{i}" for i in range(TABLES)]
ADAGRAD = {"lr": 0.02, "eps": 1e-8}
WARM_UP_STEPS = 20


class Batch(NamedTuple):
    # A row of ids for each table, or whatever a case makes of those.
    ids: Any
    numbers: torch.Tensor
    clicks: torch.Tensor


class Trainer(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batches: list[Batch]
    finish: Callable[[], object]


def make_batches(rank: int, count: int) -> Iterator[Batch]:
    random = np.random.default_rng(rank)
    cdf = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)
    for _ in range(count):
        ids = np.searchsorted(cdf / cdf[-1], random.random((TABLES, BATCH))) * 7919 % ROWS
        x = random.poisson(5, (BATCH, NUMBERS))
        logits = np.sin(ids[0] * 12.9898) + np.sin(ids[1] * 7.233) + (x[:, 0] - 5) * 0.3 - 1
        clicks = torch.from_numpy(random.random(BATCH) < 1 / (1 + np.exp(-logits))).float()
        yield Batch(torch.from_numpy(ids), torch.from_numpy(x).float().log1p(), clicks)


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, tables: nn.Module, read: Callable[[Any, Any], torch.Tensor]) -> None:
        """`read(tables, ids)` returns the rows, with the shape [BATCH, TABLES, WIDTH]."""
        super().__init__()
        self.tables, self.read = tables, read
        torch.manual_seed(0)
        self.bottom = nn.Sequential(
            nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, WIDTH), nn.ReLU()
        )
        i, j = torch.triu_indices(TABLES + 1, TABLES + 1, 1)
        self.pairs = i * (TABLES + 1) + j
        self.top = nn.Sequential(
            nn.Linear(WIDTH + len(i), 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(),
            nn.Linear(64, 1),
        )  # fmt: skip

    def forward(self, ids: Any, numbers: torch.Tensor, clicks: torch.Tensor) -> torch.Tensor:
        rows, x = self.read(self.tables, ids), self.bottom(numbers)
        vectors = torch.cat([x[:, None], rows], 1)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        pairs = products.gather(1, self.pairs.expand(len(x), -1))
        logits = self.top(torch.cat([x, pairs], 1))[:, 0]
        return functional.binary_cross_entropy_with_logits(logits, clicks)


def on_torchrec(batches: list[Batch]) -> Trainer:
    """Each rank holds half of the tables, and updates them in FBGEMM's fused backward pass."""
    import torchrec
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import (
        EmbeddingShardingPlanner,
        ParameterConstraints,
        Topology,
    )

    torch.distributed.init_process_group("gloo")
    shape = {"embedding_dim": WIDTH, "num_embeddings": ROWS}
    start = {"weight_init_min": -0.01, "weight_init_max": 0.01}
    configs = [
        torchrec.EmbeddingBagConfig(name=name, feature_names=[name], **shape, **start)
        for name in NAMES
    ]
    model = Model(
        torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")),
        lambda tables, ids: tables(ids).values().view(BATCH, TABLES, WIDTH),
    )
    # TorchRec writes into the settings that it is given.
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), dict(ADAGRAD))
    unchecked = {"bounds_check_mode": BoundsCheckMode.NONE}
    sharders = [EmbeddingBagCollectionSharder(fused_params=unchecked)]
    fused = {
        name: ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
        for name in NAMES
    }
    topology = Topology(world_size=2, compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, BATCH, constraints=fused)
    plan = planner.collective_plan(model, sharders, torch.distributed.group.WORLD)
    cpu = torch.device("cpu")
    sharded = DistributedModelParallel(model, device=cpu, plan=plan, sharders=sharders)
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    layout = {
        "lengths": torch.ones(TABLES * BATCH, dtype=torch.int32),
        "offsets": torch.arange(TABLES * BATCH + 1, dtype=torch.int32),
        "stride": BATCH,
        "length_per_key": [BATCH] * TABLES,
    }
    jagged = [
        batch._replace(ids=torchrec.KeyedJaggedTensor(NAMES, batch.ids.flatten().int(), **layout))
        for batch in batches
    ]
    optimizer = torch.optim.Adagrad(dense, **ADAGRAD)
    return Trainer(sharded, optimizer, jagged, torch.distributed.barrier)


def on_gradwire(case: str, batches: list[Batch]) -> Trainer:
    import gradwire.torch as gw

    def read_each(tables: nn.ModuleList, ids: torch.Tensor) -> torch.Tensor:
        return torch.stack([table(own) for table, own in zip(tables, ids, strict=True)], 1)

    def read_all(tables: nn.Module, ids: torch.Tensor) -> torch.Tensor:
        return torch.stack(list(tables(dict(zip(NAMES, ids, strict=True))).values()), 1)

    if case == "tables":
        model = Model(nn.ModuleList(gw.Embedding(name, WIDTH) for name in NAMES), read_each)
    else:
        model = Model(gw.EmbeddingCollection(dict.fromkeys(NAMES, WIDTH)), read_all)
    optimizer = gw.DistributedOptimizer(torch.optim.Adagrad(model.parameters(), **ADAGRAD), model)
    return Trainer(model, optimizer, batches, optimizer.close)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "case",
        choices=["torchrec", "tables", "collection"],
        help="The last two are Gradwire's, with a module for each table or one for all.",
    )
    parser.add_argument("--steps", type=int, default=100, help="that are timed")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    rank = int(os.environ.get("RANK", 0))
    batches = list(make_batches(rank, WARM_UP_STEPS + flags.steps))
    trainer = on_torchrec(batches) if flags.case == "torchrec" else on_gradwire(flags.case, batches)

    marks = [time.monotonic()]
    for batch in trainer.batches:
        trainer.optimizer.zero_grad()
        loss = trainer.model(*batch)
        loss.backward()
        trainer.optimizer.step()
        marks.append(time.monotonic())
    ms = [1e3 * (b - a) for a, b in itertools.pairwise(marks[WARM_UP_STEPS:])]
    figures = {"median_ms": statistics.median(ms), "mean_ms": statistics.mean(ms)}
    if rank == 0:
        rounded = {name: round(value, 3) for name, value in figures.items()}
        print(json.dumps(rounded | {"loss": loss.item()}), flush=True)
    trainer.finish()


if __name__ == "__main__":
    main()
