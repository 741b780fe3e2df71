"""Training scripts for a model on the emulated device, which also run on plain PyTorch.

As a program it is one trainer of several jobs in turn, each given as CASE=ENDPOINTS.
"""

import os
import sys

import torch
import training_cases
from emulated_device import DEVICE, STATE
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tests.processes.se_resnext import SeResNeXt50


class Plain(training_cases.Plain):
    device = torch.device("cpu")

    def __init__(self):
        # For each step that `fit` has made.
        self.waits = []

    def finish_step(self, optimizer, loss, samples, scaler):
        scaler.step(optimizer)

    def fit(self, optimizer, model, batches, scaler=None):
        """Trains with the data and the loss on the model's device, and counts the waits."""
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for batch in batches:
            x, y = (part.to(self.device) for part in self.part(*batch))
            before = STATE.waits
            optimizer.zero_grad()
            lose = functional.mse_loss if y.is_floating_point() else functional.cross_entropy
            loss = lose(model(x), y)
            scaler.scale(loss).backward()
            self.finish_step(optimizer, loss, len(y), scaler)
            scaler.update()
            self.waits.append(STATE.waits - before)


class Wrapped(Plain, training_cases.Wrapped):
    def __init__(self, device=DEVICE):
        super().__init__()
        self.device = device

    def wrap(self, optimizer, model):
        self.optimizer = super().wrap(optimizer, model)
        return self.optimizer

    def finish_step(self, optimizer, loss, samples, scaler):
        scaler.step(optimizer, samples=samples, loss=loss)

    def build(self, make):
        """The scores go where the data came from, which in `training_cases` is the CPU."""
        model = super().build(make).to(self.device)

        def forward(x):
            return type(model).forward(model, x.to(self.device)).to(x.device)

        model.forward = forward
        return model

    def run(self, case):
        """Runs a whole job, and returns the results on the CPU."""
        try:
            results = CASES[case](self)
        finally:
            self.optimizer.__exit__(*sys.exc_info())
        return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), results)


SHARED = ["cnn", "accumulation", "edited_gradients", "edited_weights", "empty_parts", "uneven_data"]
CASES = {name: training_cases.CASES[name] for name in SHARED}


def case(function):
    CASES[function.__name__] = function
    return function


def points(steps):
    return [training_cases.points() for _ in range(steps)]


@case
def se_resnext(run):
    model = run.build(lambda: SeResNeXt50(classes=10))
    model.head[-1].p = 0
    # As they are made, the blocks pass no gradient to their convolutions.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.1)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 1e-4), model)
    batches = [(torch.randn(8, 3, 16, 16), torch.randint(10, (8,))) for _ in range(2)]
    run.fit(optimizer, model, batches)
    return model.state_dict()


@case
def overflow(run):
    model = run.build(training_cases.mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024)
    batches = points(4)
    batches[1][1].mul_(1e38)
    run.fit(optimizer, model, batches, scaler)
    return model.state_dict(), scaler.get_scale()


@case
def swapped_elements(run):
    """Through `.data`, within a row of a checksum and between two rows."""
    model = run.build(lambda: nn.Sequential(nn.Linear(5, 600), nn.Tanh(), nn.Linear(600, 2)))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.01), model)

    def swap(x, distance):
        pair = x.data.view(-1)[: distance + 1 : distance]
        pair.copy_(pair.flip(0))

    for step, (x, y) in enumerate(points(3)):
        optimizer.zero_grad()
        functional.mse_loss(model(x), y).backward()
        if step == 1:
            swap(model[0].weight, 1024)
            swap(model[0].bias, 1)
            swap(model[2].weight.grad, 1024)
            swap(model[2].bias.grad, 1)
        run.step(optimizer, len(y))
    return model.state_dict()


@case
def unusual_tensors(run):
    def make():
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)), nn.Linear(5, 2))
        model.unused = nn.Parameter(torch.rand(3))
        model.rare = nn.Parameter(torch.rand(3))
        model.narrow = nn.Parameter(torch.rand(3).bfloat16())
        model.register_buffer("mask", torch.rand(3) > 0.5)
        model.register_buffer("seen", torch.rand((), dtype=torch.float64))
        return model

    model = run.build(make)
    model.register_buffer("places", torch.arange(4).to(run.device).expand(2, 4))
    model.on_host = nn.Parameter(torch.ones(2))
    outside, thawed = model[1].requires_grad_(False), model[2].requires_grad_(False)
    trained = [p for name, p in model.named_parameters() if not name.startswith("1.")]
    optimizer = run.wrap(torch.optim.SGD(trained, 0.125), model)
    for step, batch in enumerate(points(4)):
        thawed.requires_grad_(step > 1)
        x, y = run.part(*batch)
        optimizer.zero_grad()
        (functional.mse_loss(model(x) * model.on_host, y) + model.narrow.sum().cpu()).backward()
        # Every second edit restores the old value, and no update comes between them.
        model.rare.data.neg_()
        if step == 3:
            model.rare.sum().backward()
        # The other trainers must get these from trainer 0.
        if run.rank == 0:
            model.seen = model.seen + 1
            model.mask.data.logical_not_()
            model.places[0].add_(1)
            outside.bias.mul_(0.5)
        run.step(optimizer, len(y))
    return model.state_dict()


@case
def moved_after_wrapping(run):
    model = Plain().build(training_cases.mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for device in (run.device, "cpu", run.device):
        for parameter in model.parameters():
            # `model.to` keeps the parameter's identity for CUDA, but not for the emulated device.
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to(device)))
        for x, y in points(2):
            optimizer.zero_grad()
            functional.mse_loss(model(x.to(device)).cpu(), y).backward()
            run.step(optimizer, len(y))
    return model.state_dict()


if __name__ == "__main__":
    results = {}
    for job in sys.argv[1:]:
        name, os.environ["GRADWIRE_ENDPOINTS"] = job.split("=")
        results[name] = Wrapped().run(name)
    torch.save(results, "results.pt")
