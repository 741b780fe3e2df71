"""Jobs whose trainers and pservers change while they run, beside one process.

The jobs have no end, so that none finishes before its changes. Each is stopped with a checkpoint,
and one process then makes as many steps.
"""

import glob
import random
import re
import signal
import time

import numpy as np
import pytest

from tests.processes.chaos import SEEDS, last_step
from tests.processes.click_data import Saved, criteo_rows
from tests.processes.harness import MLP, PATIENCE, read_events, wait_until, write_token
from tests.processes.mixed_job import JOB, LONG_TAIL, ON_DISK, write_days

ENDLESS = ["--steps=100000000", "--checkpoint_dir=saved", "--metrics=m.jsonl"]
MIXED = [*JOB, "--slices=6", "--batch_norm=local", "--clip_norm=0.5"]
JOBS = {
    "lenet": ["--model=lenet", "--data=synthetic", "--momentum=0.9", "--batch_size=20"],
    "deepfm": ["--model=deepfm", "--data=train.tsv", "--optimizer=adagrad", "--admit_after=2"],
}


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_days(tmp_path)
    (tmp_path / "train.tsv").write_text("".join(criteo_rows(1000, seed=0)))


def await_progress(cluster):
    metrics = cluster.folder / "m.jsonl"
    goal = last_step(metrics) + 5
    wait_until(lambda: last_step(metrics) >= goal, f"step {goal}")


def await_increment(folder):
    """Waits for one that was begun after the call. Old checkpoints vanish during the search."""
    pattern = f"{folder}/*/changes-?"
    before = set(glob.glob(pattern))
    wait_until(lambda: set(glob.glob(pattern)) - before, "an increment")


def launch(cluster, pservers, trainers, *flags):
    job = cluster.launch(pservers, trainers, *flags, *ENDLESS, "--run_dir=run", "--timeout=15s")
    await_progress(cluster)
    return job


def resize(cluster, *flags):
    where = [f"--endpoints={','.join(cluster.endpoints)}" if cluster.endpoints else "--run_dir=run"]
    return cluster.start("gradwire", "resize", *where, *flags)


def sizes(cluster):
    events = read_events(cluster.folder / "m.jsonl", "resize")
    return [(event["pservers"], event["trainers"]) for event in events]


def stop(cluster, process):
    """Stops the job, and returns the step of its last checkpoint."""
    await_progress(cluster)
    process.popen.send_signal(signal.SIGINT)
    process.popen.wait(PATIENCE)
    return int(max(cluster.folder.glob("saved/step-*/manifest")).parent.name.split("-")[1])


def assert_equals_one_process(cluster, process, flags):
    folder, steps = cluster.folder, f"--steps={stop(cluster, process)}"
    alone = ["--save=alone.safetensors", "--metrics=alone.jsonl"]
    cluster.start("gradwire-trainer", *flags, steps, *alone).expect(0)
    resumed = ["--checkpoint_dir=saved", "--save=m.safetensors", "--metrics=resumed.jsonl"]
    assert "from its checkpoint" in cluster.launch(1, 1, *flags, steps, *resumed).expect(0).out
    assert (folder / "m.safetensors").read_bytes() == (folder / "alone.safetensors").read_bytes()
    # A job that stops with an increment gives no hash of its own.
    stopped_with_base = not any(max(folder.glob("saved/step-*")).glob("changes-*"))
    names = ["alone", "resumed", *["m"] * stopped_with_base]
    expected, *others = (read_events(folder / f"{name}.jsonl", "state")[-1] for name in names)
    assert all(each == expected for each in others)


def assert_no_step_was_repeated(cluster):
    steps = [event["step"] for event in read_events(cluster.folder / "m.jsonl")]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.parametrize("trainers", [1, 2, 4, 5, 6])
def test_any_number_of_trainers_saves_the_bytes_of_one_process(cluster, tmp_path, trainers):
    """The last batch of an epoch has 4 samples, so two slices are empty."""
    cluster.start("gradwire-trainer", *MIXED, "--epochs=3", "--save=m.safetensors").expect(0)
    saved = cluster.reference(*MIXED, "--epochs=3", trainers=trainers)
    assert saved == (tmp_path / "m.safetensors").read_bytes()


def test_slices_train_the_same_model_within_rounding(cluster, tmp_path):
    job = ["gradwire-trainer", *JOBS["deepfm"], "--lr=0.01", "--steps=10", "--clip_norm=0.1"]
    cluster.start(*job, "--save=whole.safetensors").expect(0)
    cluster.start(*job, "--save=sliced.safetensors", "--slices=7").expect(0)
    whole, sliced = (Saved(tmp_path / f"{n}.safetensors").tensors for n in ("whole", "sliced"))
    for name, values in whole.items():
        np.testing.assert_allclose(sliced[name], values, atol=1e-5)


def test_a_power_of_two_of_trainers_sends_no_more_than_without_slices(cluster):
    def bytes_per_step(*flags):
        job = cluster.launch(1, 2, *MLP, *flags, "--steps=100000000", "--run_dir=run")
        (pserver,) = cluster.await_step(200, "--run_dir=run")["pservers"]
        job.popen.terminate()
        job.popen.wait(PATIENCE)
        return pserver["received_bytes"] / pserver["step"]

    assert bytes_per_step("--slices=16") == pytest.approx(bytes_per_step(), rel=0.02)


def test_compare_demands_equal_bits(cluster):
    report = cluster.launch(2, 3, *JOBS["lenet"], "--slices=4", command="compare").expect(0).out
    assert "bit" in report.splitlines()[-1]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", JOBS)
def test_changes_and_kills_change_no_byte(cluster, tmp_path, seed, model):
    flags, dice = [*JOBS[model], "--slices=8", "--clip_norm=0.5"], random.Random(seed)
    job = launch(cluster, 2, 1, *flags, "--max_restarts=100", "--checkpoint_every=20")

    def kill():
        names = sorted((tmp_path / "run").glob(dice.choice(["trainer-*.pid", "pserver-*.pid"])))
        return names and cluster.signal(dice.choice(names), signal.SIGKILL)

    for pservers, trainers in [(2, 4), (3, 3), (3, 8), (1, 2)]:
        wanted = [f"--pservers={pservers}", f"--trainers={trainers}"]
        change = resize(cluster, *wanted)
        time.sleep(dice.random() * 0.4)
        kill()
        # A kill may undo a move, or take a process that has yet to join.
        change.popen.wait(PATIENCE)
        resize(cluster, *wanted).expect(0)
        view = cluster.await_step(1, "--run_dir=run")
        assert (len(view["view"]["pservers"]), len(view["trainers"])) == (pservers, trainers)
        await_progress(cluster)
        kill()
        await_progress(cluster)
    assert job.err.count("was killed by SIGKILL") >= 4
    print(f"\nkills: {job.err.count('was killed by SIGKILL')}")
    assert_equals_one_process(cluster, job, flags)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_change_repeats_no_step(cluster, transport):
    job = launch(cluster, 2, 1, *MIXED, "--replicas=2", f"--transport={transport}")
    for change in ["--trainers=5", "--pservers=4", "--trainers=2", "--pservers=2"]:
        resize(cluster, change).expect(0)
    status = cluster.start("gradwire", "status", "--run_dir=run").expect(0).out
    assert re.search(r"trainers 0 \(slices 0-2\), \d \(slices 3-5\)", status)
    assert "moved to pserver" in status
    assert_equals_one_process(cluster, job, MIXED)
    assert sizes(cluster)[-3:] == [(4, 5), (4, 2), (2, 2)]
    assert_no_step_was_repeated(cluster)


@pytest.mark.parametrize("replicas", [1, 2])
def test_rows_on_disk_move_and_increments_go_on(cluster, tmp_path, replicas):
    flags = [*LONG_TAIL, "--slices=6", "--batch_norm=local"]
    storage = [*ON_DISK, "--checkpoint_interval=10ms", f"--replicas={replicas}"]
    job = launch(cluster, 2, 1, *flags, *storage)

    for change in ["--pservers=3", "--trainers=3", "--pservers=2"]:
        await_increment(tmp_path / "saved")
        resize(cluster, change).expect(0)
    await_increment(tmp_path / "saved")
    assert all(table["disk_bytes"] for table in cluster.await_step(1, "--run_dir=run")["tables"])
    assert_equals_one_process(cluster, job, flags)
    assert_no_step_was_repeated(cluster)


def test_a_job_with_no_slices_changes_its_pservers_and_keeps_its_bytes(cluster):
    flags = [*JOB, "--compression=fp16"]
    job = launch(cluster, 1, 2, *flags)
    resize(cluster, "--trainers=3").expect(1, "needs --slices")
    for pservers in (3, 2):
        assert f"{pservers} pservers" in resize(cluster, f"--pservers={pservers}").expect(0).out
    steps = f"--steps={stop(cluster, job)}"
    resumed = cluster.reference(*flags, steps, "--checkpoint_dir=saved")
    assert resumed == cluster.reference(*flags, steps)
    assert_no_step_was_repeated(cluster)


def test_by_hand_trainers_join_by_the_endpoints_and_leave_on_sigterm(cluster):
    cluster.plan(pservers=2, trainers=1)
    for index in (0, 1):
        cluster.pserver(index, "--checkpoint_dir=saved")
    trainers = [cluster.trainer(0, *MIXED, *ENDLESS)]
    await_progress(cluster)
    command = ["gradwire-trainer", f"--endpoints={','.join(cluster.endpoints)}", *MIXED, *ENDLESS]
    cluster.start(*command, "--lr=0.1").expect(1, "--lr")
    cluster.start(*command, "--eval_data=day2.svm").expect(1, "--eval_data")
    for index in (1, 2):
        trainers.append(cluster.start(*command).await_output(f"joining as trainer {index}"))
    for leaving, successor in [(0, 1), (1, 2)]:
        trainers[leaving].popen.terminate()
        assert "left the job after step" in trainers[leaving].expect(0).out
        trainers[successor].await_output("taking over the lead")
    assert_equals_one_process(cluster, trainers[2], MIXED)
    assert sizes(cluster) == [(2, 2), (2, 3), (2, 2), (2, 1)]
    assert_no_step_was_repeated(cluster)


def test_sigterm_to_every_trainer_stops_the_job_with_a_checkpoint(cluster):
    cluster.plan(pservers=1, trainers=3)
    pserver = cluster.pserver(0, "--checkpoint_dir=saved")
    trainers = [cluster.trainer(index, *MIXED, *ENDLESS) for index in range(3)]
    await_progress(cluster)
    for trainer in trainers:
        trainer.popen.terminate()
    pserver.expect(0)
    assert sorted(trainer.popen.wait(PATIENCE) for trainer in trainers)[-1] == 1
    metrics = cluster.folder / "m.jsonl"
    assert read_events(metrics, "state")[-1]["step"] == read_events(metrics)[-1]["step"]


def test_by_hand_the_first_pserver_is_replaced(cluster, tmp_path):
    token = write_token(tmp_path / "token")
    cluster.plan(pservers=1, trainers=1)
    old = cluster.pserver(0, token, "--checkpoint_dir=saved")
    trainer = cluster.trainer(0, *MIXED, *ENDLESS, token)
    await_progress(cluster)
    first, new = f"--endpoints={cluster.endpoints[0]}", cluster.closed_port()
    place = [first, "--trainers=1", f"--current_endpoint={new}", "--pserver_id=1"]
    cluster.start("gradwire-pserver", *place, token, "--checkpoint_dir=saved")
    cluster.endpoints.insert(0, new)
    resize(cluster, "--pservers=1").expect(1, "token")
    resize(cluster, "--pservers=1", token).expect(0)
    old.expect(0)
    late = cluster.start("gradwire-trainer", f"--endpoints={new}", *MIXED, *ENDLESS, token)
    late.await_output("joining as trainer 1")
    trainer.popen.terminate()
    late.await_output("taking over the lead")
    assert_equals_one_process(cluster, late, MIXED)
    assert_no_step_was_repeated(cluster)


def test_a_move_to_a_pserver_that_cannot_serve_is_undone(cluster):
    cluster.plan(pservers=1, trainers=1)
    cluster.pserver(0, "--checkpoint_dir=saved")
    trainer = cluster.trainer(0, *MIXED, *ENDLESS)
    await_progress(cluster)
    first, new = f"--endpoints={cluster.endpoints[0]}", cluster.closed_port()
    place = [first, "--trainers=1", f"--current_endpoint={new}", "--pserver_id=1"]
    cluster.start("gradwire-pserver", *place, "--checkpoint_dir=elsewhere")
    cluster.endpoints.append(new)
    resize(cluster, "--pservers=2").expect(1, "the job keeps its pservers", "--checkpoint_dir")
    assert_equals_one_process(cluster, trainer, MIXED)
    assert_no_step_was_repeated(cluster)


def test_with_no_restart_left_the_job_goes_on_without_a_trainer(cluster, tmp_path):
    job = launch(cluster, 2, 3, *MIXED)
    assert cluster.signal(tmp_path / "run/trainer-1.pid", signal.SIGKILL)
    wait_until(lambda: "no restart is left" in job.err, "the launcher")
    wait_until(lambda: len(cluster.await_step(1, "--run_dir=run")["trainers"]) == 2, "the view")
    assert_equals_one_process(cluster, job, MIXED)


@pytest.mark.parametrize("request_", ["--lost_trainers=2", "--trainers=2"])
def test_a_frozen_trainer_is_given_up_and_leaves_when_it_wakes(cluster, tmp_path, request_):
    job = launch(cluster, 2, 3, *MIXED)
    assert cluster.signal(tmp_path / "run/trainer-2.pid", signal.SIGSTOP)
    assert "2 trainers" in resize(cluster, request_).expect(0).out
    await_progress(cluster)
    assert cluster.signal(tmp_path / "run/trainer-2.pid", signal.SIGCONT)
    job.await_output("[trainer-2] left the job")
    assert_equals_one_process(cluster, job, MIXED)


def test_of_two_resizes_at_once_each_gets_its_size_or_is_refused(cluster):
    job = cluster.launch(2, 3, *MIXED, *ENDLESS, "--run_dir=run")
    changes = {count: resize(cluster, f"--trainers={count}") for count in (5, 2)}
    done = {count for count, change in changes.items() if change.popen.wait(PATIENCE) == 0}
    assert all(count in done or "under way" in changes[count].err for count in changes)
    stop(cluster, job)
    assert sizes(cluster)[-1][1] in done


def test_a_trainer_that_was_added_to_a_relaxed_job_leaves_on_sigterm(cluster, tmp_path):
    job = launch(cluster, 1, 1, *JOB, "--mode=async")
    resize(cluster, "--trainers=2").expect(0)
    assert cluster.signal(tmp_path / "run/trainer-1.pid", signal.SIGTERM)
    job.await_output("[trainer-1] left the job")
    await_progress(cluster)


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_trainer_leaves_although_another_dies_at_that_moment(cluster, tmp_path, restarts):
    job = launch(cluster, 1, 3, *MIXED, f"--max_restarts={restarts}")
    assert cluster.signal(tmp_path / "run/trainer-1.pid", signal.SIGKILL)
    assert cluster.signal(tmp_path / "run/trainer-2.pid", signal.SIGTERM)
    job.await_output("[trainer-2] left the job")
    assert_equals_one_process(cluster, job, MIXED)
    assert "restarting the job" not in job.err


def test_a_launcher_counts_a_guest_and_lets_it_take_the_lead(cluster, tmp_path):
    job = launch(cluster, 1, 1, *MIXED)
    endpoints = re.search(r"can join with (\S+)", job.out)[1].replace("127.0.0.1", "localhost")
    command = ["gradwire-trainer", endpoints, "--token_file=run/job.token", *MIXED, *ENDLESS]
    guest = cluster.start(*command).await_output("joining as trainer 1")
    for count in (2, 3, 2):
        resize(cluster, f"--trainers={count}").expect(0)
    assert cluster.signal(tmp_path / "run/trainer-0.pid", signal.SIGTERM)
    guest.await_output("taking over the lead")
    await_progress(cluster)
    assert job.popen.poll() is None
    steps = stop(cluster, guest)
    job.popen.wait(PATIENCE)
    assert sizes(cluster) == [(1, 2), (1, 3), (1, 2), (1, 1)] and steps > 0


def test_resize_fails_soon_if_a_new_trainer_does(cluster, tmp_path):
    launch(cluster, 1, 1, *MIXED)
    (tmp_path / "day1.svm").unlink()
    resize(cluster, "--trainers=2").expect(1, "trainer-1 has ended")
    await_progress(cluster)


@pytest.mark.parametrize("mode", [["--mode=async"], ["--mode=ssp", "--staleness=1"]])
@pytest.mark.parametrize("slices", [[], ["--slices=6"]])
def test_a_relaxed_job_trains_each_sample_once_in_each_epoch(cluster, tmp_path, mode, slices):
    (tmp_path / "rows.svm").write_text("".join(f"1 {row}:1\n" for row in range(6000)))
    flags = [
        "--model=logistic",
        "--data=rows.svm",
        "--batch_size=6",
        "--lr=1e-7",
        "--optimizer=sgd",
        *mode,
        *slices,
    ]
    job = launch(cluster, 2, 2, *flags)
    for change in ["--trainers=4", "--pservers=3", "--trainers=1", "--pservers=1", "--trainers=3"]:
        resize(cluster, change).expect(0)
    epochs = stop(cluster, job) // 1000 + 1
    assert_no_step_was_repeated(cluster)
    steps = read_events(tmp_path / "m.jsonl")
    assert sum(step["samples"] for step in steps) == 6 * len(steps)
    if slices:
        # Each part is one row with its own id, whose logit stays near 0. So each visit adds half
        # the rate to it.
        cluster.reference(*flags, f"--epochs={epochs}", "--checkpoint_dir=saved")
        rows = Saved(tmp_path / "reference.safetensors").tensors["linear.features.rows"]
        np.testing.assert_allclose(rows, np.full((6000, 1), epochs * 0.5e-7), rtol=1e-3)


def test_the_state_hash_follows_the_state_and_not_its_placement(cluster, tmp_path):
    def hashes(name, pservers, trainers, *flags):
        saving = [f"--checkpoint_dir={name}", "--checkpoint_every=5", f"--metrics={name}.jsonl"]
        cluster.launch(pservers, trainers, *MIXED, "--steps=12", *saving, *flags).expect(0)
        return {e["step"]: e["hash"] for e in read_events(tmp_path / f"{name}.jsonl", "state")}

    plain = hashes("plain", 1, 1)
    assert list(plain) == [5, 10, 12] and len(set(plain.values())) == 3
    assert hashes("spread", 3, 4, "--replicas=2", "--block_bytes=16") == plain
    assert not set(hashes("other", 1, 1, "--lr=0.050001").values()) & set(plain.values())


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([*MLP, "--slices=4", "--compression=fp16"], "rounds each trainer's sum"),
        ([*MLP, "--slices=4", "--deterministic=false"], "--deterministic=false"),
        ([*MLP, "--slices=65", "--batch_size=64"], "more than the --batch_size"),
        ([*MLP, "--slices=2"], "--trainers=3 needs at least as many --slices"),
        ([*JOB, "--slices=4"], "--batch_norm=local"),
    ],
)
def test_what_cannot_keep_the_bits_is_refused(cluster, flags, reason):
    job = cluster.launch(1, 3, *flags)
    assert job.popen.wait(PATIENCE) != 0 and reason in job.err


def test_a_size_that_the_job_cannot_take_is_refused_and_it_goes_on(cluster):
    launch(cluster, 2, 2, *MIXED, "--replicas=2")
    resize(cluster, "--lost_trainers=0").expect(1, "trainer 0 leads the job")
    resize(cluster, "--lost_trainers=1").expect(1, "trainer 1 is alive")
    resize(cluster, "--lost_trainers=9").expect(1, "no trainer 9")
    resize(cluster, "--trainers=7").expect(1, "--slices=6 allows at most")
    resize(cluster, "--pservers=1").expect(1, "--replicas=2 needs")
    resize(cluster, "--trainers=0").expect(2, "--trainers")
    await_progress(cluster)
    assert cluster.status("--run_dir=run")["view"]["epoch"] == 0
