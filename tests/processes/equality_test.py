"""Distributed equals local, both equal NumPy, and the cluster's shape changes no bit."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes import oracle
from tests.processes.harness import read_events, read_losses, write_dataset


def outputs(name):
    return [f"--metrics={name}.jsonl", f"--save={name}.safetensors"]


def results(folder, name):
    return read_losses(folder / f"{name}.jsonl"), load_file(folder / f"{name}.safetensors")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=1e-5)
    assert actual[1].keys() == expected[1].keys()
    for name, values in expected[1].items():
        np.testing.assert_allclose(actual[1][name], values, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("model", ["mlp", "lenet"])
@pytest.mark.parametrize(("trainers", "batch_size"), [(2, 64), (3, 50), (3, 2)])
def test_processes_started_one_by_one_equal_a_local_run(
    cluster, tmp_path, model, trainers, batch_size
):
    job = [f"--model={model}", "--data=synthetic", f"--batch_size={batch_size}", "--momentum=0.9"]
    cluster.start("gradwire-trainer", *job, "--steps=0", *outputs("initial")).expect(0)
    cluster.start("gradwire-trainer", *job, "--steps=7", *outputs("local")).expect(0)

    cluster.plan(pservers=2, trainers=trainers)
    processes = [cluster.pserver(i) for i in range(2)]
    processes += [
        cluster.trainer(i, *job, "--steps=7", *outputs("cluster")) for i in range(trainers)
    ]
    for process in processes:
        process.expect(0)

    local, initial = results(tmp_path, "local"), results(tmp_path, "initial")[1]
    assert len(local[0]) == 7
    assert_close(results(tmp_path, "cluster"), local)
    # The check means something: every tensor began random, and moved by more than the tolerance.
    for name, values in initial.items():
        assert len(np.unique(values)) > values.size * 0.9
        assert np.abs(local[1][name] - values).max() > 1e-4


@pytest.mark.parametrize(
    ("model", "backend", "sgd"),
    [
        ("mlp", "onednn", {"lr": 0.05}),
        ("mlp", "reference", {"lr": 0.05, "momentum": 0.9, "clip_norm": 0.5}),
        ("lenet", "onednn", {"lr": 0.02, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
    ],
)
def test_training_and_evaluation_equal_numpy(cluster, tmp_path, model, backend, sgd):
    images, labels = write_dataset(tmp_path / "data", rows=17)
    test_set = write_dataset(tmp_path / "data", rows=70, split="t10k", seed=1)
    job = [
        f"--model={model}",
        f"--backend={backend}",
        "--data=data",
        "--batch_size=8",
        "--shuffle=false",
    ]
    job += [f"--{name}={value}" for name, value in sgd.items()]
    cluster.start("gradwire-trainer", *job, "--steps=0", *outputs("initial")).expect(0)
    cluster.launch(2, 3, *job, "--epochs=2", "--block_bytes=5000", *outputs("cluster")).expect(0)

    # The last batch of an epoch has one row, which leaves two trainers with none.
    batches = [(images[i : i + 8], labels[i : i + 8]) for i in (0, 8, 16)] * 2
    expected = oracle.train(model, results(tmp_path, "initial")[1], batches, **sgd)
    assert_close(results(tmp_path, "cluster"), expected)
    steps = read_events(tmp_path / "cluster.jsonl")
    assert [(s["step"], s["samples"], s["lr"]) for s in steps] == [
        (i + 1, len(batch[1]), sgd["lr"]) for i, batch in enumerate(batches)
    ]
    evaluations = read_events(tmp_path / "cluster.jsonl", "eval")
    assert [e["step"] for e in evaluations] == [3, 6]
    final = [evaluations[-1]["loss"], evaluations[-1]["accuracy"]]
    assert final == pytest.approx(oracle.evaluate(model, expected[1], *test_set)[:2], abs=1e-5)


LENET = [
    "--model=lenet",
    "--data=synthetic",
    "--steps=7",
    "--batch_size=16",
    "--momentum=0.9",
    "--threads=1",
]


def saved_bytes(cluster, pservers, trainers, *flags):
    path = cluster.folder / "model.safetensors"
    path.unlink(missing_ok=True)
    cluster.launch(pservers, trainers, *LENET, *flags, f"--save={path}").expect(0)
    return path.read_bytes()


def test_pservers_blocks_and_placement_change_no_bit(cluster):
    expected = saved_bytes(cluster, 1, 3)
    for pservers in (1, 2, 5):
        # Blocks of 7 floats cut every tensor, and leave most with a short last block.
        for cut in ([], ["--block_bytes=28"], ["--block_bytes=31", "--placement=hash"]):
            assert saved_bytes(cluster, pservers, 3, *cut) == expected, (pservers, cut)
    assert saved_bytes(cluster, 1, 3, "--seed=1") != expected


def test_clipping_has_the_same_bits_on_any_number_of_pservers(cluster):
    flags = ["--clip_norm=0.1", "--block_bytes=28", "--placement=round_robin"]
    assert len({saved_bytes(cluster, pservers, 2, *flags) for pservers in (1, 2, 5)}) == 1


def test_one_trainer_has_the_bits_of_a_local_run(cluster):
    flags = ["--clip_norm=0.1", "--nesterov", "--weight_decay=0.01", "--block_bytes=1000"]
    assert saved_bytes(cluster, 7, 1, *flags) == saved_bytes(cluster, 0, 1, *flags)
