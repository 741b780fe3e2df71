"""A PyTorch device with CUDA's rules for streams, which computes on the CPU as late as it may.

A stream runs its work only when the host waits for it, and new memory is full of NaN. So code that
lacks a wait gets wrong values. Every wait of the host is counted in `STATE.waits`: `synchronize`,
`item` and whatever calls it, and each copy that blocks or whose host memory is not pinned.

Importing this registers the device. Autograd gives it a thread of its own, as it does a GPU.
"""

import contextlib
import functools
import itertools
import threading
from collections import deque
from dataclasses import dataclass, field

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE_TYPE = "emulated"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_plain_empty = torch.empty
# The host cannot read these addresses, as it cannot read a GPU's.
_addresses = itertools.count(1 << 60, 1 << 36)


@dataclass
class State:
    waits: int = 0
    # Whether the device keeps up with the host, so that an event has happened when it is queried.
    keeps_up: bool = False
    faults: list[str] = field(default_factory=list)


STATE = State()


class Event:
    """The point on a stream after the work that has been queued so far."""

    def __init__(self, stream):
        self.stream, self.position = stream, stream.finished + len(stream.queue)

    @property
    def has_happened(self):
        return self.stream.finished >= self.position

    def query(self):
        if STATE.keeps_up:
            self.run()
        return self.has_happened

    def synchronize(self):
        STATE.waits += 1
        self.run()

    def run(self):
        with torch.no_grad():
            while not self.has_happened:
                self.stream.queue.popleft()()
                self.stream.finished += 1
        assert not STATE.faults, STATE.faults


class Stream:
    def __init__(self, device=None):
        self.queue, self.finished = deque(), 0

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        self.queue.append(other.record_event().run)


class _Module(backend_registration._DummyBackendModule):
    """Stands for `torch.cuda`."""

    Stream = Stream
    _default_stream, _thread = Stream(), threading.local()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream()
        self._thread.stream = stream or before
        try:
            yield
        finally:
            self._thread.stream = before


MODULE = _Module()
backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, MODULE)
DEVICE = torch.device(DEVICE_TYPE, 0)


class _Memory:
    """Bytes of the device. They take the host's memory only from their first use on."""

    def __init__(self, size):
        self._size = size

    @functools.cached_property
    def bytes(self):
        return torch.full([self._size], 255, dtype=torch.uint8).untyped_storage()


class _Place:
    """Where a tensor's elements are. Queued work holds this, and so lets the tensor be freed."""

    def __init__(self, x):
        self._memory, self._dtype = x.untyped_storage().allocation.memory, x.dtype
        self._layout = x.storage_offset(), x.shape, x.stride()

    def on_cpu(self):
        return _plain_empty(0, dtype=self._dtype).set_(self._memory.bytes, *self._layout)


class _Allocation:
    """It lives as long as a tensor's storage. Then PyTorch would reuse it on its own stream."""

    def __init__(self, size):
        self.memory, self.stream, self.last_uses = _Memory(size), MODULE.current_stream(), {}

    def __del__(self):
        for stream, event in self.last_uses.items():
            if stream is not self.stream and not event.has_happened:
                STATE.faults.append("memory was freed while another stream was still to use it")


def _allocate(like, x=None):
    """Gives `x`, or a new tensor, fresh memory with the layout of `like`."""
    size = like.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(next(_addresses), DEVICE, size)
    storage.allocation = _Allocation(size)
    x = torch._C._acc.create_empty_tensor((0,), like.dtype) if x is None else x
    layout = like.storage_offset(), like.shape, like.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, x, storage, *layout
    )


def _operand(x):
    if not x.is_cpu:
        return _Place(x)
    assert x.dim() == 0, "an operator got tensors on two devices"
    return x.clone()


def _enqueue(work, tensors):
    stream = MODULE.current_stream()
    stream.queue.append(work)
    event = stream.record_event()
    for x in tensors:
        if not x.is_cpu:
            x.untyped_storage().allocation.last_uses[stream] = event
    return event


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _zeros(x):
    size = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return torch.zeros(max(0, size + 1), dtype=x.dtype).as_strided(x.shape, x.stride())


def _launch(op, *args, **kwargs):
    """Queues the CPU's kernel of any operator."""
    if op.is_view:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    # On a GPU, some of these would wait unseen, and the others would draw other numbers.
    tags = torch.Tag
    unfit = {tags.data_dependent_output, tags.dynamic_output_shape, tags.nondeterministic_seeded}
    assert not unfit & set(op.tags), f"{op} is not emulated"
    schema = op._schema
    outs = [kwargs[argument.name] for argument in schema.arguments if argument.is_out]
    in_place = schema.is_mutable and not outs
    results, fresh = (args[0] if schema.returns else None), []
    if outs and all(out.numel() for out in outs):
        results = outs[0] if len(outs) == 1 else tuple(outs)
    elif not in_place:
        # A run on zeros gives the layouts of the results.
        zero_args, zero_kwargs = tree_map_only(torch.Tensor, _zeros, (args, kwargs))
        spare = iter(outs)
        results = tree_map_only(
            torch.Tensor, lambda y: _allocate(y, next(spare, None)), op(*zero_args, **zero_kwargs)
        )
        fresh = [] if outs else _tensors(results)
    operands = tree_map_only(torch.Tensor, _operand, (args, kwargs))
    places = [_Place(y) for y in fresh]

    def work():
        host_args, host_kwargs = tree_map_only(_Place, _Place.on_cpu, operands)
        for place, y in zip(places, _tensors(op(*host_args, **host_kwargs)), strict=False):
            place.on_cpu().copy_(y)

    _enqueue(work, _tensors((args, kwargs)) + fresh)
    return results


def _copy(source, target, non_blocking=False):
    on_host = [x for x in (source, target) if x.is_cpu]
    # `.data` leaves the version of host memory alone, as a GPU's copy does when it runs.
    ends = [x.data if x.is_cpu else _Place(x) for x in (target, source)]
    event = _enqueue(
        lambda: torch.Tensor.copy_(*tree_map_only(_Place, _Place.on_cpu, ends)), (source, target)
    )
    if on_host and not (non_blocking and hasattr(on_host[0].untyped_storage(), "pinned")):
        event.synchronize()
    return target


def _item(x):
    MODULE.current_stream().record_event().synchronize()
    return _Place(x).on_cpu().item()


def _new(op, *args, **kwargs):
    return _allocate(op(*args, **{**kwargs, "device": "meta"}))


def _resize(x, size, memory_format=None):
    assert x.numel() == 0 or list(x.shape) == size, "only an empty tensor is resized"
    return x if x.numel() else _allocate(_plain_empty(size, dtype=x.dtype), x)


def _empty(*args, pin_memory=False, **kwargs):
    """Stands for `torch.empty`, which cannot pin memory without a GPU."""
    x = _plain_empty(*args, **kwargs)
    if pin_memory:
        x.untyped_storage().fill_(255).pinned = True
    return x


def _register():
    aten = torch.ops.aten
    kernels = {
        aten._copy_from.default: _copy,
        aten._local_scalar_dense.default: _item,
        aten.resize_.default: _resize,
    }
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        kernels[op] = functools.partial(_new, op)
    # PyTorch would otherwise look for a vendor's convolution, and version 2.11 shrinks a loss.
    for op in (aten.convolution.default, aten.convolution_backward.default, aten.mse_loss.default):
        kernels[op] = functools.partial(_launch, op)
    named, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op, kernel in kernels.items():
        named.impl(op, kernel, "PrivateUse1")
    rest.fallback(_launch, "PrivateUse1")
    torch.empty = _empty
    return named, rest


# The kernels stay registered while these live.
_LIBRARIES = _register()
