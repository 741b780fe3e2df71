"""Keeps a DataLoader's workers alive until their script has taken its last checkpoint."""

import multiprocessing
import signal

from torch.utils.data._utils import signal_handling

from gradwire import _native
from gradwire._connection import saves_checkpoints


def outlive_stop_signals() -> None:
    """A scheduler signals the workers too, and the script would fail as soon as one died.

    The script can still end them, and they end by themselves once it is gone.
    """
    set_torch_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torch_handlers()
        script = multiprocessing.parent_process()
        if script and script.pid and saves_checkpoints(script.pid):
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            _native.obey_stop_signals_only_from(script.pid)

    # Each worker calls this at its start. PyTorch has no public hook that reaches every loader.
    signal_handling._set_worker_signal_handlers = set_handlers
