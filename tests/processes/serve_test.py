"""`gradwire serve` gives the scores of `gradwire predict`, and refuses what it cannot score."""

import gzip
import http.client
import io
import json
import signal
import socket
import ssl
import struct

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.processes.certificates import Authority, paths_of
from tests.processes.click_data import criteo_rows
from tests.processes.harness import Cluster, wait_until, write_dataset, write_token
from tests.processes.log_data import SavedForLog, click_log, predict, train
from tests.processes.server import INFER, Server, request_of, tensor, texts_of


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """A server of a model that was trained on a log, and its processes, beside new.csv."""
    cluster = Cluster(tmp_path_factory.mktemp("clicks"))
    click_log(2000, 0).to_csv(cluster.folder / "log.csv", index=False)
    click_log(300, 1).to_csv(cluster.folder / "new.csv", index=False)
    train(cluster, "--data=log.csv")
    yield Server(cluster, "--model=m.safetensors"), cluster
    cluster.close()


def predicted(cluster, data, prefix="probability", **keywords):
    """The columns of `predict` that begin with `prefix`, to the last bit."""
    flags = ["--probabilities"] * (prefix == "probability")
    return predict(cluster, data, *flags, **keywords).filter(regex=f"^{prefix}").to_numpy("f4")


def triton_inputs(arrays, binary):
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in arrays.items()
    ]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("packing", [None, "gzip", "deflate"])
def test_a_stock_client_gets_the_scores_of_predict(clicks, binary, packing):
    server, cluster = clicks
    client = triton.InferenceServerClient(server.address)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model")
    assert not client.is_model_ready("other")
    assert client.get_server_metadata()["name"] == "gradwire"
    metadata = client.get_model_metadata("model")
    types = {each["name"]: each["datatype"] for each in metadata["inputs"]}
    assert types == dict.fromkeys(["user", "site", "title", "tags", "mobile"], "BYTES") | {
        "price": "FP64",
        "views": "FP64",
    }
    columns = texts_of(cluster.folder / "new.csv")
    arrays = {name: np.array([x.encode() for x in columns[name]], object) for name in types}
    inputs = triton_inputs(arrays, binary)
    outputs = [triton.InferRequestedOutput(each["name"], binary) for each in metadata["outputs"]]
    for wanted in (None, outputs):
        result = client.infer(
            "model", inputs, outputs=wanted, request_id="é", request_compression_algorithm=packing
        )
        assert result.get_response()["id"] == "é"
        for name in ("probability", "output", "class"):
            np.testing.assert_array_equal(
                result.as_numpy(name), predicted(cluster, "new.csv", name)
            )
    with pytest.raises(InferenceServerException, match=f"no input for {inputs[0].name()}"):
        client.infer("model", inputs[1:])


def test_typed_values_count_as_their_text(clicks):
    server, cluster = clicks
    frame = click_log(300, 1)
    tags = [[*cell.split("|"), "", "", ""][:3] for cell in frame.tags]
    arrays = {
        "USER": frame.user.to_numpy(np.float32),
        "site": frame.site.to_numpy(object)[:, None],
        "title": frame.title.fillna("").to_numpy(object),
        "tags": np.array(tags, object),
        "price": frame.price.to_numpy(),
        "views": frame.views.to_numpy(np.float32),
        "mobile": frame.mobile.to_numpy(),
        "unknown": np.arange(300),
    }
    result = triton.InferenceServerClient(server.address).infer(
        "model", triton_inputs(arrays, True)
    )
    np.testing.assert_array_equal(result.as_numpy("output"), predicted(cluster, "new.csv", "out"))
    model = SavedForLog(cluster.folder / "m.safetensors")
    by_numpy = [model.deepfm(row) for row in frame.to_dict("records")]
    np.testing.assert_allclose(result.as_numpy("output")[:, 0], by_numpy, atol=1e-5)

    def one_row(**values):
        row = {"user": 1000017, "price": 1.7, "views": None, "mobile": True} | values
        types = {"user": "INT64", "price": "FP32", "views": "INT32", "mobile": "BOOL"}
        inputs = [tensor(name, "BYTES", ["a"]) for name in ("site", "title", "tags")]
        inputs += [
            tensor(name, "BYTES" if isinstance(x, str) else types[name], [x])
            for name, x in row.items()
        ]
        return server.infer({"inputs": inputs})[1]["output"].item()

    assert one_row() == one_row(user=" 1000017.0", price="1.7", views="", mobile="True")
    assert one_row() == one_row(price=float(np.float32(1.7))) != one_row(user=1000018)


def test_a_request_of_no_rows_has_no_scores(clicks):
    server, cluster = clicks
    inputs = [tensor(name, "BYTES", []) for name in texts_of(cluster.folder / "new.csv")]
    assert server.infer({"inputs": inputs})[1]["probability"].shape == (0, 1)


def with_input(name, datatype, data, **changes):
    """A request of one row, of which one input is replaced."""
    names = ["user", "site", "title", "tags", "price", "views", "mobile"]
    inputs = [tensor(each, "BYTES", ["1"]) for each in names if each != name]
    return {"inputs": [*inputs, tensor(name, datatype, data) | changes]}


GOOD = with_input("user", "BYTES", ["1"])
BAD_BODIES = [
    (b"", 400, "not JSON"),
    (b'{"inputs": [', 400, "not JSON"),
    (b'{"inputs": "\xff"}', 400, "not JSON"),
    (b"[" * 900_000 + b"]" * 900_000, 400, "'inputs' must be"),
    (b"[" * 2_000_000, 413, "brackets"),
    ({"inputs": []}, 400, "empty"),
    ({"inputs": [7]}, 400, "'name'"),
    (GOOD | {"id": 7}, 400, "'id'"),
    (GOOD | {"outputs": [{"name": "score"}]}, 400, "no output 'score'"),
    (GOOD | {"outputs": [{"name": "class"}] * 2}, 400, "twice"),
    ({"inputs": GOOD["inputs"] * 2}, 400, "several inputs"),
    (with_input("user", "STRING", ["a"]), 400, "'datatype'"),
    (with_input("user", "INT64", ["a"]), 400, "INT64"),
    (with_input("user", "BYTES", [{}]), 400, "object"),
    (with_input("user", "BYTES", ["a", "b"]), 400, "has 1 row, but input 'user' has 2"),
    (with_input("user", "BYTES", [["a", "b"]]), 400, "takes one value"),
    (with_input("user", "BYTES", [[["a"]]], shape=[1]), 400, "shape"),
    (with_input("user", "BYTES", ["a"], shape=[2]), 400, "shape [2]"),
    (with_input("user", "BYTES", ["a"], shape=[-1]), 400, "'shape'"),
    (with_input("user", "BYTES", ["a"], shape=[]), 400, "'shape'"),
    (with_input("user", "BYTES", ["a"], shape=[16385]), 413, "16384 rows"),
    (with_input("user", "BYTES", [], shape=[0, 2**63, 2**63]), 413, "values"),
    (with_input("user", "BYTES", ["a"], parameters={"binary_data_size": 9}), 400, "not within"),
    (with_input("user", "FP32", [2.0**30]), 400, "lost digits"),
    (with_input("price", "BYTES", ["$5"]), 400, "column 'price': '$5' is not a number"),
    (with_input("tags", "BYTES", ["a|" * 4_000_000]), 413, "lists have at most"),
    (with_input("price", "FP64", [1e300]), 400, "not a finite float32"),
]


def test_a_bad_body_is_refused_and_its_connection_goes_on(clicks):
    server, _ = clicks
    connection, before = server.connect(), server.metric("responses_total", code="413") or 0
    for body, status, reason in [*BAD_BODIES, (GOOD, 200, "")]:
        connection.request("POST", INFER, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        error = json.loads(response.read()).get("error", "")
        assert (response.status, response.will_close) == (status, False), error
        assert reason in error
    assert server.metric("responses_total", code="413") == before + 4


def test_damaged_bodies_are_refused_or_scored(clicks):
    server, _ = clicks
    arrays = {each["name"]: np.array(["ab", "1"], object) for each in GOOD["inputs"]}
    arrays |= {"price": np.ones(2, np.float16), "views": np.ones(2, np.uint8)}
    body, size = triton.InferenceServerClient.generate_request_body(triton_inputs(arrays, True))
    random, connection, seen = np.random.default_rng(0), server.connect(), set()
    for _ in range(2000):
        damaged = bytearray(body)
        damaged[random.integers(len(body))] = random.choice(list(b'\x00\xff0129-.e"[]{},'))
        connection.request("POST", INFER, damaged, {"Inference-Header-Content-Length": size})
        response = connection.getresponse()
        assert response.status in (200, 400, 413), response.read()
        seen.add((response.status, bool(response.read())))
    assert {(200, True), (400, True)} <= seen


POST = f"POST {INFER} HTTP/1.1\r\n".encode()
BOMB = gzip.compress(b" " * 20_000_000)
BAD_MESSAGES = [
    (b"\x16\x03\x01 hello\r\n\r\n", 400),
    (POST + b"Content-Length: 16000001\r\n\r\n", 413),
    (POST + b"Content-Length: " + b"9" * 30 + b"\r\n\r\n", 413),
    (POST + b"Expect: 100-continue\r\nContent-Length: 16000001\r\n\r\n", 413),
    (POST + b"Content-Length: -1\r\n\r\n", 400),
    (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
    (POST + b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n", 400),
    (POST + b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n" + b" " * 16_100_000, 413),
    (POST + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(BOMB) + BOMB, 413),
    (POST + b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\nabcd", 400),
    (POST + b"X: y\r\n" * 6000, 431),
    (b"GET /" + b"a" * 40_000, 431),
    (b"GET /" + b"a" * 2000 + b" HTTP/1.1\r\n\r\n", 414),
]


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@pytest.mark.parametrize(("message", "status"), BAD_MESSAGES, ids=range(len(BAD_MESSAGES)))
def test_a_bad_message_is_refused_without_its_rest(clicks, message, status):
    """A server that waited for more would answer 408."""
    with clicks[0].socket() as connection:
        connection.sendall(message)
        response = response_on(connection)
        assert (response.status, response.will_close) == (status, True)
        assert json.loads(response.read())["error"]
        assert connection.recv(1) == b""


def test_a_client_that_sends_all_of_a_large_body_first_gets_the_refusal(clicks):
    status, text = clicks[0].call(INFER, b" " * 40_000_000)
    assert status == 413 and "16.0 MB" in text


def test_requests_may_be_pipelined_chunked_or_announced(clicks):
    body = json.dumps(GOOD).encode()
    plain = POST + b"Content-Length: %d\r\n\r\n" % len(body)
    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    with clicks[0].socket() as connection:
        connection.sendall(plain.replace(b"\r\n", b"\r\nExpect: 100-continue\r\n", 1))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body + chunked + plain + body)
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 3


def test_paths_and_methods(clicks):
    server, _ = clicks
    expected = {
        "/v2/models/model/versions/0": 200,
        "/v2/models/model/versions/0/ready": 200,
        "/v2/models/model/versions/1": 404,
        "/v2/models/other": 404,
        "/v2/models/model/config": 404,
        "/../m.safetensors": 404,
        INFER: 405,
    }
    assert {path: server.call(path)[0] for path in expected} == expected
    assert server.call("/v2/health/live", GOOD)[0] == 405
    assert server.call("/v2/models/model/versions/0/infer", GOOD)[0] == 200
    assert server.call("/v2/models/model/versions/7/infer", GOOD)[0] == 404


def test_idle_and_slow_clients_hold_nobody_up(clicks):
    server, _ = clicks
    others = [server.socket() for _ in range(200)]
    for connection in others[::2]:
        connection.sendall(POST + b"Content-Length: 9\r\n\r\n{")
    rows = server.metric("rows_total")
    server.infer(GOOD)
    assert server.metric("rows_total") == rows + 1
    assert server.metric("inference_seconds_bucket", le="+Inf") >= 1
    for connection in others:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()
    server.infer(GOOD)


def test_it_outlasts_its_file_and_finishes_a_request_when_stopped(clicks, cluster, tmp_path):
    model = tmp_path / "m.safetensors"
    model.write_bytes((clicks[1].folder / "m.safetensors").read_bytes())
    server = Server(cluster, "--model=m.safetensors", "--ready_file=ready")
    wait_until((tmp_path / "ready").exists, "the ready file")
    assert (tmp_path / "ready").read_text() == server.address + "\n"
    model.write_bytes(b"")
    request = request_of(clicks[1].folder / "new.csv")
    expected = clicks[0].infer(request)[1]["output"]
    np.testing.assert_array_equal(server.infer(request)[1]["output"], expected)

    body = json.dumps(request).encode()
    with server.socket() as idle, server.socket() as busy:
        busy.sendall(POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body))
        assert busy.recv(100).startswith(b"HTTP/1.1 100")
        server.process.popen.send_signal(signal.SIGTERM)
        assert idle.recv(1) == b""
        busy.sendall(body)
        assert response_on(busy).status == 200
    server.process.expect(0)
    assert not (tmp_path / "ready").exists()


def test_only_those_with_the_token_or_a_certificate_are_served(clicks, cluster, tmp_path):
    model = f"--model={clicks[1].folder}/m.safetensors"
    cluster.start("gradwire", "serve", model, "--listen=0.0.0.0:0").expect(2, "--token_file")
    token = write_token(tmp_path / "token")
    bearer = {"Authorization": "Bearer " + (tmp_path / "token").read_text().strip()}
    server = Server(cluster, model, token)
    for path, body in [(INFER, GOOD), ("/metrics", None), ("/v2/health/live", None)]:
        assert server.call(path, body)[0] == 401
        assert server.call(path, body, {"Authorization": "Bearer wrong"})[0] == 401
        assert server.call(path, body, bearer)[0] == 200

    def over_tls(server, ca, *identity):
        context = ssl.create_default_context(cafile=ca)
        if identity:
            context.load_cert_chain(*identity)
        connection = server.connect()
        connection.sock = context.wrap_socket(server.socket(), server_hostname="gradwire")
        for _ in range(2):
            connection.request("POST", INFER, json.dumps(request_of(clicks[1].folder / "log.csv")))
            assert len(json.load(connection.getresponse())["outputs"][0]["data"]) == 2000

    cluster.start("gradwire", "status", token, "--write_tls=tls").expect(0)
    derived = [tmp_path / "tls" / name for name in ("ca.crt", "job.crt", "job.key")]
    over_tls(server, *derived)
    own = Authority(tmp_path, "job").issue()
    server = Server(cluster, model, *own)
    over_tls(server, *paths_of(own))
    assert server.call(INFER, GOOD) == (
        401,
        '{"error":"use https and a client certificate here"}\n',
    )
    for identity in ([], derived[1:]):
        with pytest.raises(OSError):
            over_tls(server, paths_of(own)[0], *identity)


def test_criteos_columns(cluster, tmp_path):
    (tmp_path / "day.tsv").write_text("".join(criteo_rows(500, 0)))
    train(cluster, "--data=day.tsv")
    names = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
    frame = pd.read_csv(tmp_path / "day.tsv", sep="\t", names=names, dtype=str, na_filter=False)
    server = Server(cluster, "--model=m.safetensors")
    assert [x["name"] for x in json.loads(server.call("/v2/models/model")[1])["inputs"]] == names[
        1:
    ]
    inputs = [tensor(name, "BYTES", cells) for name, cells in frame.to_dict("list").items()]
    scores = server.infer({"inputs": inputs})[1]["probability"]
    np.testing.assert_array_equal(scores, predicted(cluster, "day.tsv"))


@pytest.mark.parametrize("model", ["m.safetensors", "m.onnx"])
def test_images_as_bytes_or_as_fractions(cluster, tmp_path, model):
    images, _ = write_dataset(tmp_path / "images", 40)
    train(cluster, "--model=lenet", "--data=images", "--batch_size=8", save=model)
    pixels = np.rint(images * 255).astype(np.uint8)
    np.savez(tmp_path / "new.npz", x=pixels)
    server = Server(cluster, f"--model={model}", "--name=digits")
    client = triton.InferenceServerClient(server.address)
    [described] = client.get_model_metadata("digits")["inputs"]
    assert described["shape"] == [-1, 1, 28, 28]
    expected = predicted(cluster, "new.npz", model=model)
    for x in (pixels, pixels.reshape(40, -1), pixels[:, 0].astype(np.float32) / 255):
        result = client.infer("digits", triton_inputs({described["name"]: x}, True))
        np.testing.assert_array_equal(result.as_numpy("probability"), expected)
        np.testing.assert_array_equal(result.as_numpy("class")[:, 0], expected.argmax(1))
    for x, reason in [(pixels.reshape(40, 14, 56), "takes .1, 28, 28."), (images * np.nan, "nan")]:
        with pytest.raises(InferenceServerException, match=reason):
            client.infer("digits", triton_inputs({described["name"]: x}, True))


def test_a_table_of_numbers_by_its_columns_names(cluster, tmp_path):
    (tmp_path / "line.textproto").write_text(
        """inputs { name: "x" shape: 3 } loss: "mse" output: "y"
        parameters { name: "w" shape: [1, 3] uniform: 1 }
        nodes { inputs: ["x", "w"] output: "y" linear {} }"""
    )
    frame = pd.read_csv(io.StringIO("a,label,x,c\n1,2,3,4\n-1,0.5,2,8\n"))
    frame.to_csv(tmp_path / "table.csv", index=False)
    train(cluster, "--model=line.textproto", "--data=table.csv")
    inputs = [tensor(name, "FP32", frame[name].tolist()) for name in ("c", "x", "a")]
    outputs = Server(cluster, "--model=m.safetensors").infer({"inputs": inputs})[1]
    assert list(outputs) == ["output"]
    np.testing.assert_array_equal(outputs["output"], predicted(cluster, "table.csv", "output"))


def test_words_as_text(cluster, tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat on the mat and the dog sat on the cat " * 20)
    (tmp_path / "new.txt").write_text("the cat flew on")
    train(cluster, "--model=word2vec", "--data=text.txt")
    server = Server(cluster, "--model=m.safetensors")
    [described] = json.loads(server.call("/v2/models/model")[1])["inputs"]
    words = tensor(described["name"], described["datatype"], [["the", "cat", "flew", "on"]])
    outputs = server.infer({"inputs": [words]})[1]
    np.testing.assert_array_equal(outputs["output"], predicted(cluster, "new.txt", "output"))


def test_what_cannot_be_served_is_refused_at_the_start(cluster):
    def serve(*flags):
        return cluster.start("gradwire", "serve", f"--listen={cluster.closed_port()}", *flags)

    serve().expect(2, "either --model or --checkpoint_dir")
    serve("--model=deepfm").expect(2, "saved model")
    serve("--model=m.onnx", "--name=a/b").expect(2, "--name")
    serve("--model=absent.safetensors").expect(1, "absent.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"--listen=127.0.0.1:{taken.getsockname()[1]}"
        serve("--checkpoint_dir=c", address).expect(1, "cannot listen")
