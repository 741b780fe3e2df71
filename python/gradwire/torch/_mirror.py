"""A model's tensors as the float32 arrays that the native client keeps up to date."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradwire import _native

_TRAINABLE = (torch.float32, torch.bfloat16, torch.float16)


def span(flat: torch.Tensor) -> tuple[int, int]:
    return flat.data_ptr(), flat.numel()


def version_of(x: torch.Tensor) -> tuple[int, int]:
    """It changes with every edit but those through `.data`."""
    return x._version, x.data_ptr()


def _memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost to the innermost, if the tensor has no gaps or overlaps."""
    axes = list(range(x.dim()))
    by_stride = sorted(axes, key=lambda axis: -x.stride(axis))
    return axes if x.is_contiguous() or not x.permute(by_stride).is_contiguous() else by_stride


class Mirror:
    """A parameter or a buffer. A dense float32 parameter on the CPU is its own mirror."""

    def __init__(self, name: str, find: Callable[[], torch.Tensor], group: int | None) -> None:
        """With no `group`, no optimizer updates it, and it follows the trainer that changes it."""
        self.name, self.group, self._find = name, group, find
        x = find()
        if x.layout != torch.strided or x.is_meta or x.is_quantized or hasattr(x, "device_mesh"):
            raise ValueError(f"{name} must be a plain dense tensor with its values in memory")
        if group is not None and x.dtype not in _TRAINABLE:
            raise ValueError(
                f"{name} is {x.dtype}, and Gradwire trains float32, bfloat16 and float16"
            )
        self._shape, self._order, self._dtype = x.shape, _memory_order(x), x.dtype
        # Such a tensor's bytes travel as they are.
        self._raw = group is None and x.dtype != torch.float32
        self.host = self.to_host(x)
        # A checkpoint is taken after the next forward pass, which changes buffers.
        if not isinstance(x, torch.nn.Parameter) and group is None:
            self.host = self.host.clone()
        self._version: object = None
        self._checksum: int | None = None

    @property
    def tensor(self) -> torch.Tensor:
        x = self._find()
        if x is None or x.shape != self._shape or (self.group is None and x.dtype != self._dtype):
            raise RuntimeError(
                f"{self.name} has changed its shape or type; if that happens in the first forward "
                "pass, run one before wrapping"
            )
        return x

    def spec(self) -> str:
        """As `TensorSpec` in proto/plan.proto."""
        text = f"shape: {list(self._shape)}"
        if self._order != sorted(self._order):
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

    def from_host(self, flat: torch.Tensor) -> torch.Tensor:
        if self._raw:
            flat = flat.view(torch.uint8)[: self._shape.numel() * self._dtype.itemsize].view(
                self._dtype
            )
        back = [self._order.index(axis) for axis in range(len(self._order))]
        return flat.view([self._shape[axis] for axis in self._order]).permute(back)

    def checksum(self, x: torch.Tensor) -> int:
        """Writes through `.data`, and batch normalization's, leave a tensor's version as it is."""
        flat = self._flat(x)
        if flat.is_cpu:
            return _native.checksum((flat.data_ptr(), flat.nbytes))
        words = flat.view(torch.int32 if flat.element_size() % 4 == 0 else torch.uint8)
        return int(words.sum(dtype=torch.int64))

    def is_edited(self) -> bool:
        """Since `remember` or `land`."""
        x = self.tensor
        if self._checksum is None:
            return self._version != version_of(x)
        return self._checksum != self.checksum(x)

    def remember(self) -> None:
        x = self.tensor
        # A frozen model may be too large to read at every step.
        frozen = isinstance(x, torch.nn.Parameter) and not x.requires_grad
        self._version = version_of(x)
        self._checksum = None if frozen else self.checksum(x)

    def adopt(self) -> None:
        """Brings the mirror up to the tensor."""
        if not self._is_own_mirror():
            self.host.copy_(self.to_host(self.tensor))
        self.remember()

    def land(self) -> None:
        """Brings the tensor up to the mirror."""
        x = self.tensor
        if self._is_own_mirror():
            torch.autograd.graph.increment_version(x)
        else:
            new, target = self.from_host(self.host), x.detach()
            # An expanded axis is written once.
            once = tuple(slice(0, 1 if stride == 0 else None) for stride in x.stride())
            target[once].copy_(new[once])
        self.remember()

    def _flat(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach().permute(self._order).contiguous().view(-1)

    def _is_own_mirror(self) -> bool:
        x = self.tensor
        return bool(x.data_ptr() == self.host.data_ptr() and x.permute(self._order).is_contiguous())


def _check_no_overlap(mirrors: Sequence[Mirror]) -> None:
    dense = [m for m in mirrors if m.tensor.permute(m._order).is_contiguous()]
    dense.sort(key=lambda m: m.tensor.data_ptr())
    for first, second in itertools.pairwise(dense):
        if second.tensor.data_ptr() < first.tensor.data_ptr() + first.tensor.nbytes:
            raise ValueError(
                f"{first.name} and {second.name} share memory; tie them by using one Parameter"
            )


def mirrors_of(
    model: torch.nn.Module, groups: Sequence[dict[str, Any]], skip: set[int]
) -> list[Mirror]:
    """One for each parameter and each saved buffer, unless `skip` has its `id`."""
    group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
    mirrors, seen = [], set(skip)

    def add(name: str, find: Callable[[], torch.Tensor]) -> None:
        x = find()
        if torch.nn.parameter.is_lazy(x):
            raise ValueError(f"{name} has no shape yet; run the model once before wrapping")
        if x is not None and x.numel() > 0 and id(x) not in seen:
            seen.add(id(x))
            mirrors.append(Mirror(name.replace("_orig_mod.", ""), find, group_of.get(id(x))))

    def constant(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        return lambda: x

    for name, parameter in model.named_parameters():
        add(name, constant(parameter))
    for i, group in enumerate(groups):
        for j, parameter in enumerate(group["params"]):
            add(f"param_groups.{i}.{j}", constant(parameter))
    for prefix, module in model.named_modules():
        for key in module._buffers:
            if key not in module._non_persistent_buffers_set:
                add(f"{prefix}.{key}".lstrip("."), functools.partial(module._buffers.get, key))
    _check_no_overlap([mirror for mirror in mirrors if mirror.group is not None])
    return mirrors
