"""Models from PyTorch's exporters train to PyTorch's weights, and go back as ONNX."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

from tests.processes.harness import read_losses
from tests.processes.torch_cases import assert_same_weights, double, export, train, write_npz
from tests.processes.torch_models import NAMES, ROLES, make


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        *((name, exporter) for name in NAMES for exporter in ("old", "old, fixed batch", "new")),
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
    job += ROLES.get(name, []) if exporter.startswith("old") else []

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
    cluster.launch(1, 2, *job, *ROLES["images"]).expect(0)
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
    cluster.launch(2, 2, *job, "--freeze=conv,bn", *ROLES["signals"]).expect(0)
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


class Lossy(nn.Module):
    """Each kind has something that an exporter may lose."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.table = nn.Embedding(7, 4, padding_idx=0 if kind == "padding" else None)
        self.conv, self.fc = nn.Conv1d(3, 3, 1), nn.Linear(12, 2)
        if kind.endswith("norm"):
            self.bn = nn.BatchNorm1d(3)
        if kind in ("exp", "one"):
            self.scale = nn.Parameter(torch.tensor(1.0))
        if kind == "buffer":
            self.register_buffer("scale", torch.rand(4))

    def forward(self, words):
        x = self.conv(self.table(words))
        if self.kind.endswith("norm"):
            x = self.bn(x.tanh() if self.kind == "lone norm" else x)
        if hasattr(self, "scale"):
            x = x * (self.scale.exp() if self.kind == "exp" else self.scale)
        return self.fc((x * x.detach() if self.kind == "detach" else x).flatten(1))


def export_lossy(folder, kind, exporter):
    torch.manual_seed(0)
    model, inputs, label = Lossy(kind), {"words": torch.randint(7, (8, 3))}, torch.randint(2, (8,))
    export(model, inputs, folder / "model.onnx", exporter)
    write_npz(folder / "data.npz", inputs, label)
    return model, inputs, label


@pytest.mark.parametrize(
    ("kind", "exporter", "message"),
    [
        ("norm", "new, defaults", "optimized away the batch normalization"),
        ("exp", "new, defaults", "folded the parameter scale"),
        ("one", "new, defaults", "optimized away scale"),
        ("detach", "new, defaults", "optimized away a call of detach()"),
        ("norm", "old, defaults", "were computed from them: onnx::Conv"),
        ("lone norm", "old, defaults", "statistics follow the batches: bn.running_mean"),
        ("buffer", "old", "constants and buffers: scale"),
        ("padding", "old", "padding_idx at their row of zeros: table.weight"),
    ],
)
def test_a_file_that_would_train_otherwise_is_refused(cluster, tmp_path, kind, exporter, message):
    export_lossy(tmp_path, kind, exporter)
    trainer = cluster.start("gradwire-trainer", "--model=model.onnx", "--data=data.npz")
    trainer.expect(1, message, "gradwire.torch.export_onnx")


@pytest.mark.parametrize(
    ("kind", "exporter", "flags"),
    [
        ("padding", "new, defaults", []),
        ("detach", "new", []),
        ("lone norm", "old, defaults", ["--train=bn"]),
    ],
)
def test_what_a_file_records_holds_also_once_it_is_saved(cluster, tmp_path, kind, exporter, flags):
    model, inputs, label = export_lossy(tmp_path, kind, exporter)
    job = ["--data=data.npz", "--lr=0.1"]
    cluster.launch(1, 2, *job, *flags, "--model=model.onnx", "--save=first.onnx").expect(0)
    cluster.launch(1, 2, *job, "--model=first.onnx", "--save=out.safetensors").expect(0)
    for _ in range(2):
        _, model = train(model, inputs, label, "cross_entropy", batch_size=8, steps=1, lr=0.1)
    assert_same_weights(tmp_path / "out.safetensors", model, 1e-5)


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
        "DistributedOptimizer",
    )


def test_bad_ids_and_external_data_are_named(cluster, tmp_path):
    model, inputs, label, _ = make("attention")
    export(model, inputs, tmp_path / "model.onnx", "old")
    inputs["words"][17, 2] = 11
    write_npz(tmp_path / "data.npz", inputs, label)
    job = ["gradwire-trainer", "--model=model.onnx", "--data=data.npz", *ROLES["attention"]]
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
