"""`--precision=bf16` against NumPy and across clusters, and `--profile`."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from tests.processes import oracle
from tests.processes.harness import MLP, read_events, write_dataset

BF16 = "--precision=bf16"
LENET = ["--model=lenet", "--data=synthetic", "--steps=7", "--batch_size=16", "--momentum=0.9"]
# With this, oneDNN acts as on a processor that has no bf16 instructions.
NO_BF16 = {"DNNL_MAX_CPU_ISA": "AVX2"}


def rounded(x):
    return x.astype(np.float32).astype(bfloat16).astype(np.float64)


def mlp_gradients(weights, images, labels):
    """The gradients of `mlp`'s matrices, with each factor of a product rounded to bf16."""
    x, first, second = (
        rounded(each)
        for each in (images.reshape(len(images), -1), weights["fc1.weight"], weights["fc2.weight"])
    )
    hidden = rounded(np.maximum(x @ first.T + weights["fc1.bias"], 0))
    odds = np.exp(hidden @ second.T + weights["fc2.bias"])
    dy = rounded((odds / odds.sum(1, keepdims=True) - np.eye(10)[labels]) / len(x))
    return {"fc2.weight": dy.T @ hidden, "fc1.weight": (rounded(dy @ second) * (hidden > 0)).T @ x}


@pytest.mark.parametrize("env", [{}, NO_BF16], ids=["this processor", "no bf16"])
def test_a_step_rounds_where_numpy_does(cluster, tmp_path, env):
    images, labels = write_dataset(tmp_path / "data", rows=32)
    job = ["--model=mlp", "--data=data", "--batch_size=32", "--lr=1", BF16]
    cluster.start("gradwire-trainer", *job, "--steps=0", "--save=0.safetensors").expect(0)
    cluster.launch(2, 2, *job, "--steps=1", "--save=1.safetensors", env=env).expect(0)
    before, after = (load_file(tmp_path / f"{step}.safetensors") for step in (0, 1))
    exact = oracle.evaluate("mlp", before, images, labels)[2]
    for name, expected in mlp_gradients(before, images, labels).items():
        assert after[name].dtype == np.float32
        # One more rounding, or one less, would add about as much error as each of these does.
        error = np.linalg.norm(before[name] - after[name] - expected)
        assert error < np.linalg.norm(exact[name] - expected) / 10, name


def test_the_number_of_pservers_changes_no_bit(cluster, tmp_path):
    expected = cluster.reference(*LENET, BF16)
    cluster.launch(3, 2, *LENET, BF16, "--block_bytes=1000", "--save=3.safetensors").expect(0)
    assert (tmp_path / "3.safetensors").read_bytes() == expected
    assert cluster.reference(*LENET) != expected


def test_distributed_equals_local(cluster):
    assert "PASS" in cluster.launch(2, 3, *LENET, BF16, command="compare").expect(0).out


def test_eval_repeats_the_jobs_figures_at_its_precision(cluster, tmp_path):
    write_dataset(tmp_path / "data", rows=16)
    write_dataset(tmp_path / "data", rows=16, split="t10k", seed=1)
    job = [*LENET, "--data=data", BF16, "--metrics=m.jsonl", "--save=m.safetensors"]
    cluster.start("gradwire-trainer", *job).expect(0)
    reported = read_events(tmp_path / "m.jsonl", "eval")[-1]["loss"]
    command = ["gradwire", "eval", "--model=m.safetensors", "--data=data"]
    same, wider = (
        json.loads(cluster.start(*command, *flags).expect(0).out)["loss"] for flags in ([BF16], [])
    )
    assert same == pytest.approx(reported, abs=1e-6) and 1e-6 < abs(wider - same) < 0.01


def test_a_processor_with_no_bf16_says_what_it_does(cluster):
    job = ["gradwire-trainer", *MLP, "--steps=1"]
    assert "has no bf16 instructions" in cluster.start(*job, BF16, env=NO_BF16).expect(0).out
    assert "bf16" not in cluster.start(*job, env=NO_BF16).expect(0).out


def test_trainers_must_agree_on_the_precision(cluster):
    cluster.plan(pservers=1, trainers=2)
    cluster.pserver(0)
    cluster.trainer(0, *LENET)
    cluster.await_step(0)
    cluster.trainer(1, *LENET, BF16).expect(1, "--precision", "bf16", "float32")


def test_an_unknown_precision_is_refused(cluster):
    cluster.start("gradwire-trainer", *MLP, "--precision=fp16").expect(2, "fp16", "float32", "bf16")


def test_the_profile_times_each_kernel_and_changes_no_bit(cluster, tmp_path):
    assert cluster.reference(*LENET, "--profile=p.jsonl") == cluster.reference(*LENET)
    records = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    # The images need no gradient, so the two convolutions have five passes.
    assert sum("convolution" in record["operator"] for record in records) == 5
    for record in records:
        assert record["calls"] > 0 and record["seconds"] > 0 and record["bytes"] > 0


def test_a_finished_job_keeps_its_profile(cluster, tmp_path):
    job = ["gradwire-trainer", *LENET, "--checkpoint_dir=run", "--profile=p.jsonl"]
    cluster.start(*job).expect(0)
    first = (tmp_path / "p.jsonl").read_text()
    cluster.start(*job).expect(0)
    assert first and (tmp_path / "p.jsonl").read_text() == first


@pytest.mark.parametrize("report", ["profile", "trace", "metrics"])
@pytest.mark.parametrize(
    "other",
    ["--save=a.onnx", "--model=a.onnx", "--init_from=a.onnx", "--data=*.onnx", "--eval_data=link"],
)
def test_a_report_replaces_no_other_file_of_the_job(cluster, tmp_path, report, other):
    (tmp_path / "a.onnx").write_text("precious")
    (tmp_path / "link").symlink_to("a.onnx")
    job = cluster.start("gradwire-trainer", *MLP, other, f"--{report}=./a.onnx")
    job.expect(2, f"--{report}=./a.onnx would replace", other)
    assert (tmp_path / "a.onnx").read_text() == "precious"
