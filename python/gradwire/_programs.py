"""The commands that a wheel installs, which become the programs that it holds."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    program = Path(__file__).parent / "_bundle/bin" / name
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


def gradwire() -> NoReturn:
    _become("gradwire")


def pserver() -> NoReturn:
    _become("gradwire-pserver")


def trainer() -> NoReturn:
    _become("gradwire-trainer")
