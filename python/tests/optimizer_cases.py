"""Scripts with every kind of optimizer, and with several."""

import inspect

import numpy as np
import torch
from script_runs import Plain, case, generator
from torch import nn
from torch.nn import functional
from training_cases import mlp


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
