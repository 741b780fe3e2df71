"""Processes that die, freeze or are cut off, beside an undisturbed run."""

import signal
import subprocess

import pytest
from safetensors.numpy import load_file

from tests.processes.certificates import Authority
from tests.processes.chaos import SEEDS, SUPERVISED, kill_at_random, last_step
from tests.processes.click_data import criteo_rows
from tests.processes.harness import MLP, read_events, wait_until, write_token
from tests.processes.mixed_job import JOB, LONG_TAIL, ON_DISK, write_days

TRAINERS, PSERVERS = ["trainer-0", "trainer-1"], ["pserver-0", "pserver-1"]
TRANSPORTS = ["auto", "tcp", "grpc"]
OUTPUT = ["--metrics=m.jsonl", "--save=m.safetensors"]
CHECKPOINTS = ["--checkpoint_dir=saved", "--checkpoint_every=10"]
CNN = """
inputs { name: "image" shape: [1, 28, 28] pixels: true }
parameters { name: "conv" shape: [8, 1, 3, 3] uniform: 0.33 }
parameters { name: "scale" shape: 8 constant: 1 }
parameters { name: "shift" shape: 8 constant: 0 }
parameters { name: "mean" shape: 8 constant: 0 role: STATISTIC }
parameters { name: "var" shape: 8 constant: 1 role: STATISTIC }
parameters { name: "fc" shape: [10, 1568] uniform: 0.02 }
nodes { inputs: ["image", "conv"] output: "a" conv { stride: 2 padding: 1 } }
nodes { inputs: ["a", "scale", "shift", "mean", "var"] output: "b" batch_norm {} }
nodes { inputs: "b" output: "c" flatten {} }
nodes { inputs: "c" output: "d" dropout { ratio: 0.3 } }
nodes { inputs: ["d", "fc"] output: "logits" linear {} }
output: "logits"
"""
JOBS = {
    "batch_norm": [
        "--model=cnn.textproto",
        "--data=synthetic",
        "--optimizer=adam",
        "--block_bytes=8192",
    ],
    "tables": [
        "--model=deepfm",
        "--data=train.tsv",
        "--optimizer=adagrad",
        "--admit_after=embedding=2",
        "--expire_after=9",
    ],
}
# What undisturbed jobs have saved, by their flags. All tests have the same data, so each runs once.
REFERENCES = {}


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_days(tmp_path)
    (tmp_path / "cnn.textproto").write_text(CNN)
    (tmp_path / "train.tsv").write_text("".join(criteo_rows(1000, seed=0)))


def assert_undisturbed(cluster, *flags):
    """Checks that the job has saved what an undisturbed one with these flags does."""
    if flags not in REFERENCES:
        REFERENCES[flags] = cluster.reference(*flags)
    assert (cluster.folder / "m.safetensors").read_bytes() == REFERENCES[flags]


def await_step(cluster, step):
    wait_until(lambda: last_step(cluster.folder / "m.jsonl") >= step, f"step {step}")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", JOBS)
@pytest.mark.parametrize(
    ("recovery", "victims"),
    [
        ([], TRAINERS),
        (CHECKPOINTS, TRAINERS + PSERVERS),
        (["--replicas=2", *CHECKPOINTS], TRAINERS + PSERVERS),
    ],
    ids=["trainers", "checkpoints", "replicas"],
)
def test_kills_change_no_byte(cluster, tmp_path, seed, model, recovery, victims):
    flags = [*JOBS[model], "--steps=150", "--clip_norm=0.5", "--lr_schedule=cosine"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED, *OUTPUT, *recovery)
    kill_at_random(cluster, job, seed, 150, victims, kills=6)
    # Only a kill after another process has exited costs more than the open step.
    if not recovery and "restarting the job" not in job.err:
        assert len(read_events(tmp_path / "m.jsonl")) <= 150 + 6
    assert_undisturbed(cluster, *flags)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("replicas", [1, 2])
def test_with_rows_on_disk_and_increments_kills_change_no_byte(cluster, tmp_path, seed, replicas):
    flags = [*LONG_TAIL, "--steps=1500", "--clip_norm=0.5"]
    recovery = ["--checkpoint_dir=saved", "--checkpoint_interval=5ms", f"--replicas={replicas}"]
    recovery.append("--keep_checkpoints=20")
    job = cluster.launch(2, 2, *flags, *ON_DISK, *SUPERVISED, *OUTPUT, *recovery)
    kill_at_random(cluster, job, seed, 1500, TRAINERS + PSERVERS, kills=6)
    assert "on disk" in job.out and any(tmp_path.glob("saved/*/changes-*"))
    assert_undisturbed(cluster, *flags)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("recovery", "victims"),
    [([], TRAINERS), (CHECKPOINTS, TRAINERS + PSERVERS)],
    ids=["trainers", "checkpoints"],
)
def test_on_every_channel_freezes_and_kills_change_no_byte(
    cluster, seed, transport, recovery, victims
):
    """The model's blocks are large enough to be lent, and to be received in place."""
    flags = [*MLP, "--steps=300", "--momentum=0.9"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED, *OUTPUT, *recovery, f"--transport={transport}")
    kill_at_random(cluster, job, seed, 300, victims, kills=4, freezes=True)
    assert_undisturbed(cluster, *flags)


def test_with_compression_kills_change_no_byte_either(cluster):
    flags = [*JOBS["batch_norm"], "--steps=150", "--compression=fp16", "--block_bytes=1000000"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED, *OUTPUT, *CHECKPOINTS)
    kill_at_random(cluster, job, 0, 150, TRAINERS + PSERVERS, kills=6)
    assert_undisturbed(cluster, *flags)


def test_a_pserver_with_no_checkpoint_costs_the_steps_and_no_byte(cluster, tmp_path):
    flags = [*JOB, "--steps=1500"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED, *OUTPUT)
    await_step(cluster, 20)
    assert cluster.signal(tmp_path / "run/pserver-0.pid", signal.SIGKILL)
    job.expect(0, "pserver-0 was killed by SIGKILL; restarting it (1 of 100)")
    assert_undisturbed(cluster, *flags)


def test_with_replicas_each_pserver_may_die_in_turn_with_no_step_repeated(cluster, tmp_path):
    flags = [*JOB, "--steps=3000"]
    job = cluster.launch(3, 2, *flags, *SUPERVISED, *OUTPUT, "--replicas=2")
    await_step(cluster, 5)
    for turn in range(3):
        assert cluster.signal(tmp_path / f"run/pserver-{turn}.pid", signal.SIGKILL)
        wait_until(lambda t=turn: job.err.count("has caught up") >= 2 * t + 2, "a pserver")
    assert "rejoining" not in job.expect(0).out
    assert [event["step"] for event in read_events(tmp_path / "m.jsonl")] == list(range(1, 3001))
    assert_undisturbed(cluster, *flags)


def test_with_replicas_a_pserver_need_not_return(cluster, tmp_path):
    flags = [*JOB, "--steps=1000"]
    job = cluster.launch(2, 2, *flags, *OUTPUT, "--run_dir=run", "--replicas=2")
    await_step(cluster, 5)
    assert cluster.signal(tmp_path / "run/pserver-0.pid", signal.SIGKILL)
    job.expect(0, "going on without pserver 0")
    assert_undisturbed(cluster, *flags)


def test_a_replica_that_cannot_reach_its_peer_is_a_warning(cluster, tmp_path):
    """The pservers' certificates are only for servers, so neither takes the other as a client."""
    authority = Authority(tmp_path, "ca")
    serving = authority.issue(uses="serverAuth")
    flags = [*JOB, "--steps=3000"]
    cluster.plan(pservers=2, trainers=1)
    pservers = [cluster.pserver(i, *serving) for i in range(2)]
    trainer = cluster.trainer(0, *flags, *OUTPUT, "--replicas=2", *authority.issue("DNS:trainer"))
    await_step(cluster, 5)
    pservers[1].popen.kill()
    pservers[1].popen.wait()
    cluster.pserver(1, *serving)
    trainer.expect(0, "pserver 1 has not caught up: cannot copy from pserver 0")
    assert cluster.reference(*flags, trainers=1) == (tmp_path / "m.safetensors").read_bytes()


def test_replicas_need_sync_mode_and_enough_pservers(cluster):
    cluster.launch(2, 2, *MLP, "--replicas=2", "--mode=async").expect(2, "--replicas needs sync")
    cluster.launch(1, 2, *MLP, "--replicas=2").expect(2, "the number of pservers, which is 1")


def test_anything_may_restart_the_processes_and_a_frozen_one_does_no_harm(cluster):
    flags = [*JOB, "--steps=3000"]
    cluster.plan(pservers=2, trainers=2)
    pservers = [cluster.pserver(i, *CHECKPOINTS) for i in range(2)]
    command = [*flags, *OUTPUT, *CHECKPOINTS, "--checkpoint_every=100", "--timeout=6s"]
    trainers = [cluster.trainer(i, *command) for i in range(2)]
    await_step(cluster, 150)
    pservers[1].popen.kill()
    pservers[1].popen.wait()
    pservers[1] = cluster.pserver(1, *CHECKPOINTS)
    trainers[0].await_output("from its checkpoint")
    frozen = trainers[0]
    frozen.popen.send_signal(signal.SIGSTOP)
    trainers[0] = cluster.trainer(0, *command).await_output("resuming")
    frozen.popen.send_signal(signal.SIGCONT)
    frozen.expect(1, "a newer process has taken trainer id 0")
    for process in pservers + trainers:
        process.expect(0)
    assert_undisturbed(cluster, *flags)


@pytest.mark.parametrize(
    ("victim", "recovery", "message"),
    [
        ("trainer-1", CHECKPOINTS, "restarting the job"),
        ("pserver-1", CHECKPOINTS, "restarting the job"),
        ("pserver-1", ["--replicas=2"], "going on without pserver 1"),
        ("pserver-1", ["--replicas=2", "--transport=tcp"], "going on without pserver 1"),
        ("pserver-1", ["--replicas=2", "--transport=grpc"], "going on without pserver 1"),
    ],
)
def test_the_launcher_gets_past_a_frozen_process(cluster, tmp_path, victim, recovery, message):
    flags = [*JOB, "--steps=1000"]
    job = cluster.launch(2, 2, *flags, *SUPERVISED, *OUTPUT, *recovery, "--timeout=3s")
    await_step(cluster, 30)
    assert cluster.signal(tmp_path / f"run/{victim}.pid", signal.SIGSTOP)
    job.expect(0, message)
    assert_undisturbed(cluster, *flags)


def test_restarts_run_out(cluster):
    job = cluster.launch(0, 1, "--max_restarts=2", "--", "sh", "-c", "echo run; exit 3")
    assert job.expect(1, "(2 of 2)", "exited with status 3").out.count("run") == 3
    assert (
        cluster.launch(0, 1, "--max_restarts=2", "--", "sh", "-c", "echo run; exit 2")
        .expect(1)
        .out.count("run")
        == 1
    )


@pytest.mark.parametrize("mode", ["async", "ssp"])
@pytest.mark.parametrize("returns", [False, True])
def test_a_lost_trainers_batches_go_to_the_others_once(cluster, tmp_path, mode, returns):
    # Each row has an id of its own and so small a rate that the loss's slope stays at one half.
    (tmp_path / "own.svm").write_text("".join(f"1 {i}:1\n" for i in range(20_000)))
    flags = [
        "--model=logistic",
        "--data=own.svm",
        "--batch_size=6",
        "--lr=1e-9",
        "--optimizer=sgd",
        f"--mode={mode}",
    ]
    flags += [*OUTPUT, "--timeout=2s", "--checkpoint_dir=saved", "--checkpoint_every=500"]

    cluster.plan(pservers=2, trainers=2)
    processes = [
        *(cluster.pserver(i, "--checkpoint_dir=saved") for i in range(2)),
        cluster.trainer(0, *flags),
    ]
    victim = cluster.trainer(1, *flags)
    await_step(cluster, 20)
    victim.popen.kill()
    if returns:
        processes.append(cluster.trainer(1, *flags))
    for process in processes:
        process.expect(0)
    # If the victim had no part, the first pserver to give up on it ends the job.
    said = processes[0].out + processes[1].out
    assert ("trainer 1 has joined anew" if returns else "is lost") in said
    (rows,) = (x for name, x in load_file(tmp_path / "m.safetensors").items() if ".rows" in name)
    # The last batch has parts of one row, and the others of three.
    shares = sorted((rows[:, 0] / rows[:, 0].min()).round(2))
    assert shares == [1] * 19_998 + [3] * 2


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_partition_ends_in_recovery_or_a_clear_error(cluster, tmp_path, replicas):
    if subprocess.run(["unshare", "-rn", "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this system allows no network namespace with a veth pair")
    hold = ["sh", "-c", "echo ready; exec sleep 1000"]
    near = cluster.start("unshare", "-rn", *hold).await_output("ready")
    here = ["nsenter", "-U", "-n", "--preserve-credentials", "-t", near.pid]
    far = cluster.start(*here, "unshare", "-n", *hold).await_output("ready")
    there = [*here[:-1], far.pid]
    cluster.start(
        *here, "ip", "link", "add", "v0", "type", "veth", "peer", "v1", "netns", far.pid
    ).expect(0)
    for i, inside in enumerate([here, there]):
        setup = f"ip addr add 10.9.0.{i + 1}/24 dev v{i}; ip link set v{i} up; ip link set lo up"
        cluster.start(*inside, "sh", "-ec", setup).expect(0)

    shape = ["--endpoints=10.9.0.1:7000,10.9.0.2:7000", "--trainers=2", f"--replicas={replicas}"]
    shape.append(write_token(tmp_path / "token"))
    flags = [*JOB, "--steps=1000"]
    pservers = [
        cluster.start(
            *inside, "gradwire-pserver", *shape, f"--current_endpoint=10.9.0.{i + 1}:7000"
        )
        for i, inside in enumerate([here, there])
    ]
    command = [*here, "gradwire-trainer", *shape, *flags, *OUTPUT, "--timeout=3s"]
    trainers = [cluster.start(*command, f"--trainer_id={i}") for i in range(2)]
    await_step(cluster, 20)
    cluster.start(*there, "ip", "link", "set", "v1", "down").expect(0)
    # It has lost both trainers, and may name either.
    pservers[1].expect(1, "error: trainer ")
    for process in [*trainers, pservers[0]]:
        process.expect(0) if replicas == 2 else process.expect(1, "pserver 1 (10.9.0.2:7000)")
    if replicas == 2:
        assert_undisturbed(cluster, *flags)
