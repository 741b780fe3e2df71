"""`gradwire launch`: what it passes on, what it shows, and that it leaves nothing behind."""

import contextlib
import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.processes.harness import ENDLESS, ENVIRONMENT, MLP, PATIENCE, is_running, wait_until

# Ignores TERM, and leaves a process in a session of its own, which ignores it too.
STUBBORN = (
    'trap "" TERM; setsid sleep 600 & echo $! > "orphan-$RANK"; echo "$RANK is up"; exec sleep 600'
)


def pids_in(folder):
    files = [*folder.glob("run/*.pid"), *folder.glob("orphan-*")]
    return [int(file.read_text()) for file in files]


def keeper_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_a_command_gets_the_cluster_and_its_output_is_prefixed_and_kept(cluster, tmp_path):
    script = """
        echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT $GRADWIRE_ENDPOINTS"
        printf oops >&2"""
    launcher = cluster.launch(2, 3, "--run_dir=run", "--", "sh", "-c", script).expect(0)
    address = r"127\.0\.0\.1:\d+"
    for rank in range(3):
        line = rf"{rank} {rank} 3 {address} {address},{address}\n"
        assert re.search(rf"\[trainer-{rank}\] {line}", launcher.out)
        assert re.search(line, (tmp_path / f"run/trainer-{rank}.log").read_text())
        assert f"[trainer-{rank}] oops\n" in launcher.err


def test_no_pservers_means_no_endpoints(cluster):
    script = 'echo "${GRADWIRE_ENDPOINTS-none}"'
    launcher = cluster.launch(0, 1, "--", "sh", "-c", script, env={"GRADWIRE_ENDPOINTS": "stale:1"})
    assert launcher.expect(0).out == "[trainer-0] none\n"


def test_proxy_variables_are_ignored_but_inherited(cluster):
    proxy = f"http://{cluster.closed_port()}"
    env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
    script = f"""
        echo "$http_proxy $https_proxy $grpc_proxy"
        exec gradwire-trainer {" ".join(MLP)} --steps=2"""
    launcher = cluster.launch(2, 2, "--timeout=10s", "--", "sh", "-c", script, env=env).expect(0)
    assert f"{proxy} {proxy} {proxy}" in launcher.out


@pytest.mark.parametrize(
    ("target", "how", "status"),
    [
        ("launcher", signal.SIGINT, 130),
        ("launcher", signal.SIGTERM, 143),
        ("launcher", signal.SIGKILL, -9),
        ("group", signal.SIGKILL, -9),
        ("keeper", signal.SIGKILL, 1),
    ],
)
def test_nothing_is_left_and_nothing_else_is_touched(cluster, tmp_path, target, how, status):
    bystander = cluster.start("sleep", "600")
    launcher = cluster.launch(2, 2, "--run_dir=run", "--", "sh", "-c", STUBBORN)
    launcher.await_output("0 is up").await_output("1 is up")
    pids = pids_in(tmp_path)
    assert len(pids) == 6
    pids.append(keeper_of(pids[0]))

    os.kill({"launcher": launcher.pid, "group": -launcher.pid, "keeper": pids[-1]}[target], how)
    launcher.expect(status)
    if status < 0:
        wait_until(lambda: not any(map(is_running, pids)), "the keeper to clean up")
    assert not any(map(is_running, pids))
    assert bystander.popen.poll() is None


def test_a_job_that_succeeds_leaves_no_process_or_folder(cluster, tmp_path):
    cluster.launch(1, 1, "--", "sh", "-c", "setsid sleep 600 & echo $! > orphan-0").expect(0)
    (orphan,) = pids_in(tmp_path)
    assert not is_running(orphan)
    assert not list(tmp_path.glob("gradwire-*"))


def test_a_stalled_reader_does_not_keep_it_from_stopping(tmp_path):
    command = ["gradwire", "launch", "--pservers=0", f"--run_dir={tmp_path}", "--", "yes"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.read(1)
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 143


def test_the_failing_rank_is_shown_and_not_the_echoes(cluster):
    script = f"""
        if [ "$RANK" != 2 ]; then exec gradwire-trainer {" ".join(ENDLESS)}; fi
        seq 100; echo "ValueError: no good" >&2; exit 3"""
    launcher = cluster.launch(2, 3, "--", "sh", "-c", script).expect(1)
    report = launcher.err[launcher.err.index("gradwire launch: error") :]
    assert "trainer-2 exited with status 3" in report
    assert "    100\n" in report and "ValueError: no good" in report and "    50\n" not in report
    assert "ValueError" in Path(re.search(r"Its log is (\S+)", report)[1]).read_text()
    assert not re.search(r"trainer-[01]|pserver-", launcher.err)


def test_a_rank_that_fails_in_training_is_blamed_before_those_it_told(cluster):
    launcher = cluster.launch(2, 3, *MLP, "--metrics=/dev/full")
    launcher.expect(1, "trainer-0 exited with status 1", "No space left on device")
    assert not re.search(r"trainer-[12]|pserver-", launcher.err)


def test_a_crashed_trainer_fails_the_job(cluster, tmp_path):
    launcher = cluster.launch(2, 2, *ENDLESS, "--run_dir=run").await_output("step 1/")
    pids = pids_in(tmp_path)
    os.kill(int((tmp_path / "run/trainer-1.pid").read_text()), signal.SIGKILL)
    launcher.expect(1, "trainer-1 was killed by SIGKILL", "run/trainer-1.log")
    assert not any(map(is_running, pids))


def test_a_pserver_that_was_stopped_is_blamed(cluster, tmp_path):
    launcher = cluster.launch(2, 2, *ENDLESS, "--run_dir=run").await_output("step 1/")
    os.kill(int((tmp_path / "run/pserver-1.pid").read_text()), signal.SIGTERM)
    launcher.expect(1, "stopping on SIGTERM", "run/pserver-1.log")


def test_a_command_that_cannot_run_is_named(cluster):
    cluster.launch(1, 1, "--", "./missing").expect(1, "cannot run ./missing: No such file")


def test_a_terminal_gets_a_bar_and_anything_else_plain_lines(cluster, tmp_path):
    job = [*MLP, "--steps=20"]
    assert not re.search(r"[\r\x1b]", cluster.launch(1, 2, *job).expect(0).out)

    ours, theirs = pty.openpty()
    command = ["gradwire", "launch", "--trainers=2", f"--run_dir={tmp_path}", *job]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # A terminal ends with EIO.
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert re.search(rb"\[-+\] 1/20  loss [\d.]+  \d+ samples/s  \d+:\d\d left\x1b\[K\r", shown)
    assert "\x1b" not in (tmp_path / "trainer-0.log").read_text()
