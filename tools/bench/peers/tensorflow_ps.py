"""TensorFlow's parameter server: asynchronous between-graph replication over gRPC.

It listens on every interface, so run it in a network namespace of its own.
"""

import argparse
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np
import peer
import tensorflow.compat.v1 as tf

# Closing a session would abort the steps that the other worker still has under way.
KEPT: list[object] = []


def start_server(job: str, rank: int, flags: argparse.Namespace) -> tuple[Any, Any]:
    tf.disable_eager_execution()
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.device_filters.extend(["/job:ps", f"/job:{job}/task:{rank}"])
    cluster = {"ps": flags.servers, "worker": flags.workers}
    return config, tf.train.Server(cluster, job, rank, protocol="grpc", config=config)


def shared(name: str, shape: list[int], server: int, initializer: Any = None) -> Any:
    with tf.device(f"/job:ps/task:{server}"):
        return tf.get_variable(name, shape, initializer=initializer)


def sharded(name: str, rows: int, *rest: int, initializer: Any = None) -> list[Any]:
    return [
        shared(f"{name}{i}", [len(range(i, rows, peer.SERVERS)), *rest], i, initializer)
        for i in range(peer.SERVERS)
    ]


class Replica:
    """One worker's graph. Each workload returns the operation of one step."""

    def __init__(self, rank: int, flags: argparse.Namespace) -> None:
        self.rank, self.size = rank, flags.size
        self.step = tf.placeholder(tf.int32, [])
        self.feeds: dict[Any, Any] = {}
        self.locals: list[Any] = []

    def local(self, array: Any) -> Any:
        """Keeps data on the worker, where it is neither fed at each step nor folded."""
        value = tf.placeholder(array.dtype, array.shape)
        self.feeds[value] = array
        self.locals.append(tf.Variable(value, trainable=False, collections=[]))
        return self.locals[-1]

    def wide_mlp(self) -> Any:
        zeros = tf.zeros_initializer()
        x, y = peer.mlp_batch(self.rank)
        # One product for each shard, which spares joining them.
        shards = sharded("w1_", peer.MLP_IN, peer.MLP_HIDDEN)
        parts = [self.local(part) for part in np.array_split(x, len(shards), axis=1)]
        hidden = tf.add_n([tf.matmul(a, b) for a, b in zip(parts, shards, strict=True)])
        hidden = tf.nn.relu(hidden + shared("b1", [peer.MLP_HIDDEN], 0, zeros))
        logits = tf.matmul(hidden, shared("w2", [peer.MLP_HIDDEN, peer.CLASSES], 1))
        logits += shared("b2", [peer.CLASSES], 1, zeros)
        loss = tf.losses.sparse_softmax_cross_entropy(self.local(y), logits)
        return tf.train.GradientDescentOptimizer(0.02).minimize(loss)

    def dense(self) -> Any:
        """Pushes a gradient, applies SGD on the server, and pulls the new values."""
        pulls = []
        for shard in sharded("w", self.size // 4, initializer=tf.zeros_initializer()):
            gradient, copy = (self.local(np.ones(shard.shape, np.float32)) for _ in range(2))
            pushed = gradient.read_value()
            with tf.device(shard.device):
                update = tf.raw_ops.ResourceApplyGradientDescent(
                    var=shard.handle, alpha=0.01, delta=pushed
                )
                with tf.control_dependencies([update]):
                    pulled = shard.read_value()
            pulls.append(copy.assign(pulled, read_value=False))
        return tf.group(pulls)

    def sparse(self) -> Any:
        """Pulls the distinct ids' rows, and pushes the gradient of half their sum of squares."""
        shards = sharded("table", peer.SPARSE_ROWS, peer.SPARSE_WIDTH)
        ids = tf.gather(self.local(peer.zipf_batches(self.rank)), self.step % peer.SPARSE_BATCHES)
        distinct, positions = tf.unique(ids)
        rows = tf.gather(tf.nn.embedding_lookup(shards, distinct), positions)
        return tf.train.AdagradOptimizer(1e-6).minimize(rows, grad_loss=tf.stop_gradient(rows))


def server(rank: int, flags: argparse.Namespace, _: Barrier) -> peer.Figures:
    start_server("ps", rank, flags)[1].join()
    return {}


def worker(rank: int, flags: argparse.Namespace, barrier: Barrier) -> peer.Figures:
    config, own_server = start_server("worker", rank, flags)
    with tf.device(f"/job:worker/task:{rank}"):
        replica = Replica(rank, flags)
        operation = getattr(replica, flags.workload)()
    session = tf.Session(own_server.target, config=config)
    KEPT.extend([own_server, session])
    session.run(tf.variables_initializer(replica.locals), replica.feeds)
    replica.feeds.clear()
    if rank == 0:
        session.run(tf.global_variables_initializer())
    barrier.wait()
    step = session.make_callable([operation], [replica.step])
    return {"version": tf.__version__, **peer.time_steps(step, flags.steps, barrier)}


if __name__ == "__main__":
    peer.run(peer.parse_flags(__doc__, ["wide_mlp", "dense", "sparse"]), worker, server)
