"""Scripts that make, read and edit their gradients in many ways."""

import contextlib
import sys

import torch
from script_runs import Plain, case, generator, norm_of
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint
from training_cases import mlp

import gradwire.torch as gw


@case("pservers")
def clipping_on_the_pservers(run):
    model, norms = run.build(mlp), []
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.02), model)
    for step in range(4):
        # These look at `.grad`, but not at its values.
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()
        model.zero_grad(set_to_none=step == 2)
        samples = run.backward(model, step)
        assert all(p.grad.shape == p.shape for p in model.parameters())
        run.clip(optimizer, model, 0.1 * (step + 1))
        run.step(optimizer, samples)
        norms.append(run.grad_norm(optimizer))
    return model.to("cpu").state_dict(), norms


@case("pservers", killed=True)
def logging_after_the_step(run):
    """Only trainer 0 looks, and not at every step."""
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in run.steps(optimizer, 11):
        run.trouble(step == 8)
        optimizer.zero_grad()
        run.step(optimizer, run.backward(model, step))
        if run.rank == 0 and step % 5 == 0:
            torch.save(norm_of(model), "norm.pt")
            plain = type(run) is Plain
            assert plain or abs(optimizer.grad_norm - norm_of(model)) < 1e-5
    run.join(optimizer)
    return model.state_dict(), torch.load("norm.pt") if run.rank == 0 else None


@case("trainers")
def one_trainer_reads_and_edits_late_in_the_job(run):
    model, seen = run.build(mlp), None
    optimizer = run.wrap(torch.optim.AdamW(model.parameters(), 0.02), model)
    for step in range(7):
        optimizer.zero_grad()
        samples = run.backward(model, step)
        if run.rank == 0 and step in (3, 5):
            seen = model[0].weight.grad.clone()
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        run.step(optimizer, samples)
    return model.state_dict(), seen


@case("pservers")
def reading_with_the_update_kept_on_the_pservers(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.02), model, update="pservers")
    for step in range(4):
        optimizer.zero_grad()
        samples = run.backward(model, step)
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        run.step(optimizer, samples)
    return model.state_dict()


@case("trainers")
def experts_that_only_some_trainers_use(run):
    model = run.build(lambda: nn.ModuleList(nn.Linear(5, 2) for _ in range(4)))
    optimizer = run.wrap(torch.optim.AdamW(model.parameters(), 0.02), model)
    for step in range(3):
        x, y = run.batch(step, 6)
        (experts,) = run.part(torch.arange(6) // 2)
        optimizer.zero_grad()
        outputs = torch.cat([model[i](x[experts == i]) for i in experts.unique()])
        functional.mse_loss(outputs, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert model[3].weight.grad is None
        optimizer.step()
    return model.state_dict()


@case("trainers")
def gradients_set_by_hand(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.5), model)
    for step in range(3):
        x, y = run.batch(step)
        found = torch.autograd.grad(functional.mse_loss(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        run.step(optimizer, len(x))
    return model.state_dict()


@case("trainers")
def one_gradient_for_two_parameters(run):
    model = run.build(lambda: nn.ModuleList(nn.Linear(5, 2) for _ in range(2)))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(3):
        x, y = run.batch(step)
        (gradient,) = torch.autograd.grad(functional.mse_loss(model[0](x), y), model[0].weight)
        model[0].weight.grad = model[1].weight.grad = gradient
        assert model[1].weight.grad.norm() > 0
        run.step(optimizer, len(x))
    return model.state_dict()


@case("trainers")
def a_transposed_parameter(run):
    model = run.build(mlp)
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(3):
        optimizer.zero_grad()
        samples = run.backward(model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        run.step(optimizer, samples)
    return model.state_dict()


@case("trainers")
def tokens_as_samples(run):
    model = run.build(lambda: nn.Sequential(nn.BatchNorm1d(5), mlp()))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(3):
        x, y = run.batch(step)
        counts = y[:, 0] > -0.8
        optimizer.samples = int(counts.sum())
        optimizer.zero_grad()
        functional.mse_loss(model(x)[counts], y[counts]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model.state_dict()


@case("trainers", killed=True)
def a_scaler_that_overflows_on_one_trainer(run):
    model = run.build(lambda: nn.Sequential(nn.BatchNorm1d(5), mlp()))
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.01), model)
    scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=5)
    for step in run.steps(optimizer, 12):
        run.trouble(step == 8)
        x, y = run.batch(step)
        y[-1] *= 1e38 if step == 1 and run.rank == run.size - 1 else 1
        optimizer.zero_grad()
        scaler.scale(functional.mse_loss(model(x), y)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer, **({} if type(run) is Plain else {"samples": len(x)}))
        scaler.update()
    return model.state_dict(), scaler.get_scale()


@case("trainers")
def a_table_under_torchs_clipping(run):
    rows = torch.randn(6, 5, generator=generator(0))
    table = (
        nn.Embedding.from_pretrained(rows, False) if type(run) is Plain else gw.Embedding("t", 5)
    )
    if type(run) is not Plain:
        table.load(torch.arange(6), rows)
    model = nn.Sequential(table, run.build(mlp))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.5), model)
    for step in range(4):
        (ids,) = run.part(torch.randint(6, (11,), generator=generator(step)))
        optimizer.zero_grad()
        functional.mse_loss(model(ids), run.batch(step)[1]).backward()
        if run.rank == 0 or step < 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        run.step(optimizer, len(ids))
    return model[1].state_dict(), table.weight if type(run) is Plain else table.export()[1]


@case("trainers", killed=True)
def uneven_data_with_clipping(run):
    """Trainer 0 has the fewest batches, so it must get the others' weights and state."""
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.RMSprop(model.parameters(), 0.01), model)
    for step in run.steps(optimizer, 12):
        run.trouble(step == 10)
        x, y = Plain().batch(step, 6)
        alone = step % 6 > 2
        if run.size > 1 and not (alone and run.rank == run.size - 1):
            x, y = (x[:0], y[:0]) if alone else run.part(x, y)
        if len(x):
            functional.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            run.step(optimizer, len(x))
            optimizer.zero_grad()
        if step % 6 == 5:
            run.join(optimizer)
    return model.state_dict(), optimizer.state_dict()["state"]


@case("trainers")
def a_ddp_wrapper_stays(run):
    model = wrapper = run.build(mlp)
    optimizer = run.wrap(torch.optim.AdamW(model.parameters(), 0.02), model)
    if run.size > 1:
        torch.distributed.init_process_group("gloo")
        wrapper = DistributedDataParallel(model, static_graph=True)
        wrapper.register_comm_hook(
            None, lambda state, bucket: sys.exit("the wrapper has sent gradients")
        )
    for step in range(3):
        optimizer.zero_grad()
        with wrapper.no_sync() if run.size > 1 else torch.enable_grad():
            samples = run.backward(wrapper, 2 * step)
        samples += run.backward(wrapper, 2 * step + 1)
        nn.utils.clip_grad_norm_(wrapper.parameters(), 0.5)
        run.step(optimizer, samples)
    return model.state_dict()


@case("trainers")
def compiled_whole_with_activation_checkpoints(run):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()

        def forward(self, x):
            return checkpoint.checkpoint(self.inner, x, use_reentrant=False)

    model = run.build(Model)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    fast = (
        model if type(run) is Plain else torch.compile(model, backend="aot_eager", fullgraph=True)
    )
    for step in range(3):
        optimizer.zero_grad()
        samples = run.backward(fast, step) + run.backward(fast, step + 9)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        run.step(optimizer, samples)
    exported = torch.export.export(model.inner, (x := torch.ones(1, 5),), strict=True)
    return model.state_dict(), exported.module()(x)


@case("trainers")
def backward_within_a_compiled_function(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)

    def train(x, y):
        optimizer.zero_grad()
        functional.mse_loss(model(x), 3 * y).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.3)
        run.clip(optimizer, model, 0.5)
        run.step(optimizer, len(x))

    fast = train if type(run) is Plain else torch.compile(train, backend="aot_eager")
    for step in range(3):
        fast(*run.batch(step, rows=12))
    return model.state_dict()


@case("trainers")
def two_steps_from_one_forward_pass(run):
    """The second step's backward pass uses no weight that the first has changed."""
    model = run.build(lambda: nn.Linear(5, 2))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(3):
        x, y = run.batch(step)
        scores = model(x)
        for lose in (functional.mse_loss, functional.l1_loss):
            optimizer.zero_grad()
            lose(scores, y).backward(retain_graph=True)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            run.step(optimizer, len(x))
    return model.state_dict()


@case("trainers")
def a_backward_pass_that_raises_is_cleared(run):
    def fail(_):
        raise MemoryError

    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(4):
        with model[0].weight.register_hook(fail), contextlib.suppress(MemoryError):
            run.backward(model, step + 9, rows=4)
        model.zero_grad(set_to_none=step < 2)
        samples = run.backward(model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        run.step(optimizer, samples)
    return model.state_dict()


@case("trainers")
def a_loss_that_calls_no_module(run):
    """It clips before `step` has its samples, so the merge must find them in the graph."""
    model = run.build(lambda: nn.Linear(5, 2))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(3):
        x, y = run.batch(step)
        optimizer.zero_grad()
        loss = functional.mse_loss(x @ model.weight.T + model.bias, y)
        (loss + 0.1 * model.weight.square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        run.step(optimizer, len(x))
    return model.state_dict()
