"""Scripts that would get another result than one process, and get an error instead."""

import textwrap

import pytest

HEADER = """
import torch, gradwire.torch as gw
from torch import nn
rank = int(os.getenv("RANK", 0))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
def wrap(part=model, kind=torch.optim.SGD, **options):
    return gw.DistributedOptimizer(kind(part.parameters(), 0.1), model, **options)
def backward(rows=2):
    model(torch.randn(rows, 2) + rank).mean().backward()
"""
WRONG_STEPS = {
    "uneven parts": ("o = wrap(); backward(2 + rank); o.step()", "2 on trainer 0, 3 on trainer 1"),
    "uneven parts, clipped": (
        "o = wrap(); backward(2 + rank); nn.utils.clip_grad_norm_(model.parameters(), 1); o.step()",
        "step(samples=len(x))",
    ),
    "uneven parts of a loss that calls no module": (
        "o = wrap(); w = model[0].weight\n"
        "((torch.randn(3 + rank, 2) @ w).square().mean() + w.square().sum()).backward(); o.step()",
        "3 on trainer 0, 4 on trainer 1",
    ),
    "uneven parts of a model within a reentrant checkpoint": (
        "from torch.utils.checkpoint import checkpoint\n"
        "o = wrap(); x = torch.randn(3 + rank, 2, requires_grad=True)\n"
        "checkpoint(model, x, use_reentrant=True).mean().backward(); o.step()",
        "3 on trainer 0, 4 on trainer 1",
    ),
    "samples that come after the merge": (
        "o = wrap(); backward(); model[0].bias.grad.norm(); o.step(samples=1 + rank)",
        "set optimizer.samples",
    ),
    "edits that differ": (
        "o = wrap(); backward(); model[0].weight.grad.mul_(1 + 9 * rank); o.step()",
        "edited the merged gradient in different ways",
    ),
    "a first look after a later step": (
        "o = wrap()\nfor _ in range(2): backward(); o.step()\nprint(model[0].bias.grad)",
        "too late to merge",
    ),
    "a gradient kept from an earlier step": (
        "o = wrap(); backward(); old = model[0].bias.grad; o.step(); o.zero_grad(); print(old)",
        "too late to merge",
    ),
    "a norm that was not measured": (
        "o = wrap()\nfor _ in range(2): backward(); o.step()\no.grad_norm",
        "clip_grad_norm_(math.inf)",
    ),
    "an edit through a flat buffer": (
        "o = wrap(); flat = torch.zeros(9); model[0].bias.grad = flat[:2]\n"
        "backward(); flat.clamp_(-0.1, 0.1); o.step()",
        "memory that they are views of",
    ),
    "an update by hand": (
        "o = wrap(model[1])\nfor _ in range(2):\n"
        "    backward(); model[0].bias.data -= model[0].bias.grad; model.zero_grad(); o.step()",
        "the gradient of 0.bias is only this trainer's part",
    ),
    "compiled autograd": (
        "o = wrap(); torch._dynamo.config.compiled_autograd = True\n"
        "torch.compile(backward, backend='aot_eager')(); o.step()",
        "compiled_autograd off",
    ),
    "optimizers in another order": (
        "both = [wrap(part) for part in model]; backward(); both[rank].step()",
        "out of step",
    ),
    "a parameter in two optimizers": ("o = wrap(); wrap(model[0]); o.step()", "has taken over"),
    "a trainer that stops early": (
        "o = wrap()\nfor x in gw.DataLoader(torch.randn(8, 2), 4):\n"
        "    model(x).mean().backward(); o.step()\n    if rank: break",
        "trainer 1 has left the loop",
    ),
    "rates that differ on the pservers": (
        "o = wrap(); o.param_groups[0]['lr'] += rank; backward(); o.step()",
        "disagree on the learning rates",
    ),
    "loaders with other seeds": (
        "o = wrap()\nfor x in gw.DataLoader(torch.randn(8, 2), 4, shuffle=True, seed=rank):\n"
        "    model(x).mean().backward(); o.step()",
        "not at the same batch",
    ),
    "a trainer that skips a batch": (
        "o = wrap()\nfor i, x in enumerate(gw.DataLoader(torch.randn(12, 2), 4)):\n"
        "    if (i, rank) != (1, 1): model(x).mean().backward(); o.step()",
        "not at the same batch",
    ),
    "a batch that is filtered": (
        "o = wrap()\nfor x in gw.DataLoader(torch.randn(8, 2), 8):\n"
        "    model(x[rank:]).mean().backward(); o.step()",
        "4 on trainer 0, 3 on trainer 1",
    ),
    "two batches in one loss": (
        "o = wrap(); a, b = (gw.DataLoader(torch.randn(24, 2), size) for size in (3, 8))\n"
        "for x, y in zip(a, b): (model(x).mean() + model(y).mean()).backward(); o.step()",
        "divide differently",
    ),
    "one trainer's look between two passes": (
        "o = wrap()\nfor _ in range(2): backward(); rank or model[0].bias.grad.norm()\no.step()",
        "between two backward passes",
    ),
    "rates that differ on the trainers": (
        "o = wrap(kind=torch.optim.RMSprop); o.param_groups[0]['lr'] += rank; backward(); o.step()",
        "disagree on the learning rates",
    ),
    "the trainers' optimizer in async": (
        "wrap(kind=torch.optim.RMSprop, mode='async')",
        'RMSprop would run on the trainers, which needs mode="sync"',
    ),
    "a table under the trainers' optimizer": (
        "model.append(gw.Embedding('items', 2)); wrap(kind=torch.optim.RMSprop)",
        "the table 'items' is trained on the pservers, but",
    ),
    "batch normalization over points, and a loss over sets": (
        "model.append(nn.BatchNorm1d(1)); o = wrap(); backward(2 + rank); o.step(samples=1)",
        "batch normalization took this trainer",
    ),
}


def launch(scripts, source, *flags, arguments=(), trainers=2):
    command = scripts.write(HEADER + textwrap.dedent(source))
    return scripts.cluster.launch(1, trainers, *flags, "--", *command, *arguments, env=scripts.env)


@pytest.mark.parametrize("name", WRONG_STEPS)
def test_a_step_that_would_be_wrong(torch_scripts, name):
    source, message = WRONG_STEPS[name]
    launch(torch_scripts, source).expect(1, message)


def test_the_same_data_on_every_trainer_is_pointed_out(torch_scripts):
    source = """
    o = wrap()
    model(torch.ones(2, 2) + rank * int(sys.argv[1])).sum().backward()
    o.step()
    """
    for differs in (0, 1):
        job = launch(torch_scripts, source, arguments=[differs]).expect(0)
        assert ("gw.DataLoader" in job.err) != differs


SAVING = ["--checkpoint_dir=saved", "--checkpoint_every=3"]
STEP = "o.zero_grad(); model(x).mean().backward(); o.step()"
# A signal stops the first run after its sixth step.
STOPPING = """
o = wrap()
data, steps = torch.arange(16.0).view(8, 2), iter(range(1, 99))
def step(x):
    o.zero_grad(); model(x).mean().backward(); o.step()
    open(f"stepped{sys.argv[1]}", "w")
    if sys.argv[1] == "1" and next(steps) == 5:
        os.kill(os.getpid(), 15)
"""
LOOPS_FROM_THE_TOP = {
    "plain": "for _ in range(3):\n    for x in data.split(2): step(x)",
    "prints its step": "print(o.step_count)\nfor _ in "
    "range(3):\n    for x in data.split(2): step(x)",
    "registers an average": "o.register_state(average=nn.Linear(1, 1))\n"
    "for _ in range(3):\n    for x in data.roll(2, 0).split(2 + int(sys.argv[1]) // 2): step(x)",
    "counts its epochs": "d = gw.DataLoader(data, 2)\nfor _ in range(3):\n    for x in d: step(x)",
}


@pytest.mark.parametrize("loop", LOOPS_FROM_THE_TOP)
def test_a_loop_that_would_begin_again(torch_scripts, tmp_path, loop):
    source = STOPPING + LOOPS_FROM_THE_TOP[loop]
    launch(torch_scripts, source, *SAVING, arguments=[1], trainers=1).expect(1, "of step 6")
    launch(torch_scripts, source, *SAVING, arguments=[2], trainers=1).expect(1, "begin again")
    assert not (tmp_path / "stepped2").exists()


def test_initial_weights_that_would_replace_the_checkpoints(torch_scripts):
    source = f"""
    first, x = {{k: v.clone() for k, v in model.state_dict().items()}}, torch.ones(2, 2)
    o = wrap()
    model.load_state_dict(first)
    for _ in range(o.step_count, int(sys.argv[1])): {STEP}
    """
    launch(torch_scripts, source, *SAVING, arguments=[2], trainers=1).expect(0)
    launch(torch_scripts, source, *SAVING, arguments=[4], trainers=1).expect(1, "other weights")


LOOPS_OVER_A_FILE = {
    "steps": f"x = torch.load(sys.argv[1])\nfor _ in range(o.step_count, 4): {STEP}",
    "loader": "d = gw.DataLoader(torch.load(os.environ['DAY']), 2)\n"
    f"for _ in d.epochs(2):\n    for x in d: {STEP}",
}


@pytest.mark.parametrize("loop", LOOPS_OVER_A_FILE)
def test_another_days_data_needs_continue_from(torch_scripts, tmp_path, loop):
    import torch

    def train(day, *flags):
        torch_scripts.env["DAY"] = day
        source = f"o = wrap(kind=torch.optim.RMSprop)\n{LOOPS_OVER_A_FILE[loop]}\n"
        source += "print('steps', int(o.state[model[0].bias]['step']))"
        return launch(torch_scripts, source, *flags, arguments=[day] * (loop == "steps"))

    for day, value in [("monday", 1), ("copy", 1), ("tuesday", 2)]:
        with (tmp_path / day).open("wb") as file:
            torch.save(torch.full([4, 2], float(value)), file)
    assert "steps 4" in train("monday", *SAVING).expect(0).out
    assert "steps 4" in train("copy", *SAVING).expect(0).out
    assert "steps" not in train("tuesday", *SAVING).expect(1, "--continue_from").out
    job = train("tuesday", "--continue_from=saved", "--checkpoint_dir=next")
    assert "steps 8" in job.expect(0).out


UNKEEPABLE = {
    "an object in a group": ("o.param_groups[0]['note'] = os.environ", "['groups'][0]['note']"),
    "two schedulers of a kind": (
        "both = [torch.optim.lr_scheduler.StepLR(o, 1) for _ in 'ab']",
        "one StepLR of optimizer 1 from the other",
    ),
    "a module that comes late": (
        "x = torch.ones(2, 2); " + STEP + "; model.append(nn.BatchNorm1d(1).eval())",
        "cannot keep the module 2",
    ),
}


@pytest.mark.parametrize("name", UNKEEPABLE)
def test_what_cannot_be_kept_fails_the_first_checkpoint(torch_scripts, tmp_path, name):
    line, message = UNKEEPABLE[name]
    source = (
        f"o = wrap(); {line}\nfor x in torch.randn(9, 2, 2): {STEP}; print('step', o.step_count)"
    )
    job = launch(torch_scripts, source, *SAVING, trainers=1).expect(1, message)
    assert "step 3" in job.out and "step 4" not in job.out
    assert not list(tmp_path.glob("saved/*/manifest"))


def test_a_loss_that_calls_no_module_is_not_refused_for_its_later_shapes(torch_scripts):
    source = """
    o, weight = wrap(), model[0].weight
    (next(iter(gw.DataLoader(torch.randn(7, 2), 7))) @ weight).mean(0).sum().backward()
    o.step()
    for _ in gw.DataLoader(torch.randn(8, 2), 2):
        pass
    (torch.randn(5, 2) @ weight)[: 3 + rank].sum().backward()
    o.step()
    """
    launch(torch_scripts, source).expect(0)
