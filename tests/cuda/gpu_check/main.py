"""Checks the CUDA back end on a GPU, and ends with one verdict."""

import argparse
import ctypes
import importlib.util
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.cuda.gpu_check.context import ROOT
from tests.cuda.gpu_check.parts import PARTS
from tests.cuda.gpu_check.report import Report
from tests.cuda.gpu_check.scheduler import Limits, run_parts

CORES = len(os.sched_getaffinity(0))
# Parts that run side by side share the cores, so none of their processes may take them all.
SHARED_THREADS = str(max(1, CORES // 8))


def parse_options():
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    add, path = parser.add_argument, os.path.abspath
    add("--logs", type=path, default="gpu-check-logs", help="the folder for the results")
    add("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    add("--deadline", type=float, default=540, help="the seconds that the whole check may take")
    add("--part_deadline", type=float, help="the seconds for each part, in place of its own")
    add("--jobs", type=int, default=max(2, CORES * 3 // 4), help="the most parts at a time")
    add("--cases", type=path, help="a folder of further cases")
    add("--small", action="store_true", help="use small sizes, to try the check itself")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="where Gradwire computes")
    add("--pytorch_device", choices=["cuda", "cpu"], help="by default the same as --device")
    add("--plugin", type=path, default=str(ROOT / "bin/libgradwire_cuda.so"))
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.pytorch_device = options.pytorch_device or options.device
    return options


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def library_path():
    """The user's folders, then those where PyTorch's packages and the toolkit put CUDA."""
    # With no driver only the emulator can run, and PyTorch's cuDNN may not load without one.
    nvidia = has_driver() and importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else []
    from_pip = [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *from_pip, "/usr/local/cuda/lib64"]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def main():
    options = parse_options()
    if (libraries := ROOT / "lib.tar.xz").exists():
        shutil.unpack_archive(libraries, ROOT)
        libraries.unlink()
    # The scheduler then ends the parts, as it does on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parts = [part for part in PARTS if part.name in options.only]
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": library_path(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }
    report = Report(Path(options.logs), len(parts))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:

        def prepare(part):
            worker = [sys.executable, "-m", "tests.cuda.gpu_check.worker", part.name]
            threads = {} if part.alone else {"OMP_NUM_THREADS": SHARED_THREADS}
            folder = Path(tempfile.mkdtemp(prefix=f"{part.name}-", dir=scratch))
            return [*worker, json.dumps(vars(options))], folder, environment | threads

        limits = Limits(options.deadline, options.part_deadline, options.jobs)
        run_parts(parts, prepare, limits, report)
    return 0 if report.conclude() else 1
