"""What runs in each process that `dist.launcher` starts."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from gradwire import _world
from gradwire._errors import CollectiveError
from gradwire._launcher import Failure


def _die_with_parent(descriptor: int) -> None:
    # The parent sends nothing more, so this returns only when it is gone.
    with contextlib.suppress(OSError):
        os.read(descriptor, 1)
    os.killpg(0, signal.SIGKILL)


def main(argument: str) -> None:
    descriptor = int(argument)
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    sys.argv, use_gpu, pickled_call = pipe.recv()
    threading.Thread(target=_die_with_parent, args=[os.dup(descriptor)], daemon=True).start()
    outcome: bytes | Failure
    try:
        # First, since unpickling may import for longer than the ranks wait for each other.
        _world.init(device="cuda" if use_gpu else None)
        outcome = cloudpickle.dumps(pickle.loads(pickled_call)())
        _world.shutdown()
    except BaseException as error:
        outcome = Failure(f"failed:\n{traceback.format_exc()}", isinstance(error, CollectiveError))
        with contextlib.suppress(Exception):
            outcome.pickled_error = cloudpickle.dumps(error)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    pipe.send(outcome)
    # A job that the function has left open must fail with it.
    if isinstance(outcome, Failure):
        sys.exit(1)
