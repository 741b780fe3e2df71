"""Wrong flags exit with 2 and wrong files with 1, and the message names the cause."""

import re

import numpy as np
import pytest

from tests.processes.harness import MLP, write_dataset, write_idx

PROGRAMS = ["gradwire-trainer", "gradwire launch", "gradwire compare", "gradwire plan"]


@pytest.mark.parametrize("program", [*PROGRAMS, "gradwire-pserver"])
def test_every_flag_has_help(cluster, program):
    out = cluster.start(*program.split(), "--help").expect(0).out
    entries = re.findall(r"^  --\w+ *(.*)$", out, re.MULTILINE)
    assert len(entries) >= 7 and all(entries)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--batchsize=8", "did you mean --batch_size?"),
        ("--batch_size=0", "--batch_size must be at least 1"),
        ("--lr=fast", "--lr needs a number, not 'fast'"),
        ("--lr=nan", "--lr must be finite"),
        ("--nesterov", "--nesterov needs a momentum"),
        ("--model=resnet", "--model=resnet is unknown"),
        ("--placement=random", "use balanced or round_robin or hash"),
        ("--save=model.pt", "must end in .safetensors"),
        ("--trainers=0", "--trainers must be at least 1"),
    ],
)
def test_a_wrong_job_flag(cluster, program, flag, message):
    cluster.start(*program.split(), *MLP, flag).expect(2, message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("gradwire", "Usage"),
        ("gradwire lunch", "no command 'lunch'"),
        ("gradwire launch --model=mlp", "--data is required"),
        ("gradwire launch --lr=1 -- true", "put it after the command"),
        ("gradwire launch --pservers=0 --trainers=2 --model=mlp --data=synthetic", "--pservers"),
        ("gradwire-trainer --data=synthetic", "--model is required"),
        ("gradwire-trainer --endpoints=a --trainers=1", "not an address of the form host:port"),
        ("gradwire-trainer --endpoints=127.0.0.1:0 --trainers=2 --trainer_id=2", "--trainer_id=2"),
        ("gradwire-trainer --timeout=30", "such as 30s"),
        ("gradwire-pserver", "--endpoints must list"),
        (
            "gradwire-pserver --endpoints=127.0.0.1:0 --current_endpoint=127.0.0.1:0",
            "--trainers is",
        ),
    ],
)
def test_a_wrong_command_line(cluster, command, message):
    cluster.start(*command.split()).expect(2, message)


def test_a_pserver_outlives_trainers_with_bad_files(cluster, tmp_path):
    for name in ("good", "cut", "mislabelled"):
        write_dataset(tmp_path / name, rows=20)
    images = tmp_path / "cut/train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:-100])
    write_idx(tmp_path / "mislabelled/train-labels-idx1-ubyte", np.arange(20))

    cluster.plan(pservers=1, trainers=1)
    pserver = cluster.pserver(0)
    for flag, message in [
        ("--data=cut", "cut/train-images-idx3-ubyte.gz: it is truncated"),
        ("--data=mislabelled", "train-labels-idx1-ubyte: row 10: label 10 is out of range"),
        ("--data=missing", "cannot read missing"),
        ("--eval_data=good", "good holds no t10k-images"),
        ("--model=wide_mlp", "[28, 28], but the model takes [3, 224, 224]"),
        ("--model=missing.textproto", "cannot read missing.textproto"),
        ("--save=/dev/null/m.safetensors", "--save: cannot write"),
    ]:
        cluster.trainer(0, "--model=mlp", "--data=good", flag).expect(1, message)
    cluster.trainer(0, "--model=mlp", "--data=good").expect(0)
    pserver.expect(0)


@pytest.mark.parametrize(("pservers", "trainers"), [(0, 1), (2, 2)])
def test_a_run_that_diverges_stops_and_keeps_the_old_model(cluster, tmp_path, pservers, trainers):
    (tmp_path / "m.safetensors").write_text("the old model")
    launcher = cluster.launch(pservers, trainers, *MLP, "--lr=1e30", "--save=m.safetensors")
    assert re.search(r"(NaN or infinite|overflows) at step \d", launcher.expect(1).err)
    assert (tmp_path / "m.safetensors").read_text() == "the old model"
