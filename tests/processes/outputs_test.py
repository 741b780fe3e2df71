"""What the programs write: it replaces nothing of value, and a write that fails is an error."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.processes.harness import ENDLESS, ENVIRONMENT, MLP, PATIENCE, read_events

SHORT = [*MLP, "--steps=4", "--batch_size=16"]


@pytest.fixture
def clicks(cluster, tmp_path):
    """Leaves data in days/1 and a model of it in m.safetensors."""
    (tmp_path / "days").mkdir()
    rows = (f"click:{i % 2} user:{i * 7919 % 9000}\n" for i in range(30_000))
    (tmp_path / "days/1").write_text("".join(rows))
    job = ["--model=deepfm", "--data=days/1", "--steps=50", "--save=m.safetensors"]
    cluster.start("gradwire-trainer", *job).expect(0)


def in_own_mounts(cluster, script):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system allows no mount namespace")
    return cluster.start("unshare", "-rm", "sh", "-c", script)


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
    (draft,) = tmp_path.glob("*.part")
    kept = draft.read_bytes()
    cluster.start("sh", "-c", job).expect(0)
    assert kept == (tmp_path / "m.safetensors").read_bytes()


@pytest.mark.parametrize("flag", ["--save=disk/m.safetensors", "--checkpoint_dir=disk"])
def test_a_disk_that_is_too_small_is_found_out_at_the_start(cluster, flag):
    job = f"gradwire-trainer {' '.join(ENDLESS)} {flag}"
    done = in_own_mounts(cluster, f"mkdir disk; mount -t tmpfs -o size=100k none disk; {job}")
    assert "training" not in done.expect(1, flag.split("=")[0], "No space left").out


def test_a_last_checkpoint_that_fails_does_not_cost_the_model(cluster, tmp_path):
    job = f"gradwire launch {' '.join(SHORT)} --optimizer=adam --checkpoint_dir=disk"
    script = f"mkdir disk; mount -t tmpfs -o size=600k none disk; {job} --save=m.safetensors"
    in_own_mounts(cluster, script).expect(1, "the checkpoint of step 4", "No space left")
    expected = cluster.reference(*SHORT, "--optimizer=adam", trainers=1)
    assert (tmp_path / "m.safetensors").read_bytes() == expected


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
