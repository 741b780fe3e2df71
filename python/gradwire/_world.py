"""The process's default world, which `gradwire.dist` and `gradwire.functional` share."""

import datetime
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from gradwire import _native
from gradwire._group import Group, World
from gradwire._store import exchange_through_store, host_of

_default: World | None = None
# PyTorch's default group, if the default world was made for it by a call that came without `init`.
_followed: weakref.ref[Any] | None = None


def _torch_world() -> Any:
    """PyTorch's default process group, or None if `torch.distributed` is not initialized."""
    c10d = sys.modules.get("torch.distributed")
    return c10d.group.WORLD if c10d and c10d.is_available() else None


def _torch_store() -> Any:
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def _store_on_master_port(options: _native.Options, timeout: float) -> Any:
    """PyTorch's store, if torchrun or `init_process_group` has taken the master's port for it."""
    if os.environ.get("MASTER_PORT") != str(options.master_port):
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return importlib.import_module("torch.distributed").TCPStore(
            options.master_addr, options.master_port, timeout=datetime.timedelta(seconds=timeout)
        )
    return None if _torch_world() is None else _torch_store()


def _current() -> World | None:
    """The default world. One that follows a group of PyTorch's ends with that group."""
    if _followed is not None and (_followed() is None or _followed() is not _torch_world()):
        shutdown()
    return _default


def _select_device(device: Any) -> str | None:
    if device is None:
        return None
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name == "cpu":
        return name
    if name != "cuda" and not (name.startswith("cuda:") and name[5:].isdigit()):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or a number, not {device!r}")
    cuda = importlib.import_module("torch").cuda
    if name == "cuda":
        # A scheduler may show each task only its own GPU.
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % max(1, cuda.device_count())}"
    if int(name[5:]) >= cuda.device_count():
        raise RuntimeError(
            f"device {name} was asked for, but this machine has {cuda.device_count()} GPUs"
        )
    cuda.set_device(name)
    return name


def init(
    master_addr: str | None = None,
    master_port: int | None = None,
    world_size: int | None = None,
    rank: int | None = None,
    device: Any = None,
    timeout: float | None = None,
) -> None:
    """Joins the job, and returns once every rank has.

    What is not given comes from MASTER_ADDR, MASTER_PORT, WORLD_SIZE, RANK and GRADWIRE_TIMEOUT.
    With none of them the process is alone. If `torch.distributed` is initialized and none of the
    first four is given, the job is that one. Received tensors land on `device`. `timeout` is in
    seconds. With no arguments, a second call does nothing.
    """
    global _default
    given = {
        "master_addr": master_addr,
        "master_port": master_port,
        "world_size": world_size,
        "rank": rank,
    }
    if _current() is not None:
        if all(value is None for value in [*given.values(), device, timeout]):
            return
        if _followed is None:
            raise RuntimeError("dist.init() has been called already; call dist.shutdown() first")
        shutdown()
    options = _native.Options.from_environment()
    if world_size is not None and world_size > 1 and "RANK" not in os.environ:
        options.rank = -1
    for name, value in given.items():
        if value is not None:
            setattr(options, name, int(value) if name == "master_port" else value)
    place = _select_device(device)
    timeout = options.timeout if timeout is None else timeout
    if (group := _torch_world()) is not None and all(value is None for value in given.values()):
        store = _torch_store()
        options.rank, options.world_size = group.rank(), group.size()
        options.master_addr = host_of(store)
    else:
        store = _store_on_master_port(options, timeout) if options.world_size > 1 else None
    exchange = functools.partial(exchange_through_store, store, options.rank, options.world_size)
    _default = World(options, timeout, None if store is None else exchange)
    _default.device = place


def shutdown() -> None:
    """Waits for this rank's sends, and leaves the job. It happens by itself at exit."""
    global _default, _followed
    world, _default, _followed = _default, None, None
    if world is not None:
        world.close()


def is_initialized() -> bool:
    """Whether `init` or PyTorch's `init_process_group` has been called."""
    return _current() is not None or _torch_world() is not None


@functools.cache
def _alone() -> World:
    options = _native.Options.from_environment()
    options.rank, options.world_size = 0, 1
    return World(options, options.timeout)


def resolve(group: Group | None) -> Group:
    global _followed
    if isinstance(group, Group):
        return group
    if group is not None:
        raise TypeError(f"group must come from dist.new_group, not be a {type(group).__name__}")
    if _current() is None and _torch_world() is not None:
        init()
        _followed = weakref.ref(_torch_world())
    if _default is not None:
        return _default.group
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError("WORLD_SIZE is set, but dist.init() has not been called")
    return _alone().group


def new_group(ranks: Iterable[int] | None = None) -> Group:
    """A group of some ranks, by default all. It needs no communication, so others need not call it.

    On a rank outside it, `dist`'s calls with the group do nothing.
    """
    everyone = resolve(None)
    members = sorted(everyone.ranks if ranks is None else ranks)
    if not members or len(set(members)) < len(members) or not set(members) <= set(everyone.ranks):
        raise ValueError(f"a group needs distinct ranks below {len(everyone.ranks)}, not {members}")
    world = everyone._world
    return Group(
        world, world.connection.new_group(members) if world.rank in members else None, members
    )


def get_rank(group: Group | None = None) -> int:
    """This process's position in the group: 0 before `init`, and -1 outside the group."""
    if group is None and _current() is None:
        return 0 if _torch_world() is None else int(_torch_world().rank())
    return resolve(group).rank


def get_world_size(group: Group | None = None) -> int:
    """The group's size: 1 before `init`, and -1 outside the group."""
    if group is None and _current() is None:
        return 1 if _torch_world() is None else int(_torch_world().size())
    return len(resolve(group).ranks) if get_rank(group) >= 0 else -1
