"""Arrays as users really have them, and what the binding promises about memory and the GIL."""

import resource
import sys
import threading

import numpy as np
import pytest

from gradwire import dist
from gradwire import functional as F


def test_numpy_views_are_reduced_in_place_and_nothing_else_changes():
    @dist.launcher(2)
    def worker():
        views = [lambda a: a.T, lambda a: a[::2, 1::3], lambda a: a[::-1], lambda a: a[1, 2, ...]]
        for dtype in ("<f4", ">i4"):
            for view in views:
                whole = np.arange(24, dtype=dtype).reshape(4, 6)
                expected = whole.copy()
                view(expected)[...] *= 2
                np.testing.assert_array_equal(F.all_reduce_sum(view(whole)), view(expected))
                dist.all_reduce(view(whole))
                np.testing.assert_array_equal(whole, expected)
        unaligned = np.zeros(800_001, np.uint8)[1:].view(np.float64)
        unaligned += 1.5
        dist.all_reduce(unaligned)
        return set(unaligned), F.all_reduce_sum(np.float32(2)), "torch" in sys.modules

    assert worker() == [({3.0}, 4, False)] * 2


def test_tensors_stay_tensors():
    @dist.launcher(2)
    def worker():
        import torch

        rank = dist.get_rank()
        for dtype in (
            torch.float32,
            torch.float16,
            torch.bfloat16,
            torch.int8,
            torch.int64,
            torch.bool,
        ):
            for shape in [(), (0,), (2, 3), (700, 301)]:
                parts = [
                    (torch.rand(shape, generator=torch.manual_seed(r)) * 9).to(dtype)
                    for r in (0, 1)
                ]
                x, total = parts[rank].t().clone(), (parts[0] + parts[1]).t()
                F.remote_send(x, 1 - rank)
                torch.testing.assert_close(
                    dist.all_gather(x), [part.t() for part in parts], rtol=0, atol=0
                )
                torch.testing.assert_close(F.all_reduce_sum(x), total, rtol=0, atol=0)
                dist.all_reduce(x)
                torch.testing.assert_close(x, total, rtol=0, atol=0)
                torch.testing.assert_close(
                    F.remote_recv(1 - rank), parts[1 - rank].t(), rtol=0, atol=0
                )

        weight = torch.nn.Parameter(torch.full([3], float(rank)))
        dist.broadcast(weight, src=1)
        with pytest.raises(TypeError, match="make it dense"):
            dist.all_reduce(weight.detach().to_sparse())
        mixed = F.all_gather(torch.ones(1, dtype=torch.float64) if rank else np.zeros(1))
        return weight.tolist(), type(mixed).__name__, mixed.tolist()

    assert worker() == [([1, 1, 1], "ndarray", [0, 1]), ([1, 1, 1], "Tensor", [0, 1])]


def test_cuda_tensors_return_to_their_device():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this machine has no GPU")

    @dist.launcher(2)
    def worker():
        x = torch.ones(3, device="cuda")
        dist.all_reduce(x)
        F.remote_send(x, 1 - dist.get_rank())
        return [
            (y.device.type, y.tolist())
            for y in (x, F.all_reduce_sum(x), F.remote_recv(1 - dist.get_rank()))
        ]

    assert worker() == [[("cuda", [2] * 3), ("cuda", [4] * 3), ("cuda", [2] * 3)]] * 2


def test_a_large_reduction_needs_little_memory_beyond_its_array():
    @dist.launcher(2)
    def worker():
        x = np.ones(64 << 20, np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(3):
            dist.all_reduce(x)
        return x[-1], (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024

    for value, growth in worker():
        assert value == 8
        assert growth < 64e6


def test_other_threads_run_while_a_call_waits():
    @dist.launcher(2)
    def worker():
        # Rank 1 enters the barrier only after a send that rank 0 makes while it waits there.
        if dist.get_rank() == 0:
            threading.Timer(0.2, F.remote_send, [np.ones(1), 1]).start()
        else:
            F.remote_recv(0)
        return dist.barrier()

    assert worker() == [None, None]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dist.all_reduce([1, 2]), TypeError, "not list"),
        (lambda: dist.all_reduce(np.float32(1)), TypeError, "not float32"),
        (lambda: dist.all_reduce(np.zeros(2, complex)), TypeError, "complex128 is not supported"),
        (lambda: dist.all_reduce(np.broadcast_to(1, 3)), ValueError, "read-only"),
        (lambda: dist.all_reduce(np.zeros(2), "median"), ValueError, "op must be one of"),
        (lambda: dist.all_reduce(np.zeros(2), "band"), ValueError, "takes no floats"),
        (lambda: dist.all_reduce(np.zeros(2), group=[0]), TypeError, "dist.new_group"),
        (lambda: dist.broadcast(np.zeros(2), src=1), ValueError, "rank 1 is not in the group"),
        (lambda: dist.broadcast_object_list("ab"), TypeError, "takes a list"),
        (lambda: dist.all_reduce_dict([np.zeros(2)]), TypeError, "takes a dict"),
        (lambda: dist.all_reduce_dict({"a": 1.0}), TypeError, "not float"),
        (lambda: dist.collect_results("ab", 1), TypeError, "takes a list"),
        (lambda: dist.collect_results([], 1, device="tpu"), NotImplementedError, "device must be"),
        (lambda: dist.new_group([0, 0]), ValueError, "distinct ranks"),
        (lambda: dist.init(world_size=2, rank=2), ValueError, "no rank 2 in a world of 2"),
        (lambda: dist.init(world_size=2), ValueError, "needs RANK"),
        (lambda: dist.init(world_size=2, rank=0), ValueError, "needs MASTER_ADDR"),
        (lambda: dist.init(device="tpu"), ValueError, "device must be"),
        (lambda: F.broadcast(None), ValueError, "it has no input"),
        (lambda: F.remote_send(np.zeros(1), 0), ValueError, "not another member"),
    ],
)
def test_a_wrong_argument_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
