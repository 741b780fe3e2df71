"""Real connections that break, through a TCP proxy between the trainer and its pserver."""

import contextlib
import socket
import threading

import pytest

from tests.processes.harness import MLP

JOB = [*MLP, "--steps=20", "--momentum=0.9", "--clip_norm=0.5", "--timeout=4s"]


# Shared memory would go around the proxy.
@pytest.fixture(params=["tcp", "grpc"])
def transport(request):
    return f"--transport={request.param}"


class Proxy:
    """Carries `budget` bytes upstream on each of the first `victims` connections, then drops it."""

    def __init__(self, target, budget, victims, silently):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = []
        self._silently = silently
        threading.Thread(target=self._accept, args=(budget, victims), daemon=True).start()

    def _accept(self, budget, victims):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self.connections.append(ends)
                left = [budget if len(self.connections) <= victims else float("inf")]
                for source, sink, cost in [(*ends, 1), (*reversed(ends), 0)]:
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._carry, args=(source, sink, cost, left), daemon=True
                    ).start()

    def _carry(self, source, sink, cost, left):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and left[0] > 0:
                sink.sendall(data)
                left[0] -= cost * len(data)
        if left[0] > 0 or not self._silently:
            for end in (source, sink):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


def train_through_proxy(cluster, transport, **faults):
    cluster.plan(pservers=1, trainers=1)
    pserver = cluster.pserver(0)
    proxy = Proxy(cluster.endpoints[0], **faults)
    return (
        pserver,
        proxy,
        cluster.trainer(
            0, f"--endpoints={proxy.address}", *JOB, transport, "--save=cut.safetensors"
        ),
    )


@pytest.mark.parametrize(("victims", "silently"), [(5, False), (1, True)])
def test_broken_connections_change_no_bit(cluster, tmp_path, transport, victims, silently):
    cluster.start("gradwire-trainer", *JOB, "--save=whole.safetensors").expect(0)
    pserver, proxy, trainer = train_through_proxy(
        cluster, transport, budget=1e6, victims=victims, silently=silently
    )
    trainer.expect(0)
    assert "trainer 0 has reconnected" in pserver.expect(0).out
    assert len(proxy.connections) > victims
    assert (tmp_path / "cut.safetensors").read_bytes() == (
        tmp_path / "whole.safetensors"
    ).read_bytes()


def test_a_link_that_never_carries_a_whole_block_is_an_error(cluster, transport):
    _, proxy, trainer = train_through_proxy(
        cluster, transport, budget=2e5, victims=1e9, silently=False
    )
    trainer.expect(1, f"the stream to pserver 0 ({proxy.address}) broke", "times with no progress")
