"""The part that compares one training step of `se_resnext50` with PyTorch's, update by update."""

import math
import re

import numpy as np
import torch
from torch.nn import functional

from tests.cuda.gpu_check import accuracy
from tests.cuda.gpu_check.context import Failure, attempt_each, log
from tests.cuda.gpu_check.tensor_files import TensorFile
from tests.processes.se_resnext import SeResNeXt50
from tools.bench.se_resnext import PRECISION_FLAGS

# How many standard deviations a ReLU's input starts from 0.
BIAS = 3.0


def write_batch(rows, side):
    images = torch.randn(rows, 3, side, side) + torch.linspace(-1, 1, rows).view(-1, 1, 1, 1)
    labels = torch.randint(1000, (rows,))
    np.savez("batch.npz", image=images.numpy(), label=labels.numpy())
    return images, labels


def condition(tensors):
    """Edits the starting weights so that every tensor gets a gradient, and rounding matters little.

    A block's last scale starts at 0, which would keep all gradients from the block. And with the
    ReLUs' inputs centred on 0, bf16 flips so many that PyTorch's own gradients are off by a fifth.
    So the biases turn three channels in four mostly on, and the fourth mostly off.
    """
    for name, tensor in tensors.items():
        if not re.fullmatch(r"layer.*(bn.|downsample\.1|se\.fc1)\.bias", name):
            continue
        tensor[:] = torch.where(torch.arange(len(tensor)) % 4 == 3, -BIAS, BIAS)
        if name.endswith("bn3.bias"):
            tensor *= tensors[name.replace("bias", "weight")].uniform_(0.1, 0.2)


def write_start(context):
    """Writes the built-in model as start.safetensors, fit for comparing. Returns its tensors."""
    flags = ["--model=se_resnext50", "--data=batch.npz", "--steps=0", "--device=cpu"]
    file = TensorFile(context.train(*flags, save=True).model)
    # PyTorch would draw other masks.
    program, count = re.subn(r"dropout \{.*?\}", "identity {}", file.metadata["gradwire.program"])
    if count != 1:
        raise Failure(f"se_resnext50 has {count} dropouts, not 1")
    file.metadata["gradwire.program"] = program
    tensors = accuracy.as_tensors(file)
    condition(tensors)
    file.write("start.safetensors")
    return tensors


def step_in_pytorch(start, batch, precision, device):
    """Returns what the step adds to each weight and each running statistic."""
    dtype = accuracy.dtype_of(precision)
    model = SeResNeXt50().to(device, dtype)
    model.head[-1].p = 0
    state = model.state_dict()
    for name, tensor in start.items():
        state[name].copy_(tensor.view_as(state[name]))
    with accuracy.forward_in(precision, device):
        loss = functional.cross_entropy(model(batch[0].to(device, dtype)), batch[1].to(device))
    loss.backward()
    log(f"PyTorch's loss in {precision} is {loss.item():.7f}")
    updates = {name: state[name].flatten().cpu().double() - x for name, x in start.items()}
    return updates | {n: -accuracy.LARGE_RATE * p.grad.cpu() for n, p in model.named_parameters()}


def by_layer(updates):
    """Joins each layer's weight and bias. A bias's gradient all but cancels if a batch
    normalization follows, and rounding would then be large beside the bias's update alone."""
    layers = {}
    for name, update in updates.items():
        layers.setdefault(re.sub(r"\.(weight|bias)$", "", name), []).append(update.flatten())
    return {name: torch.cat(tensors) for name, tensors in layers.items()}


def least_tolerance(rows, side):
    """In float32 so few ReLUs flip that PyTorch's own error is a matter of luck. One flip changes
    one term of a scale's gradient, by BIAS times that element's gradient. This allows for an
    element whose gradient is 4 times the typical one, in the layer with the fewest terms."""
    return 4 * BIAS / math.sqrt(rows * 1024 * (side // 32) ** 2)


def compare_step(context, precision):
    torch.manual_seed(0)
    rows, side = context.size((16, 224), (8, 96))
    batch, device = write_batch(rows, side), context.options.pytorch_device
    start = write_start(context)
    exact, rounded = (
        by_layer(step_in_pytorch(start, batch, each, device)) for each in ("float64", precision)
    )
    pytorchs = accuracy.relative_errors(rounded, exact)
    tolerances = accuracy.tolerances_from_pytorch(pytorchs, least_tolerance(rows, side))
    torch.cuda.empty_cache()
    flags = ["--model=start.safetensors", "--data=batch.npz", f"--batch_size={rows}", "--steps=1"]
    flags += [f"--lr={accuracy.LARGE_RATE}", *PRECISION_FLAGS[precision]]

    def compare(variant):
        cluster = (2, 2) if variant == "2 trainers" else None
        choice = "--nodeterministic" if variant == "any engine" else "--deterministic"
        job = context.train(*flags, choice, cluster=cluster, save=True)
        log(f"Gradwire's loss with {variant} is {job.losses()[0]:.7f}")
        errors = accuracy.relative_errors(by_layer(accuracy.read_updates(start, job.model)), exact)
        return f"{variant}: {accuracy.judge(errors, tolerances, pytorchs)}"

    summaries = attempt_each(compare, ["1 process", "2 trainers", "any engine"])
    return "\n".join([f"{rows} images of {side}x{side}", *summaries])
