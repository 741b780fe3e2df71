"""Scripts whose loops and state must outlast a restart."""

import copy
import time

import numpy as np
import torch
from script_runs import case, points
from torch import nn
from torch.nn import functional
from training_cases import mlp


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


@case("pservers", killed=True)
def edits_of_the_state_beside_a_slow_trainer(run):
    """One trainer comes late to each edit or load, and must find the state of one process."""
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.02), model)
    bias, seen = model[0].bias, []

    def delay(rank):
        time.sleep(0.2 * (run.size > 1 and run.rank == rank))

    for step in run.steps(optimizer, 5):
        run.trouble(step == 4)
        run.step(optimizer, run.backward(model, step))
        optimizer.zero_grad()
        delay(rank=1)
        if step in (0, 2):
            del optimizer.state[bias]
    loaded = copy.deepcopy(optimizer.state_dict())
    loaded["state"][1]["exp_avg"].fill_(1)
    delay(rank=0)
    optimizer.load_state_dict(loaded)
    seen.append(optimizer.state[bias]["exp_avg"].clone())
    delay(rank=1)
    optimizer.state[bias]["exp_avg"].mul_(3)
    run.join(optimizer)
    seen.append(optimizer.state[bias]["exp_avg"].clone())
    return {**model.state_dict(), "seen": torch.stack(seen)}


@case("trainers")
def a_loaded_state_of_other_types_before_clipping(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.02), model)
    moments = [torch.full_like(p, 0.3, dtype=torch.bfloat16) for p in model.parameters()]
    state = {i: {"step": 7, "exp_avg": x, "exp_avg_sq": x} for i, x in enumerate(moments)}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    for step in range(3):
        samples = run.backward(model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        run.step(optimizer, samples)
        optimizer.zero_grad()
    return model.state_dict()
