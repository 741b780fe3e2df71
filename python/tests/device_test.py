"""`gw.DistributedOptimizer` with real pservers, and a model on the emulated device."""

import sys

import pytest
import torch
import training_cases
from device_cases import CASES, Plain, Wrapped, points
from emulated_device import DEVICE, MODULE, STATE, Stream
from torch import nn

from gradwire import _connection
from gradwire._connection import Connection
from gradwire.torch import _buckets
from gradwire.torch._device import pinned
from gradwire.torch._mirror import Mirror
from gradwire.torch._staging import Staging
from tests.processes.harness import ROOT

# A step must wait for the device fewer times than this.
BUDGET = 10
# With global statistics, SE-ResNeXt-50 has one more wait for each layer's all-reduce in each pass.
ALL_REDUCES = 2 * 53

# As in the harness's processes. More threads only slow such small models down.
torch.set_num_threads(1)


def start_pservers(cluster, trainers, *flags):
    cluster.plan(2, trainers)
    for index in range(2):
        cluster.pserver(index, *flags)
    return ",".join(cluster.endpoints)


@pytest.fixture
def pservers(cluster, monkeypatch):
    """Makes this process the only trainer of a job."""
    monkeypatch.setenv("GRADWIRE_ENDPOINTS", start_pservers(cluster, 1))


@pytest.fixture
def small_buckets(monkeypatch):
    """A bucket has room for three small tensors."""
    monkeypatch.setattr(_buckets, "_BUCKET_WORDS", 3 * _buckets._ROW_WORDS)


@pytest.fixture
def pushed(monkeypatch):
    """The numbers of the tensors that have been sent."""
    numbers, push = [], Connection.push
    monkeypatch.setattr(Connection, "push", lambda *args: (numbers.append(args[1]), push(*args)))
    return numbers


@pytest.fixture(scope="module")
def plain_se_resnext():
    return CASES["se_resnext"](Plain())


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def make_first_step(optimizer, model, pushed):
    """It shows how many backward passes a step has, so nothing leaves during those."""
    model(torch.ones(1, 2, device=DEVICE)).sum().backward()
    assert not pushed
    optimizer.step()
    optimizer.zero_grad()
    pushed.clear()


def test_the_emulator_counts_every_kind_of_wait():
    x, pageable, locked = torch.ones(1, device=DEVICE), torch.ones(1), pinned([1], torch.float32)
    for expected, call in [
        *((1, kind) for kind in (int, float, bool, torch.Tensor.item, torch.Tensor.tolist)),
        (1, torch.Tensor.cpu),
        (1, lambda x: x.new_tensor([1])),
        (1, locked.copy_),
        (1, lambda x: pageable.copy_(x, non_blocking=True)),
        (1, lambda x: x.copy_(pageable, non_blocking=True)),
        (1, lambda _: MODULE.current_stream().record_event().synchronize()),
        (0, lambda x: locked.copy_(x + 1, non_blocking=True)),
    ]:
        before = STATE.waits
        call(x)
        assert STATE.waits - before == expected


def test_the_emulator_punishes_a_missing_wait():
    x, host, side = torch.ones(1, device=DEVICE), pinned([1], torch.float32), Stream()
    with MODULE.stream(side):
        host.copy_(x, non_blocking=True)
    side.record_event().synchronize()
    assert host.isnan()
    copy = host.fill_(2).to(DEVICE, non_blocking=True)
    host.fill_(3)
    assert copy.item() == 3


def test_a_write_does_not_wait_and_its_mirror_is_free_after_finish():
    x = torch.ones(1, device=DEVICE)
    staging = Staging([mirror := Mirror("x", lambda: x, group=0)])
    mirror.host.fill_(2)
    before = STATE.waits
    staging.write([mirror])
    assert STATE.waits == before
    staging.finish()
    mirror.host.fill_(3)
    assert x.item() == 2


@pytest.mark.parametrize(
    ("name", "keeps_up"),
    [(name, False) for name in CASES if name not in ("se_resnext", "uneven_data")]
    + [(name, True) for name in ("accumulation", "edited_gradients", "overflow")],
)
def test_the_bits_are_those_of_the_cpu(request, cluster, monkeypatch, name, keeps_up):
    """First with one bucket and no pservers, and then with several of each."""
    monkeypatch.setattr(STATE, "keeps_up", keeps_up)
    on_cpu = Wrapped(torch.device("cpu")).run(name)
    torch.testing.assert_close(on_cpu, CASES[name](Plain()), atol=1e-4, rtol=0)
    assert_same_bits(Wrapped().run(name), on_cpu)
    request.getfixturevalue("small_buckets")
    monkeypatch.setenv("GRADWIRE_ENDPOINTS", start_pservers(cluster, 1))
    assert_same_bits(Wrapped().run(name), on_cpu)


@pytest.mark.parametrize("keeps_up", [False, True])
def test_gradients_leave_during_backward_as_they_arrive(
    pservers, small_buckets, pushed, monkeypatch, keeps_up
):
    monkeypatch.setattr(STATE, "keeps_up", keeps_up)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))).to(DEVICE)
    with Wrapped().wrap(torch.optim.SGD(model.parameters()), model) as optimizer:
        make_first_step(optimizer, model, pushed)
        loss, before = model(torch.ones(1, 2, device=DEVICE)).sum(), STATE.waits
        loss.backward()
        assert STATE.waits == before
        assert len(pushed) == (3 if keeps_up else 0)
        optimizer.step(loss=loss)
        assert sorted(pushed) == list(range(6))
        assert optimizer.loss == loss.item()


def test_a_bucket_that_is_not_full_is_read_at_the_end_of_backward(pservers, pushed):
    model = nn.Linear(2, 2).to(DEVICE)
    with Wrapped().wrap(torch.optim.SGD(model.parameters()), model) as optimizer:
        make_first_step(optimizer, model, pushed)
        model(torch.ones(1, 2, device=DEVICE)).sum().backward()
        model.bias.grad.data.mul_(2)
        optimizer.step()
    # The edit has been noticed, so the bias has left twice.
    assert sorted(pushed) == [0, 1, 1]


def test_a_job_resumes_from_a_checkpoint(cluster, monkeypatch):
    def train(run, steps):
        model = run.build(lambda: nn.Sequential(nn.BatchNorm1d(5), training_cases.mlp()))
        batches = points(4)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model)
        run.fit(optimizer, model, batches[getattr(optimizer, "step_count", 0) : steps])
        return model.state_dict()

    folder = cluster.folder / "checkpoints"
    monkeypatch.setenv("GRADWIRE_CHECKPOINT_DIR", str(folder))
    for steps in (2, 4):
        # A process may otherwise use a folder only once.
        monkeypatch.setattr(_connection, "_folders", set())
        endpoints = start_pservers(cluster, 1, f"--checkpoint_dir={folder}")
        monkeypatch.setenv("GRADWIRE_ENDPOINTS", endpoints)
        state = train(run := Wrapped(), steps)
        run.optimizer.close()
    assert run.optimizer.step_count == 4
    torch.testing.assert_close({k: x.cpu() for k, x in state.items()}, train(Plain(), 4))


@pytest.mark.parametrize("scaled", [False, True])
def test_many_buckets_and_edits_keep_to_the_budget(pservers, small_buckets, scaled):
    run = Wrapped()
    model = run.build(lambda: nn.Sequential(*(nn.Linear(5, 5) for _ in range(30)), nn.Linear(5, 2)))
    with run.wrap(torch.optim.SGD(model.parameters()), model) as optimizer:
        scaler = torch.amp.GradScaler(DEVICE.type, enabled=scaled)
        for _ in range(3):
            for parameter in model.parameters():
                parameter.data.mul_(0.9)
            run.fit(optimizer, model, points(1), scaler)
    assert max(run.waits) < BUDGET


def test_se_resnext_keeps_to_the_budget(pservers, plain_se_resnext):
    run = Wrapped()
    torch.testing.assert_close(run.run("se_resnext"), plain_se_resnext)
    assert max(run.waits) < BUDGET


def test_two_trainers_add_one_wait_for_each_all_reduce(cluster, monkeypatch, plain_se_resnext):
    """This process is trainer 0. The jobs share one trainer 1, since PyTorch is slow to start."""
    small = ["unusual_tensors", "uneven_data"]
    jobs = {name: start_pservers(cluster, 2) for name in [*small, "se_resnext"]}
    command = [sys.executable, ROOT / "python/tests/device_cases.py", *map("=".join, jobs.items())]
    env = {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT}", "WORLD_SIZE": "2", "RANK": "1"}
    other = cluster.start(*command, env=env)
    expected = {name: CASES[name](Plain()) for name in small} | {"se_resnext": plain_se_resnext}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(Wrapped, "size", 2)
    results = {}
    for name, endpoints in jobs.items():
        monkeypatch.setenv("GRADWIRE_ENDPOINTS", endpoints)
        results[name] = (run := Wrapped()).run(name)
    other.expect(0)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)
    assert_same_bits(torch.load(cluster.folder / "results.pt"), results)
    assert ALL_REDUCES < max(run.waits) < ALL_REDUCES + BUDGET
