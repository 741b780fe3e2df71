"""The built-in models against PyTorch and onnxruntime, and distributed against local."""

import gzip
import json

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.processes.harness import FASHION_MNIST, read_events, read_losses
from tests.processes.se_resnext import SeResNeXt50
from tests.processes.torch_cases import assert_same_weights, train, write_npz

SE_RESNEXT = ["--model=se_resnext50", "--data=data.npz", "--classes=10", "--momentum=0.9"]


@pytest.fixture
def images(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(16, 3, 48, 40) + torch.linspace(-1, 1, 16).view(-1, 1, 1, 1)
    label = torch.randint(10, (16,))
    write_npz(tmp_path / "data.npz", {"image": x}, label)
    return x, label


def with_scales(path):
    model = SeResNeXt50(classes=10)
    for name, tensor in model.state_dict().items():
        if name.endswith("bn3.weight"):
            tensor.uniform_(0.5, 1)
    save_file(model.state_dict(), path)
    return model


def test_se_resnext50_is_the_same_distributed(cluster, tmp_path, images):
    job = [*SE_RESNEXT, "--batch_size=8", "--lr=0.001"]
    assert "PASS" in cluster.launch(2, 3, *job, command="compare").expect(0).out
    with_scales(tmp_path / "start.safetensors")
    job += ["--init_from=start.safetensors", "--steps=1"]
    assert "PASS" in cluster.launch(2, 3, *job, command="compare").expect(0).out


def test_se_resnext50_is_pytorchs(cluster, tmp_path, images):
    x, label = images
    model = with_scales(tmp_path / "start.safetensors")
    job = [*SE_RESNEXT, "--init_from=start.safetensors", "--batch_size=16", "--steps=1", "--lr=0"]
    cluster.start("gradwire-trainer", *job, "--save=out.safetensors").expect(0)
    # Dropout comes after the last statistics.
    _, trained = train(model, {"x": x}, label, "cross_entropy", batch_size=16, steps=1, lr=0)
    assert_same_weights(tmp_path / "out.safetensors", trained, 1e-4)

    model.load_state_dict(load_file(tmp_path / "out.safetensors"))
    flags = ["--model=out.safetensors", "--data=data.npz", "--output=p.npy"]
    cluster.start("gradwire", "predict", *flags).expect(0)
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), model.eval()(x).detach(), atol=1e-4)


def test_word2vec_learns_from_text_and_is_the_same_distributed(cluster, tmp_path):
    verse = "one for sorrow two for mirth three for a funeral four for birth\n"
    (tmp_path / "verse.txt").write_text(verse * 200)
    job = ["--model=word2vec", "--data=verse.txt", "--optimizer=adam", "--lr=0.01"]
    assert "PASS" in cluster.launch(2, 2, *job, command="compare").expect(0).out
    cluster.launch(2, 2, *job, "--epochs=2", "--shuffle_window=500", "--save=w.onnx").expect(0)

    # Other text has other word counts, so the ids must come from the saved model.
    (tmp_path / "part.txt").write_text("three for a funeral four for birth one")
    for model in (["--model=w.onnx"], ["--model=word2vec", "--init_from=w.onnx"]):
        out = cluster.start("gradwire", "eval", *model, "--data=part.txt").expect(0).out
        assert json.loads(out)["samples"] == 4 and json.loads(out)["accuracy"] == 1


def test_onnxruntime_gives_the_reported_accuracy_of_lenet(cluster, tmp_path):
    job = ["--model=lenet", f"--data={FASHION_MNIST}", "--momentum=0.9", "--steps=150"]
    cluster.launch(2, 2, *job, "--save=lenet.onnx", "--metrics=m.jsonl").expect(0)
    (reported,) = read_events(tmp_path / "m.jsonl", "eval")

    def read(name, header):
        return np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes())[header:], "u1")

    pixels = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / np.float32(255)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "lenet.onnx").run(None, {"image": pixels})
    correct = (logits.argmax(1) == read("t10k-labels-idx1-ubyte.gz", 8)).sum()
    # Rounding can tip only a row whose two best classes all but tie.
    ties = (np.diff(np.sort(logits)[:, -2:]) < 1e-5).sum()
    assert abs(correct - round(reported["accuracy"] * 10_000)) <= ties and correct > 7000
    out = cluster.start("gradwire", "eval", "--model=lenet.onnx", f"--data={FASHION_MNIST}")
    assert json.loads(out.expect(0).out)["loss"] == pytest.approx(reported["loss"], abs=1e-6)


def test_fine_tuning_replaces_a_head(cluster, tmp_path):
    job = ["gradwire-trainer", "--model=mlp", "--data=synthetic", "--steps=20"]
    cluster.start(*job, "--save=base.safetensors").expect(0)
    job += ["--init_from=base.safetensors", "--classes=3"]
    cluster.start(*job).expect(1, "lacks fc2.weight [3, 128] (it has [10, 128])", "--init_except")
    job += ["--init_except=fc2", "--freeze=fc1", "--weight_decay=0.1", "--metrics=m.jsonl"]
    cluster.start(*job, "--save=tuned.safetensors").expect(0)
    base, tuned = (load_file(tmp_path / f"{name}.safetensors") for name in ("base", "tuned"))
    assert torch.equal(base["fc1.weight"], tuned["fc1.weight"]) and len(tuned["fc2.bias"]) == 3
    losses = read_losses(tmp_path / "m.jsonl")
    assert losses[-1] < losses[0]
