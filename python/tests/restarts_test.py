"""PyTorch scripts that are killed, stopped and resumed."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import gradwire.torch as gw
from tests.processes.chaos import SEEDS, SUPERVISED, kill_at_random, last_step
from tests.processes.harness import ROOT, wait_until

SCRIPT = """
import random, torch, gradwire.torch as gw
from torch import nn
steps, name = int(sys.argv[1]), sys.argv[2]

class Loader:
    drawn = 0
    def __iter__(self):
        while True:
            self.drawn += 1
            shift = random.random() + np.random.rand() + self.drawn % 3
            yield torch.randn(5, 2, 3, 3) + shift, torch.randint(50, (5,))
    def state_dict(self): return {"drawn": self.drawn}
    def load_state_dict(self, state): self.drawn = state["drawn"]

for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(int(os.getenv("RANK", 0)))
layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten()
model = nn.ModuleDict({"net": nn.Sequential(*layers), "t": gw.Embedding("t", 12, expire_after=5)})
model.to(memory_format=torch.channels_last)
optimizer = gw.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 0.01), model)
schedule, loader = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), Loader()
optimizer.register_state(schedule=schedule, loader=loader)
for step, (x, ids) in zip(range(optimizer.step_count, steps), loader):
    optimizer.zero_grad()
    (model.net(x) - model.t(ids) - 1).square().mean().backward()
    optimizer.step()
    schedule.step()
    model.net[0].weight.data.clamp_(-0.3, 0.3)
    if optimizer.rank == 0:
        with open(f"{name}.jsonl", "a") as file:
            print(f'{{"step": {step + 1}}}', file=file)
    time.sleep(0.02 * (name == "m"))
if optimizer.rank == 0:
    state = model.state_dict()
    __import__("safetensors.torch").torch.save_file(
        {key: x.contiguous() for key, x in state.items()}, f"{name}.safetensors"
    )
"""
SAVING = ["--checkpoint_dir=saved", "--checkpoint_every=7"]


def launch(scripts, flags, steps, name):
    return scripts.cluster.launch(
        2, 2, *flags, "--", *scripts.write(SCRIPT), steps, name, env=scripts.env
    )


def assert_undisturbed(scripts, steps):
    launch(scripts, [], steps, "whole").expect(0)
    folder = scripts.cluster.folder
    assert (folder / "m.safetensors").read_bytes() == (folder / "whole.safetensors").read_bytes()


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_change_no_byte(scripts, torch_scripts, seed):
    job = launch(scripts, [*SUPERVISED, *SAVING, "--timeout=40s"], 60, "m")
    victims = ["trainer-0", "trainer-1", "pserver-0", "pserver-1"]
    kill_at_random(scripts.cluster, job, seed, 60, victims, kills=4)
    assert_undisturbed(torch_scripts, 60)


@pytest.mark.parametrize("victim", ["trainer-1", "pserver-0"])
def test_trainers_with_a_process_group_restart_together(scripts, tmp_path, victim):
    source = """
    import gradwire
    dist.init()
    with gradwire.Client({"w": [0]}, gradwire.SGD(1)) as client:
        for step in range(client.step_count, 20):
            if step == 10 and client.rank == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(int(open(f"run/{sys.argv[1]}.pid").read()), 9)
            client.push("w", [-1])
            client.wait()
    print(client.pull("w"))
    """
    flags = ["--max_restarts=1", "--run_dir=run", *SAVING, "--", *scripts.write(source), victim]
    job = scripts.cluster.launch(2, 2, *flags, env=scripts.env)
    assert "[trainer-0] [20.]" in job.expect(0, "restarting the job (1 of 1)").out


def test_with_replicas_a_script_does_not_restart(torch_scripts, tmp_path):
    job = launch(torch_scripts, [*SUPERVISED, "--replicas=2"], 150, "m")
    wait_until(lambda: last_step(tmp_path / "m.jsonl") > 3, "a step")
    for turn in range(2):
        assert torch_scripts.cluster.signal(tmp_path / f"run/pserver-{turn}.pid", signal.SIGKILL)
        wait_until(lambda t=turn: job.err.count("has caught up") >= 2 * t + 2, "a pserver")
    job.expect(0)
    assert len((tmp_path / "m.jsonl").read_text().splitlines()) == 150
    assert_undisturbed(torch_scripts, 150)


def test_sigterm_a_longer_run_and_export(scripts, torch_scripts, tmp_path):
    job = launch(scripts, SAVING, 10**6, "m")
    wait_until(lambda: last_step(tmp_path / "m.jsonl") > 3, "a step")
    job.popen.terminate()
    job.expect(128 + signal.SIGTERM)
    stopped = len((tmp_path / "m.jsonl").read_text().splitlines())
    for more in (3, 12):
        launch(torch_scripts, SAVING, stopped + more, "m").expect(0)
    assert len((tmp_path / "m.jsonl").read_text().splitlines()) == stopped + 12
    assert_undisturbed(torch_scripts, stopped + 12)

    scripts.cluster.start(
        "gradwire", "export", "--checkpoint_dir=saved", "--save=e.safetensors"
    ).expect(0)
    exported, whole = (load_file(tmp_path / f"{name}.safetensors") for name in ("e", "whole"))
    ids = exported["t.ids"].view(torch.int64)
    exported["t.ids"], exported["t.rows"] = ids.sort().values, exported["t.rows"][ids.argsort()]
    torch.testing.assert_close(exported, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("number", "by_keyword"),
    [
        (signal.SIGTERM, False),
        (signal.SIGTERM, True),
        (signal.SIGINT, False),
        (signal.SIGHUP, False),
    ],
)
def test_a_signal_to_the_loaders_workers_too_brings_the_checkpoint(
    scripts, tmp_path, number, by_keyword
):
    source = """
    import multiprocessing, signal, torch, gradwire.torch as gw
    # A shell leaves it ignored in what it starts in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = gw.DistributedOptimizer(optimizer, model, checkpoint_dir=os.getenv("KEYWORD"))
    loader = torch.utils.data.DataLoader(np.ones(9999), 4, num_workers=2, collate_fn=list)
    for step, x in enumerate(loader):
        model(torch.tensor(x).float()).sum().backward()
        optimizer.step()
        if step == 4:
            for worker in multiprocessing.active_children():
                os.system(f"kill -{sys.argv[1]} {worker.pid}")
            time.sleep(0.3)
            os.kill(os.getpid(), int(sys.argv[1]))
    """
    env = {**scripts.env, "KEYWORD" if by_keyword else "GRADWIRE_CHECKPOINT_DIR": "saved"}
    script = scripts.cluster.start(*scripts.write(source), int(number), env=env)
    script.expect(-number if number == signal.SIGINT else 1, "with a checkpoint of step 6")
    assert len(list(tmp_path.glob("saved/step-000000006-*/manifest"))) == 1


def test_a_stop_at_an_epochs_end_and_a_longer_run_keep_the_schedule(torch_scripts, tmp_path):
    source = """
    import torch, gradwire.torch as gw
    model = torch.nn.Linear(1, 1)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
    def train(epochs, loader=gw.DataLoader(torch.ones(4, 1), 2)):
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
        for epoch in loader.epochs(epochs):
            for i, x in enumerate(loader):
                if (epoch, i, epochs) == (0, 1, 9):
                    os.kill(os.getpid(), 15)
                model(x).mean().backward()
                optimizer.step()
            optimizer.join()
            schedule.step()
    train(int(sys.argv[1]))
    optimizer.close()
    open(f"out/{sys.argv[1]}", "w").write(str(optimizer.param_groups[0]["lr"]))
    """
    (tmp_path / "out").mkdir()
    (tmp_path / "out/settings").touch()
    for epochs, status in [(9, 1), (2, 0), (4, 0)]:
        command = [*torch_scripts.write(source), epochs, "out"]
        torch_scripts.cluster.launch(1, 2, *SAVING, "--", *command, env=torch_scripts.env).expect(
            status
        )
    assert [(tmp_path / f"out/{epochs}").read_text() for epochs in (2, 4)] == ["0.25", "0.0625"]


RELEASED = """
import torch, gradwire.torch as gw
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
optimizer, rank, size = torch.optim.AdamW(model.parameters(), 0.1), 0, 1
if "RANK" in os.environ:
    optimizer = gw.DistributedOptimizer(optimizer, model)
    rank, size = optimizer.rank, optimizer.world_size
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: np.cos(s / 9) if s else 1)
getattr(optimizer, "register_state", dict)(schedule=schedule)
for step in range(getattr(optimizer, "step_count", 0), int(sys.argv[1])):
    x = torch.randn(6, 2).chunk(size)[rank]
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    if step > 5:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    schedule.step()
torch.save(model.state_dict(), f"{size}-{rank}.pt")
"""


def test_a_scripts_checkpoint_of_the_first_release_resumes(torch_scripts, tmp_path):
    """Release 0.1.0 made the first four steps, on two trainers."""
    shutil.copytree(ROOT / "python/tests/fixtures/script-format-1", tmp_path / "saved")
    command, env = [*torch_scripts.write(RELEASED), 8], torch_scripts.env
    job = torch_scripts.cluster.launch(2, 2, *SAVING, "--", *command, env=env).expect(0)
    assert "from step 4" in job.out
    torch_scripts.cluster.start(*command, env=env).expect(0)
    torch.testing.assert_close(torch.load(tmp_path / "2-0.pt"), torch.load(tmp_path / "1-0.pt"))


def test_one_process_resumes_too(torch_scripts, tmp_path):
    command, env = (
        torch_scripts.write(SCRIPT),
        {**torch_scripts.env, "GRADWIRE_CHECKPOINT_DIR": "saved"},
    )
    for steps in (4, 9):
        torch_scripts.cluster.start(*command, steps, "m", env=env).expect(0)
    torch_scripts.cluster.start(*command, 9, "whole", env=torch_scripts.env).expect(0)
    assert len((tmp_path / "m.jsonl").read_text().splitlines()) == 9
    assert (tmp_path / "m.safetensors").read_bytes() == (
        tmp_path / "whole.safetensors"
    ).read_bytes()


def test_a_resume_that_would_drop_registered_state_is_refused(torch_scripts, tmp_path):
    env = {**torch_scripts.env, "GRADWIRE_CHECKPOINT_DIR": "saved"}
    torch_scripts.cluster.start(*torch_scripts.write(SCRIPT), 4, "m", env=env).expect(0)
    forgetful = torch_scripts.write(SCRIPT.replace(", loader=loader", ""))
    # With no step to make, it only reads the checkpoint.
    torch_scripts.cluster.start(*forgetful, 4, "m", env=env).expect(0)
    torch_scripts.cluster.start(*forgetful, 9, "m", env=env).expect(1, "state of ['loader']")
    assert [path.name[:14] for path in tmp_path.glob("saved/step-*")] == ["step-000000004"]


def test_a_relaxed_script_counts_each_step_once(scripts, tmp_path):
    source = """
    import gradwire
    with gradwire.Client({"w": [0, 0]}, gradwire.SGD(1), mode="async") as client:
        for step in range(client.step_count, 40):
            if step == 25 and client.rank == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
            client.push("w", -np.eye(2)[client.rank])
            client.wait()
    print(client.pull("w"))
    """
    job = scripts.cluster.launch(
        2, 2, *SUPERVISED, *SAVING, "--", *scripts.write(source), env=scripts.env
    )
    assert "[trainer-0] [40. 40.]" in job.expect(0, "exiting to be restarted").out


def test_rates_statistics_and_loaders_resume_as_they_were(torch_scripts):
    source = """
    import itertools, torch, gradwire.torch as gw
    class Counter:
        def __iter__(self): return self
        def __next__(self): return next(self.numbers)
        def state_dict(self): return next(__import__("copy").copy(self.numbers))
        def load_state_dict(self, first): self.numbers = itertools.count(first)
    model, loader = torch.nn.BatchNorm1d(1, momentum=1), Counter()
    loader.load_state_dict(1)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
    optimizer.register_state(loader=loader)
    rate = optimizer.param_groups[0]["lr"]
    print(optimizer.step_count, rate, model.running_mean.item(), loader.state_dict())
    for number in loader:
        if number == int(sys.argv[1]):
            break
        model(torch.full([2, 1], float(number))).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] += 1
        if number == 5:
            while not any(__import__("pathlib").Path("saved").glob("step-*04-*/manifest")):
                time.sleep(0.01)
            os._exit(0)
    """
    env = {
        **torch_scripts.env,
        "GRADWIRE_CHECKPOINT_DIR": "saved",
        "GRADWIRE_CHECKPOINT_EVERY": "2",
    }
    runs = [
        torch_scripts.cluster.start(*torch_scripts.write(source), end, env=env).expect(0)
        for end in (4, 9, 5)
    ]
    assert [run.out for run in runs] == ["0 1 0.0 1\n", "3 4 3.0 4\n", "4 5 4.0 5\n"]


def test_relaxed_scripts_may_differ_in_length(scripts):
    source = """
    import gradwire
    with gradwire.Client({"w": [0]}, gradwire.SGD(1), mode="async") as client:
        for _ in range(client.step_count, [10, 25][client.rank]):
            client.push("w", [-1])
            client.wait()
    print(client.pull("w"))
    """
    for _ in range(2):
        job = scripts.cluster.launch(2, 2, *SAVING, "--", *scripts.write(source), env=scripts.env)
        assert "[trainer-0] [35.]" in job.expect(0).out


def test_what_cannot_be_kept_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADWIRE_CHECKPOINT_DIR", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    model = torch.nn.Linear(1, 1)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    with optimizer, pytest.raises(TypeError, match="loader is a DataLoader, which has no state"):
        optimizer.register_state(loader=torch.utils.data.DataLoader([1]))
    with pytest.raises(RuntimeError, match="another optimizer of this program"):
        gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)


HUGE = """
import torch, gradwire.torch as gw
model = torch.nn.ParameterList([torch.empty(2**29 + 5)])
weights = model[0].detach()
def runs(tensor):
    for i, run in enumerate(tensor.split(2**22)):
        yield run, torch.arange(len(run)).float() + i
for run, values in runs(weights):
    run.copy_(values)
with gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model) as optimizer:
    if optimizer.step_count == 0:
        model[0].grad = weights * -1
        optimizer.step()
    assert all(torch.equal(run, 2 * values) for run, values in runs(weights))
"""


@pytest.mark.skipif("GRADWIRE_HUGE_TESTS" not in os.environ, reason="it needs 11 GB; see docs")
def test_a_tensor_above_2_gib_is_exact(scripts):
    for pservers in (2, 1):
        scripts.cluster.launch(
            pservers, 1, *SAVING, "--", *scripts.write(HUGE), env=scripts.env
        ).expect(0)
