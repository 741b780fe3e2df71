"""Training scripts that run on Gradwire, and also on plain PyTorch with the global batch."""

import copy
import io
import os
import sys

import torch
from torch import nn
from torch.nn import functional

import gradwire
import gradwire.torch as gw
from examples import click_model, language_model

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Plain:
    """The reference."""

    rank, size, clip_norm = 0, 1, None

    def wrap(self, optimizer, model, clip_norm=None):
        self.model, self.clip_norm = model, clip_norm
        return optimizer

    def step(self, optimizer, samples):
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        optimizer.step()

    def join(self, optimizer):
        pass

    def part(self, *tensors):
        return [x.tensor_split(self.size)[self.rank] for x in tensors]

    def build(self, make):
        """Only trainer 0 gets the reference's weights, and all go on with the same data."""
        torch.manual_seed(self.rank)
        model = make()
        torch.manual_seed(99)
        return model

    def train(self, optimizer, model, steps, make_batch, schedule=None):
        for _ in range(steps):
            *x, y = self.part(*make_batch())
            optimizer.zero_grad()
            scores = model(*x)
            lose = functional.mse_loss if y.is_floating_point() else functional.cross_entropy
            lose(scores, y).backward()
            self.step(optimizer, len(y))
            if schedule:
                schedule.step()


class Wrapped(Plain):
    rank, size = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))

    def wrap(self, optimizer, model, clip_norm=None):
        return gw.DistributedOptimizer(optimizer, model, clip_norm=clip_norm)

    def step(self, optimizer, samples):
        optimizer.step(samples=samples)

    def join(self, optimizer):
        optimizer.join()


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))


def points(rows=11):
    return torch.randn(rows, 5), torch.randn(rows, 2)


def images(rows=7):
    """The mean drifts along the rows, so each trainer's own statistics would be far off."""
    drift = torch.linspace(-2, 2, rows).view(-1, 1, 1, 1)
    return torch.randn(rows, 3, 8, 8) + drift, torch.randint(4, (rows,))


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, bias=False),
        NormThenTanh(6, momentum=None),
        nn.Conv2d(6, 8, 3, bias=False),
        nn.BatchNorm2d(8, affine=False),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(128, 4),
    )


def states(optimizer):
    return optimizer.state_dict()["state"]


@case
def cnn(run):
    model = run.build(convolutions).to(memory_format=torch.channels_last)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-3), model)
    addresses = [p.data_ptr() for p in model.parameters()]
    run.train(optimizer, model, 20, images)
    assert addresses == [p.data_ptr() for p in model.parameters()]
    return model.state_dict(), states(optimizer), model.eval()(images()[0])


@case
def transformer(run):
    model = run.build(language_model.Model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0, "lr": 3e-3},
    ]
    # A key's bias has no gradient but rounding, which Adam would magnify with its usual eps.
    optimizer = run.wrap(torch.optim.AdamW(groups, 1e-3, eps=1e-6), model, clip_norm=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    def batch():
        text = torch.randint(40, (5, 17))
        return text[:, :-1], text[:, 1:]

    run.train(optimizer, lambda x: model(x).transpose(1, 2), 20, batch, schedule)
    return model.state_dict()


@case
def clicks(run):
    torch.manual_seed(1)
    batches = [click_model.impressions(51) for _ in range(20)]
    known = torch.cat([x.flatten() for batch in batches for x in batch[:3]]).unique()
    start = {name: torch.randn(len(known), 16) / 10 for name in ("users", "items", "history")}
    model = run.build(click_model.Model)
    plain = type(run) is Plain
    for name, rows in start.items():
        if plain:
            kind = nn.EmbeddingBag if name == "history" else nn.Embedding
            setattr(model, name, kind.from_pretrained(rows, freeze=False))
        else:
            getattr(model, name).load(known, rows + run.rank)
    if plain:
        batches = [
            (*(torch.searchsorted(known, x.contiguous()) for x in b[:3]), b[3]) for b in batches
        ]
    groups = [{"params": module.parameters()} for module in model.children()]
    # The history has an optimizer of its own, which the reference needs as a group.
    groups[2]["lr"] = 0.1 if plain else 5
    optimizer = run.wrap(torch.optim.Adagrad(groups, 0.05, eps=1e-4), model, clip_norm=0.2)
    run.train(optimizer, model, 20, iter(batches).__next__)
    if plain:
        return model.tower.state_dict(), [getattr(model, name).weight for name in start]
    exports = [getattr(model, name).export() for name in start]
    return model.tower.state_dict(), [rows[ids.argsort()] for ids, rows in exports]


@case
def accumulation(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.01), model)
    for step, passes in enumerate([3, 3, 1, 2, 2, 2]):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for _ in range(passes):
            x, y = run.part(*points())
            functional.mse_loss(model(x), y).backward()
        # What a skipped step has sent must not count.
        if step != 4:
            run.step(optimizer, len(y))
    return model.state_dict()


@case
def frozen_unused_and_tied(run):
    def make():
        layers = nn.ModuleDict(
            {name: nn.Linear(5, 5) for name in ("a", "tied", "rare", "never", "outside")}
        )
        layers.tied.weight = layers.a.weight
        layers.words = nn.Embedding(11, 5, sparse=True)
        layers.register_buffer("mask", torch.rand(3) > 0.5)
        layers.register_buffer("places", torch.randperm(4).expand(2, 4))
        layers.register_buffer("seen", torch.rand((), dtype=torch.float64))
        return layers

    model = run.build(make)
    scale = run.build(lambda: nn.Parameter(torch.rand(())))
    model.outside.requires_grad_(False)
    model.a.bias.requires_grad_(False)
    trained = [p for name, p in model.named_parameters() if "outside" not in name]
    optimizer = run.wrap(torch.optim.Adagrad([*trained, scale], 0.1, eps=1e-4), model)
    for step in range(6):
        model.a.bias.requires_grad_(step > 2)
        x, ids = run.part(torch.randn(11, 5), torch.arange(11))
        y = model.outside(model.tied(model.a(x + model.words(ids)).tanh())) * scale
        # Only the last trainer has this row.
        if step % 2 and ids[-1] == 10:
            y = torch.cat([y[:-1], model.rare(y[-1:])])
        optimizer.zero_grad()
        y.square().mean().backward()
        model.seen = model.seen + 1
        run.step(optimizer, len(x))
    return model.state_dict(), scale, states(optimizer)


@case
def edited_gradients(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(3):
        x, y = run.part(*points())
        optimizer.zero_grad()
        functional.mse_loss(model(x), y).backward()
        model[0].weight.grad.data[step].mul_(-3)
        model[0].bias.grad = model[0].bias.grad * 2
        model[2].weight.grad.zero_()
        model[2].bias.grad = None
        run.step(optimizer, len(x))
    return model.state_dict()


@case
def edited_weights(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model)
    for _ in range(4):
        run.train(optimizer, model, 1, points)
        model[0].weight.data.clamp_(-0.2, 0.2)
        model[2].weight.data = model[2].weight.data / 2
    return model.state_dict()


@case
def reset_state(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 0.01), model)
    for _ in range(2):
        optimizer.state.clear()
        run.train(optimizer, model, 3, points)
    return model.state_dict()


@case
def rate_of_zero(run):
    model = run.build(mlp)
    inner = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(inner, lambda i: [1, 1, 0.1, 0.1, 0][min(i, 4)])
    optimizer = run.wrap(inner, model)
    run.train(optimizer, model, 4, points, schedule)
    stopped = copy.deepcopy(model.state_dict())
    run.train(optimizer, model, 3, points, schedule)
    assert all(torch.equal(stopped[name], x) for name, x in model.state_dict().items())
    return stopped


@case
def long_adam(run):
    """The tensor has two blocks."""
    model = run.build(lambda: nn.Embedding(300, 900))
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), 1e-3, weight_decay=0.01), model)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=1000)
    target = 5 + torch.rand(300, 900)
    for step in range(1000):
        model.weight.grad = model.weight.detach() - target * (1 + step % 3)
        run.step(optimizer, 1)
        schedule.step()
    return model.weight, states(optimizer)


@case
def uneven_data(run):
    """Three trainers have 10, 7 and 0 batches in each epoch."""
    model = run.build(convolutions)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.02, 0.9), model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        batches = [images(7 if step < 7 else 4) for step in range(10)]
        if run.size > 1:
            own = [slice(0, 4), slice(4, 7), slice(0, 0)][run.rank]
            batches = [(x[own], y[own]) for x, y in batches if len(y[own])]
        for x, y in batches:
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            run.step(optimizer, len(y))
            model[-1].weight.data.clamp_(-0.05, 0.05)
        run.join(optimizer)
        schedule.step()
    return model.state_dict()


@case
def empty_parts(run):
    model = run.build(convolutions)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.02), model)
    run.train(optimizer, model, 3, lambda: images(2))
    return model.state_dict()


@case
def saved_and_loaded(run):
    """The state comes from plain PyTorch, and later goes back to an earlier step."""
    model = run.build(convolutions).to(memory_format=torch.channels_last)
    inner = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6)
    Plain().train(inner, model, 2, images)
    optimizer = run.wrap(inner, model)
    run.train(optimizer, model, 3, images)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    optimizer.param_groups[0]["lr"] = 0.1
    run.train(optimizer, model, 2, images)
    file.seek(0)
    for target, state in zip((model, optimizer), torch.load(file), strict=True):
        target.load_state_dict(state)
    run.train(optimizer, model, 3, images)
    return model.state_dict(), states(optimizer)


@case
def compiled(run):
    model = run.build(convolutions)
    fast = model if type(run) is Plain else torch.compile(model, backend="aot_eager")
    optimizer = run.wrap(torch.optim.SGD(fast.parameters(), 0.02, 0.9), fast)
    run.train(optimizer, fast, 4, images)
    return model.state_dict()


@case
def one_rank_evaluates_and_exports(run):
    model = run.build(convolutions)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.02), model)
    x, _ = images()
    for _ in range(2):
        run.train(optimizer, model.train(), 2, images)
        if run.rank == 0:
            scores = model.eval()(x)
            torch.save(model, file := io.BytesIO())
            file.seek(0)
            exported = torch.export.export(model, (x,)).module()
            for other in (torch.load(file, weights_only=False), copy.deepcopy(model), exported):
                torch.testing.assert_close(other(x), scores)
            copy.deepcopy(model).train()(x).sum().backward()
    return model.state_dict()


@case
def loader_workers(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)

    def in_worker(_):
        try:
            run.step(optimizer, 1)
        except gradwire.JobError as error:
            assert "forked process" in str(error)
        else:
            raise AssertionError("a child has made a step")

    x, y = points(33)
    check = None if type(run) is Plain else in_worker
    # Tensors would come through a socket whose path is too long in a test's folder.
    loader = torch.utils.data.DataLoader(
        range(33),
        11,
        num_workers=2,
        collate_fn=list,
        worker_init_fn=check,
        multiprocessing_context="fork",
    )
    for _ in range(2):
        run.train(optimizer, model, 3, ((x[rows], y[rows]) for rows in loader).__next__)
    return model.state_dict()


@case
def scaled_losses(run):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(5):
        x, y = run.part(*points())
        optimizer.zero_grad()
        scaler.scale(functional.mse_loss(model(x), y) * (1e38 if step == 1 else 1)).backward()
        if step == 3:
            scaler.unscale_(optimizer)
        scaler.step(optimizer, **({} if type(run) is Plain else {"samples": len(y)}))
        scaler.update()
    return model.state_dict(), scaler.get_scale()


if __name__ == "__main__":
    torch.save(CASES[sys.argv[1]](Wrapped()), f"result{Wrapped.rank}.pt")
