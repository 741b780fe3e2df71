"""Checkpoints: resuming, other clusters, other data, damage, signals and export."""

import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes.harness import MLP, peak_memory, read_events
from tests.processes.mixed_job import FIXTURES, JOB, write_days

SAVING = [*JOB, "--checkpoint_dir=saved", "--checkpoint_every=3"]


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_days(tmp_path)


def train(cluster, shape, *flags):
    return cluster.launch(*shape, *flags) if shape else cluster.start("gradwire-trainer", *flags)


def export(cluster, folder="saved", to="exported.safetensors"):
    return cluster.start("gradwire", "export", f"--checkpoint_dir={folder}", f"--save={to}")


def saved_bytes(cluster, name):
    return (cluster.folder / f"{name}.safetensors").read_bytes()


def checkpoints(folder):
    return sorted(manifest.parent for manifest in folder.glob("step-*/manifest"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_close(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], atol=1e-5)


@pytest.mark.parametrize(
    ("first", "second", "flags"),
    [
        ((3, 2), (1, 2), ["--block_bytes=12"]),
        ((2, 1), None, ["--block_bytes=8"]),
        (None, (2, 1), ["--replicas=2"]),
    ],
)
def test_ten_steps_and_ten_more_are_twenty(cluster, tmp_path, first, second, flags):
    train(cluster, first, *JOB, "--steps=20", "--save=whole.safetensors").expect(0)
    saving = [*SAVING, "--metrics=m.jsonl"]
    train(cluster, first, *saving, "--steps=10").expect(0)
    job = train(cluster, second, *saving, *flags, "--steps=20", "--save=resumed.safetensors")
    assert "resuming after step 10, from its checkpoint" in job.expect(0).out
    export(cluster).expect(0)
    assert (
        saved_bytes(cluster, "whole")
        == saved_bytes(cluster, "resumed")
        == saved_bytes(cluster, "exported")
    )
    assert [event["step"] for event in read_events(tmp_path / "m.jsonl")] == list(range(1, 21))
    assert [int(path.name.split("-")[1]) for path in checkpoints(tmp_path / "saved")] == [
        15,
        18,
        20,
    ]


def test_another_number_of_trainers_keeps_every_row_and_moment(cluster, tmp_path):
    train(cluster, (3, 2), *JOB, "--steps=12", "--save=whole.safetensors").expect(0)
    train(cluster, (3, 2), *SAVING, "--steps=10").expect(0)
    train(cluster, (2, 4), *SAVING, "--steps=12", "--save=resumed.safetensors").expect(0)
    assert_close(*(load_file(tmp_path / f"{name}.safetensors") for name in ("whole", "resumed")))


def test_a_checkpoint_is_one_cut_though_training_goes_on(cluster, tmp_path):
    job = [
        "--model=deepfm",
        "--data=synthetic",
        "--optimizer=adagrad",
        "--expire_after=2",
        "--max_rows=600",
    ]
    for shape in [(2, 1), None]:
        shutil.rmtree(tmp_path / "saved", ignore_errors=True)
        train(
            cluster, shape, *job, "--steps=7", "--checkpoint_dir=saved", "--checkpoint_every=4"
        ).expect(0)
        shutil.rmtree(checkpoints(tmp_path / "saved")[-1])
        train(cluster, shape, *job, "--steps=4", "--save=short.safetensors").expect(0)
        export(cluster).expect(0)
        assert saved_bytes(cluster, "exported") == saved_bytes(cluster, "short")


def test_tomorrows_data_needs_continue_from(cluster, tmp_path):
    train(cluster, (2, 2), *SAVING, "--expire_after=0", "--epochs=2").expect(0)
    before = contents(tmp_path / "saved")
    tomorrow = [*SAVING, "--expire_after=0", "--data=day2.svm", "--epochs=2"]
    train(cluster, (2, 2), *tomorrow).expect(1, "other data", "--continue_from")
    train(cluster, None, *tomorrow, "--continue_from=saved").expect(2, "another folder")
    train(cluster, None, *JOB, "--continue_from=none").expect(1, "none has no checkpoint")
    train(cluster, (1, 2), *tomorrow, "--continue_from=saved", "--checkpoint_dir=next").expect(0)
    assert contents(tmp_path / "saved") == before
    export(cluster, "next").expect(0)
    words = [(tmp_path / f"day{day}.svm").read_text().split() for day in (1, 2)]
    ids = {int(word[:-2]) for day in words for word in day if ":" in word}
    assert set(load_file(tmp_path / "exported.safetensors")["rows.ids"]) == ids


def test_continuing_carries_the_optimizers_state(cluster):
    # With no shuffling or dropout, a second job on the same data is a second epoch.
    job = [*MLP, "--optimizer=adam", "--shuffle=false", "--batch_size=2048"]
    train(cluster, None, *job, "--epochs=2", "--save=whole.safetensors").expect(0)
    train(cluster, None, *job, "--checkpoint_dir=saved").expect(0)
    train(cluster, (2, 1), *job, "--continue_from=saved", "--save=next.safetensors").expect(0)
    assert saved_bytes(cluster, "whole") == saved_bytes(cluster, "next")
    export(cluster, to="exported.onnx").expect(0)
    cluster.start("gradwire", "eval", "--model=exported.onnx", "--data=synthetic").expect(0)


def test_trainer_0_sends_an_earlier_job_that_the_pservers_cannot_see(cluster):
    train(cluster, (2, 2), *SAVING).expect(0)
    tomorrow = [*JOB, "--data=day2.svm", "--continue_from=saved"]
    train(cluster, (3, 1), *tomorrow, "--save=read.safetensors").expect(0)
    cluster.plan(pservers=3, trainers=1)
    for i, flags in enumerate([[], ["--continue_from=elsewhere"], ["--continue_from=saved"]]):
        cluster.pserver(i, *flags)
    cluster.trainer(0, *tomorrow, "--save=sent.safetensors").expect(0)
    assert saved_bytes(cluster, "sent") == saved_bytes(cluster, "read")


def test_continue_from_on_the_pservers_alone_is_refused(cluster):
    cluster.plan(pservers=1, trainers=1)
    cluster.pserver(0, "--continue_from=saved")
    cluster.trainer(0, *JOB).expect(1, "--continue_from is set on the pserver but not")


def test_compare_ignores_the_variable_of_continue_from(cluster):
    cluster.launch(1, 1, *JOB, command="compare", env={"GRADWIRE_CONTINUE_FROM": "saved"}).expect(0)


def peak_on_resuming(cluster, rows):
    """The most memory that trainer 0 has held, once a job with this many rows has resumed."""
    ids = np.arange(1, rows + 1).reshape(-1, 100)
    lines = [f"{row[0] // 100 % 2} {':1 '.join(map(str, row))}:1\n" for row in ids]
    (cluster.folder / f"{rows}.svm").write_text("".join(lines))
    model = ["--model=logistic", "--optimizer=adam", "--format=libsvm"]
    train(cluster, None, *model, f"--data={rows}.svm", f"--checkpoint_dir=first-{rows}").expect(0)
    # The job that resumes has all those rows, but little data.
    folder = f"--checkpoint_dir=second-{rows}"
    job = [*model, "--data=day1.svm", folder]
    train(cluster, None, *job, f"--continue_from=first-{rows}").expect(0)
    cluster.plan(pservers=2, trainers=1)
    for i in range(2):
        cluster.pserver(i, folder)
    trainer = cluster.trainer(0, *job, "--steps=100000000", "--checkpoint_every=100000000")
    trainer.await_output("from its checkpoint")
    assert sum(table["rows"] for table in cluster.await_step(100)["tables"]) >= rows
    peak = peak_memory(trainer.pid)
    cluster.close()
    return peak


def test_resuming_takes_no_memory_on_trainer_0(cluster):
    few, many = (peak_on_resuming(cluster, rows) for rows in (100_000, 5_000_000))
    print(f"peak bytes: {few} and {many}")
    # The larger checkpoint has 140 MB.
    assert many < few + 3e6


def flip(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("shape", [(2, 1), None])
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("shard-1", flip),
        ("manifest", flip),
        ("shard-0", lambda path: path.write_bytes(path.read_bytes()[:-40])),
        ("shard-0", lambda path: path.unlink()),
        ("manifest", lambda path: path.write_bytes(b"")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    cluster, tmp_path, shape, file, damage
):
    train(cluster, None, *JOB, "--steps=12", "--save=whole.safetensors").expect(0)
    train(cluster, (2, 1), *SAVING, "--steps=8").expect(0)
    path = checkpoints(tmp_path / "saved")[-1] / file
    damage(path)
    name = f"{path.parent.name}/{file}"
    assert "of step 6" in export(cluster).expect(0, "step 8 is damaged", name).out
    job = train(cluster, shape, *SAVING, "--steps=12", "--save=resumed.safetensors")
    assert "resuming after step 6" in job.expect(0, "step 8 is damaged", name).out
    assert saved_bytes(cluster, "whole") == saved_bytes(cluster, "resumed")


def test_what_cannot_be_resumed_is_refused_and_left_untouched(cluster, tmp_path):
    train(cluster, None, *SAVING, "--steps=3").expect(0)
    manifest = checkpoints(tmp_path / "saved")[0] / "manifest"
    whole = manifest.read_bytes()
    for flags, text, message in [
        ([*MLP, "--checkpoint_dir=saved"], whole, "of another model"),
        ([*SAVING, "--optimizer=adamw"], whole, "--optimizer is adam there but adamw here"),
        ([*SAVING, "--batch_size=10"], whole, "--batch_size is 12 there but 10 here"),
        ([*SAVING, "--steps=2"], whole, "this job ends at step 2"),
        (SAVING, whole.replace(b"checkpoint 3", b"checkpoint 4", 1), "is of format 4"),
        (SAVING, whole[:-1], "every checkpoint in saved is damaged"),
        ([*JOB, f"--checkpoint_dir={manifest.parent}"], whole, "is one checkpoint"),
    ]:
        manifest.write_bytes(text)
        before = contents(tmp_path / "saved")
        train(cluster, (2, 2), *flags).expect(1, message)
        assert contents(tmp_path / "saved") == before


@pytest.mark.parametrize(("flags", "steps"), [([], [9, 12, 14]), (["--keep_checkpoints=1"], [14])])
def test_the_newest_checkpoints_are_kept(cluster, tmp_path, flags, steps):
    train(cluster, (2, 2), *SAVING, "--steps=14", *flags).expect(0)
    assert [int(path.name.split("-")[1]) for path in checkpoints(tmp_path / "saved")] == steps


def test_frozen_tensors_are_exported(cluster):
    train(cluster, (2, 2), *SAVING, "--freeze=shift", "--save=whole.safetensors").expect(0)
    export(cluster).expect(0)
    assert saved_bytes(cluster, "whole") == saved_bytes(cluster, "exported")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--checkpoint_dir=other"], "other is not the same folder"), ([], "but not on the pserver")],
)
def test_pservers_with_different_folders_are_an_error_at_the_start(cluster, flags, message):
    cluster.plan(pservers=2, trainers=1)
    cluster.pserver(0, "--checkpoint_dir=saved")
    cluster.pserver(1, *flags)
    assert "training" not in cluster.trainer(0, *SAVING).expect(1, "pserver 1", message).out


@pytest.mark.parametrize("mode", ["sync", "ssp"])
@pytest.mark.parametrize("victim", ["trainer-1", "pserver-1", "launcher"])
def test_sigterm_ends_in_a_checkpoint(cluster, tmp_path, mode, victim):
    flags = [*JOB, f"--mode={mode}", "--checkpoint_dir=saved", "--checkpoint_every=1000000"]
    job = train(cluster, (2, 2), *flags, "--steps=1000000", "--run_dir=run").await_output("step 1/")
    if victim == "launcher":
        job.popen.terminate()
        job.expect(128 + signal.SIGTERM, "the last checkpoint is of step")
    else:
        assert cluster.signal(tmp_path / "run" / f"{victim}.pid", signal.SIGTERM)
        job.expect(1, "stopped on request, with a checkpoint of step")
    (checkpoint,) = checkpoints(tmp_path / "saved")
    steps = f"--steps={int(checkpoint.name.split('-')[1]) + 3}"
    train(cluster, (2, 2), *flags, steps, "--save=resumed.safetensors").expect(0)
    if mode == "sync":
        train(cluster, (1, 2), *JOB, steps, "--save=whole.safetensors").expect(0)
        assert saved_bytes(cluster, "whole") == saved_bytes(cluster, "resumed")


def test_a_gradient_that_is_not_finite_spoils_no_checkpoint(cluster, tmp_path):
    flags = [*MLP, "--lr=1e6", "--checkpoint_dir=saved", "--checkpoint_every=1"]
    train(cluster, (2, 2), *flags).expect(1)
    export(cluster).expect(0)
    assert all(np.isfinite(x).all() for x in load_file(tmp_path / "exported.safetensors").values())


def test_a_process_restarted_after_the_end_exits_with_0(cluster):
    cluster.plan(pservers=1, trainers=1)
    flags = ["--checkpoint_dir=saved", "--timeout=2s"]
    for process in [cluster.pserver(0, *flags), cluster.trainer(0, *JOB, *flags)]:
        process.expect(0)
    assert "has finished already" in cluster.trainer(0, *JOB, *flags).expect(0).out
    cluster.trainer(0, *JOB, *flags, "--epochs=2").expect(1, "did not answer")
    cluster.pserver(0, *flags).expect(0)


@pytest.mark.parametrize("fixture", ["format-1", "format-2", "format-3"])
def test_every_released_format_loads(cluster, tmp_path, fixture):
    """Each checkpoint is of the same 10 steps, and has its model beside it."""
    shutil.copytree(FIXTURES / fixture, tmp_path / "saved")
    export(cluster).expect(0)
    exported, expected = (
        load_file(p)
        for p in (tmp_path / "exported.safetensors", FIXTURES / f"{fixture}.safetensors")
    )
    np.testing.assert_equal(exported, expected)
    train(cluster, (3, 1), *SAVING, "--freeze=shift", "--steps=12", "--save=m.safetensors").expect(
        0
    )
    assert_close(load_file(tmp_path / "m.safetensors"), load_file(FIXTURES / "step-12.safetensors"))
    export(cluster).expect(0)
    assert saved_bytes(cluster, "exported") == saved_bytes(cluster, "m")
