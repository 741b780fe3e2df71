"""However a model is compiled, its calls are seen, and its copies stay plain ones."""

import textwrap

import pytest
import torch

HEADER = """
import copy, io, torch, gradwire.torch as gw
from torch import nn
rank = int(os.environ["RANK"])
torch.manual_seed(0)
graphs = []
def backend(graph, _):
    graphs.append(graph.code)
    return graph.forward
def wrap(model):
    return gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
class Own(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)
    def forward(self, x):
        return self.layers(x)
"""
# Each leaves the function to call in `fast`.
FORMS = {
    "the model before wrapping": "fast = torch.compile(model, **whole); o = wrap(fast)",
    "the model, with the plain one wrapped": (
        "fast = torch.compile(model, backend=backend); o = wrap(model)"
    ),
    "the model after wrapping": "o = wrap(model); fast = torch.compile(model, **whole)",
    "in place before wrapping": "model.compile(**whole); o = wrap(fast := model)",
    "in place after wrapping": "o = wrap(fast := model); model.compile(**whole)",
    "a function": "o = wrap(model); fast = torch.compile(lambda x: 2 * model(x), backend=backend)",
    "a function that has run before wrapping": (
        "fast = torch.compile(lambda x: 2 * model(x), backend=backend)\n"
        "fast(torch.ones(2 + rank, 1)); graphs.clear(); o = wrap(model)"
    ),
}
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


def launch(scripts, *sources):
    command = scripts.write(HEADER + "\n".join(map(textwrap.dedent, sources)))
    return scripts.cluster.launch(1, 2, "--", *command, env=scripts.env)


def check_calls_are_seen(scripts, kind, form, *, compiles):
    before = f"""
    model = {kind}(nn.Linear(1, 500), nn.Dropout())
    whole = dict(backend=backend, fullgraph=True)
    """
    after = f"""
    output = fast(torch.ones(2 + rank, 1))
    assert any("linear" in code and "dropout" in code for code in graphs) == {compiles}, graphs
    torch.save(output[0] == 0, f"{{rank}}.pt")
    output.mean().backward()
    o.step()
    """
    launch(scripts, before, form, after).expect(1, "2 on trainer 0, 3 on trainer 1")
    mask, other = (torch.load(scripts.cluster.folder / f"{rank}.pt") for rank in range(2))
    assert 0.4 < (mask == other).float().mean() < 0.6


@pytest.mark.parametrize("kind", ["nn.Sequential", "Own"])
@pytest.mark.parametrize("form", FORMS)
def test_samples_are_counted_and_dropout_masks_differ(torch_scripts, kind, form):
    check_calls_are_seen(torch_scripts, kind, FORMS[form], compiles=True)


@needs_torchscript
def test_the_same_holds_in_torchscript(torch_scripts):
    form = "o = wrap(fast := torch.jit.script(model))"
    check_calls_are_seen(torch_scripts, "nn.Sequential", form, compiles=False)


@needs_torchscript
def test_batch_normalization_in_torchscript_is_refused(torch_scripts):
    source = "wrap(torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))))"
    launch(torch_scripts, source).expect(1, "the batch normalization '1' is in TorchScript")


def test_a_whole_graph_around_the_model_may_evaluate_but_not_train(torch_scripts):
    source = """
    o = wrap(model := Own(nn.Linear(2, 2)))
    fast = torch.compile(lambda x: model(x).sum(), backend=backend, fullgraph=True)
    with torch.no_grad():
        model.eval()
        print("evaluated", fast(torch.ones(1, 2)).shape, flush=True)
    model.train()
    fast(torch.ones(1, 2))
    """
    job = launch(torch_scripts, source).expect(1, "keep fullgraph=True for the model itself")
    assert "evaluated torch.Size([])" in job.out


@pytest.mark.parametrize("kind", ["nn.Sequential", "Own"])
def test_copies_and_exports_are_plain(torch_scripts, kind):
    source = f"""
    x = torch.ones(2, 2)
    model = {kind}(nn.Linear(2, 2), nn.Tanh())
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    def attributes(model):
        of_pytorch = {{"__overloads__", "_is_torch_compile"}}
        return [set(vars(module)) - of_pytorch for module in model.modules()]
    plain = attributes(model)
    o = wrap(nn.ModuleList([model, normed]))
    torch.save(model, file := io.BytesIO())
    assert b"gradwire" not in file.getvalue()
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for each in copies:
        assert attributes(each) == plain
    compiled = torch.compile(model, backend=backend)
    assert list(copy.deepcopy(compiled).state_dict()) == list(compiled.state_dict())
    copies += [copy.copy(model), torch.fx.symbolic_trace(model)]
    copies += [torch.export.export(model, (x,), strict=strict).module() for strict in (0, 1)]
    if hasattr(torch.jit, "script"):
        copies += [torch.jit.script(model), torch.jit.trace(model, x)]
    for each in copies:
        assert each(x).equal(model(x))
    teacher = copy.deepcopy(normed)
    teacher.bias.detach().add_(1)
    output = normed(x)
    # If the copy's call were seen, this step's parts would seem to differ.
    torch.testing.assert_close(teacher(torch.ones(1 + rank, 2))[0], output[0] + 1)
    output.mean().backward()
    o.step()
    o.close()
    assert attributes(model) == plain
    """
    launch(torch_scripts, source).expect(0)


def test_what_is_compiled_after_wrapping_stays_compiled(torch_scripts):
    source = """
    x = torch.ones(2, 2)
    o = wrap(model := nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh())))
    model[1] = torch.compile(model[1], backend=backend, fullgraph=True)
    model(x).mean().backward()
    assert len(graphs) == 1 and "tanh" in graphs[0]
    fast = torch.compile(model, backend=backend, fullgraph=True)
    fast(x)
    o.close()
    graphs.clear()
    fast(x[:1])
    assert graphs
    """
    launch(torch_scripts, source).expect(0)


def test_a_forward_that_is_replaced_after_wrapping_runs(torch_scripts):
    source = """
    o = wrap(model := Own(nn.Linear(2, 2)))
    Own.forward = lambda self, x: "replaced"
    assert model(torch.ones(1, 2)) == "replaced"
    """
    launch(torch_scripts, source).expect(0)


def test_a_compiled_vmap_of_the_model_runs(torch_scripts):
    source = """
    o = wrap(model := Own(nn.Linear(2, 2)))
    x = torch.randn(3, 2)
    torch.testing.assert_close(torch.compile(torch.vmap(model), backend=backend)(x), model(x))
    """
    launch(torch_scripts, source).expect(0)
