"""A model's tensors as the float32 arrays that the native client keeps up to date."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradwire import _native


def span(flat: torch.Tensor) -> tuple[int, int]:
    return flat.data_ptr(), flat.numel()


def version_of(x: torch.Tensor) -> tuple[int, int]:
    """It changes with every edit but those through `.data`."""
    return x._version, x.data_ptr()


def check_plain(name: str, x: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(x):
        raise ValueError(f"{name} has no shape yet; run the model once before wrapping")
    if x.layout != torch.strided or x.is_meta or x.is_quantized or hasattr(x, "device_mesh"):
        raise ValueError(f"{name} must be a plain dense tensor with its values in memory")


def _memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost to the innermost, if the tensor has no gaps or overlaps."""
    axes = list(range(x.dim()))
    by_stride = sorted(axes, key=lambda axis: -x.stride(axis))
    return axes if x.is_contiguous() or not x.permute(by_stride).is_contiguous() else by_stride


class Mirror:
    """A parameter or a buffer. A dense float32 parameter on the CPU is its own mirror."""

    def __init__(self, name: str, find: Callable[[], torch.Tensor], group: int | None) -> None:
        """With no `group`, no pserver trains it, and it follows the trainer that edits it."""
        self.name, self.group, self._find = name, group, find
        x = find()
        check_plain(name, x)
        self._shape, self._order, self._dtype = x.shape, _memory_order(x), x.dtype
        self._is_row_major = self._order == sorted(self._order)
        # Such a tensor's bytes travel as they are.
        self._raw = group is None and x.dtype != torch.float32
        self.host = self.to_host(x)
        # A checkpoint is taken after the next forward pass, which changes buffers.
        if not isinstance(x, torch.nn.Parameter) and group is None:
            self.host = self.host.clone()
        self.words: int = self.host.numel()
        self._strides = [0] * x.dim()
        for place, axis in enumerate(self._order):
            self._strides[axis] = math.prod(x.shape[inner] for inner in self._order[place + 1 :])

    @property
    def tensor(self) -> torch.Tensor:
        x = self._find()
        if x is None or x.shape != self._shape or (self.group is None and x.dtype != self._dtype):
            raise RuntimeError(
                f"{self.name} has changed its shape or type; if that happens in the first forward "
                "pass, run one before wrapping"
            )
        return x

    @property
    def is_frozen(self) -> bool:
        x = self.tensor
        return isinstance(x, torch.nn.Parameter) and not x.requires_grad

    def spec(self) -> str:
        """As `TensorSpec` in proto/plan.proto."""
        text = f"shape: {list(self._shape)}"
        if not self._is_row_major:
            text += f" order: {self._order}"
        if self._raw:
            text += f' dtype: "{str(self._dtype).removeprefix("torch.")}"'
        return text if self.group is not None else text + " rule: RULE_ASSIGN"

    def to_host(self, x: torch.Tensor) -> torch.Tensor:
        """What has this one's shape, in the mirror's form. It is copied only if need be."""
        flat = self._flat(x)
        if not self._raw:
            return flat.to("cpu", torch.float32)
        words = torch.zeros((flat.nbytes + 3) // 4, dtype=torch.float32, device="cpu")
        words.view(torch.uint8)[: flat.nbytes] = flat.view(torch.uint8)
        return words

    def unflatten(self, array: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Undoes `to_host`, as a view of the array's words from `start` on."""
        if self._raw:
            array, start = array.view(self._dtype), 4 * start // self._dtype.itemsize
        return array.as_strided(self._shape, self._strides, array.storage_offset() + start)

    def checksum(self, x: torch.Tensor) -> int:
        """For a tensor on the CPU. It shows edits that leave the version as it is.

        Those are writes through `.data`, and batch normalization's.
        """
        flat = x if self._is_in_order(x) else self._flat(x)
        return _native.checksum((flat.data_ptr(), flat.nbytes))

    def writable(self, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The target and the source of a copy of `new` to the tensor, which keeps its version."""
        x = self.tensor.data
        if 0 not in x.stride():
            return x, new
        # An expanded axis is written once.
        once = tuple(slice(0, 1 if stride == 0 else None) for stride in x.stride())
        return x[once], new[once]

    def land(self) -> None:
        """Brings a tensor on the CPU up to the mirror."""
        if not self._is_own_mirror():
            target, source = self.writable(self.unflatten(self.host))
            target.copy_(source)

    def _is_in_order(self, x: torch.Tensor) -> bool:
        """Whether the tensor's memory has the mirror's order, and no gaps."""
        return bool(
            x.is_contiguous() if self._is_row_major else x.permute(self._order).is_contiguous()
        )

    def _flat(self, x: torch.Tensor) -> torch.Tensor:
        return (x if self._is_row_major else x.permute(self._order)).detach().contiguous().view(-1)

    def _is_own_mirror(self) -> bool:
        x = self.tensor
        return x.data_ptr() == self.host.data_ptr() and self._is_in_order(x)


def _check_no_overlap(mirrors: Sequence[Mirror]) -> None:
    dense = [m for m in mirrors if m._is_in_order(m.tensor)]
    dense.sort(key=lambda m: m.tensor.data_ptr())
    for first, second in itertools.pairwise(dense):
        if second.tensor.data_ptr() < first.tensor.data_ptr() + first.tensor.nbytes:
            raise ValueError(
                f"{first.name} and {second.name} share memory; tie them by using one Parameter"
            )


def slots_of(model: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each parameter and then each saved buffer: its name, the dict that holds it, and its key."""
    modules = list(model.named_modules())
    for kind in ("_parameters", "_buffers"):
        for prefix, module in modules:
            holder = getattr(module, kind)
            # TorchScript's holders cannot be iterated themselves.
            for key, _ in holder.items():
                if key not in module._non_persistent_buffers_set:
                    yield f"{prefix}.{key}".lstrip(".").replace("_orig_mod.", ""), holder, key


def mirrors_of(
    model: torch.nn.Module, groups: Sequence[dict[str, Any]], skip: set[int], *, trained: bool
) -> list[Mirror]:
    """One for each parameter and each saved buffer, unless `skip` has its `id`.

    `trained` says whether the pservers train the parameters of the `groups`.
    """
    group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"] if trained}
    mirrors, seen = [], set(skip)

    def add(name: str, find: Callable[[], torch.Tensor]) -> None:
        x = find()
        if x is not None and id(x) not in seen and (torch.nn.parameter.is_lazy(x) or x.numel() > 0):
            seen.add(id(x))
            mirrors.append(Mirror(name, find, group_of.get(id(x))))

    def constant(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        return lambda: x

    for name, parameter in model.named_parameters():
        add(name.replace("_orig_mod.", ""), constant(parameter))
    for i, group in enumerate(groups):
        for j, parameter in enumerate(group["params"]):
            add(f"param_groups.{i}.{j}", constant(parameter))
    for name, holder, key in slots_of(model):
        add(name, functools.partial(holder.__getitem__, key))
    _check_no_overlap([mirror for mirror in mirrors if mirror.group is not None])
    return mirrors
