"""The native trainer in mode geo, and with the compressions that carry errors.

python/tests/geo_test.py and tests/simulation check the formulas.
"""

import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes.chaos import SEEDS, SUPERVISED, kill_at_random, last_step
from tests.processes.click_data import criteo_rows
from tests.processes.harness import FASHION_MNIST, MLP, read_events, read_losses, wait_until
from tests.processes.mixed_job import JOB, write_days

GEO = ["--mode=geo", "--local_steps=12", "--fragments=4", "--outer_lr=0.7", "--outer_momentum=0.5"]
# It has batch normalization, dropout and a table, here with no limits.
MIXED = [*JOB[:5], "--block_bytes=64", "--clip_norm=0.5"]
OUTPUT = ["--metrics=m.jsonl", "--save=m.safetensors"]
PROCESSES = ["trainer-0", "trainer-1", "pserver-0", "pserver-1"]


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_days(tmp_path)
    (tmp_path / "train.tsv").write_text("".join(criteo_rows(1000, seed=0)))


def await_step(cluster, step):
    wait_until(lambda: last_step(cluster.folder / "m.jsonl") >= step, f"step {step}")


@pytest.mark.parametrize(
    "job",
    [
        ["--model=lenet", "--data=synthetic", "--batch_size=20"],
        ["--model=deepfm", "--data=train.tsv", "--optimizer=sgd", "--lr=0.1"],
        [*MLP, "--batch_size=2"],
        [*MLP, "--batch_size=20", "--slices=7"],
    ],
    ids=["lenet", "tables", "a trainer with no samples", "slices"],
)
def test_one_local_step_of_plain_sgd_equals_sync(cluster, tmp_path, job):
    results = []
    for mode in (["--mode=sync"], ["--mode=geo", "--local_steps=1"]):
        cluster.launch(2, 3, *job, *mode, "--steps=20", *OUTPUT).expect(0)
        results.append((read_losses(tmp_path / "m.jsonl"), load_file(tmp_path / "m.safetensors")))
    (sync_losses, sync), (geo_losses, geo) = results
    np.testing.assert_allclose(geo_losses, sync_losses, rtol=1e-5)
    assert geo.keys() == sync.keys()
    for name, values in sync.items():
        np.testing.assert_allclose(geo[name], values, atol=1e-6, rtol=0)


@pytest.mark.parametrize("method", [[*GEO, "--compression=int8"], ["--compression=topk:0.1"]])
def test_the_transport_and_the_pservers_change_no_bit(cluster, tmp_path, method):
    job = [*MIXED, *method, "--steps=30"]
    expected = cluster.reference(*job, "--transport=grpc")
    for pservers, flag in [(2, "--transport=tcp"), (3, "--replicas=2")]:
        cluster.launch(pservers, 2, *job, flag, *OUTPUT).expect(0)
        assert (tmp_path / "m.safetensors").read_bytes() == expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("method", "recovery"),
    [
        ([*GEO, "--compression=int8"], ["--checkpoint_every=10"]),
        ([*GEO, "--table_type=bf16"], ["--checkpoint_interval=5ms", "--replicas=2"]),
        (["--compression=topk:0.1"], ["--checkpoint_every=10"]),
    ],
    ids=["geo", "replicas", "sync"],
)
def test_kills_change_no_byte(cluster, tmp_path, seed, method, recovery):
    flags = [*MIXED, *method, "--steps=600"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED, *OUTPUT, "--checkpoint_dir=saved", *recovery)
    kill_at_random(cluster, job, seed, 600, PROCESSES, kills=6)
    assert (tmp_path / "m.safetensors").read_bytes() == cluster.reference(*flags)


def test_a_stop_and_a_move_change_no_bit(cluster, tmp_path):
    flags = [*MIXED, *GEO, "--compression=int8"]
    saving = ["--checkpoint_dir=saved", "--run_dir=run", *OUTPUT]
    job = cluster.launch(1, 2, *flags, *saving, "--steps=100000000")
    await_step(cluster, 5)
    cluster.start("gradwire", "resize", "--run_dir=run", "--pservers=3").expect(0)
    job.popen.terminate()
    job.expect(128 + signal.SIGTERM)
    steps = len(read_events(tmp_path / "m.jsonl")) + 17
    cluster.launch(2, 2, *flags, *saving, f"--steps={steps}").expect(0)
    assert [each["step"] for each in read_events(tmp_path / "m.jsonl")] == [*range(1, steps + 1)]
    saved = (tmp_path / "m.safetensors").read_bytes()
    assert saved == cluster.reference(*flags, f"--steps={steps}")

    cluster.start("gradwire", "export", "--checkpoint_dir=saved", "--save=e.safetensors").expect(0)
    assert (tmp_path / "e.safetensors").read_bytes() == saved
    other_mode = cluster.launch(2, 2, *MIXED, *saving, f"--steps={steps + 1}")
    other_mode.expect(1, "its checkpoint is of mode geo", "gradwire export")


def test_with_slices_the_job_goes_on_when_trainers_come_and_go(cluster, tmp_path):
    flags = [*MLP, *GEO, "--slices=4", "--steps=100000000", "--checkpoint_dir=saved"]
    job = cluster.launch(2, 3, *flags, "--run_dir=run", "--max_restarts=0", *OUTPUT)
    await_step(cluster, 20)
    assert cluster.signal(tmp_path / "run/trainer-1.pid", signal.SIGKILL)
    job.await_output("2 trainers")
    reported = last_step(tmp_path / "m.jsonl")
    assert cluster.status("--run_dir=run")["pservers"][0]["step"] >= reported
    cluster.start("gradwire", "resize", "--run_dir=run", "--trainers=4").expect(0)
    await_step(cluster, last_step(tmp_path / "m.jsonl") + 20)
    job.popen.send_signal(signal.SIGINT)
    job.expect(128 + signal.SIGINT)
    assert read_events(tmp_path / "m.jsonl", "resize")[0]["trainers"] == 2
    steps = [each["step"] for each in read_events(tmp_path / "m.jsonl")]
    assert steps == sorted(set(steps)) and "rejoining" not in job.out


def test_a_trainer_with_another_checkpoint_folder_fails_the_first_checkpoint(cluster):
    cluster.plan(pservers=1, trainers=2)
    cluster.pserver(0, "--checkpoint_dir=0")
    flags = [*MLP, *GEO, "--steps=100000000", "--checkpoint_every=5"]
    trainers = [cluster.trainer(i, *flags, f"--checkpoint_dir={i}") for i in range(2)]
    trainers[0].expect(1, "trainer 1 has left no state in --checkpoint_dir")


def test_it_learns_with_a_hundredth_of_the_bytes(cluster, tmp_path):
    job = ["--model=mlp", f"--data={FASHION_MNIST}", "--momentum=0.9", "--epochs=2"]
    method = ["--mode=geo", "--local_steps=64", "--compression=int8"]
    cluster.launch(2, 2, *job, *method, "--lr_schedule=cosine", *OUTPUT).expect(0)
    evaluations = read_events(tmp_path / "m.jsonl", "eval")
    # The same job reaches 0.82 in sync mode.
    assert len(evaluations) == 2 and evaluations[1]["accuracy"] > 0.81


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--mode=geo"], 2, "--mode=geo needs --local_steps"),
        (["--outer_lr=0.7"], 2, "--outer_lr is for --mode=geo, not sync"),
        ([*GEO, "--outer_momentum=1"], 2, "--outer_momentum must be at least 0 and below 1"),
        ([*GEO, "--fragments=13"], 2, "--fragments=13 needs at least as many --local_steps"),
        ([*GEO, "--merge_delay=4"], 2, "at most --local_steps / --fragments, which is 12 / 4"),
        (["--compression=topk"], 2, "as in topk:0.01"),
        (["--compression=int8", "--mode=async"], 2, "needs sync or geo mode"),
        ([*GEO, "--optimizer=ftrl"], 1, "mode geo cannot use ftrl"),
        ([*GEO, "--expire_after=5"], 1, "which mode geo cannot apply"),
    ],
)
def test_refusals(cluster, flags, status, message):
    job = cluster.launch(1, 1, "--model=logistic", "--data=train.tsv", *flags)
    job.expect(status, message)
