"""Shared memory, compression, overlapping steps and the trace."""

import json
import os
import re
import signal
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes import oracle
from tests.processes.harness import ENDLESS, MLP, read_losses, write_dataset


def saved(cluster, pservers, *flags):
    cluster.launch(pservers, 2, *flags, "--save=m.safetensors").expect(0)
    return (cluster.folder / "m.safetensors").read_bytes()


@pytest.mark.parametrize(("transport", "mappings"), [("auto", 2), ("tcp", 0), ("grpc", 0)])
def test_each_stream_on_a_host_shares_memory(cluster, transport, mappings):
    cluster.plan(pservers=1, trainers=2)
    pserver = cluster.pserver(0)
    trainers = [cluster.trainer(i, *ENDLESS, f"--transport={transport}") for i in range(2)]
    trainers[0].await_output("step 1/")
    assert Path(f"/proc/{pserver.pid}/maps").read_text().count("gradwire-rings") == mappings


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16"])
def test_the_transport_and_the_pservers_change_no_bit(cluster, compression):
    job = [*MLP, "--steps=20", "--momentum=0.9", "--clip_norm=0.5", f"--compression={compression}"]
    expected = saved(cluster, 1, *job, "--transport=grpc")
    assert saved(cluster, 2, *job, "--transport=tcp") == expected
    assert saved(cluster, 3, *job) == expected


def test_a_pservers_threads_change_no_bit(cluster, tmp_path):
    """Each step has enough distinct ids, and large enough messages, for the threads to share."""
    rows = np.random.default_rng(0).integers(1, 30_000, (2048, 24))
    lines = (f"{i % 2} " + " ".join(f"{k}:1" for k in sorted(set(x))) for i, x in enumerate(rows))
    (tmp_path / "wide.libsvm").write_text("\n".join(lines))
    job = ["--model=deepfm", "--data=wide.libsvm", "--batch_size=1024", "--steps=6"]
    job += ["--optimizer=adam", "--clip_norm=0.1", "--threads=1", "--save=m.safetensors"]
    results = set()
    for threads in (1, 4):
        cluster.plan(pservers=1, trainers=2)
        pserver = cluster.pserver(0, f"--threads={threads}")
        trainers = [cluster.trainer(i, *job) for i in range(2)]
        for process in (*trainers, pserver):
            process.expect(0)
        results.add((tmp_path / "m.safetensors").read_bytes())
    assert len(results) == 1


def processor_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_process_that_waits_does_not_spin(cluster, transport):
    cluster.plan(pservers=1, trainers=2)
    pserver = cluster.pserver(0)
    trainers = [cluster.trainer(i, *ENDLESS, f"--transport={transport}") for i in range(2)]
    trainers[0].await_output("step 1/")
    trainers[1].popen.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    before = processor_seconds(pserver) + processor_seconds(trainers[0])
    time.sleep(2)
    assert processor_seconds(pserver) + processor_seconds(trainers[0]) - before < 0.2


def rounded(values, compression):
    """As a block travels."""
    values = values.astype(np.float32)
    if compression == "bf16":
        return values.astype(ml_dtypes.bfloat16).astype(np.float64)
    scale = 2.0 ** (np.frexp(np.abs(values).max())[1] - 15)
    return (values / scale).astype(np.float16).astype(np.float64) * scale


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compression_rounds_what_travels_and_keeps_the_weights_exact(
    cluster, tmp_path, compression
):
    images, labels = write_dataset(tmp_path / "data", rows=16)
    job = ["--model=mlp", "--data=data", "--batch_size=16", "--shuffle=false", "--lr=0.01"]
    saved(cluster, 1, *job, "--steps=0")
    start = load_file(tmp_path / "m.safetensors")
    saved(cluster, 2, *job, "--steps=1", "--metrics=m.jsonl", f"--compression={compression}")

    travelled = {name: rounded(values, compression) for name, values in start.items()}
    halves = [
        oracle.evaluate("mlp", travelled, images[i : i + 8], labels[i : i + 8]) for i in (0, 8)
    ]
    assert read_losses(tmp_path / "m.jsonl") == pytest.approx(
        [(halves[0][0] + halves[1][0]) / 2], abs=1e-6
    )
    for name, values in load_file(tmp_path / "m.safetensors").items():
        expected = start[name] - 0.01 * sum(
            rounded(half[2][name] / 2, compression) for half in halves
        )
        exact = start[name] - 0.01 * sum(half[2][name] / 2 for half in halves)
        # A gradient on the edge between two halves may round the other way.
        assert np.abs(values - expected).mean() < 0.5 * np.abs(values - exact).mean(), name


def test_trainers_must_agree_on_the_compression(cluster):
    cluster.plan(pservers=1, trainers=2)
    pserver = cluster.pserver(0)
    trainers = [
        cluster.trainer(i, *MLP, f"--compression={name}", "--timeout=3s")
        for i, name in enumerate(["fp16", "none"])
    ]
    for trainer in trainers:
        trainer.expect(1, "--compression")
    assert "the trainers differ" in pserver.out


@pytest.mark.parametrize("flags", [[], ["--mode=ssp"], ["--replicas=2"]])
def test_a_trace_has_every_process_and_step(cluster, tmp_path, flags):
    out = cluster.launch(2, 3, *MLP, "--steps=5", "--trace=out/t.json", *flags).expect(0).out
    shares = re.search(
        r"ms: data (\d+)%, compute (\d+)%, communication (\d+)%, waiting (\d+)%", out
    )
    assert sum(map(int, shares.groups())) == pytest.approx(100, abs=2)

    events = json.loads((tmp_path / "out/t.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert sorted(names.values()) == ["pserver 0", "pserver 1", *(f"trainer {i}" for i in range(3))]
    spans = [event for event in events if event["ph"] == "X"]
    backward = [span for span in spans if span["name"] == "backward"]
    assert sorted(span["args"]["step"] for span in backward) == sorted([1, 2, 3, 4, 5] * 3)
    updates = [span for span in spans if span["name"] == "update"]
    assert {names[span["pid"]] for span in updates} == {"pserver 0", "pserver 1"}
    assert min(span["ts"] for span in backward) < min(span["ts"] for span in updates)


def test_a_trace_that_cannot_be_written_is_refused_before_training(cluster):
    job = cluster.start("gradwire-trainer", *MLP, "--trace=/dev/null/t.json").expect(1, "--trace")
    assert "training" not in job.out
    flags = ["--trace=m.safetensors", "--save=m.safetensors"]
    cluster.start("gradwire-trainer", *MLP, *flags).expect(2, "would replace another output")


SLOW_BATCH_NORM = """
inputs { name: "x" shape: 512 ids: true }
parameters { name: "e" shape: [10, 256] uniform: 0.3 }
parameters { name: "w" shape: [256, 256] uniform: 0.05 }
parameters { name: "s" shape: 256 constant: 1 }
parameters { name: "b" shape: 256 constant: 0 }
parameters { name: "m" shape: 256 constant: 0 role: STATISTIC }
parameters { name: "v" shape: 256 constant: 1 role: STATISTIC }
nodes { inputs: ["e", "x"] output: "a" gather {} }
nodes { inputs: ["a", "w"] output: "l" linear {} }
nodes { inputs: "l" output: "r" reduce { axes: 1 mean: true } }
nodes { inputs: ["r", "s", "b", "m", "v"] output: "y" batch_norm {} }
output: "y"
"""


def test_a_bad_row_in_the_pass_that_overlaps_a_stop_hangs_nobody(cluster, tmp_path):
    (tmp_path / "m.textproto").write_text(SLOW_BATCH_NORM)
    ids = np.zeros((32, 512), np.int64)
    ids[15] = 99
    np.savez(tmp_path / "d.npz", x=ids, y=np.zeros(32, np.int64))
    job = ["--model=m.textproto", "--data=d.npz", "--batch_size=8", "--shuffle=false"]
    job += ["--backend=reference", "--checkpoint_dir=saved"]
    cluster.plan(pservers=1, trainers=2)
    cluster.pserver(0, "--checkpoint_dir=saved")
    trainers = [cluster.trainer(i, *job) for i in range(2)]
    trainers[0].await_output("training").popen.terminate()
    trainers[1].expect(1, "row 15")
    trainers[0].expect(1)


@pytest.mark.parametrize("flags", [[], ["--mode=async", "--compression=fp16", "--transport=auto"]])
def test_the_dense_benchmark_reaches_the_right_weights(cluster, flags):
    figures = json.loads(
        cluster.start("gradwire", "bench", "dense", "--size=3MB", *flags).expect(0).out
    )
    assert (figures["size"], figures["servers"], figures["sync"]) == (3 << 20, 2, not flags)
    assert sorted(figures["peak_rss_mib"]) == ["server0", "server1", "worker0", "worker1"]
