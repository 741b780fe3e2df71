"""The same programs on the back ends "gloo" and "gradwire"."""

import datetime
import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as c10d

from gradwire import CollectiveError, dist
from gradwire._store import exchange_through_store

BACKENDS = ("gloo", "gradwire")


@pytest.fixture(scope="module")
def on_both_backends(tmp_path_factory):
    """Gives what `program(rank, size)` returns on each rank, for gloo and for Gradwire.

    Ranks take seconds to import PyTorch, so one job runs all the programs of a size.
    """
    programs = {
        2: [mmengine_calls, train_with_ddp, train_with_hook_and_shards],
        3: [mmengine_calls, train_with_ddp, torch_calls],
    }
    folder = tmp_path_factory.mktemp("ranks")

    @functools.cache
    def run(size):
        @dist.launcher(size)
        def worker():
            os.chdir(folder)
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            import gradwire.torch  # noqa: F401

            rank, outcomes = dist.get_rank(), {}
            store = c10d.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, rank == 0)
            for program, backend in itertools.product(programs[size], BACKENDS):
                own_store = c10d.PrefixStore(f"{program.__name__} {backend}", store)
                c10d.init_process_group(backend, store=own_store, rank=rank, world_size=size)
                assert c10d.get_backend() == backend
                outcomes[program.__name__, backend] = program(rank, size)
                c10d.barrier()
                c10d.destroy_process_group()
            dist.barrier()
            return outcomes

        return worker()

    return lambda size, program: [
        [outcomes[program.__name__, backend] for outcomes in run(size)] for backend in BACKENDS
    ]


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def mmengine_calls(rank, size):
    import numpy as np
    from mmengine import dist as mm

    seen = {}
    for dtype in (torch.int64, torch.float32):
        x = torch.arange(6, dtype=dtype).reshape(2, 3) * (rank + 1) - 2
        for op in ("sum", "mean", "max", "min", "product"):
            mm.all_reduce(seen.setdefault((dtype, op), x.clone()), op)
        seen[dtype, "gathers"] = mm.all_gather(x), mm.gather(x, dst=size - 1)
        mm.broadcast(seen.setdefault((dtype, "broadcast"), x.clone().t()), src=1)
    np.random.seed(rank)
    seen["seed"] = mm.sync_random_seed()
    mm.broadcast_object_list(seen.setdefault("list", ["x" * rank, {rank: None}]), src=1)
    mixed = {"a": torch.tensor([rank, 1]), "b": torch.full([2, 2], rank / 2)}
    mm.all_reduce_dict(seen.setdefault("dict", mixed), "mean")
    seen["objects"] = (
        mm.all_gather_object([rank] * rank),
        mm.gather_object({"r": "y" * rank}, dst=1),
    )
    seen["results"] = [
        mm.collect_results(list(range(13))[rank::size], 13, d) for d in ("cpu", "gpu")
    ]
    return plain(seen)


@pytest.mark.parametrize("size", [2, 3])
def test_mmengine_gives_what_it_gives_on_gloo(on_both_backends, size):
    gloo, ours = on_both_backends(size, mmengine_calls)
    assert ours == gloo
    assert ours[0]["results"] == [list(range(13))] * 2


def torch_calls(rank, size):
    x, seen = torch.arange(2.0 * size) + 10 * rank, {}

    def out(name, count):
        return seen.setdefault(name, torch.zeros(count))

    work = c10d.all_reduce(out("async", 3).add_(rank), async_op=True)
    seen["future"] = work.get_future().wait()
    c10d.reduce(reduced := x.clone(), dst=1, op=c10d.ReduceOp.MAX)
    seen["reduce"] = reduced if rank == 1 else None
    c10d.scatter(out("scatter", 2), list(x.chunk(size)) if rank == 1 else None, src=1)
    c10d.all_gather_into_tensor(out("gather", 2 * size * size), x)
    c10d.reduce_scatter_tensor(out("reduce_scatter", 2), x)
    c10d.reduce_scatter(out("reduce_scatter_list", 2), list(x.chunk(size)))
    c10d.all_to_all_single(out("all_to_all", 2 * size), x)
    c10d.all_to_all_single(
        out("uneven", size * rank), x[: sum(range(size))], [rank] * size, list(range(size))
    )
    sends = [c10d.isend(x + tag, (rank + 1) % size, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        c10d.recv(out(f"recv {tag}", 2 * size), (rank - 1) % size, tag=tag)
    for send in sends:
        send.wait()
    ring = [
        c10d.P2POp(c10d.isend, x, (rank + 1) % size),
        c10d.P2POp(c10d.irecv, out("batch", 2 * size), (rank - 1) % size),
    ]
    for work in c10d.batch_isend_irecv(ring):
        work.wait()
    c10d.all_gather([out(f"unawaited {i}", 2 * size) for i in range(size)], x, async_op=True)
    c10d.barrier()
    pair = c10d.new_group([0, size - 1])
    if rank in (0, size - 1):
        c10d.broadcast(out("pair", 1).add_(rank), src=size - 1, group=pair)
    return plain(seen)


def test_torch_distributed_gives_what_it_gives_on_gloo(on_both_backends):
    gloo, ours = on_both_backends(3, torch_calls)
    assert ours == gloo


def train_with_ddp(rank, size):
    torch.manual_seed(rank)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(300, 400), nn.BatchNorm1d(400), nn.ReLU(), nn.Linear(400, 3))
    model.unused = nn.Parameter(torch.ones(2))
    ddp = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=0.001, find_unused_parameters=True
    )
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(torch.randn(8, 300)), torch.randint(3, [8])).backward()
        optimizer.step()
    return model.state_dict()


# A sum of two has one order, and gloo adds three in another order than by rank.
@pytest.mark.parametrize(("size", "tolerance"), [(2, 0), (3, 1e-5)])
def test_ddp_trains_to_the_weights_that_it_does_on_gloo(on_both_backends, size, tolerance):
    gloo, ours = on_both_backends(size, train_with_ddp)
    torch.testing.assert_close(ours, gloo, rtol=0, atol=tolerance)
    assert torch.equal(ours[0]["0.weight"], ours[-1]["0.weight"])


def train_with_hook_and_shards(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    hooked = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 40))
    hooked.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    sharded = fully_shard(torch.nn.Linear(40, 40), mesh=init_device_mesh("cpu", (size,)))
    torch.manual_seed(rank)
    for model in (hooked, sharded):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 40)).square().mean().backward()
            optimizer.step()
    return hooked.module.weight.detach(), sharded.weight.full_tensor().detach()


def test_hooks_that_wait_and_sharded_models_train_as_on_gloo(on_both_backends):
    gloo, ours = on_both_backends(2, train_with_hook_and_shards)
    torch.testing.assert_close(ours, gloo, rtol=0, atol=0)


def test_the_groups_timeout_ends_a_wait_in_the_wrong_group(torch_scripts):
    source = """
        import datetime, torch, gradwire.torch
        c10d = torch.distributed
        c10d.init_process_group("gradwire")
        groups = [c10d.new_group(timeout=datetime.timedelta(seconds=3)) for _ in range(2)]
        if c10d.get_rank() == 0:
            c10d.barrier(groups[0])
        c10d.barrier()
    """
    torch_scripts.ranks(2, source)[0].expect(
        1, "timed out after 3 s", "rank 1: has not made the call"
    )


def test_a_rank_that_raises_exits_although_a_future_is_pending(scripts):
    source = """
        import torch, gradwire.torch
        torch.distributed.init_process_group("gradwire")
        time.sleep(600 * torch.distributed.get_rank())
        torch.distributed.all_reduce(torch.ones(1), async_op=True).get_future()
        raise KeyError("no good")
    """
    scripts.ranks(2, source)[0].expect(1, "no good")


def test_a_rank_that_dies_under_ddp_is_named(torch_scripts):
    source = """
        import torch, gradwire.torch
        torch.distributed.init_process_group("gradwire")
        dist.init()  # Beside PyTorch's store, which holds MASTER_PORT.
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        F.remote_recv(0) if dist.get_rank() else F.remote_send(np.ones(1), 1)
        os._exit(9) if dist.get_rank() else loss.backward()
    """
    torch_scripts.ranks(2, source)[0].expect(1, "rank 1 has died")


def test_parts_and_outputs_of_the_wrong_sizes_are_refused(torch_scripts):
    source = """
        import pytest, torch, gradwire.torch
        from gradwire import InvalidCallError
        c10d = torch.distributed
        c10d.init_process_group("gradwire")
        rank, x = c10d.get_rank(), torch.ones(4)
        uneven, first = [[1, 3], [3, 1]][rank], rank == 0

        def parts(*sizes):
            return [torch.zeros(size) for size in sizes]

        def refused(text, call, *arguments, here=True):
            if not here:
                return call(*arguments)
            with pytest.raises(InvalidCallError, match=text):
                call(*arguments)

        out, single = torch.zeros(4), c10d.all_to_all_single
        refused("have sent it", single, out, x, [2, 2], uneven)
        refused("equal parts", single, out, x, [], uneven)
        refused("have sent it", single, out, x, uneven, [])
        refused("have sent it", single, out, x, [4], None)
        refused("one for each rank", single, out, x, None, [4])
        refused("have sent it", lambda: single(out, x, uneven, async_op=True).wait())
        refused("cannot hold", c10d.all_to_all, parts(2, 2), parts(*uneven))
        refused("as many outputs", c10d.all_to_all, parts(4), parts(2, 2))
        refused("one for each rank", c10d.all_to_all, parts(2, 2), parts(4))
        refused("cannot hold", c10d.all_gather, parts(3, 5), x)
        refused("as many outputs", c10d.all_gather, parts(4, 4, 4), x)
        refused("room for", c10d.all_gather_into_tensor, torch.zeros(7), x)
        refused("cannot hold", c10d.gather, x, parts(3, 5) if first else None, 0, here=first)
        for sizes in [(1, 3), (4,), (1, 1, 1, 1)]:
            refused("in parts of", c10d.scatter, out[:2], parts(*sizes) if first else None, 0)
            refused("parts of one size", c10d.reduce_scatter, out[:2], parts(*sizes))
        refused("in parts of", c10d.reduce_scatter, out[:2], parts(1, 3) if first else parts(2, 2))
        refused("room for", c10d.scatter, out[: 2 + rank], parts(2, 2) if first else None, 0)
        refused("room for", c10d.reduce_scatter_tensor, out[: 2 + rank], x)
        refused("room for", c10d.send if first else c10d.recv, x[: 3 + rank], 1 - rank)
        for call in [F.all_to_all, F.all_gather, F.reduce_scatter_sum, dist.all_gather]:
            refused("disagree on the shape", call, x[: 2 + 2 * rank])

        single(out[:0], x[:0])
        single(out[: 4 * rank], x[:2] * rank, [2 * rank] * 2, [0, 2])
        assert out.tolist() == [0, 0, 1, 1] or first
    """
    for rank in torch_scripts.ranks(2, source):
        rank.expect(0)


def test_dist_follows_pytorchs_world_without_init(torch_scripts):
    source = """
        import torch
        c10d = torch.distributed
        rank = 1 - int(os.environ["RANK"])
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]

        def start(name, rank, size):
            method = f"file://{os.getcwd()}/{name}"
            c10d.init_process_group("gloo", init_method=method, rank=rank, world_size=size)

        start("first", rank, 2)
        if rank == 1:
            assert (dist.get_rank(), dist.get_world_size(), dist.is_initialized()) == (1, 2, True)
        c10d.barrier()
        assert dist.all_gather_object(rank) == [0, 1]
        assert F.all_reduce_sum(torch.ones(())) == 2
        c10d.destroy_process_group()
        assert (dist.get_rank(), dist.get_world_size(), dist.is_initialized()) == (0, 1, False)

        start("second", 1 - rank, 2)
        assert dist.all_gather_object(rank) == [1, 0]
        dist.init(device="cpu")
        assert dist.all_gather_object(rank) == [1, 0]
    """
    for rank in torch_scripts.ranks(2, source, GLOO_SOCKET_IFNAME="lo"):
        rank.expect(0)


@pytest.mark.parametrize("survivors", [[], [0], [1], [0, 1], [1, 2], [0, 1, 2]])
def test_ranks_ignore_what_an_earlier_attempt_has_left_in_the_store(survivors):
    store = c10d.HashStore()
    with ThreadPoolExecutor(3) as pool:

        def join(rank, attempt):
            return pool.submit(exchange_through_store, store, rank, 3, f"{attempt} {rank}")

        complete = len(survivors) == 3
        store.set_timeout(datetime.timedelta(seconds=60 if complete else 0.1))
        for earlier in [join(rank, "old") for rank in survivors]:
            assert isinstance(earlier.exception(), CollectiveError) != complete
        store.set_timeout(datetime.timedelta(seconds=60))
        for joined in [join(rank, "new") for rank in (2, 1, 0)]:
            assert joined.result() == ["new 0", "new 1", "new 2"]


def test_an_old_pytorch_is_refused(torch_scripts):
    source = """
        import torch
        torch.__version__ = "2.9.1+cpu"
        import gradwire.torch._version
    """
    torch_scripts.run(source).expect(1, "ImportError", "2.10 or later, but this is 2.9.1+cpu")
