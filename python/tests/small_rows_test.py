"""Row-wise Adagrad, bf16 rows and small tables in scripts."""

import copy

import numpy as np
import pytest
import torch

import gradwire
import gradwire.torch as gw
from tests.processes.harness import peak_memory


def train(table, gradients, picks):
    """Returns the rows of the ids from 0 to 9, before and after the steps."""
    with gradwire.Client({}, gradwire.SGD(0), tables={"t": table}) as client:
        before = client.pull("t", np.arange(10))
        for gradient, ids in zip(gradients, picks, strict=True):
            client.push("t", gradient, ids)
            client.wait()
        return before, client.export("t")[1]


@pytest.mark.parametrize("width", [1, 7, 64])
@pytest.mark.parametrize("row_type", ["float32", "bf16"])
def test_rowwise_adagrad_follows_its_formula(width, row_type):
    random = np.random.default_rng(0)
    steps = 30
    gradients, picks = random.standard_normal((steps, 6, width)), random.integers(0, 10, (steps, 6))
    optimizer = gradwire.RowwiseAdagrad(0.05, eps=0.01, weight_decay=0.1)
    table = gradwire.Table(width, optimizer=optimizer, row_type=row_type)
    before, after = train(table, gradients, picks)

    rows, sums, largest = before.astype(np.float64), np.zeros(10), 0
    for gradient, ids in zip(gradients, picks, strict=True):
        for key in set(ids):
            g = gradient[ids == key].sum(0) + 0.1 * rows[key]
            sums[key] += np.mean(g * g)
            rows[key] -= 0.05 * g / (np.sqrt(sums[key]) + 0.01)
        largest = max(largest, abs(rows).max())
    # A rounding's standard deviation is at most 2^-8 of the value, and those of the steps add up.
    error = 1e-6 if row_type == "float32" else 2 * np.sqrt(steps) * 2**-8 * largest
    np.testing.assert_allclose(after, rows, rtol=0, atol=error)
    assert (after.view(np.uint32) & 0xFFFF).any() == (row_type == "float32")


def test_a_dense_tensor_and_an_unknown_type_are_refused():
    with pytest.raises(ValueError, match="only for tables, and w is a dense tensor"):
        gradwire.Client({"w": [0]}, gradwire.RowwiseAdagrad(0.1))
    with pytest.raises(ValueError, match=r"row_type must be .* not 'fp16'"):
        gradwire.Table(4, row_type="fp16")


def wrapped(table_optimizer):
    table = gw.Embedding("users", 5, optimizer=table_optimizer, row_type="bf16")
    model = torch.nn.Sequential(table, torch.nn.Linear(5, 1))
    return model, gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)


def run(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(step, step + 8)).square().mean().backward()
        optimizer.step()


def test_a_script_goes_on_from_its_state_dicts_with_the_same_bits():
    model, optimizer = wrapped(gradwire.RowwiseAdagrad(0.1))
    run(model, optimizer, range(3))
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    assert state["tables"]["users"]["states"].shape == (10,)
    run(model, optimizer, range(3, 6))
    expected = model[0].export()[1]
    assert torch.equal(expected, expected.bfloat16().float())

    model, optimizer = wrapped(gradwire.RowwiseAdagrad(0.1))
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    run(model, optimizer, range(3, 6))
    assert torch.equal(model[0].export()[1], expected)

    rows = torch.randn(4, 5)
    model[0].load(torch.arange(4), rows)
    assert torch.equal(model[0].export()[1], rows.bfloat16().float())
    with pytest.raises(ValueError, match="the state of table users does not fit"):
        wrapped(gradwire.Adagrad(0.1))[1].load_state_dict(state)


def test_a_scripts_checkpoint_is_refused_if_its_tables_have_swapped_optimizers(scripts):
    source = """
    import gradwire
    tables = {{"a": gradwire.Table(4), "b": gradwire.Table(4)}}
    tables[{!r}] = gradwire.Table(4, optimizer=gradwire.RowwiseAdagrad(0.1))
    with gradwire.Client({{}}, gradwire.SGD(0), tables=tables, checkpoint_dir="saved") as client:
        client.push("a", np.ones((1, 4)), [1])
        client.wait()
    """
    scripts.run(source.format("a")).expect(0)
    scripts.run(source.format("b")).expect(1, "another model or optimizer", "row_states: 1")


def test_a_thousand_small_tables_cost_little(scripts, tmp_path):
    source = """
    import gradwire
    tables = {{f"t{{i}}": gradwire.Table(4) for i in range({})}}
    with gradwire.Client({{}}, gradwire.Adagrad(0.1), tables=tables, checkpoint_every=1) as client:
        for step in range(4):
            for name in tables:
                client.push(name, client.pull(name, np.arange(8)), np.arange(8))
            client.wait()
        print("trained")
        time.sleep(1000)
    """

    def pservers_peak(tables):
        command = scripts.write(source.format(tables))
        job = [f"--run_dir=run{tables}", f"--checkpoint_dir=saved{tables}", "--", *command]
        scripts.cluster.launch(1, 1, *job, env=scripts.env).await_output("trained")
        return peak_memory(int((tmp_path / f"run{tables}/pserver-0.pid").read_text()))

    assert pservers_peak(1000) - pservers_peak(1) < 20e6
    newest = max((tmp_path / "saved1000").glob("step-*/manifest")).parent
    assert 8000 * 32 < sum(path.stat().st_size for path in newest.iterdir()) < 1e6
