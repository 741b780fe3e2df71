"""Many tensors in one array, so that one copy and one checksum serve them all."""

import functools
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from gradwire.torch._device import pinned
from gradwire.torch._mirror import Mirror

# A bucket is made of rows of 4-byte words, and each tensor begins a row.
_ROW_WORDS = 1024
# 16 MiB. PyTorch rounds pinned memory up to a power of two.
_BUCKET_WORDS = 1 << 22
# PyTorch's fused copy on a GPU refuses some of the rarer types, such as uint32.
_FUSED = (torch.float32, torch.bfloat16, torch.float16, torch.int64)


def _padded(mirror: Mirror) -> int:
    return -(-mirror.words // _ROW_WORDS) * _ROW_WORDS


class Bucket:
    """Where each of some tensors lies in an array of float32, in the form of its mirror."""

    def __init__(self) -> None:
        self.mirrors: list[Mirror] = []
        self._starts: list[int] = []
        self._words = 0

    @property
    def is_full(self) -> bool:
        return self._words >= _BUCKET_WORDS

    def has_room_for(self, mirror: Mirror) -> bool:
        """A tensor that is too large for any bucket gets one to itself."""
        return not self.mirrors or self._words + _padded(mirror) <= _BUCKET_WORDS

    def add(self, mirror: Mirror) -> None:
        self.mirrors.append(mirror)
        self._starts.append(self._words)
        self._words += _padded(mirror)

    def pack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A new array on the tensors' device. They have the mirrors' shapes."""
        array = torch.zeros(self._words, dtype=torch.float32, device=tensors[0].device)
        _copy_all(zip(self._views(array), tensors, strict=True))
        return array

    def unpack(self, array: torch.Tensor) -> None:
        """Writes the array's values to the mirrors' own tensors."""
        pairs = zip(self.mirrors, self._views(array), strict=True)
        _copy_all(mirror.writable(view) for mirror, view in pairs)

    def split(self, array: torch.Tensor) -> list[torch.Tensor]:
        """Each tensor's words."""
        pairs = zip(self.mirrors, self._starts, strict=True)
        return [array[start : start + mirror.words] for mirror, start in pairs]

    def split_checksums(self, sums: torch.Tensor) -> list[bytes]:
        """Each tensor's part of `row_checksums`, which is the same in whatever bucket it lies."""
        rows, ends = sums.numpy(), [*self._starts[1:], self._words]
        pairs = zip(self._starts, ends, strict=True)
        return [rows[start // _ROW_WORDS : end // _ROW_WORDS].tobytes() for start, end in pairs]

    def pin(self) -> None:
        """Moves the mirrors into one array of pinned memory."""
        array = pinned([self._words], torch.float32)
        for mirror, place in zip(self.mirrors, self.split(array), strict=True):
            mirror.host = place.copy_(mirror.host)

    def is_followed_by(self, mirror: Mirror) -> bool:
        """Whether `pin` has put this mirror right after the bucket's last one."""
        first, host = self.mirrors[0].host, mirror.host
        same_array = host._base is not None and host._base is first._base
        return same_array and host.storage_offset() == first.storage_offset() + self._words

    def host(self) -> torch.Tensor:
        """The memory of mirrors that follow each other, as one array."""
        first = self.mirrors[0].host
        return first if len(self.mirrors) == 1 else first.as_strided([self._words], [1])

    def _views(self, array: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(self.mirrors, self._starts, strict=True)
        return [mirror.unflatten(array, start) for mirror, start in pairs]


def _copy_all(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies each source to its target. PyTorch fuses the copies of a list that has one type."""
    by_types = defaultdict(list)
    with torch.no_grad():
        for target, source in pairs:
            if target.dtype in _FUSED and source.dtype in _FUSED:
                by_types[target.dtype, source.dtype].append((target, source))
            else:
                target.copy_(source)
        for alike in by_types.values():
            torch._foreach_copy_(*zip(*alike, strict=True))


def row_checksums(array: torch.Tensor) -> torch.Tensor:
    """For each row, the sum of its words times their columns' keys, modulo 2**64.

    The keys are odd and random. So a change of one word always shows, and any other, such as a
    swap of two, all but certainly. A sum of integers is the same in whatever order it is taken.
    """
    keys = _keys(array.device)
    # The products take twice the words' memory, so a large tensor goes in parts.
    parts = array.view(torch.int32).split(_BUCKET_WORDS)
    return torch.cat([(part.view(-1, _ROW_WORDS) * keys).sum(1) for part in parts])


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    generator = random.Random(0)
    keys = [generator.getrandbits(63) | 1 for _ in range(_ROW_WORDS)]
    # This copy blocks, so any stream may use the keys afterwards.
    return torch.tensor(keys, dtype=torch.int64, device="cpu").to(device)
