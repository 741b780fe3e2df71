"""Ranks that disagree, leave, die, freeze or are interrupted; and the ways to start them."""

import json
import re
import signal
import sys
import textwrap

import numpy as np
import pytest

from gradwire import InvalidCallError, dist
from gradwire import functional as F
from tests.processes.harness import wait_until, write_token


def test_every_rank_hears_what_differs_and_can_go_on():
    @dist.launcher(3)
    def worker():
        odd, x, messages = dist.get_rank() == 1, np.zeros((2, 3), np.float32), []
        for call in [
            lambda: dist.all_reduce(x.T.copy() if odd else x),
            lambda: dist.all_gather(x.astype(np.int32) if odd else x),
            lambda: dist.all_reduce(x, "max" if odd else "sum"),
            lambda: dist.barrier() if odd else dist.all_reduce(x),
            lambda: dist.broadcast(x, src=int(odd)),
            lambda: dist.broadcast(np.zeros(1 << 20, np.float32) if odd else x),
            lambda: dist.broadcast_object_list([None] * (1 + odd)),
            lambda: F.scatter(x),
        ]:
            with pytest.raises(InvalidCallError) as error:
                call()
            messages.append(str(error.value))
        return messages, F.all_reduce_sum(np.ones(())).item()

    outcomes = worker()
    assert outcomes[0] == outcomes[1] == outcomes[2]
    messages, total = outcomes[0]
    assert total == 3
    for message, expected in zip(
        messages,
        [
            "shape: ranks 0, 2: all_reduce(sum) of float32 [2, 3]; rank 1: all_reduce(sum) of",
            "dtype: ranks 0, 2: all_gather of float32 [2, 3]; rank 1: all_gather of int32 [2, 3]",
            "operation: ranks 0, 2: all_reduce(sum) of float32 [2, 3]; rank 1: all_reduce(max)",
            "call: ranks 0, 2: all_reduce(sum) of float32 [2, 3]; rank 1: barrier",
            "root: ranks 0, 2: broadcast of float32 [2, 3] from rank 0; rank 1:",
            "rank 1 has room for float32 [1048576] but would get float32 [2, 3]",
            "rank 1: broadcast_object_list(2 objects)",
            "2 rows cannot be split evenly among 3 ranks",
        ],
        strict=True,
    ):
        assert expected in message


LOOP = """
    dist.init()
    x = np.zeros(4 << 20, np.float32)
    while True:
        dist.all_reduce(x)
        print("going")
"""


@pytest.mark.parametrize(
    ("how", "timeout", "symptom"),
    [
        (signal.SIGKILL, "1h", "rank 1 has died"),
        (signal.SIGSTOP, "4s", "rank 1 has been silent for 4s"),
    ],
)
def test_a_dead_or_frozen_rank_is_named(scripts, how, timeout, symptom):
    ranks = scripts.ranks(3, LOOP, GRADWIRE_TIMEOUT=timeout)
    ranks.pop(1).await_output("going").popen.send_signal(how)
    for rank in ranks:
        rank.expect(1, "CollectiveError", symptom)


def test_a_rank_that_exits_early_is_named_with_what_the_others_did(scripts):
    first, leaver, last = scripts.ranks(
        3,
        """
        dist.init()
        if dist.get_rank() != 1:
            dist.all_reduce(np.zeros(2))
        """,
    )
    leaver.expect(0)
    for rank in (first, last):
        rank.expect(
            1, "rank 1 has exited", "all_reduce(sum) of float64 [2]", "has not made the call"
        )


def test_a_deadlock_is_explained_but_a_slow_rank_is_waited_for(scripts):
    source = """
        dist.init()
        time.sleep(4.5 * dist.get_rank())
        dist.barrier()
        print("met")
        F.remote_recv(0) if dist.get_rank() else dist.barrier()
    """
    for rank in scripts.ranks(2, source, GRADWIRE_TIMEOUT="3s"):
        rank.expect(1, "rank 0: barrier, without rank 1; rank 1: recv from rank 0, without rank 0")
        assert rank.out == "met\n"


def test_ctrl_c_ends_a_wait(scripts):
    source = """
        dist.init()
        time.sleep(600 * dist.get_rank())
        waiting = dist.barrier(async_op=True)
        print("waiting")
        waiting.wait()
    """
    rank = scripts.ranks(2, source)[0].await_output("waiting")
    rank.popen.send_signal(signal.SIGINT)
    rank.expect(-signal.SIGINT, "KeyboardInterrupt")


def test_ctrl_c_ends_a_rendezvous_and_a_timeout_names_the_absent(scripts):
    port = scripts.cluster.closed_port().split(":")[1]
    init = f"dist.init(master_addr='127.0.0.1', master_port={port}, world_size=3"
    interrupt = "import threading; threading.Timer(0.3, os.kill, [os.getpid(), 2]).start()"
    scripts.run(f"{interrupt}\n{init}, rank=0, timeout=3600)").expect(
        -signal.SIGINT, "KeyboardInterrupt"
    )
    scripts.run(f"{init}, rank=0, timeout=0.5)").expect(1, "ranks 1, 2 did not join within 500ms")
    scripts.run(f"{init}, rank=1, timeout=0.5)").expect(
        1, f"rank 0 did not answer at 127.0.0.1:{port}"
    )


def test_a_forked_child_raises_and_the_parent_goes_on(scripts):
    source = """
        dist.init()
        if os.fork() == 0:
            dist.barrier()
        os.wait()
        print(F.all_reduce_sum(np.ones(())))
    """
    for rank in scripts.ranks(2, source):
        assert rank.expect(0, "cannot be used in a forked child").out == "2.0\n"


def test_a_forked_child_does_not_hide_its_ranks_death(scripts, tmp_path):
    source = """
        dist.init()
        if dist.get_rank() == 1:
            if os.fork() == 0:
                while not os.path.exists("over"):
                    time.sleep(0.05)
            os._exit(9)
        dist.barrier()
    """
    try:
        scripts.ranks(2, source, GRADWIRE_TIMEOUT="1h")[0].expect(1, "rank 1 has died")
    finally:
        (tmp_path / "over").touch()


def test_a_wait_that_has_ended_is_no_deadlock(scripts):
    source = """
        dist.init()
        groups = [dist.new_group(), dist.new_group()][:: 1 if dist.get_rank() else -1]
        first = dist.barrier(groups[0], async_op=True)
        try:
            first.wait(0.1)
        except TimeoutError:
            time.sleep(4)
        dist.barrier(groups[1])
        first.wait()
    """
    for rank in scripts.ranks(2, source, GRADWIRE_TIMEOUT="3s"):
        rank.expect(0)


def test_a_timeout_with_no_unit_says_what_it_needs(scripts):
    scripts.ranks(1, "dist.init()", GRADWIRE_TIMEOUT="3")[0].expect(1, "such as 30s, not '3'")


def test_forgetting_init_is_an_error_and_not_a_world_of_one(scripts):
    scripts.ranks(2, "dist.all_reduce(np.ones(1))")[0].expect(1, "dist.init() has not been called")


def test_a_send_is_delivered_even_if_its_rank_exits_at_once(scripts):
    source = """
        dist.init()
        if dist.get_rank() == 0:
            F.remote_send(np.ones(1 << 20), 1)
        else:
            time.sleep(0.5)
            print(F.remote_recv(0).sum())
    """
    assert [rank.expect(0).out for rank in scripts.ranks(2, source)] == ["", "1048576.0\n"]


def test_a_rank_can_bind_one_address_and_be_known_by_another(scripts):
    source = """
        if os.environ["RANK"] == "1":
            os.environ.update(GRADWIRE_LISTEN="127.0.0.2", GRADWIRE_ADVERTISE=os.environ["KNOWN"])
        dist.init(timeout=5)
        dist.barrier()
    """
    for rank in scripts.ranks(3, source, KNOWN="127.0.0.2"):
        rank.expect(0)
    scripts.ranks(3, source, KNOWN="127.0.0.3")[2].expect(1, "cannot reach rank 1 at 127.0.0.3:")


TWICE = """
    for _ in range(2):
        dist.init()
        os.write(1, f"{dist.get_rank()} of {dist.all_gather_object(dist.get_rank())}\\n".encode())
        dist.shutdown()
"""


def test_gradwire_launch_starts_a_script(scripts):
    out = scripts.cluster.launch(0, 3, "--", *scripts.write(TWICE), env=scripts.env).expect(0).out
    assert [out.count(f"[trainer-{rank}] {rank} of [0, 1, 2]\n") for rank in range(3)] == [2, 2, 2]


def test_torchrun_starts_a_script_although_it_holds_the_port(scripts):
    port = scripts.cluster.closed_port().split(":")[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, scripts.write(TWICE)[1]]
    out = scripts.cluster.start(*command, env=scripts.env).expect(0).out
    assert sorted(out.splitlines()) == ["0 of [0, 1]"] * 2 + ["1 of [0, 1]"] * 2


def test_ranks_meet_again_after_a_restart_that_only_one_of_torchruns_agents_counts(scripts):
    source = """
        import torch, gradwire.torch
        from pathlib import Path

        dist.init()
        torch.distributed.init_process_group("gradwire")
        attempt = len(list(Path().glob("failed")))
        torch.distributed.all_reduce(total := torch.ones(1))
        counts = dist.all_gather_object(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        if attempt == 0 and dist.get_rank() == 1:
            Path("failed").touch()
            os._exit(1)
        time.sleep(3600 if attempt == 0 else 0)
        print(total.item(), sorted(counts))
    """
    flags = [
        "--nnodes=2",
        "--max-restarts=1",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={scripts.cluster.closed_port()}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, scripts.write(source)[1]]
    for agent in [scripts.cluster.start(*command, env=scripts.env) for _ in range(2)]:
        assert agent.expect(0).out == "2.0 [0, 1]\n"


def test_the_benchmark_prints_one_line_of_json(cluster):
    flags = ["--size=1MB", "--workers=3", "--steps=5"]
    line = json.loads(cluster.start("gradwire", "bench", "all_reduce", *flags).expect(0).out)
    assert (line["size"], line["steps"], len(line["peak_rss_mib"])) == (1 << 20, 5, 3)
    assert 0 < line["p10_ms"] <= line["median_ms"] <= line["p90_ms"]
    cluster.start("gradwire", "bench", "all_reduce", "--size=big").expect(2, "such as 4096, 4KB")


def test_a_rank_with_another_token_is_refused_and_the_rest_go_on(scripts, tmp_path):
    for name in ("job", "other"):
        (tmp_path / name).write_text(name)
    source = """
        if os.environ["RANK"] == "1":
            os.environ["GRADWIRE_TOKEN_FILE"] = "other"
            try:
                dist.init()
            except Exception as error:
                print(error)
            os.environ["GRADWIRE_TOKEN_FILE"] = "job"
        dist.init()
        print(F.all_reduce_sum(np.ones(1)))
    """
    first, second = scripts.ranks(2, source, GRADWIRE_TOKEN_FILE="job")
    assert "the token is not this job's" in second.expect(0).out
    assert first.expect(0).out == "[2.]\n"


def test_ranks_do_not_listen_beyond_loopback_unasked(scripts):
    for rank in scripts.ranks(2, "dist.init()", GRADWIRE_LISTEN="0.0.0.0"):
        rank.expect(1, "not loopback", "GRADWIRE_TOKEN_FILE")


def test_an_address_that_a_stranger_put_into_pytorchs_store_gets_no_token(scripts, tmp_path):
    write_token(tmp_path / "job")
    source = """
        import socket, threading
        from gradwire import _group, _native

        def echo():
            with stranger.accept()[0] as caller, open("heard", "wb", 0) as heard:
                while data := caller.recv(1 << 16):
                    heard.write(data)
                    caller.sendall(data)

        stranger = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=echo, daemon=True).start()
        planted = "127.0.0.1:%d" % stranger.getsockname()[1]
        options = _native.Options.from_environment()
        options.rank, options.world_size, options.master_addr = 1, 2, "127.0.0.1"
        _group.World(options, 60, lambda own: [planted, own])
    """
    scripts.env["GRADWIRE_TOKEN_FILE"] = "job"
    scripts.run(source).expect(1, "cannot reach rank 0", "the token is not this job's")
    assert (tmp_path / "job").read_bytes().strip() not in (tmp_path / "heard").read_bytes()


def test_a_rank_says_whom_it_waits_for_at_the_rendezvous_in_a_store_and_in_a_call(scripts):
    in_store = """
        import datetime
        from gradwire._store import exchange_through_store

        class Store(dict):
            timeout = datetime.timedelta(hours=1)
            set = dict.__setitem__

            def get(self, key):
                return self[key].encode()

            def check(self, keys):
                return keys[0] in self

        exchange_through_store(Store(), 0, 2, "127.0.0.1:1")
    """
    source = f"""
        if "RANK" not in os.environ:
            exec({textwrap.dedent(in_store)!r})
        if os.environ["RANK"] == os.environ["ABSENT"]:
            sys.exit()
        dist.init()
        time.sleep(3600 if dist.get_rank() == 1 else 0)
        dist.all_reduce(np.ones(2))
    """
    master, member, _ = scripts.ranks(3, source, ABSENT="2")
    command = [*scripts.python, scripts.path]
    host, port = scripts.cluster.closed_port().split(":")
    env = {**scripts.env, "WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port, "ABSENT": ""}
    caller, _ = (scripts.cluster.start(*command, env={**env, "RANK": rank}) for rank in "01")
    for process, note in [
        (master, r"rank 0 is waiting for the other ranks: ranks? (1, )?2 did not join"),
        (member, r"rank 1 is waiting for the other ranks: rank (2 did not join|0 did not answer)"),
        (scripts.cluster.start(*command, env=scripts.env), r"rank 0 is waiting for rank 1 to join"),
        (caller, r"rank 0 is waiting for rank 1 in all_reduce\(sum\)"),
    ]:
        wait_until(lambda process=process, note=note: re.search(note, process.err), note)


def test_a_rank_takes_the_one_gpu_that_its_scheduler_shows_it(scripts):
    source = """
        import types

        for count in (1, 2, 4, 0):
            cuda = types.SimpleNamespace(device_count=lambda: count, set_device=print)
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
            dist.init(device="cuda")
            dist.shutdown()
    """
    scripts.env["LOCAL_RANK"] = "3"
    assert scripts.run(source).expect(1, "has 0 GPUs").out.split() == ["cuda:0", "cuda:1", "cuda:3"]
