"""`gradwire.Client` and its C++ counterpart, across real processes."""

import json
import re
import signal
import sys

import numpy as np
import pytest
import torch

import gradwire
from tests.processes.harness import ROOT

TRAIN = """
import gradwire
rank, size = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
data = np.load("data.npz")
optimizer = gradwire.{optimizer}
start = {{"w": data["w"] + rank, "unused": [1 + rank]}}
tables = {{"e": gradwire.Table(3, uniform=0)}}
with gradwire.Client(start, optimizer, tables=tables, clip_norm=0.5) as client:
    for step, (ids, y) in enumerate(zip(data["ids"], data["y"])):
        part = np.split(np.arange(len(y)), [10, 17])[rank] if size == 3 else np.arange(len(y))
        ids, y, w = ids[part], y[part], client.pull("w")
        x = client.pull("e", ids) + 1
        slope = 2 * (x @ w - y) / max(1, len(y))
        if len(y):
            client.push("w", np.ones_like(w))
            client.push("w", slope @ x)
            for half in np.array_split(np.arange(len(y)), 2):
                client.push("e", slope[half, None] * w, ids[half])
        optimizer.lr = 0.1 if step < 4 else 0.03 if step < 7 else 0
        client.wait(samples=len(y))
    ids, rows = client.export("e")
np.savez(f"out{{rank}}.npz", w=client.pull("w"), unused=client.pull("unused"), ids=ids, rows=rows)
"""


def launch(scripts, pservers, trainers, source):
    return scripts.cluster.launch(pservers, trainers, "--", *scripts.write(source), env=scripts.env)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
        ("AdamW", {"weight_decay": 0.1}),
        ("Adagrad", {"eps": 1e-3}),
    ],
)
def test_uneven_trainers_and_one_process_equal_pytorch(scripts, tmp_path, name, options):
    random = np.random.default_rng(0)
    keys = np.array([0, 7, 2**63, 2**64 - 1], np.uint64)
    picks = np.array([random.permutation(17) % 4 for _ in range(9)])
    start, targets = random.standard_normal(3), 5 * random.standard_normal((9, 17))
    np.savez(tmp_path / "data.npz", w=start, ids=keys[picks], y=targets)

    w, e = torch.tensor(start).requires_grad_(), torch.zeros(4, 3).double().requires_grad_()
    optimizer = getattr(torch.optim, name)([w, e], lr=0.1, **options)
    for step in range(7):
        optimizer.zero_grad()
        ((e[picks[step]] + 1) @ w - torch.tensor(targets[step])).square().mean().backward()
        torch.nn.utils.clip_grad_norm_([w, e], 0.5)
        optimizer.param_groups[0]["lr"] = 0.1 if step < 4 else 0.03
        optimizer.step()

    source = TRAIN.format(optimizer=f"{name}(0.1, **{options})")
    for ranks, job in [
        (1, lambda: scripts.run(source)),
        (3, lambda: launch(scripts, 2, 3, source)),
    ]:
        job().expect(0)
        for rank in range(ranks):
            out = np.load(tmp_path / f"out{rank}.npz")
            assert list(out["ids"]) == list(keys) and out["unused"] == 1
            np.testing.assert_allclose(out["w"], w.detach(), atol=1e-5)
            np.testing.assert_allclose(out["rows"], e.detach(), atol=1e-5)


@pytest.mark.parametrize("mode", ["'async'", "'ssp', staleness=2"])
def test_relaxed_trainers_of_uneven_length_give_exact_totals(scripts, mode):
    source = f"""
    import gradwire
    tables = {{"t": gradwire.Table(1, uniform=0)}}
    start = {{"steps": [0, 0]}}
    with gradwire.Client(start, gradwire.SGD(1), tables=tables, mode={mode}) as client:
        for step in range(300 if client.rank == 0 else 100):
            if "ssp" in {mode!r}:
                assert client.pull("steps")[1 - client.rank] >= min(100, step - 2)
            time.sleep(client.rank / 500)
            client.push("steps", -np.eye(2)[client.rank])
            client.push("t", [[-1], [-2]], [5, 5])
            client.wait()
        client.catch_up()
        print(client.step_count, client.pull("steps"), client.pull("t", 5))
    """
    assert "300 [300. 100.] [1200.]" in launch(scripts, 2, 2, source).expect(0).out


def test_a_forked_child_raises_and_the_parent_trains_on_and_finishes_at_exit(scripts):
    source = """
    import gradwire
    client = gradwire.Client({"w": [0]}, gradwire.SGD(1))
    if os.fork() == 0:
        try:
            client.wait()
        except gradwire.JobError as error:
            print(error)
        sys.exit()
    assert os.wait()[1] == 0
    client.push("w", [-2])
    client.wait()
    print("w is", client.pull("w"))
    """
    out = launch(scripts, 1, 2, source).expect(0).out
    assert out.count("cannot be used in a forked process") == out.count("w is [2.]") == 2
    assert "the job finished after 1 step" in out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise OSError('disk on fire')", "trainer 1: OSError: disk on fire"),
        ("client.push('w', [np.nan])", "trainer 1's gradient of w is NaN or infinite at step 2"),
        ("optimizer.lr = 2", "the trainers disagree at step 2"),
    ],
)
def test_one_trainers_fault_is_named_on_the_other(scripts, fault, message):
    source = f"""
    import gradwire
    optimizer = gradwire.SGD(1)
    client = gradwire.Client({{"w": [0]}}, optimizer)
    client.wait()
    if client.rank == 1:
        {fault}
    client.wait()
    """
    scripts.cluster.plan(pservers=1, trainers=2)
    scripts.cluster.pserver(0)
    first, _ = scripts.ranks(2, source, GRADWIRE_ENDPOINTS=scripts.cluster.endpoints[0])
    first.expect(1, "JobError", message)


ENDINGS = """
import argparse, multiprocessing, pickle, threading
from sys import exit as early_exit

def train(rank=0, ending="pass"):
    global client
    import gradwire
    client = gradwire.Client({{"w": [0]}}, gradwire.SGD(1))
    client.wait()
    exec(ending)

def in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments).start()

def in_child(method, ending):
    child = multiprocessing.get_context(method).Process(target=train, args=[0, ending])
    child.start()
    child.join()
    sys.exit(child.exitcode)

if __name__ == "__main__":
    {main}
"""
CAUGHT = "try: sys.exit(1)\nexcept SystemExit as error: assert error.code == 1"


def check_ending(scripts, main, status, cause, *, as_module=False):
    """`cause` is what the pserver says of a job that has failed, or None if it must finish."""
    scripts.cluster.plan(pservers=1, trainers=1)
    pserver, command = scripts.cluster.pserver(0), scripts.write(ENDINGS.format(main=main))
    if as_module:
        command[-1:] = ["-m", scripts.path.stem]
    # A fork server makes a socket in TMPDIR, and the test's own folder has too long a path for one.
    env = {**scripts.env, "GRADWIRE_ENDPOINTS": scripts.cluster.endpoints[0], "TMPDIR": "/tmp"}
    scripts.cluster.start(*command, env=env).expect(status)
    if cause is None:
        pserver.expect(0).await_output("finished after")
    else:
        pserver.expect(1, cause)


@pytest.mark.parametrize(
    ("main", "status", "cause"),
    [
        ("sys.exit(train())", 0, None),
        ("raise SystemExit(train() or 0)", 0, None),
        (f"train(0, {CAUGHT!r})", 0, None),
        ("train(); pickle.loads(pickle.dumps(sys.exit))()", 0, None),
        ("sys.exit(train() or 3)", 3, "SystemExit: 3"),
        ("train(); early_exit('no data')", 1, "SystemExit: no data"),
        ("train(); sys.exit('')", 1, "SystemExit"),
        ("train(); exit(4)", 4, "SystemExit: 4"),
        ("train(); raise SystemExit(2)", 2, "SystemExit: 2"),
        ("train(); argparse.ArgumentParser().error('no')", 2, "SystemExit: 2"),
        ("train(); raise KeyboardInterrupt", -signal.SIGINT, "KeyboardInterrupt"),
        ("in_thread(train, 0, 'sys.exit()')", 0, None),
        ("train(); in_thread(exec, '1 / 0')", 0, None),
        ("in_thread(train, 0, '1 / 0')", 1, "ZeroDivisionError"),
        ("in_thread(train, 0, 'sys.exit(5)')", 5, "SystemExit: 5"),
        ("train(); in_thread(lambda: (client.wait(), 1 / 0))", 1, "ZeroDivisionError"),
        *(
            (f"in_child({method!r}, {ending!r})", status, cause)
            for method in ("fork", "forkserver", "spawn")
            for ending, status, cause in [("pass", 0, None), ("1 / 0", 1, "SystemExit: 1")]
        ),
    ],
)
def test_the_job_fails_if_and_only_if_the_script_does(scripts, main, status, cause):
    check_ending(scripts, main, status, cause)


def test_os_exit_is_a_death_even_with_status_0(scripts):
    source = ENDINGS.format(main="train(0, 'os._exit(0) if client.rank else client.wait()')")
    job = scripts.cluster.launch(
        1, 2, "--timeout=3s", "--", *scripts.write(source), env=scripts.env
    )
    job.expect(1, "trainer 1")


@pytest.mark.parametrize(("status", "cause"), [(0, None), (3, "SystemExit: 3")])
def test_so_does_the_job_of_a_module(scripts, status, cause):
    check_ending(scripts, f"sys.exit(train() or {status})", status, cause, as_module=True)


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("pass", 0, None),
        ("sys.exit(0)", 0, None),
        ("1 / 0", 1, "SystemExit: 1"),
        # PyTorch takes this for the death of the parent, and exits with 0.
        ("os.getppid = int; raise KeyboardInterrupt", 0, "KeyboardInterrupt"),
    ],
)
def test_so_does_the_job_of_a_trainer_that_pytorch_starts(torch_scripts, ending, status, cause):
    start = f"start_processes(train, [{ending!r}], start_method='fork')"
    check_ending(torch_scripts, f"import torch; torch.multiprocessing.{start}", status, cause)


def test_trainers_with_less_data_sit_out(scripts):
    source = """
    import gradwire
    with gradwire.Client({"w": [0]}, gradwire.SGD(1)) as client:
        for _ in range(2):
            for _ in range([3, 0, 5][client.rank]):
                client.push("w", [-1 - client.rank])
                client.wait()
            if client.rank < 2:
                client.catch_up()
    print("ended", client.step_count, client.pull("w"))
    """
    # Steps 1 to 3 add 2, steps 4 to 10 add 3, and only then has trainer 0 a second turn.
    assert launch(scripts, 2, 3, source).expect(0).out.count("ended 13 [30.]") == 3


def test_ctrl_c_ends_a_wait(scripts):
    source = """
    import gradwire
    with gradwire.Client({"w": [0]}, gradwire.SGD(1)) as client:
        print("joined")
        time.sleep(1000 * client.rank)
        client.wait()
    """
    scripts.cluster.plan(pservers=1, trainers=2)
    pserver = scripts.cluster.pserver(0)
    first, _ = scripts.ranks(2, source, GRADWIRE_ENDPOINTS=scripts.cluster.endpoints[0])
    first.await_output("joined").popen.send_signal(signal.SIGINT)
    first.expect(-signal.SIGINT, "KeyboardInterrupt")
    pserver.expect(1, "trainer 0")


def test_a_signal_handler_can_use_the_job_during_a_wait(scripts):
    """Its call comes after the step, which the other trainer holds up until the handler runs."""
    source = """
    import gradwire, signal
    def handle(*_):
        open("handling", "w").close()
        print("rows", client.pull("t", [7]))
    tables = {"t": gradwire.Table(1, uniform=0)}
    with gradwire.Client({"w": [0]}, gradwire.SGD(1), tables=tables) as client:
        assert "GRPC_POLL_STRATEGY" not in os.popen("env").read()
        signal.signal(signal.SIGALRM, handle)
        client.push("t", [[-3]], [7])
        if client.rank == 0:
            signal.alarm(1)
        while client.rank == 1 and not os.path.exists("handling"):
            time.sleep(0.01)
        client.wait()
    """
    assert "rows [[3.]]" in launch(scripts, 1, 2, source).expect(0).out


def test_a_wrong_call_raises_and_changes_nothing(monkeypatch):
    optimizer = gradwire.SGD(1)
    tables = {"t": gradwire.Table(2, admit_after=2)}
    with gradwire.Client({"w": [1, 2]}, optimizer, tables=tables) as client:
        for error, text, call in [
            (ValueError, r"shape \(3,\), not \(2,\)", lambda: client.push("w", [1, 2, 3])),
            (TypeError, "real numbers", lambda: client.push("w", [1j, 2])),
            (KeyError, "needs ids", lambda: client.pull("t")),
            (KeyError, "no table", lambda: client.pull("w", [1])),
            (TypeError, "integers", lambda: client.pull("t", [1.5])),
            (ValueError, "64 bits", lambda: client.pull("t", [2**64])),
            (ValueError, "cannot weigh -1", lambda: client.wait(samples=-1)),
        ]:
            with pytest.raises(error, match=text):
                call()
        client.push("w", [1, 1])
        client.push("t", np.ones((3, 2)), [2**64 - 1, 3, -1])
        optimizer.momentum = 0.5
        with pytest.raises(ValueError, match="no room for its optimizer's state"):
            client.wait()
        optimizer.momentum = 0
        client.wait()
        assert list(client.pull("w")) == [0, 1] and list(client.export("t")[0]) == [2**64 - 1]
    with pytest.raises(gradwire.JobError, match="has finished"):
        client.wait()
    with pytest.raises(ValueError, match="lr must be finite"):
        gradwire.Client({}, gradwire.Adam(-1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"trainer 1 of 2 needs .*GRADWIRE_ENDPOINTS"):
        gradwire.Client({}, optimizer)


def test_the_examples_learn(scripts):
    command = [sys.executable, ROOT / "examples/matrix_factorization.py"]
    out = scripts.cluster.launch(2, 2, "--", *command, env=scripts.env).expect(0).out
    assert float(re.search(r"squared error (\S+)", out)[1]) < 0.01
    assert (
        scripts.cluster.launch(2, 2, "--", "fit_line").expect(0).out.count("y = 3.000 x -1.000")
        == 2
    )


COMPRESSED = """
import gradwire, gradwire.torch as gw, torch
start, gradient = np.float32([1 + 2**-12, 3]), np.float32([2**-10 + 2**-20, 0])
if {torch}:
    model = torch.nn.ParameterDict({{"w": torch.tensor(start)}})
    job = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)
    read = model["w"].tolist
else:
    job = gradwire.Client({{"w": start}}, gradwire.SGD(1))
    read = lambda: job.pull("w").tolist()
with job:
    assert read() == [1, 3]
    if {torch}:
        (model["w"] @ torch.tensor(gradient)).backward()
        job.step()
    else:
        job.push("w", gradient)
        job.wait()
    assert read() == [1, 3]
    if {torch}:
        model["w"].data[1] = 4
assert read() == [1 + 2**-12 - 2**-10, 4 if {torch} else 3]
"""


@pytest.mark.parametrize("use_torch", [False, True])
def test_a_script_is_compressed_and_traced_and_ends_with_exact_weights(
    scripts, tmp_path, use_torch
):
    command = scripts.write(COMPRESSED.format(torch=use_torch))
    flags = ["--compression=bf16", "--trace=t.json", "--", *command]
    scripts.cluster.launch(2, 2, *flags, env=scripts.env).expect(0, "a step took")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "communication"}) == 2
