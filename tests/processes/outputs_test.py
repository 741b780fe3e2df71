"""What the programs write: it replaces nothing of value, and a write that fails is an error."""

import json
import os
import re
import signal
import struct
import subprocess
import sys

import onnx
import pytest

from tests.processes.harness import ENDLESS, ENVIRONMENT, MLP, PATIENCE, in_own_mounts, read_events

SHORT = [*MLP, "--steps=4", "--batch_size=16"]


@pytest.fixture
def clicks(cluster, tmp_path):
    """Leaves data in days/1 and a model of it in m.safetensors."""
    (tmp_path / "days").mkdir()
    rows = (f"click:{i % 2} user:{i * 7919 % 9000}\n" for i in range(30_000))
    (tmp_path / "days/1").write_text("".join(rows))
    job = ["--model=deepfm", "--data=days/1", "--steps=50", "--save=m.safetensors"]
    cluster.start("gradwire-trainer", *job).expect(0)


@pytest.mark.usefixtures("clicks")
def test_no_output_replaces_an_input(cluster, tmp_path):
    os.link(tmp_path / "days/1", tmp_path / "hard")
    (tmp_path / "soft.safetensors").symlink_to("m.safetensors")
    (tmp_path / "token").write_text("0123456789abcdef0123456789abcdef")
    before = {path: path.read_bytes() for path in (tmp_path / "hard", tmp_path / "m.safetensors")}
    job = ["--model=m.safetensors", "--data=days/*"]
    for command in [
        ["predict", *job, "--output=days/1"],
        ["predict", *job, "--output=./soft.safetensors"],
        ["launch", *job, "--metrics=hard"],
        ["launch", *job, "--trace=m.safetensors"],
        ["launch", *job, "--save=soft.safetensors"],
        ["launch", *job, "--model=deepfm", "--init_from=m.safetensors", "--save=m.safetensors"],
        ["compare", *job, "--report=days/1"],
    ]:
        cluster.start("gradwire", *command).expect(2, "would replace an input")
    cluster.launch(1, 1, *job, "--token_file=token", "--metrics=token").expect(1, "would replace")
    assert {path: path.read_bytes() for path in before} == before


def test_no_output_replaces_a_file_that_a_model_names(cluster, tmp_path):
    for name in ["shard.safetensors", "m.onnx"]:
        cluster.start("gradwire-trainer", *SHORT, f"--save={name}").expect(0)
    index = {"weight_map": {"fc1.weight": "shard.safetensors"}}
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    model = onnx.load(tmp_path / "m.onnx")
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="weights")
    for flags in [
        ["--init_from=m.safetensors.index.json", "--metrics=shard.safetensors"],
        ["--model=split.onnx", "--trace=weights"],
    ]:
        cluster.start("gradwire-trainer", *SHORT, *flags).expect(2, "would replace an input")


@pytest.mark.usefixtures("clicks")
@pytest.mark.parametrize("size", [0, None])
def test_a_model_that_is_rewritten_while_in_use_is_an_error(tmp_path, size):
    command = ["gradwire", "predict", "--model=m.safetensors", "--data=days/1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, **pipes) as predict:
        predict.stdout.read(1)
        with (tmp_path / "m.safetensors").open("r+b") as model:
            model.seek(-4, os.SEEK_END)
            model.write(bytes(4))
            model.truncate(size)
        error = predict.communicate(timeout=PATIENCE)[1].decode()
    assert predict.returncode == 1
    assert "m.safetensors" in error and "while it was in use" in error


def test_save_keeps_a_files_mode_and_clears_away_abandoned_drafts(cluster, tmp_path):
    model = tmp_path / "m.safetensors"
    model.touch(0o600)
    for name in ["m.safetensors.77.part", "m.safetensors.mine.part"]:
        (tmp_path / name).touch()
    cluster.start("gradwire-trainer", *SHORT, "--save=m.safetensors").expect(0)
    assert model.stat().st_mode & 0o777 == 0o600 and model.stat().st_size > 0
    assert [path.name for path in tmp_path.glob("*.part")] == ["m.safetensors.mine.part"]


def test_save_keeps_a_files_access_list(cluster, tmp_path):
    # The owner may write and read, a named user may read, and the group may do nothing.
    entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    model = tmp_path / "m.safetensors"
    model.touch()
    try:
        os.setxattr(model, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access lists")
    cluster.start("gradwire-trainer", *SHORT, "--save=m.safetensors").expect(0)
    assert os.getxattr(model, "system.posix_acl_access") == acl and model.stat().st_size > 0


def test_save_reaches_a_file_that_is_mounted(cluster, tmp_path):
    job = f"gradwire-trainer {' '.join(SHORT)} --save=m.safetensors"
    in_own_mounts(
        cluster, f"touch real m.safetensors; mount --bind real m.safetensors; {job}"
    ).expect(0)
    cluster.start("sh", "-c", job).expect(0)
    assert (tmp_path / "real").read_bytes() == (tmp_path / "m.safetensors").read_bytes()


def test_a_finished_draft_that_cannot_be_put_in_place_is_kept(cluster, tmp_path):
    small = "mkdir small; mount -t tmpfs -o size=4k none small; touch small/file m.safetensors"
    job = f"gradwire-trainer {' '.join(SHORT)} --save=m.safetensors"
    in_own_mounts(cluster, f"{small}; mount --bind small/file m.safetensors; {job}").expect(
        1, "No space left", "the whole file is kept as"
    )
    cluster.start("sh", "-c", job).expect(0)
    (draft,) = tmp_path.glob("*.kept")
    assert draft.read_bytes() == (tmp_path / "m.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("size", "flags", "error"),
    [
        # The weights take 407 kB.
        ("100k", "--save=disk/m.safetensors", "--save"),
        ("1m", "--checkpoint_dir=disk --optimizer=adam", "room for 1 checkpoint"),
        ("1500k", "--checkpoint_dir=disk --checkpoint_every=1", "room for 4 checkpoints"),
        ("600k", "--checkpoint_dir=disk --save=disk/m.safetensors", "--save"),
    ],
)
def test_a_disk_that_is_too_small_is_found_out_at_the_start(cluster, size, flags, error):
    job = f"gradwire-trainer {' '.join(SHORT)} {flags}"
    done = in_own_mounts(cluster, f"mkdir disk; mount -t tmpfs -o size={size} none disk; {job}")
    assert "training" not in done.expect(1, error, "No space left").out


def test_a_disk_that_is_just_large_enough_serves(cluster):
    job = f"gradwire-trainer {' '.join(SHORT)} --checkpoint_dir=disk --checkpoint_every=1"
    disk = "mkdir disk; mount -t tmpfs -o size=1800k none disk"
    in_own_mounts(cluster, f"{disk}; {job} && {job} --steps=9").expect(0)


def test_a_full_disk_is_an_error_and_the_last_checkpoint_stays(cluster):
    disk = "mkdir saved; mount -t tmpfs -o size=4m none saved"
    job = f"gradwire launch --pservers=2 --trainers=2 {' '.join(ENDLESS)} --checkpoint_dir=saved"
    # Another program fills the disk while the job runs.
    script = f"""
        {disk} || exit; {job} --checkpoint_every=5 & job=$!
        until ls saved/*/manifest; do sleep 0.01; done >/dev/null 2>&1
        while kill -0 $job; do cat /dev/zero >>saved/filler; sleep 0.01; done 2>/dev/null
        wait $job; echo status $?; cp -r saved kept
    """
    done = in_own_mounts(cluster, script).expect(0, "No space left on device")
    assert "status 1" in done.out
    failed = int(re.search(r"the checkpoint of step (\d+)", done.err)[1])
    export = cluster.start("gradwire", "export", "--checkpoint_dir=kept", "--save=m.safetensors")
    assert f"of step {failed - 5}" in export.expect(0).out


@pytest.mark.usefixtures("clicks")
def test_a_last_checkpoint_that_fails_does_not_cost_the_model(cluster, tmp_path):
    job = "gradwire launch --pservers=1 --trainers=1 --model=logistic --data=days/1 --steps=50"
    disk = "mkdir disk; mount -t tmpfs -o size=40k none disk"
    script = f"{disk}; {job} --save=a.safetensors; {job} --checkpoint_dir=disk --save=b.safetensors"
    in_own_mounts(cluster, script).expect(1, "the checkpoint of step 50", "No space left")
    assert (tmp_path / "b.safetensors").read_bytes() == (tmp_path / "a.safetensors").read_bytes()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_metrics_that_cannot_be_written_bring_a_checkpoint(cluster, tmp_path, mode):
    flags = [f"--mode={mode}", "--metrics=/dev/full", "--checkpoint_dir=saved"]
    cluster.launch(1, 2, *ENDLESS, *flags).expect(1, "/dev/full: No space left")
    assert len(list(tmp_path.glob("saved/step-*/manifest"))) == 1


def test_standard_output_as_an_output_keeps_what_its_file_has(cluster, tmp_path):
    train = f"gradwire-trainer {' '.join(SHORT)} --save=m.safetensors --metrics=/dev/stdout"
    predict = "gradwire predict --model=m.safetensors --data=synthetic --output=/dev/fd/1"
    cluster.start("sh", "-c", f"(echo first; {train}) >out; {predict} >>out").expect(0)
    lines = (tmp_path / "out").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines if '"loss"' in line] == [1, 2, 3, 4]
    assert lines[0] == "first" and any(line.startswith("class,") for line in lines)


def test_a_mistyped_run_keeps_the_logs_of_the_one_before(cluster, tmp_path):
    cluster.launch(1, 1, *SHORT, "--run_dir=run").expect(0)
    log = (tmp_path / "run/trainer-0.log").read_text()
    cluster.launch(1, 1, *SHORT, "--run_dir=run", "--data=missing.csv").expect(1)
    assert (tmp_path / "run/trainer-0.log").read_text().startswith(log)


def test_the_metrics_stay_json_after_a_full_disk_or_a_crash(cluster, tmp_path):
    job = f"gradwire-trainer {' '.join(SHORT)} --steps=60 --metrics=m"
    cluster.start("sh", "-c", f"ulimit -f 2; {job} >/dev/null").expect(1, "m: File too large")
    assert 0 < len(read_events(tmp_path / "m")) < 60

    job = ["gradwire-trainer", *SHORT, "--metrics=m", "--checkpoint_dir=saved"]
    cluster.start(*job).expect(0)
    with (tmp_path / "m").open("a") as metrics:
        metrics.write('{"event": "st')
    cluster.start(*job, "--steps=6").expect(0)
    assert [event["step"] for event in read_events(tmp_path / "m")] == [1, 2, 3, 4, 5, 6]


def test_a_result_that_cannot_be_printed_fails_the_command(cluster, tmp_path):
    job = f"gradwire launch {' '.join(SHORT)} --save=m.safetensors"
    for command in [
        f"{job} >/dev/full",
        "gradwire eval --model=m.safetensors --data=synthetic >/dev/full",
        "gradwire eval --model=m.safetensors --data=synthetic >&-",
        "gradwire plan --model=mlp >/dev/full",
    ]:
        cluster.start("sh", "-c", command).expect(1, "cannot write standard output")
    cluster.start("sh", "-c", f"{job} >&-").expect(0)
    trainer = f"gradwire-trainer {' '.join(SHORT)} --metrics=m <&- >&- 2>&-"
    cluster.start("sh", "-c", trainer).expect(0)
    assert all(json.loads(line) for line in (tmp_path / "m").read_text().splitlines())


def test_a_scripts_output_reaches_its_log_as_it_is_printed(cluster, tmp_path):
    script = "import os; print('epoch 1'); os.kill(os.getpid(), 9)"
    command = [
        "gradwire",
        "launch",
        "--pservers=0",
        "--run_dir=run",
        "--",
        sys.executable,
        "-c",
        script,
    ]
    cluster.start("env", "-u", "PYTHONUNBUFFERED", *command).expect(1, "killed by SIGKILL")
    assert (tmp_path / "run/trainer-0.log").read_text() == "epoch 1\n"


def test_a_run_folder_that_cannot_be_written_stops_no_restart(cluster, tmp_path):
    job = cluster.launch(1, 1, *ENDLESS, "--run_dir=run", "--max_restarts=1")
    pid_file = tmp_path / "run/trainer-0.pid"
    job.await_output("step 1/")
    pid = int(pid_file.read_text())
    pid_file.unlink()
    pid_file.mkdir()
    os.kill(pid, signal.SIGKILL)
    job.await_output("resuming after step")
    assert "the files in its run folder are incomplete" in job.err
