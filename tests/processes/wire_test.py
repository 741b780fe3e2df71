"""A pserver as stock gRPC clients see it, and as processes of another release do."""

import queue
import socket
import struct

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from proto.internal import pserver_pb2 as pb
from tests.processes.frames import TRAIN, decode_frame, encode_frame
from tests.processes.harness import MLP, PATIENCE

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
        call = channel.stream_stream(TRAIN)
        self._replies = call(iter(self._outbox.get, None), timeout=PATIENCE)
        join = {
            "roster": {"trainers": [0], "layout": {"pservers": [{"endpoint": "a:1"}], "copies": 1}},
            "instance": 9,
            "timeout_ms": 60000,
        }
        self.send(
            join={**join, "program": {"tensors": [{"name": "w"}], "blocks": [{"size": size}]}}
        )
        self.receive("welcome")

    def send(self, payload=b"", **fields):
        self._outbox.put(encode_frame(pb.TrainerMessage(generation=1, **fields), payload))

    def receive(self, body):
        """Returns the header and the payload of the next frame that has this body."""
        frames = (decode_frame(reply, pb.PserverMessage) for reply in self._replies)
        return next(frame for frame in frames if frame[0].HasField(body))


def test_health(channel, pserver):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "gradwire.v1.ParameterServer"):
        request = health_pb2.HealthCheckRequest(service=service)
        assert health.Check(request, timeout=PATIENCE).status == SERVING
    with pytest.raises(grpc.RpcError) as error:
        health.Check(health_pb2.HealthCheckRequest(service="other"), timeout=PATIENCE)
    assert error.value.code() == grpc.StatusCode.NOT_FOUND
    with pytest.raises(grpc.RpcError, match="not a HealthCheckRequest"):
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff", timeout=PATIENCE)
    unknown = health.Watch(health_pb2.HealthCheckRequest(service="other"), timeout=PATIENCE)
    assert next(unknown).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN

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
        (TRAIN, b"", code.INVALID_ARGUMENT, "too short"),
        (TRAIN, b"\xff" * 20, code.INVALID_ARGUMENT, "claims 2147483647 bytes, but only 16"),
        (TRAIN, encode_frame(bytes(33 << 20)), code.RESOURCE_EXHAUSTED, "beside its payload"),
        (
            TRAIN,
            encode_frame(b"\x22\x03\x6a\x01\xff"),
            code.INVALID_ARGUMENT,
            "not a TrainerMessage",
        ),
        (TRAIN, encode_frame(b""), code.INVALID_ARGUMENT, "must begin with Join"),
        ("/gradwire.wire.ParameterServer/Other", b"", code.UNIMPLEMENTED, "Train"),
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
    view = {
        "members": trainer.receive("report")[0].report.members,
        "generation": 1,
        "origin": "ORIGIN_INITIAL",
        "trainers": [0],
    }
    trainer.send(request={"open_view": {"view": view}})
    pages = {"headers": [{"tensor": {"size": weights.size}}], "sizes": [weights.nbytes]}
    trainer.send(request={"load_pages": pages}, payload=weights.tobytes())
    trainer.send(request={"activate_view": {}})
    trainer.receive("view")
    trainer.send(step=1, push=push, payload=b"short")
    with pytest.raises(grpc.RpcError, match="but its payload has 5"):
        trainer.receive("values")

    trainer = Trainer(channel, weights.size)
    trainer.send(step=1, push=push, payload=gradient.tobytes())
    trainer.send(
        step=1, commit={"weight": 1, "hyperparameters": {"groups": [{"sgd": {"lr": 0.5}}]}}
    )
    values = np.frombuffer(trainer.receive("values")[1], np.float32)
    np.testing.assert_array_equal(values, weights - gradient / 2)
    trainer.send(step=1, finish={})
    trainer.receive("done")
    trainer.send(goodbye={})
    pserver.expect(0)


# Every release keeps the greeting's size, its magic and the place of its version.
GREETING = struct.Struct("12s32s420x")
MAGIC = b"\x89gradwire 2\n"
# This is all that a pserver of release 0.1.0 answers to a greeting before it hangs up.
HTTP2_SETTINGS = b"\0\0\x18\4\0\0\0\0\0" + bytes(24)


def mismatch(caller, called):
    return (
        f"the caller is Gradwire {caller}, but the process it called is Gradwire {called}; "
        "a job's processes must be upgraded together"
    )


@pytest.fixture
def own_version(cluster):
    return cluster.start("gradwire", "--version").expect(0).out.split()[1]


def test_a_pserver_refuses_another_release_by_name(cluster, pserver, own_version):
    with socket.create_connection(cluster.endpoints[0].split(":"), PATIENCE) as connection:
        connection.sendall(GREETING.pack(MAGIC, b"9.9.9"))
        magic, version = GREETING.unpack(connection.makefile("rb").read())
    assert (magic, version.rstrip(b"\0").decode()) == (MAGIC, own_version)
    cluster.trainer(0, *MLP, "--steps=1").expect(0)
    pserver.expect(0, mismatch("9.9.9", own_version))


def test_a_pserver_knows_the_first_release_by_its_methods(cluster, channel, pserver, own_version):
    for method in ["ParameterServer/Train", "Collective/Rendezvous"]:
        with pytest.raises(grpc.RpcError) as error:
            list(channel.stream_stream(f"/gradwire.v1.{method}")(iter([b""]), timeout=PATIENCE))
        assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION
        assert error.value.details() == mismatch("0.1.0", own_version)
    cluster.trainer(0, *MLP, "--steps=1").expect(0)
    pserver.expect(0, mismatch("0.1.0", own_version))


@pytest.mark.parametrize(
    ("version", "reply"),
    [
        ("9.9.9", GREETING.pack(MAGIC, b"9.9.9")),
        ("0.1.0, or some other gRPC server", HTTP2_SETTINGS),
    ],
    ids=["later", "first"],
)
def test_a_caller_gives_up_at_once_on_another_release(cluster, own_version, version, reply):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        endpoints = f"--endpoints=127.0.0.1:{server.getsockname()[1]}"

        def call_once(*command):
            process = cluster.start(*command, endpoints, "--timeout=1h")
            with server.accept()[0] as connection:
                assert len(connection.recv(GREETING.size, socket.MSG_WAITALL)) == GREETING.size
                connection.sendall(reply)
            return process

        trainer = call_once("gradwire-trainer", "--trainers=1", "--trainer_id=0", *MLP)
        trainer.expect(1, "pserver 0", mismatch(own_version, version))
        status = call_once("gradwire", "status", "--json").expect(1)
        assert mismatch(own_version, version) in status.out
        call_once("gradwire", "status", "--alive").expect(0)
