"""The parts that take times. Each has the machine to itself."""

import collections
import importlib.util
import os
import shlex
import statistics
import sys

from tests.cuda.gpu_check.context import ROOT, Failure, Skipped, attempt_each
from tests.cuda.gpu_check.parts import PRECISIONS
from tools.bench.se_resnext import PRECISION_FLAGS, WARM_STEPS


def timed_job(context, model):
    """The flags of a model's timed steps. The small sizes train lenet in its place."""
    batch = context.size({"se_resnext50": 64, "wide_mlp": 128}[model], 2)
    flags = [f"--model={context.size(model, 'lenet')}", "--data=synthetic", "--momentum=0.9"]
    return [*flags, f"--batch_size={batch}", f"--steps={context.size(12, 3)}"]


def summarize_kernels(label, records):
    """The total of a step's kernels, and the kinds of operator that take longest."""
    seconds, moved = collections.Counter(), collections.Counter()
    for record in records:
        kind = record["operator"].partition(" [")[0]
        seconds[kind] += record["seconds"]
        moved[kind] += record["bytes"]
    lines = [f"{label}: {len(records)} instructions take {1000 * seconds.total():.1f} ms"]
    for kind, total in seconds.most_common(6):
        rate = moved[kind] / max(total, 1e-9) / 1e9
        lines.append(f"  {kind:40}{1000 * total:7.2f} ms {rate:7.0f} GB/s")
    return "\n".join(lines)


def profile_kernels(context):
    runs = {f"se_resnext50 {precision}": ("se_resnext50", precision) for precision in PRECISIONS}
    runs["wide_mlp bf16"] = "wide_mlp", "bf16"

    def profile(label):
        model, precision = runs[label]
        _, records = context.profile(label, *timed_job(context, model), *PRECISION_FLAGS[precision])
        return summarize_kernels(label, records)

    return "\n".join(["each kernel is timed alone", *attempt_each(profile, runs)])


def race_pytorch(context, precision):
    device = context.options.device
    if device == "cpu" and precision == "tf32":
        raise Skipped("a CPU has no TF32")
    sizes = context.size({"batch_size": 64, "steps": 20}, {"batch_size": 2, "steps": 3})
    sizes |= {"rounds": context.size(2, 1), "threads": min(16, len(os.sched_getaffinity(0)))}
    trainer = [str(ROOT / "bin/gradwire-trainer"), f"--cuda_plugin={context.options.plugin}"]
    command = [sys.executable, "-m", "tools.bench.se_resnext", f"--trainer={shlex.join(trainer)}"]
    command += [f"--device={device}", f"--precision={precision}"]
    command += [f"--{name}={value}" for name, value in sizes.items()]
    alone = importlib.util.find_spec("torch") is None or context.options.pytorch_device != device
    lines = context.run(*command, *["--alone"] * alone)
    medians = [line.removeprefix("median").strip() for line in lines if line.startswith("median")]
    if not medians:
        raise Failure("the benchmark has printed no medians")
    if alone:
        raise Skipped("\n".join(["there is no PyTorch on this device to compare with", *medians]))
    return "\n".join([f"se_resnext50 at batch {sizes['batch_size']}", *medians])


def time_jobs(context):
    runs = {
        "se_resnext50, 2 pservers, 1 trainer": ("se_resnext50", (2, 1)),
        "se_resnext50, 2 pservers, 2 trainers": ("se_resnext50", (2, 2)),
        "wide_mlp, one process": ("wide_mlp", None),
        "wide_mlp, 2 pservers, 1 trainer": ("wide_mlp", (2, 1)),
    }

    def time_job(label):
        model, cluster = runs[label]
        job = context.train(*timed_job(context, model), "--precision=bf16", cluster=cluster)
        seconds = statistics.median(step["seconds"] for step in job.events()[WARM_STEPS:])
        return f"{label:40}{1000 * seconds:8.1f} ms"

    return "\n".join(["a step in bf16", *attempt_each(time_job, runs)])
