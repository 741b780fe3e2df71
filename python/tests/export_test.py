"""A module that `export_onnx` has written trains as it does in PyTorch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gradwire.torch as gw


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4, padding_idx=0)
        self.frozen, self.teacher, self.fc = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.frozen.requires_grad_(False)
        self.live, self.stored = nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval()
        self.probed = nn.BatchNorm1d(4)
        self.log_scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, words, dense):
        x = self.frozen(self.table(words).sum(1) + dense - self.shift)
        with torch.no_grad():
            hint = self.probed(self.teacher(x))
        x = self.stored(self.live(x + hint)) * x.detach().tanh()
        return self.fc(x) * self.log_scale.exp()


def test_all_that_the_exporters_lose_holds(cluster, tmp_path):
    torch.manual_seed(0)
    model, label = Net(), torch.randint(2, (16,))
    words, dense = torch.randint(7, (16, 3)), torch.randn(16, 4)
    gw.export_onnx(model, (words[:1], dense[:1]), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", words=words, dense=dense, label=label)
    job = ["--model=m.onnx", "--data=d.npz", "--steps=4", "--lr=0.05", "--weight_decay=0.1"]
    cluster.launch(1, 2, *job, "--save=out.safetensors").expect(0)

    optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(words, dense), label).backward()
        optimizer.step()
    expected = {k: v for k, v in model.state_dict().items() if v.is_floating_point()}
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, atol=1e-5, rtol=0)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


class Adversary(nn.Linear):
    def forward(self, x):
        return Reverse.apply(super().forward(x))


class Hooked(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda gradient: -gradient)
        return nn.functional.dropout(y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.BatchNorm1d(3, momentum=None), "momentum=None"),
        (nn.Embedding(3, 3, max_norm=1), "max_norm"),
        (Adversary(3, 3), "changes the gradient of 'weight'"),
        (Hooked(3, 3), "changes the gradient of 'weight'"),
    ],
)
def test_what_onnx_cannot_hold_is_refused(tmp_path, model, message):
    with pytest.raises(ValueError, match=message):
        gw.export_onnx(model, torch.ones(2, 3), tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("centre", torch.ones(3))

    def forward(self, x):
        return super().forward(x) + self.centre.mul_(0.5)


def test_a_buffer_that_forward_changes_is_not_trained_as_a_fixed_one(cluster, tmp_path):
    gw.export_onnx(Averaging(), torch.ones(2, 3), tmp_path / "m.onnx")
    trainer = cluster.start("gradwire-trainer", "--model=m.onnx", "--data=synthetic")
    trainer.expect(1, "changes its buffer centre", "DistributedOptimizer")
