"""Predicts made-up clicks from 64-bit ids, whose rows live on the pservers.

python examples/click_model.py
gradwire launch --pservers=2 --trainers=2 -- python examples/click_model.py
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import gradwire
import gradwire.torch as gw

BATCH = 2048


def impressions(count: int) -> tuple[torch.Tensor, ...]:
    """Users, items, each user's last items, and clicks. Most ids are rare."""
    numbers = (torch.rand(count, 7, dtype=torch.float64) ** 2 * 20).exp().long()
    appeal = (numbers * 12.9898).double().sin()
    odds = 2 * appeal[:, 0] + 2 * appeal[:, 1] + 2 * appeal[:, 1] * appeal[:, 2:].mean(1)
    ids = numbers * 0x5851F42D4C957F2D
    return ids[:, 0], ids[:, 1], ids[:, 2:], odds.sigmoid().bernoulli().float()


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.users = gw.Embedding("users", dim=16)
        self.items = gw.Embedding("items", dim=16)
        # An id gets its row once it has been seen twice, and the least recent make room.
        self.history = gw.EmbeddingBag(
            "history",
            dim=16,
            optimizer=gradwire.Adagrad(0.1, eps=1e-4),
            admit_after=2,
            max_rows=10_000_000,
        )
        self.tower = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(
        self, user: torch.Tensor, item: torch.Tensor, history: torch.Tensor
    ) -> torch.Tensor:
        x = torch.cat([self.users(user), self.items(item), self.history(history)], 1)
        return self.tower(x).squeeze(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--mode", choices=["sync", "async", "ssp"])
    flags = parser.parse_args()

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-4)
    optimizer = gw.DistributedOptimizer(optimizer, model, mode=flags.mode)

    for _ in range(optimizer.step_count, flags.steps):
        *ids, clicks = (
            x.tensor_split(optimizer.world_size)[optimizer.rank] for x in impressions(BATCH)
        )
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(model(*ids), clicks)
        loss.backward()
        optimizer.step(samples=len(clicks), loss=loss)

    optimizer.join()
    if optimizer.rank == 0:
        *ids, clicks = impressions(20_000)
        with torch.no_grad():
            right = (model.eval()(*ids) > 0) == clicks
        print(f"accuracy {right.float().mean():.3f} with {len(model.users.export()[0])} users")


if __name__ == "__main__":
    main()
