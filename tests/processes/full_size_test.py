"""Jobs at their real size."""

import os

import pytest

from tests.processes.harness import FASHION_MNIST, read_events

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


def test_a_pservers_memory_is_bounded(cluster):
    # Momentum and clipping are SGD's worst case: every gradient is held until the norm is known.
    cluster.plan(pservers=2, trainers=2)
    pservers = [cluster.pserver(i) for i in range(2)]
    trainers = [cluster.trainer(i, *WIDE_MLP, "--momentum=0.9", "--clip_norm=1") for i in range(2)]
    for trainer in trainers:
        trainer.expect(0)
    shard = 301.1e6 / 2
    for pserver in pservers:
        _, status, usage = os.wait4(pserver.pid, 0)
        assert status == 0
        assert 2 * shard < usage.ru_maxrss * 1024 < (2 + 2) * shard + 100e6
