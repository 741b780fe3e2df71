"""Keeps a forked child from holding its parent's connections open, which would hide its death."""

import contextlib
import os
from pathlib import Path


def open_sockets() -> dict[int, int]:
    """This process's sockets, as their descriptors by inode."""
    sockets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{name}")
            if target.startswith("socket:["):
                sockets[int(target[8:-1])] = int(name)
    return sockets


def new_sockets(before: dict[int, int], addresses: list[str]) -> dict[int, int]:
    """Those opened since `before` that have the port of one of the addresses at either end."""
    ports = {f"{int(address.rpartition(':')[2]):04X}" for address in addresses}
    ours = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/self/net/{table}").read_text().splitlines()[1:]:
                fields = line.split()
                if fields[1][-4:] in ports or fields[2][-4:] in ports:
                    ours.add(int(fields[9]))
    return {
        i: descriptor for i, descriptor in open_sockets().items() if i in ours and i not in before
    }


def let_go(sockets: dict[int, int]) -> None:
    """Closes those that are still open, and keeps their numbers from being used again."""
    with open(os.devnull) as nothing:
        for inode, descriptor in sockets.items():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
