"""Checkpoints that hold only what has changed, and checkpoints by the clock."""

import shutil

import pytest

from tests.processes.harness import read_events, wait_until
from tests.processes.mixed_job import LONG_TAIL, write_days

SAVING = [*LONG_TAIL, "--checkpoint_dir=saved"]


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_days(tmp_path)


def train(cluster, pservers, *flags):
    if pservers:
        return cluster.launch(pservers, 1, *flags)
    return cluster.start("gradwire-trainer", *flags)


def checkpoints(cluster):
    return sorted(manifest.parent for manifest in cluster.folder.glob("saved/step-*/manifest"))


def step_of(path):
    return int(path.name.split("-")[1])


def own_bytes(checkpoint):
    return sum(path.stat().st_size for path in checkpoint.iterdir() if "." not in path.name)


def assert_saved_as_alone(cluster, steps):
    train(cluster, 0, *LONG_TAIL, f"--steps={steps}", "--save=alone.safetensors").expect(0)
    saved, alone = (cluster.folder / f"{name}.safetensors" for name in ("m", "alone"))
    assert saved.read_bytes() == alone.read_bytes()


def write_chain(cluster, pservers, *flags):
    """Leaves a base of step 250, and an increment for each of four further steps."""
    train(cluster, 2, *SAVING, "--steps=250").expect(0)
    train(cluster, pservers, *SAVING, "--steps=254", "--checkpoint_every=1", *flags).expect(0)
    return checkpoints(cluster)[-1]


@pytest.mark.parametrize(
    ("first", "flags", "second"), [(2, [], 3), (0, [], 2), (3, ["--replicas=2"], 0)]
)
def test_increments_are_small_and_resume_on_any_cluster(cluster, first, flags, second):
    last = write_chain(cluster, first, *flags, "--keep_checkpoints=5")
    base, *increments = checkpoints(cluster)
    assert [step_of(each) for each in increments] == [251, 252, 253, 254]
    assert all(own_bytes(each) < own_bytes(base) / 4 for each in increments)
    assert (last / f"{base.name}.shard-0").samefile(base / "shard-0")
    # A copy of the last folder is enough.
    for each in [base, *increments[:-1]]:
        shutil.rmtree(each)
    cluster.start("gradwire", "export", "--checkpoint_dir=saved", "--save=m.safetensors").expect(0)
    assert_saved_as_alone(cluster, 254)
    job = train(cluster, second, *SAVING, "--steps=300", "--save=m.safetensors").expect(0)
    assert "resuming after step 254" in job.out
    assert_saved_as_alone(cluster, 300)


def test_the_next_day_continues_from_a_chain(cluster, tmp_path):
    write_chain(cluster, 2)
    train(cluster, 0, *LONG_TAIL, "--steps=254", "--checkpoint_dir=whole").expect(0)
    for folder in ("saved", "whole"):
        flags = ["--steps=20", f"--continue_from={folder}", f"--save={folder}.safetensors"]
        train(cluster, 3, *LONG_TAIL, *flags).expect(0)
    assert len({(tmp_path / f"{f}.safetensors").read_bytes() for f in ("saved", "whole")}) == 1


@pytest.mark.parametrize("pservers", [0, 3])
@pytest.mark.parametrize(
    ("step", "file"), [(251, "changes-1"), (252, "manifest"), (253, "changes-0")]
)
def test_a_damaged_link_is_named_and_the_one_before_is_used(cluster, pservers, step, file):
    last = write_chain(cluster, 2, "--keep_checkpoints=1")
    (path,) = last.glob(f"step-{step:09}-*.{file}")
    path.write_bytes(path.read_bytes()[:-1])
    export = cluster.start("gradwire", "export", "--checkpoint_dir=saved", "--save=m.safetensors")
    assert f"of step {step - 1}" in export.expect(0, "is damaged", path.name).out
    assert_saved_as_alone(cluster, step - 1)
    job = train(cluster, pservers, *SAVING, "--steps=260", "--save=m.safetensors")
    assert f"resuming after step {step - 1}" in job.expect(0, "is damaged", path.name).out
    assert_saved_as_alone(cluster, 260)
    assert [step_of(each) for each in checkpoints(cluster)] == [260]


def test_a_chain_whose_base_is_damaged_is_refused(cluster):
    (path,) = write_chain(cluster, 2).glob("*.shard-1")
    path.write_bytes(b"")
    train(cluster, 2, *SAVING, "--steps=260").expect(1, "every checkpoint in saved is damaged")


def test_the_last_state_has_its_hash_though_its_checkpoint_is_an_increment(cluster, tmp_path):
    write_chain(cluster, 3, "--replicas=2", "--metrics=m.jsonl")
    train(cluster, 0, *LONG_TAIL, "--steps=254", "--metrics=alone.jsonl").expect(0)
    own, alone = (read_events(tmp_path / f"{name}.jsonl", "state") for name in ("m", "alone"))
    assert own == alone and len(own) == 1


@pytest.mark.parametrize(("pservers", "mode"), [(0, "sync"), (2, "sync"), (2, "async")])
def test_checkpoints_come_by_the_clock_and_are_of_whole_steps(cluster, tmp_path, pservers, mode):
    flags = ["--checkpoint_interval=20ms", "--keep_checkpoints=1000", f"--mode={mode}"]
    job = train(cluster, pservers, *SAVING, *flags, "--steps=100000000")
    wait_until(lambda: len(checkpoints(cluster)) >= 6, "six checkpoints")
    job.popen.terminate()
    job.popen.wait()
    fifth = checkpoints(cluster)[4]
    shutil.copytree(fifth, tmp_path / "fifth" / fifth.name)
    cluster.start("gradwire", "export", "--checkpoint_dir=fifth", "--save=m.safetensors").expect(0)
    assert step_of(fifth) % 1000 != 0 or step_of(checkpoints(cluster)[3]) % 1000 != 0
    if mode == "sync":
        assert_saved_as_alone(cluster, step_of(fifth))


@pytest.mark.parametrize(
    ("flags", "steps"), [([], [1100]), (["--checkpoint_every=500"], [500, 1000, 1100])]
)
def test_an_interval_replaces_only_the_default_steps(cluster, flags, steps):
    train(cluster, 0, *SAVING, "--checkpoint_interval=1h", "--steps=1100", *flags).expect(0)
    assert [step_of(each) for each in checkpoints(cluster)] == steps


def test_a_bad_interval_is_named(cluster):
    train(cluster, 0, *LONG_TAIL, "--checkpoint_interval=1s").expect(2, "needs --checkpoint_dir")
    train(cluster, 0, *SAVING, "--checkpoint_interval=0s").expect(2, "must be above 0")
    train(cluster, 1, *SAVING, "--checkpoint_interval=soon").expect(2, "--checkpoint_interval")
