"""A small transformer that learns to continue Python's own documentation, byte by byte.

python examples/language_model.py
gradwire launch --pservers=2 --trainers=2 -- python examples/language_model.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import gradwire.torch as gw

CONTEXT, WIDTH, BATCH = 64, 96, 32


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.bytes.weight
        for table in (self.bytes, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        x = self.bytes(text) + self.places.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


def continuation(model: Model, start: bytes, device: str) -> str:
    text = torch.tensor([list(start)], device=device)
    with torch.no_grad():
        for _ in range(120):
            chances = (model.eval()(text[:, -CONTEXT:])[:, -1] / 0.6).softmax(1)
            text = torch.cat([text, chances.multinomial(1)], 1)
    return bytes(text[0].tolist()).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))

    torch.manual_seed(0)
    model = Model().to(flags.device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = gw.DistributedOptimizer(
        torch.optim.AdamW(groups, lr=5e-3, eps=1e-6), model, clip_norm=1.0
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)

    for step in range(optimizer.step_count, flags.steps):
        # Every trainer draws the whole batch, and takes its own part.
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        starts = starts.tensor_split(optimizer.world_size)[optimizer.rank]
        windows = text[starts + torch.arange(CONTEXT + 1)].to(flags.device)
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
        loss.backward()
        optimizer.step(samples=len(windows), loss=loss)
        schedule.step()
        if optimizer.rank == 0 and (step % 50 == 0 or step + 1 == flags.steps):
            print(f"step {step + 1}  loss {optimizer.loss:.4f}")
    if optimizer.rank == 0:
        print(continuation(model, b"The class ", flags.device))


if __name__ == "__main__":
    main()
