"""The part that compares each pass of the built-in models' convolutions with PyTorch's.

A trainer shows only its weights, so each convolution sits in a branch of a model whose gradients
reveal all three passes:

    x = scales[sample, channel] * input[channel, row, column]
    y = convolve(x, weight)
    output[sample, filter] = the sum of y * probe[filter, row, column] over rows and columns

The gradient of `probe` is a randomly weighted sum of y over the samples. That of `input` is such a
sum of the gradient of x, and that of `weight` is the third pass itself. The files stay small, since
only the scales and the labels have a batch axis.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.cuda.gpu_check import accuracy
from tests.cuda.gpu_check.context import attempt_each
from tests.cuda.gpu_check.tensor_files import write_tensors
from tests.processes.se_resnext import SeResNeXt50
from tools.bench.se_resnext import PRECISION_FLAGS

# The outputs are this small beside the labels, so that an error in the forward pass does not reach
# the backward ones.
OUTPUT_SIZE = 0.01
# The most roundings that lie on the way to a gradient, apart from those of sums. TF32 rounds only
# the convolution's two factors.
ROUNDINGS = {"float32": 12, "tf32": 2, "bf16": 12}


@dataclass(frozen=True)
class Convolution:
    channels: int
    side: int
    filters: int
    kernel: int
    stride: int = 1
    padding: int = 0
    groups: int = 1

    def __str__(self):
        shape = f"c{self.channels}_hw{self.side}_k{self.filters}_r{self.kernel}"
        return f"{shape}_s{self.stride}_g{self.groups}"

    @property
    def output_side(self):
        return (self.side + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def reads_images(self):
        """No model needs the gradient of its images."""
        return self.channels <= 3

    def terms(self, rows):
        """For each trained tensor, the length of the sums in the pass that its gradient shows."""
        window = self.kernel**2
        terms = {"probe": self.channels // self.groups * window}
        terms |= {} if self.reads_images else {"input": self.filters // self.groups * window}
        return terms | {"weight": rows * self.output_side**2}


# Shapes that suit Winograd's and Fourier's transforms. They show whether cuDNN has an engine that
# uses one and does not say so.
TRANSFORMABLE = [
    *(
        Convolution(c, side, c, 3, padding=1)
        for c, side in [(16, 32), (64, 16), (256, 8), (512, 4)]
    ),
    *(Convolution(c, side, 2 * c, 5, padding=2) for c, side in [(6, 14), (32, 14), (96, 9)]),
    *(Convolution(96, 14, 96, k, padding=k // 2, groups=g) for k, g in [(3, 96), (5, 2), (7, 1)]),
]


def list_convolutions(side):
    """The distinct convolutions of lenet and of each stage of se_resnext50, and some others."""
    stages, seen = {"lenet": [Convolution(1, 28, 20, 5), Convolution(20, 12, 50, 5)]}, set()
    stages["others"] = TRANSFORMABLE
    model = SeResNeXt50().eval()
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}

    def note(layer, inputs):
        window = layer.kernel_size[0], layer.stride[0], layer.padding[0]
        found = Convolution(*inputs[0].shape[1:3], layer.out_channels, *window, layer.groups)
        if found not in seen:
            seen.add(found)
            stages.setdefault(names[layer].split(".")[0], []).append(found)

    for layer in names:
        layer.register_forward_pre_hook(note)
    with torch.no_grad():
        model(torch.zeros(1, 3, side, side))
    return stages


def tolerance(precision, terms):
    """Roundings that are independent add up as the root of their number. So do those of a sum in
    float32, and tensor cores also cut such a sum short after every 8 terms, always toward 0."""
    unit = accuracy.ROUNDING["float32"]
    of_values = math.sqrt(ROUNDINGS[precision]) * accuracy.ROUNDING[precision]
    of_sums = 2 * unit * math.sqrt(terms) + (0 if precision == "float32" else unit * terms / 8)
    return of_values + of_sums


class Branch:
    """One convolution with its random tensors."""

    def __init__(self, conv, rows):
        self.conv, fan_in = conv, conv.channels // conv.groups
        output = conv.filters, conv.output_side, conv.output_side
        self.scales = torch.randn(rows, conv.channels, 1, 1)
        self.labels = torch.randn(rows, conv.filters)
        weight = torch.randn(conv.filters, fan_in, conv.kernel, conv.kernel)
        self.tensors = {
            f"{conv}.input": torch.randn(conv.channels, conv.side, conv.side),
            f"{conv}.weight": weight / math.sqrt(weight[0].numel()),
            f"{conv}.probe": torch.randn(output) * OUTPUT_SIZE / conv.output_side,
        }

    def program(self):
        c, lines = self.conv, []
        for name, tensor in self.tensors.items():
            role = "FROZEN" if name.endswith(".input") and c.reads_images else "TRAINED"
            shape = list(tensor.shape)
            lines.append(f'parameters {{ name: "{name}" shape: {shape} constant: 0 role: {role} }}')
        window = f"stride: {c.stride} padding: {c.padding} groups: {c.groups}"
        multiply = "binary { function: MUL }"
        return f"""{" ".join(lines)}
            inputs {{ name: "{c}.scales" shape: [{c.channels}, 1, 1] }}
            nodes {{ inputs: ["{c}.scales", "{c}.input"] output: "{c}.x" {multiply} }}
            nodes {{ inputs: ["{c}.x", "{c}.weight"] output: "{c}.y" conv {{ {window} }} }}
            nodes {{ inputs: ["{c}.y", "{c}.probe"] output: "{c}.z" {multiply} }}
            nodes {{ inputs: "{c}.z" output: "{c}.output" reduce {{ axes: [2, 3] }} }}
        """

    def updates_in_pytorch(self, output_count, precision, device):
        """The step's updates, if the loss is a mean over `output_count` outputs of all branches."""
        c, dtype = self.conv, accuracy.dtype_of(precision)
        leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in self.tensors.values()]
        image, weight, probe = leaves
        with accuracy.forward_in(precision, device):
            x = self.scales.to(image) * image
            y = functional.conv2d(x, weight, None, c.stride, c.padding, groups=c.groups)
        (((y * probe).sum((2, 3)) - self.labels.to(image)).square().sum() / output_count).backward()
        updates = zip(self.tensors, leaves, strict=True)
        return {name: -accuracy.LARGE_RATE * leaf.grad.cpu() for name, leaf in updates}


def write_job(stage, branches):
    """Writes a model with these branches, its weights and a batch. Returns their flags."""
    outputs = ", ".join(f'"{branch.conv}.output"' for branch in branches)
    end = f'nodes {{ inputs: [{outputs}] output: "all" concat {{ axis: 1 }} }} output: "all"'
    Path(f"{stage}.textproto").write_text("".join(b.program() for b in branches) + end)
    tensors = {name: x.numpy() for branch in branches for name, x in branch.tensors.items()}
    write_tensors(f"{stage}.safetensors", tensors)
    scales = {f"{branch.conv}.scales": branch.scales.numpy() for branch in branches}
    np.savez(f"{stage}.npz", **scales, label=torch.cat([b.labels for b in branches], 1).numpy())
    files = {"model": "textproto", "init_from": "safetensors", "data": "npz"}
    return [f"--{flag}={stage}.{suffix}" for flag, suffix in files.items()]


def errors_of(updates, exact):
    """The norm shows many small errors, and the largest element a few large ones."""
    by_norm, by_largest = (accuracy.relative_errors(updates, exact, p) for p in (2, math.inf))
    return {name: max(by_norm[name], by_largest[name]) for name in exact}


def compare_stage(context, precision, stage, convolutions):
    rows, device = context.size(64, 4), context.options.pytorch_device
    branches = [Branch(conv, rows) for conv in convolutions]
    flags = [*write_job(stage, branches), *PRECISION_FLAGS[precision], "--loss=mse", "--steps=1"]
    flags += [f"--batch_size={rows}", f"--lr={accuracy.LARGE_RATE}"]
    job, _ = context.profile(f"convolutions of {stage} {precision}", *flags, save=True)
    output_count = sum(branch.labels.numel() for branch in branches)
    start, exact, pytorchs, tolerances = {}, {}, {}, {}
    for branch in branches:
        start |= branch.tensors
        exact |= branch.updates_in_pytorch(output_count, "float64", device)
        pytorchs |= branch.updates_in_pytorch(output_count, precision, device)
        for tensor, terms in branch.conv.terms(rows).items():
            # The gradients of `input` and `probe` go on to add up the samples.
            tolerances[f"{branch.conv}.{tensor}"] = tolerance(precision, terms + rows)
    torch.cuda.empty_cache()
    exact = {name: exact[name] for name in tolerances}
    errors = errors_of(accuracy.read_updates(start, job.model), exact)
    return f"{stage}: {accuracy.judge(errors, tolerances, errors_of(pytorchs, exact))}"


def compare_all(context, precision):
    torch.manual_seed(0)
    stages = list_convolutions(context.size(224, 32))
    summaries = attempt_each(lambda s: compare_stage(context, precision, s, stages[s]), stages)
    return "\n".join([f"{sum(map(len, stages.values()))} shapes", *summaries])
