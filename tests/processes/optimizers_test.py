"""Optimizers and schedules on sliced tensors, against PyTorch's own in float64."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, MultiStepLR

from tests.processes.harness import read_events, write_dataset

# With no kink in the model, rounding cannot send a long run down another path.
MODEL = """
inputs { name: "x" shape: 784 }
parameters { name: "weight" shape: [10, 784] uniform: 0.03 }
parameters { name: "bias" shape: 10 uniform: 0.03 }
nodes { inputs: ["x", "weight", "bias"] output: "y" linear {} }
output: "y"
"""
JOB = [
    "--model=linear.textproto",
    "--data=data",
    "--batch_size=20",
    "--shuffle=false",
    "--block_bytes=4004",
]


@pytest.mark.parametrize(
    ("flags", "steps", "make_optimizer", "make_scheduler", "clip"),
    [
        ("--optimizer=adam", 1000, Adam, None, None),
        (
            "--optimizer=adam --weight_decay=0.1 --warmup_steps=4",
            20,
            lambda p: Adam(p, weight_decay=0.1),
            lambda o: LambdaLR(o, lambda done: min(1, (done + 1) / 4)),
            None,
        ),
        (
            "--optimizer=adamw --weight_decay=0.5 --lr_schedule=cosine --clip_norm=0.5",
            30,
            lambda p: AdamW(p, weight_decay=0.5),
            lambda o: CosineAnnealingLR(o, 30),
            0.5,
        ),
        (
            "--optimizer=adagrad --lr=0.002 --weight_decay=0.1",
            20,
            lambda p: Adagrad(p, 0.002, weight_decay=0.1),
            None,
            None,
        ),
        (
            "--momentum=0.5 --lr_schedule=piecewise --lr_milestones=3,5 --lr_gamma=0.5",
            8,
            lambda p: SGD(p, 0.01, 0.5),
            lambda o: MultiStepLR(o, [3, 5], 0.5),
            None,
        ),
    ],
)
def test_training_equals_pytorch(
    cluster, tmp_path, flags, steps, make_optimizer, make_scheduler, clip
):
    (tmp_path / "linear.textproto").write_text(MODEL)
    images, labels = map(torch.from_numpy, write_dataset(tmp_path / "data", rows=100))
    cluster.start("gradwire-trainer", *JOB, "--steps=0", "--save=start.safetensors").expect(0)
    job = [*JOB, *flags.split(), f"--steps={steps}", "--metrics=m.jsonl"]
    for pservers, trainers in [(0, 1), (1, 2), (3, 2)]:
        cluster.launch(pservers, trainers, *job, f"--save={pservers}.safetensors").expect(0)
    assert (tmp_path / "1.safetensors").read_bytes() == (tmp_path / "3.safetensors").read_bytes()

    model = torch.nn.Linear(784, 10, dtype=torch.float64)
    model.load_state_dict(load_file(tmp_path / "start.safetensors"))
    optimizer, rates, losses = make_optimizer(model.parameters()), [], []
    scheduler = make_scheduler and make_scheduler(optimizer)
    for step in range(steps):
        rows = slice(step % 5 * 20, step % 5 * 20 + 20)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images[rows].flatten(1)), labels[rows])
        loss.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        rates.append(optimizer.param_groups[0]["lr"])
        losses.append(loss.item())
        optimizer.step()
        if scheduler:
            scheduler.step()

    events = read_events(tmp_path / "m.jsonl")
    np.testing.assert_allclose([event["lr"] for event in events], rates, rtol=1e-6)
    np.testing.assert_allclose([event["loss"] for event in events], losses, rtol=0, atol=1e-5)
    for name in ("0.safetensors", "3.safetensors"):
        saved = load_file(tmp_path / name)
        torch.testing.assert_close(
            saved, dict(model.state_dict()), rtol=0, atol=1e-5, check_dtype=False
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer=adam --momentum=0.9", "are for --optimizer=sgd, not adam"),
        ("--lr_schedule=piecewise", "need each other"),
        ("--lr_milestones=3", "need each other"),
        ("--lr_milestones=3;5", "whole numbers with commas between"),
        ("--lr_gamma=-1", "--lr_gamma must be finite"),
    ],
)
def test_flags_that_do_not_fit_together(cluster, flags, message):
    cluster.start("gradwire-trainer", *JOB, *flags.split()).expect(2, message)
