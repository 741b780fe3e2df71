import contextlib
import sys
import tempfile
import textwrap

import pytest

from tests.processes.conftest import cluster  # noqa: F401
from tests.processes.harness import ROOT, Cluster


class Scripts:
    """Runs Python source in processes of its own."""

    def __init__(self, cluster, python):  # noqa: F811
        self.cluster = cluster
        self.python = python
        self.path = cluster.folder / "script.py"
        self.env = {"PYTHONPATH": str(ROOT / "python"), "PYTHONUNBUFFERED": "1"}

    def write(self, source):
        header = (
            "import os, sys, time\nimport numpy as np\nfrom gradwire import dist, functional as F\n"
        )
        self.path.write_text(header + textwrap.dedent(source))
        return [*self.python, self.path]

    def run(self, source):
        return self.cluster.start(*self.write(source), env=self.env)

    def ranks(self, size, source, **env):
        """Starts the ranks by hand, so that nothing ends one when another fails."""
        command = self.write(source)
        host, port = self.cluster.closed_port().split(":")
        env = {**self.env, "WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": port, **env}
        return [self.cluster.start(*command, env={**env, "RANK": str(i)}) for i in range(size)]


@pytest.fixture
def scripts(cluster):  # noqa: F811
    return Scripts(cluster, [sys.executable])


@pytest.fixture(scope="session")
def forked_python(tmp_path_factory):
    """A command to use for `python`, whose scripts start with PyTorch already imported."""
    # A socket's path would be too long in the test's own folder.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        contextlib.closing(Cluster(tmp_path_factory.mktemp("fork_server"))) as processes,
    ):
        arguments = [ROOT / "python/tests/fork_server.py", f"{folder}/socket"]
        processes.start(sys.executable, "-u", *arguments).await_output("listening")
        yield [sys.executable, *arguments]


@pytest.fixture
def torch_scripts(cluster, forked_python):  # noqa: F811
    """Like `scripts`, but quick to import PyTorch. A script that gets signals needs `scripts`."""
    return Scripts(cluster, forked_python)
