"""A LightningModule that guesses the next byte of Python's own documentation.

python examples/lightning_module.py
gradwire launch --pservers=2 --trainers=2 -- python examples/lightning_module.py

A second run goes on from Lightning's last checkpoint in --output.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import gradwire.torch as gw

CONTEXT, WIDTH = 8, 16


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(256, WIDTH),
            nn.Flatten(),
            nn.Linear(CONTEXT * WIDTH, 128),
            nn.GELU(),
            nn.Linear(128, 256),
        )

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        loss = functional.cross_entropy(self.layers(windows[:, :-1]), windows[:, -1])
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-6)
        optimizer = gw.DistributedOptimizer(optimizer, self)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rows", type=int, default=32768)
    parser.add_argument("--output", type=Path, default="lightning_output")
    flags = parser.parse_args()
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)[: flags.rows]

    lightning.seed_everything(0)
    trainers = int(os.environ.get("WORLD_SIZE", "1"))
    trainer = lightning.Trainer(
        # Lightning divides the data among its devices, so it must count each trainer as one. With
        # the plug-in it takes its rank from RANK, which Gradwire sets as torchrun does.
        accelerator="cpu",
        devices=trainers,
        plugins=TorchElasticEnvironment() if trainers > 1 else None,
        max_epochs=flags.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=CSVLogger(flags.output),
        log_every_n_steps=4,
        callbacks=ModelCheckpoint(flags.output, save_last=True),
    )
    last = flags.output / "last.ckpt"
    loader = DataLoader(windows, batch_size=64, shuffle=True)
    trainer.fit(Model(), loader, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
