"""Pservers and trainers started by hand: how they meet, and how they part."""

import signal

import pytest

from tests.processes.harness import ENDLESS, MLP, read_events, wait_until, write_dataset

SHORT = [*MLP, "--steps=5"]


def running_job(cluster, *flags):
    cluster.plan(pservers=2, trainers=2)
    processes = {f"pserver {i}": cluster.pserver(i) for i in range(2)}
    processes |= {f"trainer {i}": cluster.trainer(i, *ENDLESS, *flags) for i in range(2)}
    processes["trainer 0"].await_output("step 1/")
    return processes


def has_threads(process):
    """A trainer starts its first thread as it begins to connect."""
    with open(f"/proc/{process.pid}/status") as status:
        return "Threads:\t1\n" not in status.read()


def test_any_order_of_starting_gives_the_same_result(cluster, tmp_path):
    saved = set()
    for order in ("p0 p1 t0 t1", "t1 t0 p1 p0", "t0 p0 t1 p1", "p1 t1 p0 t0"):
        cluster.plan(pservers=2, trainers=2)
        processes = []
        for role, index in order.split():
            if role == "p":
                processes.append(cluster.pserver(int(index)))
                continue
            processes.append(cluster.trainer(index, *SHORT, "--threads=1", "--save=m.safetensors"))
            if len(processes) < 4:
                wait_until(lambda last=processes[-1]: has_threads(last), "the trainer to connect")
        for process in processes:
            process.expect(0)
        saved.add((tmp_path / "m.safetensors").read_bytes())
    assert len(saved) == 1


def test_an_absent_trainer_is_named(cluster):
    cluster.plan(pservers=1, trainers=3)
    processes = [cluster.pserver(0), *(cluster.trainer(i, *SHORT, "--timeout=3s") for i in (0, 2))]
    for process in processes:
        process.expect(1, "trainer 1 did not join within 3s, before step 1")


def test_an_absent_pserver_is_named_and_nothing_trains_locally(cluster, tmp_path):
    cluster.plan(pservers=2, trainers=1)
    pserver = cluster.pserver(0, "--timeout=4s")
    trainer = cluster.trainer(
        0, *SHORT, "--timeout=1s", "--save=m.safetensors", "--metrics=m.jsonl"
    )
    for process in (trainer, pserver):
        process.expect(1, f"pserver 1 ({cluster.endpoints[1]}) did not answer within 1s")
    assert not list(tmp_path.glob("m.*"))


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--trainer_id=0"], {}),
        (["--trainers=2"], {}),
        (["--endpoints="], {}),
        ([], {"RANK": "0", "WORLD_SIZE": "2"}),
        ([], {"GRADWIRE_ENDPOINTS": ""}),
    ],
)
def test_a_role_without_endpoints_is_an_error(cluster, flags, env):
    cluster.start("gradwire-trainer", *SHORT, *flags, env=env).expect(2, "--endpoints")


@pytest.mark.parametrize("victim", ["trainer 1", "pserver 1"])
@pytest.mark.parametrize(
    ("how", "symptom"), [(signal.SIGKILL, "did not return within"), (signal.SIGSTOP, "silent for")]
)
def test_a_dead_or_frozen_peer_is_named_by_all(cluster, victim, how, symptom):
    processes = running_job(cluster, "--timeout=3s")
    processes.pop(victim).popen.send_signal(how)
    for process in processes.values():
        process.expect(1, f"{victim} (127.0.0.1:", f"{symptom} 3s", "at step")


def test_sigterm_stops_a_pserver_cleanly_and_tells_the_rest(cluster):
    processes = running_job(cluster)
    stopped = processes.pop("pserver 1")
    stopped.popen.terminate()
    stopped.expect(0)
    for process in processes.values():
        process.expect(1, "pserver 1", "was stopped by SIGTERM")


def test_sigterm_to_a_trainer_is_passed_on(cluster):
    processes = running_job(cluster, "--timeout=1h")
    processes["trainer 1"].popen.terminate()
    for process in processes.values():
        process.expect(1, "stopped by SIGTERM")


def test_a_trainer_with_a_mistyped_endpoint_can_be_started_again(cluster):
    cluster.plan(pservers=2, trainers=2)
    processes = [cluster.pserver(0), cluster.pserver(1), cluster.trainer(0, *SHORT)]
    wrong = cluster.trainer(
        1, *SHORT, f"--endpoints={cluster.endpoints[0]},{cluster.closed_port()}"
    )
    wait_until(lambda: has_threads(wrong), "the trainer to connect")
    wrong.popen.terminate()
    wrong.expect(1)
    for process in [cluster.trainer(1, *SHORT), *processes]:
        process.expect(0)


def test_a_second_pserver_cannot_take_the_port(cluster):
    cluster.plan(pservers=1, trainers=1)
    first, (endpoint,) = cluster.pserver(0), cluster.endpoints
    flags = [f"--endpoints={endpoint}", f"--current_endpoint={endpoint}", "--trainers=1"]
    cluster.start("gradwire-pserver", *flags).expect(1, endpoint, "Address already in use")
    cluster.trainer(0, *SHORT).expect(0)
    first.expect(0)


def test_a_second_claim_to_an_id_is_refused_and_harms_nothing(cluster, tmp_path):
    processes = running_job(cluster, "--metrics=m.jsonl")
    cluster.trainer(0, *ENDLESS, "--metrics=m.jsonl").expect(1, "id 0 is taken by a live trainer")
    metrics = tmp_path / "m.jsonl"
    size = metrics.stat().st_size
    wait_until(lambda: metrics.stat().st_size > size, "another step")
    assert metrics.read_text().startswith('{"event":"step","step":1,')
    assert all(process.popen.poll() is None for process in processes.values())


@pytest.mark.parametrize(
    ("flag", "difference"),
    [
        ("--lr=0.5", ["--lr is", "0.5 on trainer 1", "0.01 on trainer 0"]),
        ("--model=lenet", ["--model is", "lenet with", "mlp with"]),
        ("--data=other", ["--data is", "20 rows with fingerprint"]),
        ("--steps=6", ["the number of steps is"]),
    ],
)
def test_trainers_that_differ_are_refused(cluster, tmp_path, flag, difference):
    write_dataset(tmp_path / "data", rows=20)
    write_dataset(tmp_path / "other", rows=20, seed=1)
    job = [*SHORT, "--data=data"]
    cluster.plan(pservers=2, trainers=2)
    pservers = [cluster.pserver(i) for i in range(2)]
    rivals = [cluster.trainer(0, *job), cluster.trainer(1, *job, flag)]
    # Whoever joins first says what the job is.
    (loser,) = wait_until(lambda: [i for i in (0, 1) if rivals[i].popen.poll()], "a refusal")
    rivals[loser].expect(1, "the trainers differ", *difference)
    rivals[loser] = cluster.trainer(loser, *job, *([flag] if loser == 0 else []))
    for process in rivals + pservers:
        process.expect(0)


def test_the_bound_address_may_differ_from_the_known_one(cluster, tmp_path):
    known = "--endpoints=front.invalid:1"
    flags = [known, "--current_endpoint=front.invalid:1", "--trainers=1", "--listen=127.0.0.1:0"]
    pserver = cluster.start("gradwire-pserver", *flags, "--ready_file=ready")
    wait_until((tmp_path / "ready").exists, "the ready file")
    bound = (tmp_path / "ready").read_text().strip()
    cluster.start("gradwire-trainer", f"--endpoints={bound}", *SHORT).expect(0)
    assert f"{bound}, known to the trainers as front.invalid:1" in pserver.expect(0).out
    assert not (tmp_path / "ready").exists()

    lonely = cluster.start("gradwire-pserver", *flags, "--timeout=200ms")
    lonely.expect(1, "trainer 0 did not join", "listening on 127.0.0.1:", "front.invalid:1")
    wrong = cluster.start(
        "gradwire-pserver", known, "--current_endpoint=127.0.0.1:1", "--trainers=1"
    )
    wrong.expect(2, "127.0.0.1:1", "front.invalid:1", "--listen")


def test_endpoints_in_another_order_show_both_lists(cluster):
    cluster.plan(pservers=2, trainers=1)
    cluster.pserver(1)
    right, wrong = ",".join(cluster.endpoints), ",".join(reversed(cluster.endpoints))
    cluster.start("gradwire-trainer", f"--endpoints={wrong}", *SHORT).expect(1, right, wrong)


def test_trainer_0_may_evaluate_for_longer_than_the_timeout(cluster, tmp_path):
    job = [*MLP, "--batch_size=10240", "--epochs=2", "--metrics=m.jsonl"]
    cluster.launch(2, 2, "--timeout=2s", "--", "slow_eval_trainer", *job).expect(0)
    assert [e["step"] for e in read_events(tmp_path / "m.jsonl", "eval")] == [1, 2]


def test_a_trainer_that_dies_in_batch_normalization_is_named(cluster, tmp_path):
    (tmp_path / "bn.textproto").write_text("""
        inputs { name: "x" shape: 2 }
        parameters { name: "w" shape: 2 constant: 1 }
        parameters { name: "mean" shape: 2 constant: 0 role: STATISTIC }
        parameters { name: "var" shape: 2 constant: 1 role: STATISTIC }
        nodes { inputs: ["x", "w", "w", "mean", "var"] output: "y" batch_norm {} }
        output: "y"
    """)
    job = [*ENDLESS, "--model=bn.textproto", "--timeout=2s"]
    cluster.plan(pservers=1, trainers=2)
    pserver = cluster.pserver(0)
    first, second = cluster.trainer(0, *job), cluster.trainer(1, *job)
    first.await_output("step 1/")
    second.popen.kill()
    first.expect(1)
    assert "rank 1" in first.err or "trainer 1" in first.err
    pserver.expect(1)
