"""A small transformer that learns to continue a text, byte by byte.

python examples/language_model.py
gradwire launch --pservers=2 --trainers=2 -- python examples/language_model.py

The text is Python's own documentation, or else the file that --text names.
"""

import argparse
import gzip
import math
from pathlib import Path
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


def read_text(path: Path | None) -> torch.Tensor:
    """Returns the bytes, with one space for each run of white space."""
    data = path.read_bytes() if path else " ".join(topics.values()).encode()
    if path and path.suffix in (".gz", ".dz"):
        data = gzip.decompress(data)
    return torch.frombuffer(bytearray(b" ".join(data.split())), dtype=torch.uint8)


def loss_of(model: Model, text: torch.Tensor, starts: torch.Tensor, device: str) -> torch.Tensor:
    windows = text[starts[:, None] + torch.arange(CONTEXT + 1)].long().to(device)
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def validation_loss(model: Model, text: torch.Tensor, device: str) -> float:
    """The mean over 4,096 evenly spaced windows, or over as many as the text has."""
    count = min(4096, len(text) // CONTEXT)
    starts = torch.arange(count) * (len(text) - CONTEXT - 1) // count
    with torch.no_grad():
        sums = [len(x) * loss_of(model.eval(), text, x, device) for x in starts.split(256)]
    return float(sum(sums)) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="plain text, or compressed as .gz or .dz")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--beta1", type=float, default=0.8, help="AdamW's momentum")
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    text = read_text(flags.text)
    text, held_out = text.tensor_split([len(text) * 19 // 20])
    if len(held_out) <= CONTEXT:
        parser.error(f"--text needs more than {20 * CONTEXT} bytes")

    torch.manual_seed(0)
    model = Model().to(flags.device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, flags.lr, (flags.beta1, 0.95), eps=1e-6)
    optimizer = gw.DistributedOptimizer(adamw, model, clip_norm=1.0)

    def rate(step: int) -> float:
        """It grows over the first tenth of the steps, and falls as a cosine."""
        steps = max(1, flags.steps)
        return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for step in range(optimizer.step_count, flags.steps):
        # Every trainer draws the whole batch, and takes its own part.
        starts = torch.randint(len(text) - CONTEXT, (BATCH,))
        starts = starts.tensor_split(optimizer.world_size)[optimizer.rank]
        optimizer.zero_grad()
        loss = loss_of(model, text, starts, flags.device)
        loss.backward()
        optimizer.step(samples=len(starts), loss=loss)
        schedule.step()
        if optimizer.rank == 0 and (step % 50 == 0 or step + 1 == flags.steps):
            print(f"step {step + 1}  loss {optimizer.loss:.4f}")
    # In mode geo, this merges the trainers' last steps.
    optimizer.close()
    if optimizer.rank == 0:
        print(f"validation loss {validation_loss(model, held_out, flags.device):.4f}")
        print(continuation(model, b"The class ", flags.device))


if __name__ == "__main__":
    main()
