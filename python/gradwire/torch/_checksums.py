"""One number for the values of any tensors, wherever they lie."""

import zlib
from collections.abc import Iterable

import torch

from gradwire import _native


def checksum_of(tensors: Iterable[torch.Tensor]) -> int:
    """Equal tensors on the same kind of device have equal checksums. It waits for a GPU once."""
    on_host, on_devices = [], []
    for tensor in tensors:
        x = (tensor if tensor.layout == torch.strided else tensor.to_dense()).contiguous()
        if x.is_cpu:
            on_host.append(_native.checksum((x.data_ptr(), x.nbytes)))
        else:
            flat = x.detach().view(-1)
            words = flat.view(torch.uint8 if flat.element_size() < 4 else torch.int32)
            on_devices.append(words.sum(dtype=torch.int64))
    if on_devices:
        on_host += torch.stack([x.to(on_devices[0].device) for x in on_devices]).tolist()
    return zlib.crc32(repr(on_host).encode())
