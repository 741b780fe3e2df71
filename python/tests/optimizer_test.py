"""What `gw.DistributedOptimizer` refuses, and what it does that plain PyTorch has no match for."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import gradwire.torch as gw

HEADER = """
    import torch, gradwire.torch as gw
    from torch import nn
    rank = int(os.getenv("RANK", 0))
"""


def launch(scripts, source, *flags, pservers=2, **options):
    command = scripts.write(HEADER + source)
    return scripts.cluster.launch(pservers, 2, *flags, "--", *command, env=scripts.env, **options)


class Custom(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        (torch.optim.RMSprop, {}, "RMSprop"),
        (Custom, {}, "Custom"),
        (torch.optim.Adam, {"amsgrad": True}, "amsgrad"),
        (torch.optim.AdamW, {"maximize": True}, "maximize"),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1}, "dampening"),
        (torch.optim.Adagrad, {"lr_decay": 0.1}, "lr_decay"),
        (torch.optim.Adagrad, {"initial_accumulator_value": 1}, "initial_accumulator_value"),
    ],
)
def test_what_the_pservers_lack_runs_on_the_trainers(kind, options, name):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=f"do not implement .*{name}"):
        gw.DistributedOptimizer(kind(model.parameters(), **options), model, update="pservers")
    with gw.DistributedOptimizer(kind(model.parameters(), **options), model) as optimizer:
        assert optimizer.update == "trainers"


def test_tensors_that_cannot_be_trained_are_named():
    shared = nn.Linear(2, 2)
    shared.bias.data = shared.weight.data[1]
    for model, text in [
        (nn.LazyLinear(2), "weight has no shape yet"),
        (nn.Linear(2, 2, device="meta"), "weight must be a plain dense tensor"),
        (shared, "weight and bias share memory"),
    ]:
        with pytest.raises(ValueError, match=text):
            gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)


def test_wrong_calls_change_nothing():
    model = nn.Linear(2, 1)
    inner = torch.optim.Adam(model.parameters(), 0.5)
    start = copy.deepcopy(model.state_dict())
    with gw.DistributedOptimizer(inner, model) as optimizer:
        assert isinstance(optimizer, torch.optim.Optimizer)
        model(torch.ones(2)).backward()
        sgd = torch.optim.SGD(model.parameters()).state_dict()
        small = {**inner.state_dict(), "state": {0: {"exp_avg": torch.ones(9)}}}
        for error, text, call in [
            (RuntimeError, "has been wrapped", inner.step),
            (ValueError, "samples must be", lambda: optimizer.step(samples=-1)),
            (ValueError, "max_norm must be", lambda: optimizer.clip_grad_norm_(0)),
            (ValueError, "not Adam's", lambda: optimizer.load_state_dict(sgd)),
            (ValueError, "weight has no exp_avg", lambda: optimizer.load_state_dict(small)),
            (TypeError, "state_dict", lambda: copy.deepcopy(optimizer)),
        ]:
            with pytest.raises(error, match=text):
                call()
        optimizer.param_groups[0]["amsgrad"] = True
        with pytest.raises(ValueError, match="amsgrad"):
            optimizer.step()
        optimizer.param_groups[0]["amsgrad"] = False
        assert optimizer.step(lambda: 3) == optimizer.loss == 3
        assert optimizer.step_count == 1 and optimizer.state is inner.state
        assert inner.state_dict()["state"][0]["step"] == 1
    torch.testing.assert_close(model.weight, start["weight"] - 0.5)


def test_a_graph_from_before_the_step_is_refused_as_in_pytorch():
    model = nn.Linear(2, 1)
    with gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model) as optimizer:
        loss = model.weight.square().sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_state_dict_keeps_the_float32_copies_of_16_bit_weights():
    """No update is large enough for bfloat16, and neither are ten of them."""
    saved = None
    for _ in range(10):
        model = nn.Linear(1, 1, bias=False).bfloat16()
        nn.init.ones_(model.weight)
        with gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-4), model) as optimizer:
            for target, state in zip((optimizer, model), saved or [], strict=False):
                target.load_state_dict(state)
            for _ in range(10):
                model.weight.grad = torch.ones_like(model.weight)
                optimizer.step()
            saved = copy.deepcopy([optimizer.state_dict(), model.state_dict()])
    assert model.weight == torch.tensor(0.99).bfloat16() != 1


def test_saving_with_torch_distributed_checkpoint_makes_no_step():
    model = nn.Linear(1, 1)
    with gw.DistributedOptimizer(torch.optim.Adam(model.parameters()), model) as optimizer:
        model(torch.ones(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert get_optimizer_state_dict(model, optimizer)["state"]["weight"]["step"] == 1
        assert optimizer.step_count == 1


def test_autocast_and_bfloat16_weights(torch_scripts):
    source = """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 1))
    plain = __import__("copy").deepcopy(model)
    model.small = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    reference = torch.optim.SGD(plain.parameters(), 0.01)
    for _ in range(20):
        x = torch.randn(8, 3, 2, 2)
        for each, net, part in [(optimizer, model, x.chunk(2)[rank]), (reference, plain, x)]:
            each.zero_grad()
            with torch.autocast("cpu"):
                loss = (net(part) - 1).float().square().mean()
            (loss + model.small.sum() / 16).backward()
            each.step()
    torch.testing.assert_close(model[3].weight, plain[3].weight, atol=2e-3, rtol=0)
    # No single update is large enough for bfloat16, so they must have added up in float32.
    assert torch.equal(model.small, torch.full([3], 1 - 20 * 0.01 / 16).bfloat16())
    """
    launch(torch_scripts, source).expect(0)


@pytest.mark.parametrize("view", ["grad", "grad.data"])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_late_edit_counts_whether_its_gradient_has_left_or_not(torch_scripts, layer, view):
    source = f"""
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False))
        optimizer = wrap(torch.optim.SGD(model.parameters(), 0.5), model)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.ones(1, 2)).backward()
            if step == 2:
                model[{layer}].weight.{view}.mul_(-3)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(gw.DistributedOptimizer), train(lambda plain, _: plain))
    """
    # One trainer merges nothing, so only checksums show its edits.
    command = torch_scripts.write(HEADER + source)
    torch_scripts.cluster.launch(2, 1, "--", *command, env=torch_scripts.env).expect(0)


def test_a_trainer_that_ends_early_leaves_the_rest_to_a_slow_one(torch_scripts):
    source = """
    import torch._dynamo
    dist.init()
    os.environ["GRADWIRE_TIMEOUT"] = "2s"
    model = nn.BatchNorm1d(1, momentum=1)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
    for step in range([3, 1][rank]):
        optimizer.zero_grad()
        model(torch.randn(4, 1)).mean().backward()
        optimizer.step()
        time.sleep(3 * (step == 1))
    optimizer.close()
    print(f"bias {model.bias.item():.3f} after {optimizer.step_count}")
    """
    assert launch(torch_scripts, source, pservers=1).expect(0).out.count("bias -3.000 after 3") == 2


@pytest.mark.parametrize(
    ("before", "fault", "message"),
    [
        ("", "model[1].bias.grad[0] = np.inf", "merged gradient of 1.bias is NaN or infinite"),
        ("model[1].bias.register_hook(lambda x: x / 0)", "", "trainer 1's gradient of 1.bias is"),
        ("", "raise OSError('disk on fire')", "disk on fire"),
        ("", "model(torch.randn(3, 2))", "model.eval()"),
        ("model[0] = nn.Linear(2, 2, bias=False)", "", 'name: "0.bias"'),
    ],
)
def test_a_fault_is_named(torch_scripts, before, fault, message):
    source = f"""
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    if rank == 1:
        {before or "pass"}
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    loss = model(torch.randn(3, 2)).sum()
    if {"model(" not in fault} or rank == 0:
        loss.backward()
    if rank == 1:
        {fault or "pass"}
    optimizer.step()
    """
    job = launch(torch_scripts, source).expect(1)
    assert message in job.err.replace("\\", "")


def test_compare_fails_a_script_that_differs_and_needs_no_losses(torch_scripts, tmp_path):
    source = """
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    while True:
        model(torch.tensor([1.0 + rank])).backward()
        optimizer.step()
    """
    out = launch(torch_scripts, source, "--report=report.html", command="compare").expect(1).out
    assert "only the weights are compared" in out and "FAIL" in out
    assert "Final weights" in (tmp_path / "report.html").read_text()


def test_uneven_parts_without_samples_are_refused_with_batch_normalization(torch_scripts):
    source = """
    import torch, gradwire.torch as gw
    model = torch.nn.BatchNorm1d(3)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    model(torch.randn(2 + 4 * optimizer.rank, 3)).square().mean().backward()
    optimizer.step()
    """
    command = torch_scripts.write(source)
    job = torch_scripts.cluster.launch(1, 2, "--", *command, env=torch_scripts.env)
    job.expect(1, "step(samples=len(x))")


def test_a_load_in_async_does_not_wait_for_trainer_0_to_step(torch_scripts):
    source = """
    import pathlib, time, torch, gradwire.torch as gw
    model = torch.nn.Linear(1, 1, bias=False)
    o = gw.DistributedOptimizer(torch.optim.Adam(model.parameters()), model, mode="async")
    state = {"step": 100, "exp_avg": torch.ones(1, 1), "exp_avg_sq": torch.ones(1, 1)}
    o.load_state_dict({**o.state_dict(), "state": {0: state}})
    loaded, stepped = pathlib.Path("loaded"), pathlib.Path("stepped")
    if o.rank == 0:
        loaded.touch()
    while not (loaded if o.rank else stepped).exists():
        time.sleep(0.01)
    model(torch.ones(1, 1)).sum().backward()
    o.step()
    assert o.state[model.weight]["step"] == 102 - o.rank
    stepped.touch()
    """
    command = torch_scripts.write(source)
    torch_scripts.cluster.launch(1, 2, "--", *command, env=torch_scripts.env).expect(0)
