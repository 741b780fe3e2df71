"""The trainers share the evaluation, and --early_stop keeps the best model."""

import os
import re

import pytest

from tests.processes.chaos import SEEDS, SUPERVISED, kill_at_random
from tests.processes.harness import read_events
from tests.processes.log_data import click_log, evaluate, train

# With a new id in every row, the model soon learns its data by heart.
JOB = ["--model=deepfm", "--data=log.csv", "--batch_size=16", "--slices=2", "--lr=0.002"]
EARLY = [*JOB, "--eval_data=held.csv", "--epochs=100", "--early_stop=3"]
STEPS_PER_EPOCH = 25


@pytest.fixture(autouse=True)
def logs(tmp_path):
    click_log(400, 0).assign(row=range(400)).to_csv(tmp_path / "log.csv")
    click_log(3000, 1).assign(row=-1).to_csv(tmp_path / "held.csv")


def evaluations(cluster):
    return read_events(cluster.folder / "m.jsonl", "eval")


def test_it_stops_after_three_worse_evaluations_and_saves_the_best(cluster, tmp_path):
    train(cluster, *EARLY, "--metrics=m.jsonl")
    seen = evaluations(cluster)
    best = min(seen, key=lambda event: event["loss"])
    assert 0 < seen.index(best) == len(seen) - 4
    assert read_events(tmp_path / "m.jsonl")[-1]["step"] == seen[-1]["step"]
    assert read_events(tmp_path / "m.jsonl", "best")[0]["step"] == best["step"]
    assert evaluate(cluster, "held.csv")["loss"] == pytest.approx(best["loss"], rel=1e-6)
    assert not (tmp_path / "m.safetensors.evaluations").exists()
    expected = cluster.reference(*JOB, f"--steps={best['step']}")
    assert (tmp_path / "m.safetensors").read_bytes() == expected

    # Two trainers get the same scores, to the bit.
    assert cluster.reference(*EARLY, "--metrics=m.jsonl") == expected
    assert evaluations(cluster) == seen


def test_a_job_that_runs_out_of_epochs_saves_its_best_too(cluster, tmp_path):
    train(cluster, *EARLY, "--metrics=m.jsonl", save="early.safetensors")
    epochs = len(evaluations(cluster)) - 1
    assert (
        cluster.reference(*EARLY, f"--epochs={epochs}")
        == (tmp_path / "early.safetensors").read_bytes()
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("checkpoints", [[], ["--replicas=1"], ["--replicas=2"]], ids=range(3))
def test_kills_change_no_byte_and_not_the_step_at_which_it_stops(
    cluster, tmp_path, seed, checkpoints
):
    expected = cluster.reference(*EARLY, "--metrics=m.jsonl")
    (state,) = read_events(tmp_path / "m.jsonl", "state")
    (tmp_path / "m.jsonl").unlink()
    flags = [*EARLY, "--save=m.safetensors", "--metrics=m.jsonl"]
    victims = ["trainer-0", "trainer-1"]
    if checkpoints:
        flags += [*checkpoints, "--checkpoint_dir=saved", f"--checkpoint_every={STEPS_PER_EPOCH}"]
        victims += ["pserver-0", "pserver-1"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED)
    kill_at_random(cluster, job, seed, state["step"], victims, kills=6)
    assert (tmp_path / "m.safetensors").read_bytes() == expected
    assert read_events(tmp_path / "m.jsonl", "state")[-1] == state
    if checkpoints:
        # The finished job makes no further step.
        cluster.launch(3, 2, *flags).expect(0)
        assert read_events(tmp_path / "m.jsonl", "state")[-1] == state
        assert (tmp_path / "m.safetensors").read_bytes() == expected


def test_a_lead_that_dies_after_the_stop_adds_no_step(cluster, tmp_path):
    expected = cluster.reference(*EARLY, "--metrics=m.jsonl")
    (state,) = read_events(tmp_path / "m.jsonl", "state")
    # Writing the profile to a pipe with no reader holds the lead after its last checkpoint.
    os.mkfifo(tmp_path / "profile")
    flags = [*EARLY, "--save=m.safetensors", "--metrics=m.jsonl", "--checkpoint_dir=saved"]
    cluster.plan(1, 2)
    others = [cluster.pserver(0, "--checkpoint_dir=saved"), cluster.trainer(1, *flags)]
    lead = cluster.trainer(0, *flags, "--profile=profile").await_output("rows in")
    lead.popen.kill()
    lead.popen.wait()
    assert f"stopped after step {state['step']};" in cluster.trainer(0, *flags).expect(0).out
    for process in others:
        process.expect(0)
    assert read_events(tmp_path / "m.jsonl", "state")[-1] == state
    assert (tmp_path / "m.safetensors").read_bytes() == expected


def test_a_replaced_model_or_other_evaluation_data_is_refused(cluster):
    train(cluster, *EARLY, "--checkpoint_dir=saved")
    job = train(cluster, *EARLY, "--checkpoint_dir=saved", "--eval_data=log.csv", status=1)
    assert "has the losses of other --eval_data" in job.err
    train(cluster, *JOB, "--steps=1")
    job = train(cluster, *EARLY, "--checkpoint_dir=saved", status=1)
    assert "m.safetensors is not the file that was saved then" in job.err


def test_it_stops_a_model_whose_passes_have_collectives(cluster):
    program = """inputs { name: "x" shape: [4] }
        parameters { name: "g" shape: [4] constant: 1 }
        parameters { name: "b" shape: [4] constant: 0 }
        parameters { name: "m" shape: [4] constant: 0 role: STATISTIC }
        parameters { name: "v" shape: [4] constant: 1 role: STATISTIC }
        nodes { inputs: ["x", "g", "b", "m", "v"] output: "y" batch_norm {} } output: "y" """
    (cluster.folder / "norm.textproto").write_text(program)
    job = [
        "--model=norm.textproto",
        "--data=synthetic",
        "--eval_data=synthetic",
        "--batch_size=512",
    ]
    done = cluster.launch(2, 3, *job, "--lr=9", "--epochs=500", "--early_stop=1").expect(0)
    assert "stopped after step" in done.out


def test_it_needs_evaluations_and_whole_steps(cluster):
    assert "needs --eval_data" in train(cluster, *JOB, "--early_stop=1", status=1).err
    assert "needs --mode=sync" in train(cluster, *EARLY, "--mode=async", status=2).err


def test_the_lead_reads_only_its_share_of_the_evaluation_data(cluster):
    job = ["--", "counting_eval_trainer", "--model=mlp", "--data=synthetic", "--steps=1"]
    out = cluster.launch(1, 2, *job).expect(0).out
    read = dict(re.findall(r"\[trainer-(\d)\] read (\d+) rows", out))
    # The lead may not wait for the other's last part.
    assert read["1"] == "2048" and read["0"] in ("2048", "2304")


@pytest.mark.parametrize("other", ["none", "log.csv", "missing.csv"])
def test_a_trainer_with_other_evaluation_data_changes_no_score(cluster, other):
    job = ["--model=logistic", "--data=log.csv", "--epochs=2"]
    cluster.launch(1, 2, *job, "--eval_data=held.csv", "--metrics=m.jsonl").expect(0)
    expected = evaluations(cluster)
    cluster.plan(1, 2)
    processes = [
        cluster.pserver(0),
        cluster.trainer(0, *job, "--eval_data=held.csv", "--metrics=m.jsonl"),
        cluster.trainer(1, *job, f"--eval_data={other}"),
    ]
    for process in processes:
        process.expect(0)
    assert evaluations(cluster) == expected
