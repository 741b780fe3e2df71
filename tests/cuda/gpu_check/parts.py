"""The parts of the check, in the order in which they start."""

from dataclasses import dataclass

PRECISIONS = ("float32", "bf16", "tf32")


@dataclass(frozen=True)
class Part:
    name: str
    # "module.function" in this package. It takes a Context and `arguments`, and returns a summary.
    function: str
    # The part is ended after this many seconds.
    deadline: float
    arguments: tuple[str, ...] = ()
    needs_pytorch: bool = False
    # Nothing else runs meanwhile, since the part takes times.
    alone: bool = False


def for_each_precision(name, function, deadline, precisions=PRECISIONS, **options):
    return [Part(f"{name}_{p}", function, deadline, (p,), **options) for p in precisions]


# Whether the results are right comes first, then the speed, and then the wider uses. A hang in one
# of these three groups leaves time for the others.
PARTS = [
    Part("device", "machine.open_device", 90),
    Part("versions", "machine.save_versions", 90),
    Part("cudnn_properties", "machine.save_cudnn_properties", 90),
    *for_each_precision("step", "whole_step.compare_step", 150, needs_pytorch=True),
    *for_each_precision("convolutions", "convolutions.compare_all", 150, needs_pytorch=True),
    Part("conformance", "conformance.run_suite", 150),
    Part("cases", "cases.train_cases", 150),
    Part("kernels", "timings.profile_kernels", 60, alone=True),
    *for_each_precision("speed", "timings.race_pytorch", 70, ("bf16", "tf32"), alone=True),
    Part("fashion_mnist", "jobs.train_fashion_mnist", 150),
    Part("two_trainers", "jobs.share_the_gpu", 150),
    Part("python_training", "package.train", 120, needs_pytorch=True),
    Part("python_collectives", "package.run_collectives", 120, needs_pytorch=True),
    Part("memcheck", "conformance.sanitize", 120, ("memcheck",)),
    Part("racecheck", "conformance.sanitize", 120, ("racecheck",)),
    Part("tables", "jobs.train_tables", 120),
    Part("slices", "jobs.train_in_slices", 120),
    Part("modes", "jobs.train_in_relaxed_modes", 120),
    *for_each_precision("speed", "timings.race_pytorch", 90, ("float32",), alone=True),
    Part("speed_with_pservers", "timings.time_jobs", 60, alone=True),
]
