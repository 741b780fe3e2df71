"""A process that waits says for whom, and a launcher tells a slow trainer from a frozen one."""

import os
import signal

from tests.processes.harness import ENDLESS, MLP, read_events, wait_until

TRAINER = f"gradwire-trainer {' '.join(MLP)} --steps=2"


def await_error(process, text):
    wait_until(lambda: text in process.err, repr(text))


def test_each_process_says_whom_it_waits_for(cluster):
    cluster.plan(pservers=1, trainers=2)
    first = cluster.trainer(0, *ENDLESS)
    await_error(first, f"waiting for pserver 0 ({cluster.endpoints[0]})")
    pserver = cluster.pserver(0).await_output("waiting for trainer 1 to join")
    await_error(first, "waiting for trainer 1 to join")
    second = cluster.trainer(1, *ENDLESS)
    first.await_output("step 1/")
    second.popen.send_signal(signal.SIGSTOP)
    await_error(first, "waiting for trainer 1 to answer")
    assert "waiting for trainer 1 to answer" in pserver.out


def test_a_trainer_that_is_still_loading_is_not_timed_out(cluster):
    script = f"sleep $((4 * RANK)); exec {TRAINER}"
    cluster.launch(2, 2, "--timeout=2s", "--", "sh", "-c", script).expect(0)


def test_a_trainer_that_freezes_while_loading_is_timed_out(cluster):
    script = f"[ $RANK = 0 ] || sh -c 'kill -STOP $$'; exec {TRAINER}"
    job = cluster.launch(1, 2, "--timeout=2s", "--", "sh", "-c", script)
    job.expect(1, "trainer 1 did not join within 2s")


def test_a_trainer_that_freezes_at_the_end_is_named(cluster):
    script = f"{TRAINER}; [ $RANK = 0 ] || kill -STOP $$"
    job = cluster.launch(1, 2, "--timeout=2s", "--", "sh", "-c", script)
    job.expect(1, "trainer-1 was frozen for longer than the --timeout")


def test_a_frozen_trainer_is_timed_out_with_no_peer_to_notice(cluster):
    job = cluster.launch(0, 2, "--timeout=1s", "--", "sh", "-c", "kill -STOP $$")
    job.expect(1, "was frozen for longer than the --timeout")


def test_a_trainer_that_works_is_not_frozen_with_its_child(cluster):
    script = "sleep 99 & kill -STOP $!; for i in $(seq 30); do sleep 0.1; done; kill -9 $!"
    cluster.launch(0, 1, "--timeout=2s", "--", "sh", "-c", script).expect(0)


def test_an_output_says_that_it_waits_for_a_reader(cluster, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    trainer = cluster.start(*TRAINER.split(), "--metrics=pipe")
    await_error(trainer, "waiting for a program to read the pipe")
    assert len(read_events(tmp_path / "pipe")) == 2
    trainer.expect(0)
