"""`dist.launcher`."""

import os
import signal
import time

import pytest

from gradwire import LaunchError, dist
from gradwire._launcher import count_gpus
from tests.processes.harness import is_running, wait_until


@dist.launcher(2)
def at_module_level(a, *, b):
    return dist.get_rank(), a + b


def test_functions_closures_and_arguments():
    offset = 10
    assert at_module_level(1, b=2) == [(0, 3), (1, 3)]
    assert dist.launcher(3)(lambda: offset + dist.get_rank())() == [10, 11, 12]
    assert dist.launcher(2)(lambda: len(bytes(1 << 24)) * "x")() == [(1 << 24) * "x"] * 2


def test_the_ranks_share_a_private_token_that_has_no_name(monkeypatch):
    # conda-forge's Python lacks this call.
    monkeypatch.delattr(os, "memfd_create", raising=False)

    @dist.launcher(2)
    def read_token():
        with open(os.environ["GRADWIRE_TOKEN_FILE"]) as file:
            info = os.fstat(file.fileno())
            return file.read().strip(), info.st_mode & 0o777, info.st_nlink

    first, second = read_token()
    token, mode, names = first
    assert first == second and (len(token), mode, names) == (64, 0o600, 0)


def test_it_works_from_a_script_with_no_guard_and_from_within_a_job(scripts):
    source = """
        dist.init()

        @dist.launcher(3)
        def worker():
            return F.all_reduce_sum(np.array(dist.get_rank())).item()

        print(worker(), dist.all_gather_object(dist.get_rank()))
    """
    for rank in scripts.ranks(2, source):
        assert rank.expect(0).out == "[3, 3, 3] [0, 1]\n"


def fail_on_rank_2(folder, fail):
    @dist.launcher(4)
    def worker():
        (folder / f"{os.getpid()}.pid").touch()
        if dist.get_rank() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.barrier()
        if dist.get_rank() == 2:
            fail()
        time.sleep(600) if dist.get_rank() == 0 else dist.barrier()

    with pytest.raises(LaunchError) as error:
        worker()
    pids = [int(file.stem) for file in folder.glob("*.pid")]
    assert len(pids) == 4 and not any(map(is_running, pids))
    assert error.value.rank == 2
    return error.value


def test_a_failing_rank_raises_with_its_traceback_and_ends_the_others(tmp_path):
    def look_up():
        return {}["missing"]

    error = fail_on_rank_2(tmp_path, look_up)
    assert str(error).startswith("rank 2 failed:\nTraceback")
    assert "in look_up" in str(error)
    assert isinstance(error.__cause__, KeyError)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 2 was killed by signal 9"),
        (lambda: os._exit(0), "rank 2 exited with status 0 before it returned"),
    ],
)
def test_a_rank_that_dies_is_blamed_and_not_its_peers(tmp_path, fail, message):
    assert message in str(fail_on_rank_2(tmp_path, fail))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_their_parent(scripts, how):
    parent = scripts.run("""
        @dist.launcher(2)
        def worker():
            pids = dist.all_gather_object(os.getpid())
            if dist.get_rank() == 0:
                os.write(1, f"{pids[0]} {pids[1]} up".encode())
            time.sleep(600)

        worker()
    """)
    pids = [int(word) for word in parent.await_output("up").out.split()[:2]]
    parent.popen.send_signal(how)
    parent.expect(-how)
    wait_until(lambda: not any(map(is_running, pids)), "the ranks to end")


def test_more_gpus_than_exist_is_an_error():
    found = count_gpus()
    with pytest.raises(
        RuntimeError, match=f"asked for {found + 1} GPUs, but this machine has {found}"
    ):
        dist.launcher(n_gpus=found + 1)(print)()
    with pytest.raises(ValueError, match="at least 1"):
        dist.launcher(0)
