"""Runs one part in the current folder. Usage: worker PART OPTIONS_AS_JSON"""

import argparse
import faulthandler
import importlib
import importlib.util
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from tests.cuda.gpu_check.context import Context, Failure, Skipped, describe
from tests.cuda.gpu_check.parts import PARTS
from tests.cuda.gpu_check.report import FAILED, OK, RESULT_FILE, SKIPPED


def end_with_the_scheduler():
    """The scheduler writes nothing to standard input, so the read returns only when it is gone."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def require_pytorch(device):
    if importlib.util.find_spec("torch") is None:
        raise Skipped("PyTorch is not installed")
    if device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        raise Skipped("PyTorch sees no GPU")


def run(part, context):
    """Returns the part's status and summary."""
    try:
        if part.needs_pytorch:
            require_pytorch(context.options.pytorch_device)
        module, name = part.function.split(".")
        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        status, summary = OK, function(context, *part.arguments)
    except Skipped as reason:
        return SKIPPED, str(reason)
    except Exception as error:
        if not isinstance(error, Failure):
            traceback.print_exc()
        status, summary = FAILED, describe(error)
    if context.fallbacks:
        return FAILED, f"a fallback kernel ran: {context.fallbacks[0]}\n{summary}"
    return status, summary


def main():
    threading.Thread(target=end_with_the_scheduler, daemon=True).start()
    # A crash or a hang then shows where each thread was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    (part,) = (part for part in PARTS if part.name == sys.argv[1])
    status, summary = run(part, Context(argparse.Namespace(**json.loads(sys.argv[2]))))
    print(f"{status}: {summary}", flush=True)
    Path(RESULT_FILE).write_text(json.dumps([status, summary]))
    # PyTorch's teardown takes seconds, and can hang after an error on the GPU.
    os._exit(0)


if __name__ == "__main__":
    main()
