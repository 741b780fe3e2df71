"""Scripts as people write them, which run on Gradwire and also on plain PyTorch.

As a program it is one trainer of the named case. Where a case calls `run.trouble`, the last trainer
dies once if the job has checkpoints.
"""

import contextlib
import copy
import inspect
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import training_cases
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint, data
from training_cases import mlp

import gradwire.torch as gw

# By name: the script, and where its last optimizer must end up running.
CASES, PLACES = {}, {}
# Those that call `run.trouble`.
KILLED = []


def case(place, *, killed=False):
    def add(function, name=None):
        name = name or function.__name__
        CASES[name], PLACES[name] = function, place
        KILLED.extend([name] * killed)
        return function

    return add


class PlainLoader:
    def __init__(self, dataset, batch_size):
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0

    def epochs(self, count):
        for self.epoch in range(count):
            yield self.epoch

    def __len__(self):
        return -(-len(self.dataset) // self.batch_size)

    def __iter__(self):
        order = torch.randperm(len(self.dataset), generator=generator(self.epoch)).tolist()
        return iter(data.DataLoader(self.dataset, self.batch_size, sampler=order))


class Plain(training_cases.Plain):
    loader = PlainLoader

    def wrap(self, optimizer, model, **_):
        return optimizer

    def steps(self, optimizer, count):
        return range(count)

    def clip(self, optimizer, model, bound):
        self.norm = float(nn.utils.clip_grad_norm_(model.parameters(), bound))

    def grad_norm(self, optimizer):
        return self.norm

    def trouble(self, now):
        pass

    def batch(self, step, rows=11):
        """This trainer's part of a batch that follows from the step alone."""
        return self.part(*torch.randn(rows, 7, generator=generator(step)).split([5, 2], 1))

    def backward(self, model, step, rows=11):
        x, y = self.batch(step, rows)
        functional.mse_loss(model(x), 3 * y).backward()
        return len(x)


class Wrapped(Plain, training_cases.Wrapped):
    def loader(self, dataset, batch_size):
        return gw.DataLoader(dataset, batch_size, shuffle=True)

    def wrap(self, optimizer, model, **options):
        self.optimizer = gw.DistributedOptimizer(optimizer, model, **options)
        return self.optimizer

    def steps(self, optimizer, count):
        return range(optimizer.step_count, count)

    def clip(self, optimizer, model, bound):
        optimizer.clip_grad_norm_(bound)

    def grad_norm(self, optimizer):
        return optimizer.grad_norm

    def trouble(self, now):
        if now and self.rank == self.size - 1 and os.getenv("GRADWIRE_CHECKPOINT_DIR"):
            while not any(Path("saved").glob("step-*/manifest")):
                pass
            if not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def points(count):
    return data.TensorDataset(*torch.randn(count, 7, generator=generator(0)).split([5, 2], 1))


def norm_of(model):
    return torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()


def with_any_optimizer(kind, options):
    def script(run):
        model = run.build(
            lambda: nn.Sequential(nn.Linear(5, 7, False), nn.Tanh(), nn.Linear(7, 2, False))
        )
        # Muon rounds to bfloat16, so a float32 gradient's last bit may decide a third digit.
        if kind is torch.optim.Muon:
            model.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            model.register_forward_hook(lambda *call: call[2].float())
        optimizer = run.wrap(kind(model.parameters(), **options), model)
        for step in run.steps(optimizer, 12):
            run.trouble(step == 8)
            optimizer.zero_grad()
            samples = run.backward(model, step, rows=4 + step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            run.step(optimizer, samples)
        return model.state_dict()

    return script


class Averaging(torch.optim.SGD):
    """It keeps a counter outside its state, and NumPy's numbers within."""

    calls = 0

    def step(self):
        self.calls += 1
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["sum"] = self.state[parameter].get("sum", np.zeros(1)) + 1
            parameter.data.mul_(1 - 0.01 * self.state[parameter]["sum"].item() / self.calls**2)


class Lookahead(torch.optim.Optimizer):
    """As it is often written: its state_dict has only the inner optimizer's state."""

    def __init__(self, parameters, **options):
        self.inner, self.state, self.calls = torch.optim.Adam(parameters, **options), {}, [0]

    param_groups = property(lambda self: self.inner.param_groups)

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self):
        self.inner.step()
        self.calls[0] += 1
        for fast in self.param_groups[0]["params"] if self.calls[0] % 4 == 1 else []:
            slow = self.state.setdefault(fast, {"slow": fast.detach().clone()})["slow"]
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


OPTIMIZERS = {
    name: (kind, {"lr": 0.02})
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if name not in ("Optimizer", "LBFGS", "SparseAdam")
} | {
    "amsgrad": (torch.optim.Adam, {"lr": 0.02, "amsgrad": True, "maximize": True}),
    "wrapper": (Lookahead, {"lr": 0.02}),
    "subclass": (Averaging, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
}
for name, (kind, options) in OPTIMIZERS.items():
    case("trainers", killed=True)(with_any_optimizer(kind, options), name)


@case("trainers")
def lbfgs(run):
    model = run.build(mlp)
    inner = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    optimizer = run.wrap(inner, model)
    x, y = run.batch(0)

    def closure():
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure, **({} if type(run) is Plain else {"samples": len(x)}))
    return model.state_dict()


@case("trainers")
def sparse_adam(run):
    model = run.build(lambda: nn.Embedding(9, 2, sparse=True))
    optimizer = run.wrap(torch.optim.SparseAdam(model.parameters(), 0.1), model)
    for step in range(4):
        (ids,) = run.part(torch.randint(9, (2 + step,), generator=generator(step)))
        optimizer.zero_grad()
        (model(ids) - 1).square().mean().backward()
        run.step(optimizer, len(ids))
    return model.state_dict()


@case("trainers")
def float64_complex_and_a_later_group(run):
    model = run.build(mlp).double()
    phase = run.build(lambda: nn.Parameter(torch.rand(2, dtype=torch.complex64)))
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.02), model)
    optimizer.add_param_group({"params": [phase], "lr": 0.1})
    for step in range(3):
        x, y = run.batch(step)
        optimizer.zero_grad()
        (model(x.double()) * phase - y).abs().mean().backward()
        run.step(optimizer, len(x))
    return model.state_dict(), phase


@case("trainers", killed=True)
def a_group_moves_the_optimizer(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.Adam(model[2].parameters(), 0.02), model)
    for step in run.steps(optimizer, 12):
        run.trouble(step == 8)
        if step >= 2 and len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        model.zero_grad()
        run.step(optimizer, run.backward(model, step))
    return model.state_dict()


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


def gan(run, *, one_model):
    def make():
        critic = nn.Sequential(
            nn.Linear(2, 6, False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)
        )
        return nn.ModuleList([mlp(), critic])

    maker, critic = both = run.build(make)
    for_maker, for_critic = (
        run.wrap(torch.optim.Adam(net.parameters(), 0.01, eps=1e-4), both if one_model else net)
        for net in both
    )
    for step in run.steps(for_maker, 12):
        run.trouble(step == 8)
        for turn in range(2):
            noise, real = run.batch(2 * step + turn)
            fake = maker(noise)
            critic.zero_grad()
            functional.softplus(-critic(real)).mean().backward()
            functional.softplus(critic(fake.detach())).mean().backward()
            run.step(for_critic, len(real))
        maker.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        run.step(for_maker, len(real))
    return both.state_dict()


case("trainers", killed=True)(lambda run: gan(run, one_model=False), "gan_of_two_models")
case("pservers", killed=True)(lambda run: gan(run, one_model=True), "gan_in_one_model")


@case("pservers", killed=True)
def two_kinds_of_optimizer(run):
    model = run.build(mlp)
    optimizers = [
        run.wrap(torch.optim.Adafactor([p for p in model.parameters() if p.dim() == 2]), model),
        run.wrap(torch.optim.AdamW([p for p in model.parameters() if p.dim() == 1], 0.01), model),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    for step in run.steps(optimizers[0], 12):
        run.trouble(step == 8)
        samples = run.backward(model, step)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            run.step(optimizer, samples)
            optimizer.zero_grad()
            schedule.step()
    return model.state_dict()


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


def epochs(run, *, clips):
    """The last batch leaves a trainer with no samples, and is accumulated with a whole one."""
    model = run.build(lambda: nn.Sequential(nn.Linear(5, 5, False), nn.BatchNorm1d(5), mlp()))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.02, 0.9), model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 4))
    loader, held_out = run.loader(points(42), 8), run.loader(points(9), 4)
    for epoch in loader.epochs(4):
        for i, (x, y) in enumerate(loader):
            run.trouble(epoch == 2 and i == 2)
            functional.mse_loss(model.train()(x), y).backward()
            if i % 2:
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()
        with torch.no_grad():
            for x, _ in held_out if run.rank == 0 else []:
                model.eval()(x)
    return model.state_dict()


case("pservers", killed=True)(lambda run: epochs(run, clips=False), "epochs")
case("trainers", killed=True)(lambda run: epochs(run, clips=True), "epochs_with_clipping")


@case("pservers", killed=True)
def a_loop_that_goes_by_its_epoch_and_index(run):
    """It resumes within epoch 2, and every trainer takes part in the evaluations."""
    model = run.build(mlp)
    model[0].requires_grad_(False)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    loader, held_out = run.loader(points(56), 8), run.loader(points(15), 8)
    for epoch in loader.epochs(3):
        if epoch == 1:
            model[0].requires_grad_(True)
        optimizer.param_groups[0]["lr"] *= 0.5
        for i, (x, y) in enumerate(loader):
            run.trouble(epoch == 2 and i == 5)
            # These micro-batches differ in number between the trainers.
            for rows in torch.arange(len(x)).split(2):
                (functional.mse_loss(model(x[rows]), y[rows]) * len(rows) / len(x)).backward()
            if (i + 1) % 2 == 0 or i + 1 == len(loader):
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for x, _ in held_out:
                model(x)
    return model.state_dict()


@case("pservers", killed=True)
def a_critic_that_joins_late_and_steps_first(run):
    maker, critic = both = run.build(lambda: nn.ModuleList([mlp(), nn.Linear(2, 1)]))
    first, second = (run.wrap(torch.optim.SGD(net.parameters(), 0.1), both) for net in both)
    loader = run.loader(points(32), 8)
    for epoch in loader.epochs(3):
        for x, y in loader:
            run.trouble(epoch == 2)
            if epoch > 0:
                second.zero_grad()
                (critic(maker(x).detach()) - critic(y) - 1).square().mean().backward()
                second.step()
            first.zero_grad()
            (critic(maker(x)) - critic(y)).square().mean().backward()
            first.step()
    return both.state_dict()


@case("trainers", killed=True)
def a_momentum_encoder_within_the_optimizer(run):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = nn.Linear(5, 2), nn.Linear(5, 2).requires_grad_(False)

        def forward(self, x):
            self.key.weight.data = 0.8 * self.key.weight.data + 0.2 * self.query.weight.data
            return self.query(x) + self.key(x)

    model = run.build(Model)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in run.steps(optimizer, 12):
        run.trouble(step == 8)
        optimizer.zero_grad()
        samples = run.backward(model, step)
        if step > 9:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        run.step(optimizer, samples)
    return model.state_dict()


@case("trainers")
def a_thawed_parameter_is_merged_at_once(run):
    model = run.build(mlp)
    model[0].requires_grad_(False)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.5), model)
    for step in range(3):
        model[0].requires_grad_(step > 0)
        optimizer.zero_grad()
        samples = run.backward(model, step)
        if step > 0:
            model[0].weight.grad.clamp_(-0.05, 0.05)
        run.step(optimizer, samples)
    return model.state_dict()


@case("trainers", killed=True)
def a_second_phase_with_an_average_and_counters(run):
    model, progress = run.build(mlp), {"best": 9.0}
    first = run.wrap(torch.optim.Adam(model.parameters(), 0.02), model)
    getattr(first, "register_state", dict)(progress=progress)
    for step in run.steps(first, 2):
        first.zero_grad()
        run.step(first, run.backward(model, step))
    second = run.wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model)
    average = torch.optim.swa_utils.AveragedModel(model)
    for step in run.steps(second, 10):
        run.trouble(step == 7)
        second.zero_grad()
        run.step(second, run.backward(model, step % 3))
        average.update_parameters(model)
        progress["best"] = min(progress["best"], float(model[2].bias.detach().sum()))
    return average.state_dict(), progress


@case("pservers", killed=True)
def a_teacher_that_follows_at_the_top_of_the_loop(run):
    both = run.build(
        lambda: nn.ModuleList([nn.Linear(5, 2), nn.Linear(5, 2).requires_grad_(False)])
    )
    optimizer = run.wrap(torch.optim.SGD(both.parameters(), 0.1), both)
    loader = run.loader(points(32), 8)
    for epoch in loader.epochs(3):
        for x, y in loader:
            run.trouble(epoch == 2)
            both[1].weight.data.lerp_(both[0].weight.data, 0.2)
            optimizer.zero_grad()
            functional.mse_loss(both[0](x) + both[1](x), y).backward()
            optimizer.step()
    return both.state_dict()


class Remembering(nn.Module):
    """It has extra state, a buffer that comes late, and a frozen teacher."""

    def __init__(self):
        super().__init__()
        self.student = mlp()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(2))
        self.calls = np.int64(0)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls += 1
        if self.calls == 2:
            self.register_buffer("late", self.student[2].bias.detach().clone())
        self.centre += 0.01
        return (
            self.student(x)
            + self.teacher(x) / float(self.calls)
            + self.centre
            + getattr(self, "late", 0)
        )


@case("pservers", killed=True)
def all_that_a_model_holds(run):
    model = run.build(Remembering)
    optimizer = run.wrap(torch.optim.Adam(model.student.parameters(), 0.02), model)
    lr = torch.optim.lr_scheduler
    parts = [lr.LinearLR(optimizer, total_iters=4), lr.CosineAnnealingLR(optimizer, 9)]
    schedule = lr.SequentialLR(optimizer, parts, [4])
    for step in run.steps(optimizer, 12):
        run.trouble(step == 8)
        optimizer.zero_grad()
        run.step(optimizer, run.backward(model, step))
        schedule.step()
        model.centre *= 0.9
        for ours, theirs in zip(
            model.teacher.parameters(), model.student.parameters(), strict=True
        ):
            ours.data.lerp_(theirs.data, 0.1 * (step > 2))
    return {**model.state_dict(), "_extra_state": int(model.calls)}


@case("pservers", killed=True)
def edits_of_the_optimizers_state(run):
    model = run.build(mlp)
    inner = torch.optim.Adam(model.parameters(), 0.02)
    optimizer = run.wrap(inner, model)
    for step in run.steps(optimizer, 12):
        run.trouble(step == 8)
        optimizer.zero_grad()
        run.step(optimizer, run.backward(model, step))
        if step == 1:
            del optimizer.state[model[0].bias]
        if step == 5:
            inner.state[model[0].weight]["exp_avg"].mul_(-1)
        if step == 9:
            optimizer.state = type(torch.optim.SGD(model.parameters()).state)(dict)
    return model.state_dict(), optimizer.state_dict()["state"]


if __name__ == "__main__":
    run = Wrapped()
    result = CASES[sys.argv[1]](run)
    torch.save([result, run.optimizer.update], f"result{run.rank}.pt")
