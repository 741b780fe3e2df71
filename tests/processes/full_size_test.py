"""Jobs at their real size."""

import os
from pathlib import Path

import pytest

from tests.processes.harness import FASHION_MNIST, read_events, wait_until

WIDE_MLP = ["--model=wide_mlp", "--data=synthetic", "--batch_size=128", "--lr=0.02", "--steps=5"]


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="dataset-fashion-mnist is not installed")
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_lenet_learns_fashion_mnist(cluster, tmp_path, precision):
    job = [
        "--model=lenet",
        f"--precision={precision}",
        f"--data={FASHION_MNIST}",
        "--batch_size=128",
        "--lr=0.01",
        "--momentum=0.9",
    ]
    cluster.launch(2, 2, *job, "--epochs=3", "--metrics=m.jsonl").expect(0)
    evaluations = read_events(tmp_path / "m.jsonl", "eval")
    assert [e["step"] for e in evaluations] == [469, 938, 1407]
    assert evaluations[-1]["accuracy"] >= 0.855


def test_wide_mlp_equals_a_local_run(cluster):
    cluster.launch(2, 2, *WIDE_MLP, "--delta=1e-5", command="compare").expect(0)


# Momentum and clipping are SGD's worst case: every gradient is held until the norm is known.
HUNGRY_JOB, SHARD_BYTES = [*WIDE_MLP, "--momentum=0.9", "--clip_norm=1"], 301.1e6 / 2


def test_a_pservers_memory_is_bounded(cluster):
    cluster.plan(pservers=2, trainers=2)
    pservers = [cluster.pserver(i) for i in range(2)]
    trainers = [cluster.trainer(i, *HUNGRY_JOB, "--transport=tcp") for i in range(2)]
    for trainer in trainers:
        trainer.expect(0)
    for pserver in pservers:
        _, status, usage = os.wait4(pserver.pid, 0)
        assert status == 0
        assert 2 * SHARD_BYTES < usage.ru_maxrss * 1024 < (2 + 2) * SHARD_BYTES + 100e6


def test_a_pserver_keeps_no_copy_of_the_gradients_on_its_host(cluster):
    cluster.plan(pservers=2, trainers=2)
    pservers = [cluster.pserver(i) for i in range(2)]
    for i in range(2):
        cluster.trainer(i, *HUNGRY_JOB, "--steps=1000", "--metrics=m.jsonl")
    metrics = cluster.folder / "m.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 4, "step 4")
    for pserver in pservers:
        # Its own files hold two versions of the weights, and the momentum.
        files = [
            x for x in Path(f"/proc/{pserver.pid}/fd").iterdir() if "tensors" in x.resolve().name
        ]
        assert 3 < sum(x.stat().st_blocks * 512 for x in files) / SHARD_BYTES < 3.3
