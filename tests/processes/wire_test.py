"""A pserver as stock gRPC clients see it, through nothing but the .proto files."""

import queue

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from proto.internal import pserver_pb2 as pb
from tests.processes.harness import MLP, PATIENCE

TRAIN = "/gradwire.v1.ParameterServer/Train"
SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture
def pserver(cluster):
    cluster.plan(pservers=1, trainers=1)
    return cluster.pserver(0)


@pytest.fixture
def channel(cluster, pserver):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(cluster.endpoints[0], options) as channel:
        yield channel


class Trainer:
    """Trainer 0 of 1, with one block."""

    def __init__(self, channel, size):
        self._outbox = queue.Queue()
        call = channel.stream_stream(
            TRAIN, pb.TrainerMessage.SerializeToString, pb.PserverMessage.FromString
        )
        self._replies = call(iter(self._outbox.get, None), timeout=PATIENCE)
        join = {
            "protocol": 1,
            "trainers": 1,
            "endpoints": ["a:1"],
            "instance": 9,
            "timeout_ms": 60000,
        }
        self.send(
            join={**join, "program": {"tensors": [{"name": "w"}], "blocks": [{"size": size}]}}
        )
        self.receive("welcome")

    def send(self, **fields):
        self._outbox.put(pb.TrainerMessage(generation=1, **fields))

    def receive(self, body):
        return next(reply for reply in self._replies if reply.HasField(body))


def test_health(channel, pserver):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "gradwire.v1.ParameterServer"):
        request = health_pb2.HealthCheckRequest(service=service)
        assert health.Check(request, timeout=PATIENCE).status == SERVING
    with pytest.raises(grpc.RpcError) as error:
        health.Check(health_pb2.HealthCheckRequest(service="other"), timeout=PATIENCE)
    assert error.value.code() == grpc.StatusCode.NOT_FOUND

    watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert next(watch).status == SERVING
    pserver.popen.terminate()
    with pytest.raises(grpc.RpcError) as error:
        next(watch)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    pserver.expect(0)


def test_malformed_messages_are_refused_and_it_goes_on_serving(cluster, channel, pserver):
    code = grpc.StatusCode
    for method, message, expected, text in [
        (TRAIN, b"\xff" * 20, code.INVALID_ARGUMENT, "not valid protobuf"),
        (TRAIN, b"\x7a\xff\xff\xff\xff\x0f", code.INVALID_ARGUMENT, "not valid protobuf"),
        (TRAIN, b"\x1a\x03\x22\x01\xff", code.INVALID_ARGUMENT, "not a TrainerMessage"),
        (TRAIN, b"", code.INVALID_ARGUMENT, "must begin with Join"),
        (TRAIN, b"\x1a\x02\x08\x07", code.FAILED_PRECONDITION, "protocol version 7"),
        ("/gradwire.v1.ParameterServer/Other", b"", code.UNIMPLEMENTED, "Train"),
    ]:
        with pytest.raises(grpc.RpcError) as error:
            list(channel.stream_stream(method)(iter([message]), timeout=PATIENCE))
        assert error.value.code() == expected
        assert text in error.value.details()
    with pytest.raises(grpc.RpcError) as error:
        list(channel.stream_stream(TRAIN)(iter([bytes(101 << 20)]), timeout=PATIENCE))
    assert error.value.code() == code.RESOURCE_EXHAUSTED
    cluster.trainer(0, *MLP, "--steps=2").expect(0)
    pserver.expect(0)


def test_a_job_survives_a_malformed_push_and_a_large_block_is_exact(channel, pserver):
    weights, gradient = np.random.default_rng(0).standard_normal((2, (1 << 20) + 1), np.float32)
    push = {"blocks": [0], "revisions": [0]}
    trainer = Trainer(channel, weights.size)
    start = {"round": trainer.receive("roll").roll.members}
    trainer.send(question={"begin": {"generation": 1, "started": start}})
    page = {"tensor": {"size": weights.size}}
    trainer.send(question={"load_state": page}, payload=weights.tobytes())
    trainer.send(question={"launch": {}})
    trainer.receive("started")
    trainer.send(step=1, push=push, payload=b"short")
    with pytest.raises(grpc.RpcError, match="but its payload has 5"):
        trainer.receive("values")

    trainer = Trainer(channel, weights.size)
    trainer.send(step=1, push=push, payload=gradient.tobytes())
    trainer.send(
        step=1, commit={"weight": 1, "hyperparameters": {"groups": [{"sgd": {"lr": 0.5}}]}}
    )
    values = np.frombuffer(trainer.receive("values").payload, np.float32)
    np.testing.assert_array_equal(values, weights - gradient / 2)
    trainer.send(step=1, finish={})
    trainer.receive("done")
    trainer.send(goodbye={})
    pserver.expect(0)
