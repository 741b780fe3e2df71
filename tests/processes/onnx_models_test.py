"""Models from PyTorch's exporters train to PyTorch's weights, and go back as ONNX."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn
from torch.nn import functional

from tests.processes.harness import read_losses
from tests.processes.torch_cases import assert_same_weights, double, export, train, write_npz

ROWS = 23


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(3, 1, 1))
        self.stem = nn.Conv2d(3, 8, (3, 2), padding="same", bias=False)
        self.bn = nn.BatchNorm2d(8, momentum=0.3)
        self.grouped = nn.Conv2d(8, 8, 3, 2, 2, dilation=2, groups=4)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.gate = nn.Conv2d(16, 16, 1)
        self.fc = nn.Linear(16 * 2 * 2, 5)

    def forward(self, x):
        x = functional.gelu(self.bn(self.stem(x - self.mean)))
        y = functional.leaky_relu(self.bn(self.grouped(x)), 0.2)
        x = torch.cat([y, functional.max_pool2d(self.depthwise(x), 2, ceil_mode=True)], 1)
        x = x * self.gate(functional.adaptive_avg_pool2d(x, 1)).sigmoid()
        x = functional.avg_pool2d(functional.pad(x, (0, 1, 1, 0)), 3, 3, 1)
        return functional.log_softmax(self.fc(x.view(x.size(0), -1)), 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.position = nn.Parameter(torch.randn(6, 8))
        self.before, self.after = nn.LayerNorm(8), nn.LayerNorm(8)
        self.qkv, self.mix = nn.Linear(8, 24), nn.Linear(8, 8)
        nn.init.zeros_(self.mix.bias)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight

    def forward(self, words):
        x = self.table(words) + self.position
        parts = self.qkv(self.before(x)).chunk(3, -1)
        q, k, v = (part.reshape(-1, 6, 2, 4).transpose(1, 2) for part in parts)
        y = ((q @ k.transpose(-1, -2) / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)
        y = functional.gelu(self.mix(self.after(x + y).mean(1)), approximate="tanh")
        return self.head(y + self.table(words[:, -1]) / 4)


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 6, 3, stride=2, padding=1)
        self.fc1, self.bn = nn.Linear(12, 7), nn.BatchNorm1d(7)
        self.fc2 = nn.Linear(7, 3)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        x = functional.max_pool1d(self.conv(x.permute(0, 2, 1)).tanh(), 2)
        x = functional.avg_pool1d(x, 2, 1)[:, :, ::2] - x.sum(2).unsqueeze(2)
        x = self.bn(self.fc1(x.flatten(1))).clamp(-1, 1)
        return self.fc2(x / (x.pow(2).sum(1, keepdim=True) + 1).sqrt()) / self.temperature


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(5, 4), nn.Embedding(20, 4)
        self.tower = nn.Sequential(nn.Linear(12, 8), nn.ELU(), nn.Linear(8, 1))

    def forward(self, dense, ids):
        user, items = self.users(ids[:, 0]), self.items(ids[:, 1:] + 10)
        x = torch.cat([dense, user, items.mean(1), ids[:, :1].float()], -1)
        return self.tower(x).squeeze(1) + (user.unsqueeze(1) * items).sum((1, 2))


def make(name):
    """Returns a model, its inputs, the labels and the loss."""
    torch.manual_seed(0)
    randn, randint = torch.randn, torch.randint
    if name == "images":
        # The mean drifts along the rows, so each trainer's own statistics would be far off.
        x = randn(ROWS, 3, 7, 7) + torch.linspace(-2, 2, ROWS).view(-1, 1, 1, 1)
        return Images(), {"x": x}, randint(5, (ROWS,)), "cross_entropy"
    if name == "attention":
        return Attention(), {"words": randint(11, (ROWS, 6))}, randint(11, (ROWS,)), "cross_entropy"
    if name == "signals":
        return Signals(), {"x": randn(ROWS, 16, 2)}, randn(ROWS, 3), "mse"
    inputs = {"dense": randn(ROWS, 3), "ids": randint(5, (ROWS, 4))}
    return Clicks(), inputs, randint(2, (ROWS,)).float(), "bce_with_logits"


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        *(
            (name, exporter)
            for name in ("images", "attention", "signals", "clicks")
            for exporter in ("old", "old, fixed batch", "new")
        ),
        ("attention", "new, defaults"),
        ("clicks", "new, defaults"),
        ("clicks", "old, defaults"),
    ],
)
def test_training_matches_pytorch(cluster, tmp_path, name, exporter):
    model, inputs, label, loss = make(name)
    export(model, inputs, tmp_path / "model.onnx", exporter)
    write_npz(tmp_path / "data.npz", inputs, label)
    # The third batch has 3 rows, which leaves the fourth trainer with none.
    losses, trained = train(model, inputs, label, loss, batch_size=10, steps=5, lr=0.02)
    job = ["--model=model.onnx", "--data=data.npz", f"--loss={loss}", "--shuffle=false"]
    job += ["--batch_size=10", "--steps=5", "--lr=0.02", "--momentum=0.9", "--metrics=m.jsonl"]
    # The older exporter does not tell a buffer from a parameter.
    job += ["--freeze=mean"] if name == "images" and exporter.startswith("old") else []

    cluster.launch(2, 4, *job, "--block_bytes=256", "--save=out.safetensors").expect(0)
    np.testing.assert_allclose(read_losses(tmp_path / "m.jsonl"), losses, atol=1e-5, rtol=0)
    assert_same_weights(tmp_path / "out.safetensors", trained, 1e-5)

    cluster.start("gradwire-trainer", *job, "--save=out.onnx").expect(0)
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    expected = trained.eval()(*map(double, inputs.values())).detach().numpy()
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    (served,) = session.run(["output"], {key: x.numpy() for key, x in inputs.items()})
    np.testing.assert_allclose(served, expected, atol=1e-4, rtol=0)
    for saved in ("out.onnx", "out.safetensors"):
        flags = [f"--model={saved}", "--data=data.npz", "--batch_size=7", "--output=p.npy"]
        cluster.start("gradwire", "predict", *flags).expect(0)
        predicted = np.load(tmp_path / "p.npy").reshape(expected.shape)
        np.testing.assert_allclose(predicted, expected, atol=1e-4, rtol=0)


def test_per_trainer_statistics_are_an_option(cluster, tmp_path):
    model, inputs, label, _ = make("images")
    export(model, inputs, tmp_path / "model.onnx", "old")
    write_npz(tmp_path / "data.npz", inputs, label)
    job = ["--model=model.onnx", "--data=data.npz", "--shuffle=false", "--batch_size=20", "--lr=0"]
    job += ["--steps=1", "--batch_norm=local", "--metrics=m.jsonl", "--save=out.safetensors"]
    cluster.launch(1, 2, *job).expect(0)
    halves = [
        train(model, {"x": inputs["x"][rows]}, label[rows], "cross_entropy", 10, 1, lr=0)
        for rows in (slice(0, 10), slice(10, 20))
    ]
    (loss,) = read_losses(tmp_path / "m.jsonl")
    assert loss == pytest.approx((halves[0][0][0] + halves[1][0][0]) / 2, abs=1e-5)
    assert_same_weights(tmp_path / "out.safetensors", halves[0][1], 1e-5)


def test_frozen_tensors_stay_and_the_rest_match(cluster, tmp_path):
    model, inputs, label, loss = make("signals")
    export(model, inputs, tmp_path / "model.onnx", "old")
    write_npz(tmp_path / "data.npz", inputs, label)
    model.conv.requires_grad_(False)
    model.bn.requires_grad_(False).eval()
    _, trained = train(model, inputs, label, loss, batch_size=10, steps=4, lr=0.02)
    job = ["--model=model.onnx", "--data=data.npz", "--loss=mse", "--shuffle=false", "--steps=4"]
    job += ["--batch_size=10", "--lr=0.02", "--momentum=0.9", "--save=out.safetensors"]
    cluster.launch(2, 2, *job, "--freeze=conv,bn").expect(0)
    assert_same_weights(tmp_path / "out.safetensors", trained, 1e-5)
    cluster.start("gradwire-trainer", *job, "--freeze=*").expect(1, "no parameter that is trained")


def test_dropout_drops_its_share_anew_at_each_step_and_not_in_evaluation(cluster, tmp_path):
    model = nn.Sequential(nn.Linear(1, 4000, bias=False), nn.Dropout(0.2))
    nn.init.ones_(model[0].weight)
    inputs = {"x": torch.ones(8, 1)}
    export(model, inputs, tmp_path / "model.onnx", "old")
    write_npz(tmp_path / "data.npz", inputs, torch.ones(8, 4000))
    job = ["--model=model.onnx", "--data=data.npz", "--eval_data=data.npz", "--loss=mse", "--lr=0"]
    trainer = cluster.start("gradwire-trainer", *job, "--steps=3", "--metrics=m.jsonl").expect(0)
    losses = read_losses(tmp_path / "m.jsonl")
    # A fifth are off by 1, and the others by a quarter.
    assert losses == pytest.approx([0.25] * 3, abs=0.01) and len(set(losses)) == 3
    assert "eval loss 0.0000" in trainer.out


def test_what_an_exporter_has_optimized_away_is_said(cluster, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
    inputs, job = {"x": torch.randn(2, 3, 3, 3)}, ["--model=model.onnx", "--data=synthetic"]
    export(model, inputs, tmp_path / "model.onnx", "new, defaults")
    cluster.start("gradwire-trainer", *job).expect(
        1, "optimized away the batch norm", "optimize=False"
    )
    export(model, inputs, tmp_path / "model.onnx", "old, defaults")
    assert (
        "folded parameters into onnx::Conv" in cluster.start("gradwire-trainer", *job).expect(0).out
    )


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.table.weight

    def forward(self, words):
        return self.head(self.table(words).clamp(min=-0.5)).mean(1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.head = nn.Linear(4, 7)

    def forward(self, words):
        return self.head(self.layer(self.table(words)).mean(1))


@pytest.mark.parametrize(("kind", "exporter"), [(Decoder, "old, defaults"), (Encoder, "old")])
def test_a_tied_head_and_pytorchs_own_attention(cluster, tmp_path, kind, exporter):
    torch.manual_seed(0)
    model, inputs, label = kind(), {"words": torch.randint(7, (8, 3))}, torch.randint(7, (8,))
    export(model, inputs, tmp_path / "model.onnx", exporter)
    write_npz(tmp_path / "data.npz", inputs, label)
    job = ["--model=model.onnx", "--data=data.npz", "--steps=3", "--lr=0.1", "--momentum=0.9"]
    cluster.launch(1, 2, *job, "--save=out.safetensors").expect(0)
    _, trained = train(model, inputs, label, "cross_entropy", batch_size=8, steps=3, lr=0.1)
    assert_same_weights(tmp_path / "out.safetensors", trained, 1e-5)


class Twice(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.bn = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.second, self.power = copy.deepcopy(self.first), nn.Parameter(torch.tensor(3.0))
        self.kind = kind

    def forward(self, x):
        if self.kind == "power":
            return self.first(x).pow(self.power)
        if self.kind == "clones":
            return self.second(self.first(x).tanh())
        return self.bn(self.first(x).tanh()) + self.bn(x.tanh())


@pytest.mark.parametrize(
    ("kind", "exporter", "message"),
    [
        ("power", "new", "'power' is a parameter, but only a constant is supported"),
        ("clones", "new, defaults", "the exporter merged"),
        ("shared", "new, defaults", "the exporter merged running statistics"),
    ],
)
def test_a_file_that_would_train_as_another_model_still_runs(
    cluster, tmp_path, kind, exporter, message
):
    model, inputs = Twice(kind), {"x": torch.randn(4, 3)}
    export(model, inputs, tmp_path / "model.onnx", exporter)
    write_npz(tmp_path / "data.npz", inputs, torch.zeros(4))
    flags = ["--model=model.onnx", "--data=data.npz"]
    cluster.start("gradwire-trainer", *flags).expect(1, message)
    cluster.start("gradwire", "predict", *flags, "--output=p.npy").expect(0)
    np.testing.assert_allclose(
        np.load(tmp_path / "p.npy"), model.eval()(inputs["x"]).detach(), atol=1e-5
    )


def test_everything_unsupported_is_listed_at_once(cluster, tmp_path):
    node = helper.make_node
    nodes = [
        node("Einsum", ["x"], ["a"], "first", equation="ij->ij"),
        node("Relu", ["a"], ["b"], "innocent"),
        node("Gemm", ["b", "b"], ["c"], "second", broadcast=1),
        node("Relu", ["x"], ["d"], "third", domain="com.example"),
        node("ReduceMean", ["x"], ["e"], "fourth", axes=[0]),
        node("Dropout", ["x"], ["f", "mask"]),
        node("Identity", ["mask"], ["y"], "fifth"),
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3]) for name in "xy")
    graph = helper.make_graph(nodes, "odd", [x], [y])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx"
    )
    cluster.start("gradwire-trainer", "--model=m.onnx", "--data=synthetic").expect(
        1,
        "m.onnx: it has 5 problems",
        "'first' (Einsum): the operator is not supported",
        "'second' (Gemm): the attribute broadcast is not supported",
        "'third' (com.example.Relu)",
        "'fourth' (ReduceMean): it works across the batch axis",
        "'fifth' (Identity): its input 'mask' is a mask",
    )


def test_bad_ids_and_external_data_are_named(cluster, tmp_path):
    model, inputs, label, _ = make("attention")
    export(model, inputs, tmp_path / "model.onnx", "old")
    inputs["words"][17, 2] = 11
    write_npz(tmp_path / "data.npz", inputs, label)
    job = ["gradwire-trainer", "--model=model.onnx", "--data=data.npz"]
    cluster.start(*job).expect(1, "row 17: ", "id 11 is out of range: the ids are 0 to 10")

    graph = onnx.load(tmp_path / "model.onnx")
    onnx.save(
        graph, tmp_path / "model.onnx", save_as_external_data=True, location="w", size_threshold=300
    )
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes()[:-1])
    cluster.start(*job).expect(1, "w ends inside its data")
    graph.graph.initializer[1].external_data[0].value = "../w"
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    cluster.start(*job).expect(1, "must be in the model's folder")
