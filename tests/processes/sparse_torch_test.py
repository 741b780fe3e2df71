"""Tables against PyTorch's embeddings in float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.processes.click_data import Saved
from tests.processes.torch_cases import export, write_npz

WORDS, BATCH, STEPS = 12, 25, 8
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.05),
    "adam": lambda p: torch.optim.Adam(p, lr=0.05),
}


class Model(nn.Module):
    """One embedding, read twice and once through computed ids."""

    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(WORDS, 5), nn.Linear(20, 3)

    def forward(self, ids):
        return self.out((self.words(ids) * self.words(ids[:, :1] + 1)).flatten(1).tanh())


def run(cluster, model, ids, flags):
    """Returns the labels, and the model that two pservers and three trainers end with."""
    label = torch.randint(3, (len(ids),))
    export(model, {"ids": ids}, cluster.folder / "m.onnx", "old")
    write_npz(cluster.folder / "d.npz", {"ids": ids}, label)
    job = ["--model=m.onnx", "--data=d.npz", "--tables=words", f"--batch_size={BATCH}", "--lr=0.05"]
    job += ["--noshuffle", "--block_bytes=64", "--save=m.safetensors"]
    cluster.launch(2, 3, *job, *flags).expect(0)
    return label, Saved(cluster.folder / "m.safetensors")


def assert_same(saved, model):
    rows = [saved.tables["words.weight"][i] for i in range(WORDS)]
    np.testing.assert_allclose(rows, model.words.weight.detach(), atol=2e-5)
    np.testing.assert_allclose(saved.tensors["out.weight"], model.out.weight.detach(), atol=2e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sparse_equals_dense_when_every_row_is_touched_and_clipped(cluster, name):
    torch.manual_seed(0)
    model = Model()
    batches = [(torch.randperm(4 * BATCH) % (WORDS - 1)).view(BATCH, 4) for _ in range(STEPS)]
    for batch in batches:
        batch[0, 0] = WORDS - 2
    extra = ["--momentum=0.9", "--weight_decay=0.1"] if name == "sgd" else []
    label, saved = run(
        cluster, model, torch.cat(batches), [f"--optimizer={name}", "--clip_norm=0.1", *extra]
    )

    model = copy.deepcopy(model).double()
    optimizer = OPTIMIZERS[name](model.parameters())
    for ids, labels in zip(batches, label.split(BATCH), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids), labels).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    assert_same(saved, model)


def test_untouched_rows_stay_as_under_sparse_adam(cluster):
    torch.manual_seed(0)
    model = Model()
    batches = [torch.randint(step, step + 3, (BATCH, 4)) for step in [0, 4, 1, 8, 0, 5]]
    label, saved = run(cluster, model, torch.cat(batches), ["--table_optimizer=adam"])

    model = copy.deepcopy(model).double()
    model.words.sparse = True
    optimizers = [
        torch.optim.SparseAdam(list(model.words.parameters()), lr=0.05, eps=1e-10),
        torch.optim.SGD(model.out.parameters(), lr=0.05),
    ]
    for step, (ids, labels) in enumerate(zip(batches, label.split(BATCH), strict=True), 1):
        model.zero_grad()
        nn.functional.cross_entropy(model(ids), labels).backward()
        # SparseAdam adds its epsilon before the bias correction, and Adam after it.
        optimizers[0].param_groups[0]["eps"] = 1e-8 * (1 - 0.999**step) ** 0.5
        for optimizer in optimizers:
            optimizer.step()
    assert_same(saved, model)


def test_word2vec_trains_the_same_with_a_table(cluster, tmp_path):
    words = np.random.default_rng(0).zipf(1.5, 2000) % 50
    (tmp_path / "text.txt").write_text(" ".join(f"w{word}" for word in words))
    job = ["--model=word2vec", "--data=text.txt", "--lr=0.5"]
    cluster.start("gradwire-trainer", *job, "--steps=0", "--save=start.safetensors").expect(0)
    outputs = []
    for flags in ([], ["--tables=embedding"]):
        cluster.launch(
            2, 2, *job, *flags, "--init_from=start.safetensors", "--save=m.safetensors"
        ).expect(0)
        predict = ["--model=m.safetensors", "--data=text.txt", "--output=out.npy"]
        cluster.start("gradwire", "predict", *predict).expect(0)
        outputs.append(np.load(tmp_path / "out.npy"))
    np.testing.assert_allclose(*outputs, atol=1e-5)
    cluster.launch(2, 2, *job, "--tables=embedding", command="compare").expect(0)


def test_ids_in_csv_are_exact_or_refused_and_the_recipe_follows_computed_ones(cluster, tmp_path):
    export(Model(), {"ids": torch.zeros(2, 4).long()}, tmp_path / "m.onnx", "old")
    job = ["gradwire-trainer", "--model=m.onnx", "--data=d.csv", "--tables=words"]
    (tmp_path / "d.csv").write_text(f"a,b,c,d,label\n{2**64 - 2},{2**60 + 1},0,1,2\n")
    cluster.start(*job, "--save=m.safetensors").expect(0)
    saved = Saved(tmp_path / "m.safetensors")
    assert set(saved.tables["words.weight"]) == {*range(WORDS), 2**60 + 1, 2**64 - 2, 2**64 - 1}
    lookups = saved.features["inputs"][0]["lookups"]
    assert sorted(lookup["ids"] == "ids" for lookup in lookups) == [False, True]
    (tmp_path / "d.csv").write_text(f"a,b,c,d,label\n{2**60 + 1}.0,0,0,1,2\n")
    cluster.start(*job).expect(1, "d.csv:2", "too large for an id")
