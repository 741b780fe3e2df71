"""Every collective, type and shape, across real processes, against NumPy."""

import functools
import hashlib

import ml_dtypes
import numpy as np
import pytest

from gradwire import dist
from gradwire import functional as F

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
DTYPES = [*FLOATS, np.int8, np.uint8, np.int16, np.int32, np.int64, np.bool_]
SHAPES = [(), (1,), (0,), (4, 0), (2, 3), (8, 10), (99, 77)]
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "product": np.multiply}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def make(dtype, shape, rank):
    random = np.random.default_rng(rank)
    if dtype in FLOATS:
        return random.standard_normal(shape).astype(dtype)
    if dtype is np.bool_:
        return np.asarray(random.integers(2, size=shape), dtype)
    # The whole range, so that sums and products wrap.
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def reduced(op, parts):
    dtype = parts[0].dtype
    if dtype.type in FLOATS:
        parts = [part.astype(np.float64 if dtype == np.float64 else np.float32) for part in parts]
    with np.errstate(all="ignore"):
        if op != "mean":
            return np.asarray(functools.reduce({**UFUNCS, **BITWISE}[op], parts)).astype(dtype)
        if dtype.type in FLOATS or dtype == np.bool_:
            return np.asarray(sum(parts) / len(parts)).astype(dtype)
    total = np.asarray(
        sum(part.astype(object if dtype == np.int64 else np.int64) for part in parts)
    )
    return np.asarray(np.sign(total) * (abs(total) // len(parts))).astype(dtype)


def same(actual, expected):
    assert isinstance(actual, np.ndarray)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def check_all(dtype, shape, root):
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = [make(dtype, shape, r) for r in range(size)]
    x, total = parts[rank].copy(), reduced("sum", parts)
    joined = np.concatenate([np.atleast_1d(part) for part in parts])

    for op in [*UFUNCS, "mean", *([] if dtype in FLOATS else BITWISE)]:
        data = x.copy()
        dist.all_reduce(data, op)
        same(data, reduced(op, parts))
    data = x.copy()
    dist.broadcast(data, src=root)
    same(data, parts[root])
    for actual, expected in zip(dist.all_gather(x), parts, strict=True):
        same(actual, expected)
    for actual, expected in zip(
        dist.gather(x, dst=root), parts if rank == root else [], strict=True
    ):
        same(actual, expected)

    same(F.all_reduce_sum(x), total)
    same(F.all_reduce_max(x), reduced("max", parts))
    same(F.all_reduce_min(x), reduced("min", parts))
    same(F.broadcast(x if rank == root else None, src=root), parts[root])
    same(F.all_gather(x), joined)
    for actual, expected in [(F.reduce_sum(x, dst=root), total), (F.gather(x, dst=root), joined)]:
        if rank == root:
            same(actual, expected)
        else:
            assert actual is None
    if size > 1:
        F.remote_send(x, (rank + 1) % size)
        same(F.remote_recv((rank - 1) % size), parts[rank - 1])
    same(x, parts[rank])

    # These split, so each rank brings one array of the shape for every rank.
    stacks = [np.roll(joined, r) for r in range(size)]
    mine = [np.split(stack, size)[rank] for stack in stacks]
    same(F.scatter(stacks[rank] if rank == root else None, src=root), mine[root])
    same(F.reduce_scatter_sum(stacks[rank]), reduced("sum", mine))
    same(F.all_to_all(stacks[rank]), np.concatenate(mine))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_collective_equals_numpy(size):
    @dist.launcher(size)
    def worker():
        cases = 0
        for dtype in DTYPES:
            # Three megabytes, in a shape that no rank count divides.
            for shape in [*SHAPES, (997, 3163 // np.dtype(dtype).itemsize)]:
                try:
                    check_all(dtype, shape, root=cases % size)
                except AssertionError as error:
                    raise AssertionError(f"{np.dtype(dtype)} {shape}") from error
                cases += 1
        return cases

    assert worker() == [80] * size


def test_half_floats_round_as_numpy_does_at_every_value():
    @dist.launcher(2)
    def worker():
        for dtype in (np.float16, ml_dtypes.bfloat16):
            every = np.arange(1 << 16, dtype=np.uint16)
            parts = [every.view(dtype), np.random.default_rng(0).permutation(every).view(dtype)]
            for op in [*UFUNCS, "mean"]:
                data = parts[dist.get_rank()].copy()
                dist.all_reduce(data, op)
                np.testing.assert_array_equal(
                    data.astype(np.float32), reduced(op, parts).astype(np.float32)
                )
        return True

    assert all(worker())


def test_the_bits_depend_on_neither_the_rank_the_run_nor_the_algorithm():
    @dist.launcher(3)
    def worker():
        x = make(np.float32, (1_000_000,), dist.get_rank())
        large = F.all_reduce_sum(x)
        same(F.all_reduce_sum(x[-100:]), large[-100:])
        return hashlib.sha256(large).hexdigest()

    assert len({*worker(), *worker()}) == 1


def test_subgroups_and_handles():
    @dist.launcher(4)
    def worker():
        rank = dist.get_rank()
        groups = [dist.new_group([2, 0]), dist.new_group([1, 3])]
        mine, other = groups[rank % 2], groups[1 - rank % 2]
        a, b, c = (np.full(300_000, rank) for _ in range(3))
        handles = [dist.all_reduce(a, group=mine, async_op=True), dist.all_reduce(b, async_op=True)]
        dist.broadcast(c, src=mine.ranks[1], group=mine)
        dist.all_reduce(c, group=other)
        for handle in handles:
            handle.wait()
            assert handle.is_completed()
        with pytest.raises(ValueError, match=f"rank {rank} is not in Group"):
            F.all_reduce_sum(c, group=other)
        places = dist.get_rank(mine), dist.get_world_size(mine), dist.get_rank(other)
        return a[-1], b[-1], c[-1], places, dist.all_gather_object(rank, group=mine)

    assert worker() == [
        (2, 6, 2, (0, 2, -1), [0, 2]),
        (4, 6, 3, (0, 2, -1), [1, 3]),
        (2, 6, 2, (1, 2, -1), [0, 2]),
        (4, 6, 3, (1, 2, -1), [1, 3]),
    ]


def test_without_init_a_process_is_a_group_of_one():
    assert (dist.get_rank(), dist.get_world_size(), dist.is_initialized()) == (0, 1, False)
    dist.barrier()
    check_all(np.float32, (2, 3), root=0)
    assert dist.collect_results([1, 2, 3], 2) == [1, 2]
