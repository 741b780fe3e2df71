import sys
import textwrap

import pytest

from tests.processes.conftest import cluster  # noqa: F401
from tests.processes.harness import ROOT


class Scripts:
    """Runs Python source in processes of its own."""

    def __init__(self, cluster):  # noqa: F811
        self.cluster = cluster
        self.path = cluster.folder / "script.py"
        self.env = {"PYTHONPATH": str(ROOT / "python"), "PYTHONUNBUFFERED": "1"}

    def write(self, source):
        header = (
            "import os, sys, time\nimport numpy as np\nfrom gradwire import dist, functional as F\n"
        )
        self.path.write_text(header + textwrap.dedent(source))
        return [sys.executable, self.path]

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
    return Scripts(cluster)
