"""Who may connect: the job's token and mutual TLS, against our programs and stock gRPC clients."""

import contextlib
import os
import re
import shutil
import signal
import socket
import stat
import tempfile
import threading
from pathlib import Path

import grpc
import pytest
from safetensors.numpy import load_file

from proto import status_pb2
from proto.internal import pserver_pb2 as pb
from tests.processes.certificates import Authority, paths_of
from tests.processes.frames import TRAIN, encode_frame
from tests.processes.harness import (
    ENDLESS,
    MLP,
    PATIENCE,
    ROOT,
    peak_memory,
    wait_until,
    write_token,
)

STATUS = "/gradwire.v1.Monitor/Status"
METHODS = [STATUS, TRAIN, "/grpc.health.v1.Health/Check", "/No/Such"]
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
JOB = [*MLP, "--steps=300"]
# From a trainer that was let in, these would take the seat and fail the job.
ROSTER = {"trainers": [0, 1], "layout": {"pservers": [{"endpoint": "a:1"}], "copies": 1}}
INTRUSION = [
    encode_frame(pb.TrainerMessage(join={"roster": ROSTER, "instance": 9, "timeout_ms": 60000})),
    encode_frame(pb.TrainerMessage(abort={"reason": "intruder", "started": True})),
]


def refusal(channel, method, metadata=()):
    """The code with which the call ends, before it has had any message."""
    with pytest.raises(grpc.RpcError) as error:
        next(channel.stream_stream(method)(iter(INTRUSION), timeout=PATIENCE, metadata=metadata))
    return error.value.code()


def tls_channel(address, authority, identity=None):
    certificate, key = (
        [Path(p).read_bytes() for p in paths_of(identity)[1:]] if identity else [None] * 2
    )
    credentials = grpc.ssl_channel_credentials(authority.certificate.read_bytes(), key, certificate)
    options = [*OPTIONS, ("grpc.ssl_target_name_override", "gradwire")]
    return grpc.secure_channel(address, credentials, options)


class PausedJob:
    """A job that is under way, and whose result must be that of one that nobody has troubled."""

    def __init__(self, cluster, *access):
        self.cluster = cluster
        self.expected = cluster.reference(*JOB)
        cluster.plan(pservers=1, trainers=2)
        self.processes = [cluster.pserver(0, *access)]
        self.processes += [
            cluster.trainer(i, *JOB, *access, "--save=out.safetensors") for i in (0, 1)
        ]
        self.processes[1].await_output("step 1/")
        os.kill(self.processes[2].pid, signal.SIGSTOP)

    def finish(self):
        os.kill(self.processes[2].pid, signal.SIGCONT)
        for process in self.processes:
            process.expect(0)
        assert (self.cluster.folder / "out.safetensors").read_bytes() == self.expected
        assert "reconnected" not in self.processes[0].out


def test_without_the_token_nothing_is_read_written_or_disturbed(cluster, tmp_path):
    token, other = write_token(tmp_path / "token"), write_token(tmp_path / "other")
    secret = (tmp_path / "token").read_text().strip()
    job = PausedJob(cluster, token)
    with grpc.insecure_channel(cluster.endpoints[0], OPTIONS) as channel:
        headers = ["", "Bearer ", f"Bearer {secret[:-1]}", f"Bearer {secret}0", secret]
        for method in METHODS:
            for header in headers:
                metadata = [("authorization", header)] if header else []
                assert refusal(channel, method, metadata) == grpc.StatusCode.UNAUTHENTICATED
        ask = channel.unary_unary(STATUS, response_deserializer=status_pb2.PserverStatus.FromString)
        status = ask(b"", timeout=PATIENCE, metadata=[("authorization", f"Bearer {secret}")])
        assert status.refused_calls == len(METHODS) * len(headers)
    strangers = [
        cluster.trainer(1, *JOB).expect(1, "pserver 0", "token is needed", "--token_file"),
        cluster.trainer(1, *JOB, other).expect(1, "the token is not this job's"),
    ]
    assert cluster.status(other)["trainers"] == []
    job.finish()
    assert not any(secret in each.out + each.err for each in job.processes + strangers)


def test_without_a_certificate_nothing_is_read_written_or_disturbed(cluster, tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    member, stranger = ours.issue(), theirs.issue()
    job = PausedJob(cluster, *member)
    address = cluster.endpoints[0]
    plain = grpc.insecure_channel(address, OPTIONS)
    for channel in [plain, tls_channel(address, ours), tls_channel(address, ours, stranger)]:
        with channel:
            assert {refusal(channel, each) for each in METHODS} == {grpc.StatusCode.UNAVAILABLE}
    with tls_channel(address, ours, member) as channel:
        assert channel.unary_unary(STATUS)(b"", timeout=PATIENCE)
    strangers = [cluster.trainer(1, *JOB, "--timeout=1s", *flags) for flags in ([], stranger)]
    strangers[0].expect(1, "certificates for TLS are needed")
    strangers[1].expect(1, "with the same authority?")
    job.finish()


class Relay:
    """Stands for a network, and keeps all that crosses it."""

    def __init__(self, target):
        self.seen = []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[target.split(":")], daemon=True).start()

    def _accept(self, target):
        while True:
            near, far = self._server.accept()[0], socket.create_connection(target)
            for ends in [(near, far), (far, near)]:
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        self.seen.append(seen := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("plaintext", [False, True])
def test_a_network_never_sees_the_token_nor_unasked_the_weights(cluster, tmp_path, plaintext):
    access = [write_token(tmp_path / "token"), f"--plaintext={str(plaintext).lower()}"]
    cluster.plan(pservers=1, trainers=1)
    cluster.pserver(0, *access)
    relay = Relay(cluster.endpoints[0])
    job = [*MLP, "--steps=2", "--transport=tcp", f"--endpoints={relay.address}", *access]
    cluster.trainer(0, *job, f"--plaintext={str(not plaintext).lower()}").expect(1, "--plaintext")
    cluster.trainer(0, *job, "--save=m.safetensors").expect(0)
    seen = b"".join(relay.seen)
    assert (tmp_path / "token").read_bytes().strip() not in seen
    rows = load_file(tmp_path / "m.safetensors")["fc1.weight"]
    assert any(row[:8].tobytes() in seen for row in rows) == plaintext


def test_a_stock_client_gets_in_with_the_tokens_certificates(cluster, tmp_path):
    token, other = write_token(tmp_path / "token"), write_token(tmp_path / "other")
    cluster.plan(pservers=1, trainers=1)
    cluster.pserver(0, token)
    for flag, folder in [(token, "ours"), (other, "theirs")]:
        cluster.start("gradwire", "status", flag, f"--write_tls={folder}").expect(0)

    def channel(folder):
        files = ["ours/ca.crt", f"{folder}/job.key", f"{folder}/job.crt"]
        credentials = grpc.ssl_channel_credentials(*((tmp_path / f).read_bytes() for f in files))
        options = [*OPTIONS, ("grpc.ssl_target_name_override", "gradwire")]
        return grpc.secure_channel(cluster.endpoints[0], credentials, options)

    with channel("ours") as ours, channel("theirs") as theirs:
        assert ours.unary_unary(STATUS)(b"", timeout=PATIENCE)
        assert refusal(theirs, STATUS) == grpc.StatusCode.UNAVAILABLE
    assert stat.S_IMODE((tmp_path / "ours/job.key").stat().st_mode) == 0o600
    probe = ["gradwire", "status", "--alive", other]
    cluster.start(*probe, f"--endpoints={cluster.endpoints[0]}").expect(0)
    cluster.start(*probe, f"--endpoints={cluster.closed_port()}").expect(1)


def test_with_no_token_another_user_is_kept_out(cluster):
    stranger = ["setpriv", "--reuid=61002", "--regid=61002", "--clear-groups"]
    if cluster.start(*stranger, "true").popen.wait() != 0:
        pytest.skip("only root can be two users")
    cluster.plan(pservers=1, trainers=1)
    pserver = cluster.pserver(0)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        trainer = shutil.copy(ROOT / "trainer/main/gradwire-trainer", folder)
        job = [*MLP, "--steps=1", f"--endpoints={cluster.endpoints[0]}", "--trainers=1"]
        for flags in ([], ["--insecure"]):
            refused = cluster.start(*stranger, trainer, *job, "--trainer_id=0", *flags)
            refused.expect(1, "another user's")
    cluster.trainer(0, *MLP, "--steps=1").expect(0)
    pserver.expect(0, "refused a caller")


def test_a_pserver_accepts_again_once_it_has_descriptors(cluster):
    address = cluster.closed_port()
    shape = [f"--endpoints={address}", "--trainers=1"]
    command = f"ulimit -n 64; exec gradwire-pserver {' '.join(shape)} --current_endpoint={address}"
    pserver = cluster.start("sh", "-c", command).await_output("listening")
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(address.split(":")))
        wait_until(lambda: "ulimit -n" in pserver.err, "the limit to be named")
    cluster.start("gradwire-trainer", *shape, "--trainer_id=0", *MLP, "--steps=1").expect(0)


def test_a_certificate_must_name_its_host(cluster, tmp_path):
    authority = Authority(tmp_path, "ours")
    cluster.plan(pservers=2, trainers=1)
    cluster.pserver(0, *authority.issue("IP:127.0.0.1"))
    cluster.pserver(1, *authority.issue("DNS:elsewhere.invalid"))
    right, wrong = cluster.status(*authority.issue("DNS:operator"))["pservers"]
    assert right["state"] == "waiting"
    assert "neither for 127.0.0.1 nor for the name gradwire" in wrong["error"]


def test_a_caller_with_a_token_learns_that_the_pserver_has_none(cluster, tmp_path):
    cluster.plan(pservers=1, trainers=1)
    cluster.pserver(0)
    cluster.trainer(0, *JOB, write_token(tmp_path / "token")).expect(1, "has no --token_file")


def test_files_that_cannot_work_are_named(cluster, tmp_path):
    ca, certificate, key = Authority(tmp_path, "ours").issue()
    other_ca, _, other_key = Authority(tmp_path, "theirs").issue()
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "lines").write_text("hush\nhush\n")
    for flags, text in [
        (["--token_file=missing"], "--token_file: cannot"),
        (["--token_file=empty"], "--token_file=empty: it holds no token"),
        (["--token_file=lines"], "one line"),
        ([ca, certificate], "needs all of"),
        (["--tls_ca=empty", certificate, key], "--tls_ca=empty holds no certificate"),
        ([ca, certificate, "--tls_key=empty"], "--tls_key=empty holds no private key"),
        ([ca, certificate, other_key], "is not the key of"),
        ([other_ca, certificate, key], "is not valid under"),
    ]:
        assert "hush" not in cluster.launch(1, 1, *JOB, *flags).expect(2, text).err


def test_nothing_listens_beyond_loopback_unasked(cluster):
    advice = ["not loopback", "--token_file", "--insecure"]
    pserver = ["gradwire-pserver", "--endpoints=a:1", "--current_endpoint=a:1", "--trainers=1"]
    for address in ("0.0.0.0:0", "[::]:0", "192.0.2.1:0"):
        cluster.start(*pserver, f"--listen={address}").expect(2, *advice)
    exporter = ["gradwire", "status", f"--endpoints={cluster.closed_port()}"]
    cluster.start(*exporter, "--prometheus=0.0.0.0:0").expect(2, *advice)


def test_launch_makes_a_fresh_token_and_shows_it_nowhere(cluster, tmp_path):
    tokens = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        launcher = cluster.launch(1, 2, *ENDLESS, f"--run_dir={folder}")
        job = cluster.await_step(1, f"--run_dir={folder}")
        tokens.append((folder / "job.token").read_text().strip())
        assert re.fullmatch("[0-9a-f]{64}", tokens[-1])
        assert stat.S_IMODE((folder / "job.token").stat().st_mode) == 0o600
        stranger = cluster.status(f"--endpoints={job['pservers'][0]['endpoint']}")
        assert "token is needed" in stranger["pservers"][0]["error"]
        pids = [launcher.pid, *(int(path.read_text()) for path in folder.glob("*.pid"))]
        shown = [
            Path(f"/proc/{pid}/{part}").read_bytes()
            for pid in pids
            for part in ("cmdline", "environ")
        ]
        launcher.popen.terminate()
        launcher.expect(143)
        shown += [(launcher.out + launcher.err).encode(), *map(Path.read_bytes, folder.iterdir())]
        assert not any(tokens[-1].encode() in text for text in shown)
    assert tokens[0] != tokens[1]


def test_a_message_past_the_limit_is_refused_before_it_has_all_come(cluster):
    cluster.plan(pservers=1, trainers=1)
    pserver = cluster.pserver(0)
    with grpc.insecure_channel(cluster.endpoints[0], OPTIONS) as channel:
        with pytest.raises(grpc.RpcError) as error:
            list(channel.stream_stream(TRAIN)(iter([bytes(1 << 30)]), timeout=PATIENCE))
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert peak_memory(pserver.pid) < 400 << 20
    cluster.trainer(0, *MLP, "--steps=2").expect(0)
