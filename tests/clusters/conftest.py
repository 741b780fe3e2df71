"""These run under `./dev clusters`, as root of namespaces that have only loopback."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.processes.conftest import cluster  # noqa: F401
from tests.processes.harness import wait_until

if "GRADWIRE_SERVERS" not in os.environ or socket.gethostname() != "node1":
    pytest.exit("these change the network and the mounts, so run them with ./dev clusters")


def run(line):
    subprocess.run(line.split(), check=True)


class Network:
    """Hosts on one switch, on which this one is number 1."""

    def __init__(self, cluster, hosts_file):  # noqa: F811
        self._cluster, self._hosts_file = cluster, hosts_file
        self.pids = {}

    def add_host(self, number):
        """Returns what runs a command on 10.78.0.`number`, which is also fd78::`number`."""
        pid = self.pids[number] = self._cluster.start(
            "unshare", "--net", "--uts", "sleep", "3600"
        ).pid
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{pid}/ns/net").readlink() != own, "the namespace")
        inside = f"nsenter --target={pid} --net --uts"
        run(f"ip link add port{pid} type veth peer eth0 netns {pid}")
        run(f"ip link set port{pid} master switch up")
        run(f"{inside} hostname node{number}")
        run(f"{inside} ip address add 10.78.0.{number}/24 dev eth0")
        run(f"{inside} ip address add fd78::{number}/64 dev eth0 nodad")
        for device in ("lo", "eth0"):
            run(f"{inside} ip link set {device} up")
        return inside.split()

    def publish(self, number, name):
        with self._hosts_file.open("a") as file:
            print(f"10.78.0.{number} {name}", file=file)


@pytest.fixture
def network(cluster, tmp_path):  # noqa: F811
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n10.78.0.1 node1\n")
    run(f"mount --bind {tmp_path}/hosts /etc/hosts")
    run("ip link add switch up type bridge")
    run("ip address add 10.78.0.1/24 dev switch")
    yield Network(cluster, tmp_path / "hosts")
    run("ip link delete switch")
    run("umount /etc/hosts")


@pytest.fixture
def servers():
    return Path(os.environ["GRADWIRE_SERVERS"])
