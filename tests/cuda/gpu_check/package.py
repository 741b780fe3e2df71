"""The parts that use the Python package with tensors on the device."""

import sys
import sysconfig

import torch

from tests.cuda.gpu_check import accuracy, training_script
from tests.cuda.gpu_check.context import ROOT, Failure, Skipped, attempt_each

# The least tolerance of an update. The model has no ReLU that rounding could flip, but an update is
# a thousandth of its weight or more, and each step rounds the weight to float32.
LEAST_TOLERANCE = 1000 * training_script.STEPS * accuracy.ROUNDING["float32"]


def require_package():
    if not (ROOT / f"gradwire/_native{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        raise Skipped(f"the package was not packed for Python {sysconfig.get_python_version()}")


def train(context):
    require_package()
    device = context.options.pytorch_device
    exact = training_script.train_alone("float64", "cpu")
    runs = {
        "float32, one process": ("float32", None),
        "float32, 2 trainers": ("float32", (2, 2)),
        "bf16, 2 trainers": ("bf16", (2, 2)),
    }
    pytorchs = {
        precision: accuracy.relative_errors(training_script.train_alone(precision, device), exact)
        for precision in ("float32", "bf16")
    }

    def compare(label):
        (precision, cluster), prefix = runs[label], f"updates-{list(runs).index(label)}"
        script = [sys.executable, "-m", training_script.__name__, precision, device, prefix]
        if cluster:
            context.gradwire("launch", cluster, "--", *script)
        else:
            context.run(*script)
        first, *others = (torch.load(f"{prefix}-{r}.pt") for r in range(2 if cluster else 1))
        if any(not torch.equal(other[name], first[name]) for other in others for name in first):
            raise Failure("the trainers end with different weights")
        tolerances = accuracy.tolerances_from_pytorch(pytorchs[precision], LEAST_TOLERANCE)
        errors = accuracy.relative_errors(first, exact)
        return f"{label}: {accuracy.judge(errors, tolerances, pytorchs[precision])}"

    summaries = attempt_each(compare, runs, at_a_time=len(runs))
    return "\n".join([f"DistributedOptimizer with parameters on {device}", *summaries])


def run_collectives(context):
    require_package()
    script = f"{__package__}.collectives_script"
    return context.run(sys.executable, "-m", script, context.options.pytorch_device)[-1]
