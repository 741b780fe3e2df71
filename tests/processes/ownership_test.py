"""A checkpoint folder and a run folder belong to one job, which no signal robs of its work."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.processes.harness import ENDLESS, MLP, wait_until

SAVING = ["--checkpoint_dir=saved", "--checkpoint_every=100000000"]


def steps_saved(folder):
    return sorted(int(path.parent.name.split("-")[1]) for path in folder.glob("saved/*/manifest"))


def test_a_second_job_is_refused_the_folders_of_a_running_one(cluster, tmp_path):
    first = cluster.launch(1, 1, *ENDLESS, *SAVING, "--run_dir=run").await_output("step 1/")
    token = (tmp_path / "run/job.token").read_text()
    rivals = {
        cluster.launch(1, 1, *MLP, *SAVING): "--checkpoint_dir: saved is in use",
        cluster.launch(0, 1, *MLP, *SAVING): "--checkpoint_dir: saved is in use",
        cluster.start("gradwire-trainer", *MLP, *SAVING): "--checkpoint_dir: saved is in use",
        cluster.launch(1, 1, *MLP, "--run_dir=run"): "--run_dir: run is in use",
    }
    for rival, message in rivals.items():
        rival.expect(1, message)
    assert first.popen.poll() is None and not steps_saved(tmp_path)
    assert (tmp_path / "run/job.token").read_text() == token


@pytest.mark.parametrize("pservers", [0, 2])
def test_the_same_command_takes_over_from_a_launcher_that_was_just_killed(cluster, pservers):
    flags = [*ENDLESS, *SAVING, "--run_dir=run"]
    first = cluster.launch(pservers, 1, *flags).await_output("step 1/")
    first.popen.kill()
    first.popen.wait()
    cluster.launch(pservers, 1, *flags).await_output("from its checkpoint")


def test_a_finished_job_is_not_passed_off_as_another(cluster, tmp_path):
    job = [*MLP, "--steps=5", "--checkpoint_dir=saved", "--trace=trace.json"]
    cluster.launch(1, 2, *job, "--lr=0.1", "--save=a.safetensors").expect(0)
    trace = (tmp_path / "trace.json").read_bytes()
    cluster.launch(1, 2, *job, "--lr=0.001", "--save=b.safetensors").expect(
        1, "has finished these 5 steps", "--lr is 0.1 there but 0.001 here"
    )
    assert not (tmp_path / "b.safetensors").exists()
    cluster.launch(2, 1, *job, "--lr=0.1", "--save=b.safetensors").expect(0)
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    assert (tmp_path / "trace.json").read_bytes() == trace
    cluster.launch(1, 2, *job, "--lr=0.001", "--steps=6").expect(0)


def test_unfinished_checkpoints_are_removed_at_the_start(cluster, tmp_path):
    unfinished = tmp_path / "saved/step-000000900-0123456789abcdef"
    unfinished.mkdir(parents=True)
    (unfinished / "shard-0").write_text("half")
    cluster.launch(1, 1, *MLP, "--steps=1", *SAVING).expect(0)
    assert not unfinished.exists() and steps_saved(tmp_path) == [1]


@pytest.mark.parametrize("shell", [False, True])
@pytest.mark.parametrize("order", ["launcher first", "launcher last", "launcher alone"])
def test_a_signal_to_every_process_brings_the_checkpoint(cluster, tmp_path, order, shell):
    # The shell stays, as a batch script's does, and dies of the signal.
    script = f'gradwire-trainer {" ".join(ENDLESS)} & echo $! > "run/inner-$RANK.pid"; wait'
    command = ["--", "sh", "-c", script] if shell else ENDLESS
    job = cluster.launch(2, 2, *SAVING, "--run_dir=run", "--max_restarts=1", *command)
    job.await_output("step 1/")
    others = [] if order == "launcher alone" else list(tmp_path.glob("run/*.pid"))
    if order != "launcher last":
        job.popen.terminate()
    # Twice, as under mpirun within a batch job.
    for pid_file in others * 2:
        cluster.signal(pid_file, signal.SIGTERM)
    job.popen.terminate()
    job.expect(128 + signal.SIGTERM, "the last checkpoint is of step")
    assert len(steps_saved(tmp_path)) == 1


def test_a_later_second_signal_ends_a_trainer_at_once(cluster):
    cluster.plan(pservers=1, trainers=1)
    pserver = cluster.pserver(0, "--checkpoint_dir=saved")
    trainer = cluster.trainer(0, *ENDLESS, *SAVING).await_output("step 1/")
    pserver.popen.send_signal(signal.SIGSTOP)

    def has_ended():
        os.kill(trainer.pid, signal.SIGTERM)
        time.sleep(0.1)
        return trainer.popen.poll()

    assert wait_until(has_ended, "the trainer to end") == -signal.SIGTERM


def test_no_signal_interrupts_a_thread_that_computes(cluster):
    """A handler there could overrun the small stack that a kernel of oneDNN has made for itself."""
    trainer = cluster.start("gradwire-trainer", *ENDLESS, *SAVING, "--threads=2")
    trainer.await_output("step 1/")
    receivers = []
    for thread in Path(f"/proc/{trainer.pid}/task").iterdir():
        blocked = int(re.search(r"SigBlk:\s*(\w+)", (thread / "status").read_text())[1], 16)
        if not blocked >> (signal.SIGTERM - 1) & 1:
            receivers.append(int(thread.name))
    assert len(receivers) == 1 and trainer.pid not in receivers


def test_a_new_job_does_not_begin_from_an_earlier_checkpoint_unasked(cluster, tmp_path):
    job = ["gradwire-trainer", *MLP, "--steps=2"]
    cluster.start(*job, "--checkpoint_dir=saved", "--checkpoint_every=1").expect(0)
    shard = max(tmp_path.glob("saved/*/shard-0"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    cluster.start(*job, "--continue_from=saved").expect(1, "its last checkpoint is damaged")
