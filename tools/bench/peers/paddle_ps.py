"""PaddlePaddle's parameter-server mode, asynchronous, on its static graph.

Its synchronous mode and its oneDNN kernels both crash on this model.

It listens on every interface, so run it in a network namespace of its own.
"""

import argparse
import os
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np
import peer


def build(role: str, rank: int, flags: argparse.Namespace) -> tuple[Any, Any, Any]:
    """Returns paddle, which reads its role when it is imported, its fleet, and the loss."""
    own = (flags.servers if role == "PSERVER" else flags.workers)[rank]
    os.environ.update(
        TRAINING_ROLE=role,
        PADDLE_PSERVERS_IP_PORT_LIST=",".join(flags.servers),
        PADDLE_TRAINER_ENDPOINTS=",".join(flags.workers),
        PADDLE_TRAINERS_NUM=str(peer.WORKERS),
        PADDLE_TRAINER_ID=str(rank),
        POD_IP="127.0.0.1",
        PADDLE_PORT=own.rpartition(":")[2],
        CPU_NUM="1",
    )
    import paddle
    from paddle import nn
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init(is_collective=False)
    x = paddle.static.data("x", [peer.BATCH, 1, 28, 28], "float32")
    y = paddle.static.data("y", [peer.BATCH, 1], "int64")
    model = nn.Sequential(
        nn.Conv2D(1, 20, 5), nn.ReLU(), nn.MaxPool2D(2),
        nn.Conv2D(20, 50, 5), nn.ReLU(), nn.MaxPool2D(2),
        nn.Flatten(), nn.Linear(800, peer.CLASSES),
    )  # fmt: skip
    loss = nn.functional.cross_entropy(model(x), y)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.01), strategy).minimize(loss)
    return paddle, fleet, loss


def server(rank: int, flags: argparse.Namespace, _: Barrier) -> peer.Figures:
    fleet = build("PSERVER", rank, flags)[1]
    fleet.init_server()
    fleet.run_server()
    return {}


def worker(rank: int, flags: argparse.Namespace, barrier: Barrier) -> peer.Figures:
    paddle, fleet, loss = build("TRAINER", rank, flags)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    images, labels = peer.fashion_mnist(flags.data, rank)

    def step(i: int) -> object:
        rows = peer.rows_of(i, len(labels))
        feed = {"x": images[rows, None] / np.float32(255), "y": labels[rows, None]}
        return executor.run(feed=feed, fetch_list=[loss])

    return {"version": paddle.__version__, **peer.time_steps(step, flags.steps, barrier)}


if __name__ == "__main__":
    peer.run(peer.parse_flags(__doc__, ["lenet"]), worker, server)
