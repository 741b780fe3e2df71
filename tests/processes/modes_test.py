"""`async` and `ssp` with real processes. tests/simulation checks their bounds under faults."""

import json
import signal

import numpy as np
import pytest

from tests.processes.click_data import Saved, criteo_rows
from tests.processes.harness import FASHION_MNIST, read_events, wait_until

RELAXED = [["--mode=async"], ["--mode=ssp", "--staleness=1"], ["--mode=ssp", "--staleness=0"]]


@pytest.mark.parametrize("mode", RELAXED)
def test_each_sample_is_trained_once_in_each_epoch(cluster, tmp_path, mode):
    # Each row has its own id. Its logit stays near 0, so each visit adds half the rate to it.
    (tmp_path / "rows.svm").write_text("".join(f"1 {row}:1\n" for row in range(602)))
    job = [
        "--model=logistic",
        "--data=rows.svm",
        "--batch_size=3",
        "--epochs=3",
        "--lr=1e-7",
        "--optimizer=sgd",
    ]
    cluster.launch(2, 3, *job, *mode, "--save=m.safetensors", "--metrics=m.jsonl").expect(0)
    rows = Saved(tmp_path / "m.safetensors").tensors["linear.features.rows"]
    np.testing.assert_allclose(rows, np.full((602, 1), 3 * 0.5e-7), rtol=1e-3)
    steps = read_events(tmp_path / "m.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 604))
    assert sum(step["samples"] for step in steps) == 3 * 602
    assert len(mode) == 1 or max(step["staleness"] for step in steps) <= int(mode[1][-1])


@pytest.mark.parametrize("mode", RELAXED[:2])
def test_it_reaches_the_quality_of_sync(cluster, tmp_path, mode):
    job = ["--model=mlp", f"--data={FASHION_MNIST}", "--momentum=0.9", "--epochs=2"]
    # At a constant rate, the order of the last few updates moves the accuracy by two points.
    cluster.launch(2, 2, *job, *mode, "--lr_schedule=cosine", "--metrics=m.jsonl").expect(0)
    evaluations = read_events(tmp_path / "m.jsonl", "eval")
    # The same job reaches 0.82 in sync mode.
    assert len(evaluations) == 2 and evaluations[1]["accuracy"] > 0.82

    (tmp_path / "train.tsv").write_text("".join(criteo_rows(4000, seed=0)))
    (tmp_path / "test.tsv").write_text("".join(criteo_rows(1000, seed=1)))
    job = ["--model=deepfm", "--data=train.tsv", "--eval_data=test.tsv", "--optimizer=adagrad"]
    aucs = []
    for flags in ([], mode):
        cluster.launch(2, 3, *job, *flags, "--clip_norm=5", "--metrics=m.jsonl").expect(0)
        aucs.append(read_events(tmp_path / "m.jsonl", "eval")[0]["auc"])
    assert aucs[1] > aucs[0] - 0.03 > 0.7


def test_async_goes_on_past_a_stopped_trainer(cluster, tmp_path):
    job = ["--model=logistic", "--data=synthetic", "--batch_size=8", "--steps=3000", "--mode=async"]
    metrics = tmp_path / "m.jsonl"
    cluster.plan(pservers=1, trainers=2)
    processes = [
        cluster.pserver(0),
        *(cluster.trainer(i, *job, f"--metrics={metrics}") for i in (0, 1)),
    ]

    def steps():
        return metrics.read_text().count("\n") if metrics.exists() else 0

    wait_until(steps, "step 1")
    processes[2].popen.send_signal(signal.SIGSTOP)
    stopped_at = steps()
    wait_until(lambda: steps() > stopped_at + 200, "trainer 0 to go on alone")
    processes[2].popen.send_signal(signal.SIGCONT)
    for process in processes:
        process.expect(0)
    assert max(step["staleness"] for step in read_events(metrics)) > 150


def test_sixteen_clients_flood_one_thread_and_its_memory_levels_off(cluster):
    bench = [
        "gradwire",
        "bench",
        "sparse",
        "--pservers=1",
        "--workers=16",
        "--rows=20000",
        "--ids=8000",
    ]
    peaks = [
        json.loads(cluster.start(*bench, f"--steps={steps}").expect(0).out)["peak_rss_mib"][
            "server0"
        ]
        for steps in (20, 200)
    ]
    # The longer run sends 700 MB more.
    assert peaks[1] < peaks[0] + 30
