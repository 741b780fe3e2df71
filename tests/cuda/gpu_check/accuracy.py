"""Measures results against PyTorch's in float64, and judges them by given tolerances."""

import contextlib
import math
import statistics

import torch

from tests.cuda.gpu_check.context import Failure, log
from tests.cuda.gpu_check.tensor_files import TensorFile

# The most that one rounding changes a value by, relative to the value. Hardware may cut a TF32
# factor short instead of rounding it, so that one is a whole unit in the last place.
ROUNDING = {"float32": 2.0**-24, "tf32": 2.0**-10, "bf16": 2.0**-8}
# One step of SGD at this rate moves a weight so far that rounding the new weight to float32 loses
# nothing of the gradient.
LARGE_RATE = 2.0**30
# How many times PyTorch's own error is allowed. Two right results differ by chance in their errors.
MARGIN = 3
# A result of zeros has an error of 1, so a tolerance must stay well below that to mean anything.
LOOSEST_TOLERANCE = 0.6


def dtype_of(precision):
    return torch.float64 if precision == "float64" else torch.float32


@contextlib.contextmanager
def forward_in(precision, device):
    """Makes PyTorch compute in this precision. Backward belongs after the block, and keeps it."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
        yield


def as_tensors(file):
    """Flat tensors that share their memory with a TensorFile."""
    return {name: torch.frombuffer(x, dtype=torch.float32) for name, x in file.tensors.items()}


def read_updates(start, path):
    """What a job has added to each of its starting tensors."""
    saved = as_tensors(TensorFile(path))
    return {name: saved[name].double() - x.flatten().double() for name, x in start.items()}


def relative_errors(results, exact, order=2):
    """For each exact tensor, the norm of the result's error over the tensor's own norm."""
    errors = {}
    for name, wanted in exact.items():
        wanted, result = (x.detach().flatten().cpu().double() for x in (wanted, results[name]))
        if not 0 < (size := wanted.norm(order).item()) < math.inf:
            raise Failure(f"the reference for {name} has the norm {size}")
        errors[name] = (result - wanted).norm(order).item() / size
    return errors


def tolerances_from_pytorch(errors, least):
    """Derives tolerances from PyTorch's own errors. A tensor on which PyTorch was lucky gets the
    median's tolerance."""
    median = statistics.median(errors.values())
    return {name: max(least, MARGIN * max(error, median)) for name, error in errors.items()}


def judge(errors, tolerances, pytorchs):
    """Logs each error, fails unless all are within their tolerances, and returns a summary."""
    lines = {
        name: f"{name} is off by {error:.1e} of {tolerances[name]:.1e} allowed, "
        f"and in PyTorch by {pytorchs[name]:.1e}"
        for name, error in errors.items()
    }
    log("\n".join(lines.values()))
    if wrong := [name for name, error in errors.items() if not error <= tolerances[name]]:
        heading = f"{len(wrong)} of {len(errors)} tensors are wrong"
        raise Failure("\n".join([heading, *(lines[name] for name in wrong[-4:])]))
    if loose := [name for name in errors if not tolerances[name] <= LOOSEST_TOLERANCE]:
        raise Failure(f"the comparison is too loose to prove anything: {lines[loose[0]]}")
    closest = max(errors, key=lambda name: errors[name] / tolerances[name])
    return f"{len(errors)} tensors; at worst {lines[closest]}"
