"""The commands that a wheel installs, which become the programs that it holds."""

import os
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    program = Path(__file__).parent / "_bundle/bin" / name
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # The extra `parquet` puts duckdb beside this command, in an environment that may not be active.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    os.execv(program, [str(program), *sys.argv[1:]])


def gradwire() -> NoReturn:
    _become("gradwire")


def pserver() -> NoReturn:
    _become("gradwire-pserver")


def trainer() -> NoReturn:
    _become("gradwire-trainer")
