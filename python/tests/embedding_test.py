"""`gw.Embedding` and `gw.EmbeddingBag`."""

import copy

import pytest
import torch
from torch import nn

import gradwire
import gradwire.torch as gw


def wrap(model, kind=torch.optim.SGD, **options):
    return gw.DistributedOptimizer(kind(model.parameters(), **options), model)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_equal_pytorchs_with_accumulation_and_clip_grad_norm(mode):
    plain = nn.ModuleList([nn.EmbeddingBag(5, 3, mode=mode), nn.Linear(3, 1)])
    ours = nn.ModuleList([gw.EmbeddingBag("t", 3, mode=mode), copy.deepcopy(plain[1])])
    ours[0].load(torch.arange(5), plain[0].weight)
    optimizers = (
        torch.optim.Adam(plain.parameters(), 0.1, eps=0.1),
        wrap(ours, torch.optim.Adam, lr=0.1, eps=0.1),
    )
    for step in range(5):
        # Every row is used, since only those would move.
        ids, offsets = torch.randperm(12) % 5, torch.tensor([0, 4, 4, 9])
        weights = torch.rand(12) if mode == "sum" else None
        for model, optimizer in zip((plain, ours), optimizers, strict=True):
            model[0](ids.view(3, 4)).sum().backward()
            model.zero_grad(set_to_none=step % 2 == 0)
            model[1](model[0](ids, offsets, weights)).square().sum().backward()
            (model[0](ids.view(2, 6)) * model[0](ids.view(2, 6).flip(0))).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.7)
            optimizer.step()
    torch.testing.assert_close(ours[0].export(), (torch.arange(5), plain[0].weight))
    torch.testing.assert_close(ours[1].weight, plain[1].weight)


def test_any_id_limits_and_evaluation():
    table = gw.Embedding(
        "t", 2, uniform=0, optimizer=gradwire.SGD(1), admit_after=2, expire_after=2
    )
    with wrap(table, lr=99) as optimizer:
        table(torch.tensor([2**64 - 1, 2**63, 2**63, 5], dtype=torch.uint64)).sum().backward()
        optimizer.step()
        assert table.export()[0].tolist() == [-(2**63)]
        for _ in range(2):
            table(torch.tensor([-1])).sum().backward()
            optimizer.step()
        assert [x.tolist() for x in table.export()] == [[-1], [[-2, -2]]]
    fresh = gw.Embedding("t", 2)
    with wrap(fresh):
        assert fresh(torch.tensor(3)).all() and not fresh.eval()(torch.tensor(3)).any()
        assert fresh(torch.zeros(0, 4, dtype=torch.int32)).shape == (0, 4, 2)


RESUME = """
import torch, gradwire.torch as gw
table = gw.Embedding("t", 3, admit_after=3, expire_after=4, max_rows=256)
first, last, order = map(int, sys.argv[1:])
saved = torch.load("5.pt") if first else None
if order == 1:
    table.load_state_dict(saved[0])
optimizer = gw.DistributedOptimizer(torch.optim.Adam(table.parameters(), 0.1), table)
if first:
    optimizer.load_state_dict(saved[1])
if order == 2:
    table.load_state_dict(saved[0])
for step in range(first, last):
    torch.manual_seed(2 * step + optimizer.rank)
    optimizer.zero_grad()
    (table(torch.randint(900, (300,))) - 1).square().sum().backward()
    optimizer.step()
    if step + 1 == last and optimizer.rank == 0:
        torch.save([table.state_dict(), optimizer.state_dict()["tables"]], f"{order}.out")
    if step == 4 and optimizer.rank == 0:
        torch.save([table.state_dict(), optimizer.state_dict()], "5.pt")
"""


def test_state_dicts_resume_bit_for_bit_on_other_pservers(torch_scripts, tmp_path):
    command = torch_scripts.write(RESUME)
    for pservers, first, order in [(2, 0, 0), (3, 5, 1), (1, 5, 2)]:
        torch_scripts.cluster.launch(
            pservers, 2, "--", *command, first, 10, order, env=torch_scripts.env
        ).expect(0)
    whole, *resumed = (torch.load(tmp_path / f"{order}.out") for order in range(3))
    assert len(whole[0]["ids"]) > 50 and len(whole[1]["t"]["candidates"]) > 50
    for each in resumed:
        torch.testing.assert_close(each, whole, atol=0, rtol=0)


def test_only_a_backward_pass_that_reaches_the_handle_counts():
    table = gw.Embedding("t", 1, uniform=0)
    with wrap(table, lr=1) as optimizer:
        loss = table(torch.tensor([4])).sum()
        torch.autograd.grad(loss, list(table.parameters()), retain_graph=True)
        loss.backward()
        optimizer.step()
        assert table.export()[1].tolist() == [[-1]]


def test_a_copy_serves_its_rows_with_no_job():
    table = gw.Embedding("t", 2)
    ids = torch.tensor([7, -3, 1])
    with wrap(table) as optimizer:
        table(ids[:2]).sum().backward()
        optimizer.step()
        served, rows = copy.deepcopy(table), table.eval()(ids)
    assert rows[:2].all() and torch.equal(served(ids), rows)
    with pytest.raises(RuntimeError, match="trained only by a DistributedOptimizer"):
        served(ids).sum().backward()


def test_mistakes_are_named():
    table = gw.Embedding("t", 2)
    dense = nn.Linear(1, 1)
    for error, text, call in [
        (TypeError, "its name", lambda: gw.Embedding(1000, 16)),
        (TypeError, "integers", lambda: table(torch.ones(1))),
        (ValueError, "two rows", lambda: table.load(torch.tensor([1, 1]), torch.ones(2, 2))),
        (ValueError, "shape", lambda: table.load(torch.tensor([1]), torch.ones(1, 3))),
        (ValueError, "two tables", lambda: wrap(nn.Sequential(table, gw.Embedding("t", 2)))),
        (ValueError, "max_rows must be", lambda: wrap(gw.Embedding("t", 2, max_rows=3))),
        (
            ValueError,
            "no optimizer trains",
            lambda: gw.DistributedOptimizer(
                torch.optim.SGD(dense.parameters()), nn.Sequential(dense, table)
            ),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_row_totals_of_a_fast_and_a_slow_trainer_are_exact(torch_scripts, mode):
    source = f"""
    import torch, gradwire.torch as gw
    table = gw.Embedding("t", 1, uniform=0)
    inner = torch.optim.SGD(table.parameters(), 2)
    optimizer = gw.DistributedOptimizer(inner, table, mode={mode!r})
    for step in range(10_000):
        time.sleep(optimizer.rank * (step % 100 == 0) / 100)
        table(torch.tensor([step % 4, 9, 9])).sum().backward()
        optimizer.step()
    optimizer.join()
    print(table.export()[1].div(-2 if {mode!r} == "sync" else -4).flatten().tolist())
    """
    job = torch_scripts.cluster.launch(
        2, 2, "--", *torch_scripts.write(source), env=torch_scripts.env
    )
    assert job.expect(0).out.count("[2500.0, 2500.0, 2500.0, 2500.0, 20000.0]") == 2
