"""The parts that run gpu_test, which compares the back end with the reference back end."""

import os
import re
import shutil
from pathlib import Path

from tests.cuda.gpu_check.context import FALLBACK_WARNING, ROOT, Failure, Skipped, attempt_each

GPU_TEST = ROOT / "bin/gpu_test"
SANITIZER_FLAGS = {
    # cuDNN and cuBLAS probe the driver with calls that may fail.
    "memcheck": ["--report-api-errors=no"],
    # It watches NVIDIA's kernels too. With any --kernel-name, CUDA 13.0's has an internal error.
    "racecheck": [],
}


def require_cuda(context):
    if context.options.device != "cuda":
        raise Skipped("it tests only the CUDA back end")


def run_tests(context, pattern, programs, wrapper=()):
    """Returns the output of the tests that match, which must be some, and must all pass."""
    env = {"GRADWIRE_TEST_PLUGIN": context.options.plugin, "GRADWIRE_TEST_PROGRAMS": str(programs)}
    # The suite's odd shapes are there to test the fallback kernels too.
    command = [*wrapper, GPU_TEST, f"--gtest_filter={pattern}"]
    lines = context.run(*command, env=env, allow_fallbacks=True)
    if not any(line.startswith("[       OK ]") for line in lines):
        raise Failure(f"no test that matches {pattern} has run")
    return lines


def list_tests(context):
    tests, suite = [], ""
    for line in context.run(GPU_TEST, "--gtest_list_tests"):
        if match := re.match(r"\S+\.(?=\s|$)", line):
            suite = match[0]
        elif suite and line.startswith("  "):
            tests.append(suite + line.split()[0])
    return tests


def run_suite(context):
    require_cuda(context)
    tests, programs = list_tests(context), context.size(200, 2)
    if not tests:
        raise Failure("gpu_test lists no tests")
    outputs = attempt_each(lambda test: run_tests(context, test, programs), tests, at_a_time=6)
    fallbacks = sum(FALLBACK_WARNING in line for lines in outputs for line in lines)
    return f"{len(tests)} tests, with {programs} random programs and {fallbacks} fallback kernels"


def sanitize(context, tool):
    require_cuda(context)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if sanitizer is None:
        raise Skipped("compute-sanitizer is not installed")
    wrapper = [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--print-limit=20"]
    wrapper += ["--launch-timeout=60", *SANITIZER_FLAGS[tool]]
    try:
        lines = run_tests(context, "*EachKernel*", context.size(10, 1), wrapper)
    except Failure as failure:
        # Some sandboxes hide what the tool needs of the driver.
        if any("Device not supported" in line for line in failure.output):
            raise Skipped("compute-sanitizer does not support this device") from None
        raise
    return lines[-1].strip("= ")
