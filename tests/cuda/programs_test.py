"""The programs and the GPU check with the emulated CUDA plugin, and with the real one where no GPU
is seen."""

import itertools
import json
import os
import re
import shutil
import struct
import subprocess
import sys

import pytest
from safetensors.numpy import load

from tests.cuda.gpu_check.report import LOG_BYTES, Report
from tests.processes.harness import (
    ENVIRONMENT,
    MLP,
    ROOT,
    is_running,
    read_losses,
    wait_until,
    write_dataset,
)

EMULATED = ROOT / "tests/cuda/libgradwire_emulated.so"
REAL = ROOT / "trainer/backend/cuda/libgradwire_cuda.so"
JOB = [*MLP, "--steps=2", "--batch_size=6", f"--cuda_plugin={EMULATED}"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("visible", "flags", "gpus"),
    [("4,7", [], [0, 1, 0]), ("3", [], [0, 0, 0]), ("0,1,2", ["--device=cuda:2"], [2, 2, 2])],
)
def test_trainers_take_the_visible_gpus_in_turn(cluster, visible, flags, gpus):
    out = cluster.launch(1, 3, *JOB, *flags, env={"CUDA_VISIBLE_DEVICES": visible}).expect(0).out
    for trainer, gpu in enumerate(gpus):
        assert f"[trainer-{trainer}] device: cuda:{gpu} (emulated GPU" in out


@pytest.mark.parametrize("plugin", [EMULATED, REAL])
def test_with_no_gpu_auto_says_why_and_cuda_fails(cluster, plugin):
    job = ["gradwire-trainer", *JOB, f"--cuda_plugin={plugin}"]
    out = cluster.start(*job, env=NO_GPU).expect(0).out
    reason = out.splitlines()[0].removeprefix("device: cpu, since ")
    assert reason.startswith(("no GPU is visible", "the NVIDIA driver is missing"))
    cluster.start(*job, "--device=cuda", env=NO_GPU).expect(1, f"--device=cuda: {reason}")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--device=gpu"], 2, "use auto, cpu, cuda or cuda:N"),
        (["--gpu_memory_fraction=0"], 2, "must be above 0"),
        (["--device=cuda:5"], 1, "--device=cuda:5: this process sees only 2 GPUs"),
        (["--gpu_memory_fraction=1e-12"], 1, "is out of memory"),
        (["--cuda_plugin=missing.so"], 1, "the CUDA plugin does not load"),
        (["--gpu_memory_fraction=1e-4"], 1, "and --gpu_memory_fraction allows 429.5 kB"),
        (["--model=wide_mlp", "--batch_size=10240"], 1, "is out of memory: 6.2 GB are needed"),
    ],
)
def test_errors_name_their_cause(cluster, flags, status, message):
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    cluster.start("gradwire-trainer", *JOB, *flags, env=env).expect(status, message)


@pytest.mark.parametrize("mode", ["sync", "ssp"])
def test_tables_train_on_the_device_as_on_the_host(cluster, tmp_path, mode):
    job = [
        *JOB,
        "--model=deepfm",
        "--optimizer=sgd",
        "--lr=0.5",
        "--steps=4",
        f"--mode={mode}",
        "--metrics=m.jsonl",
    ]
    losses = []
    for device in ("cpu", "cuda"):
        cluster.launch(2, 1, *job, f"--device={device}", env={"CUDA_VISIBLE_DEVICES": "0"}).expect(
            0
        )
        losses.append(read_losses(tmp_path / "m.jsonl"))
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


ON_DEVICE = [f"--cuda_plugin={EMULATED}", "--device=cuda", "--data=synthetic", "--batch_size=6"]


def saved_bytes(cluster, pservers, *flags):
    job = [*ON_DEVICE, *flags, "--save=model.safetensors"]
    cluster.launch(pservers, 1, *job, env={"CUDA_VISIBLE_DEVICES": "0"}).expect(0)
    return (cluster.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        ["--model=lenet", "--momentum=0.9", "--nesterov", "--clip_norm=0.1", "--block_bytes=4000"],
        ["--model=lenet", "--optimizer=adamw", "--weight_decay=0.1", "--precision=bf16"],
        ["--model=deepfm", "--optimizer=adagrad", "--clip_norm=0.1"],
        # The last layer's gradient has 1.6 MB, so it comes down and leaves in two pieces.
        ["--model=mlp", "--classes=3200", "--optimizer=ftrl", "--block_bytes=100000"],
    ],
    ids=["sgd", "adamw", "adagrad", "ftrl"],
)
def test_an_update_on_the_device_has_the_bits_of_the_pservers(cluster, flags):
    local = saved_bytes(cluster, 0, *flags, "--steps=4")
    assert local == saved_bytes(cluster, 3, *flags, "--steps=4")
    assert local != saved_bytes(cluster, 0, *flags, "--steps=3")


def test_in_mode_geo_a_trainer_updates_merges_and_resumes_on_the_device(cluster):
    job = ["--model=mlp", "--momentum=0.9", "--mode=geo", "--local_steps=2", "--steps=5"]
    whole = saved_bytes(cluster, 1, *job, "--checkpoint_dir=run", "--checkpoint_every=3")
    shutil.rmtree(max(cluster.folder.glob("run/step-*")))
    assert saved_bytes(cluster, 2, *job, "--checkpoint_dir=run") == whole
    # One trainer's mean is its own model.
    for name, values in load(saved_bytes(cluster, 0, *job)).items():
        assert load(whole)[name] == pytest.approx(values, abs=1e-7)


@pytest.mark.parametrize(("first", "then"), [(0, 0), (0, 2), (2, 0)])
def test_checkpoints_pass_between_the_device_and_the_pservers(cluster, first, then):
    job = ["--model=mlp", "--optimizer=adam", "--checkpoint_dir=run"]
    saved_bytes(cluster, first, *job, "--steps=2")
    assert saved_bytes(cluster, then, *job, "--steps=5") == saved_bytes(
        cluster, 0, *job[:2], "--steps=5"
    )


@pytest.mark.parametrize("pservers", [0, 2])
def test_batches_that_go_up_early_are_the_right_ones(cluster, tmp_path, pservers):
    """Each epoch ends with a short batch and an evaluation."""
    write_dataset(tmp_path / "data", rows=15)
    write_dataset(tmp_path / "data", rows=7, split="t10k", seed=1)
    job, losses = ["--model=mlp", "--data=data", "--epochs=3", "--lr=0.1", "--metrics=m.jsonl"], []
    for device in ("cpu", "cuda"):
        saved_bytes(cluster, pservers, *job, f"--device={device}")
        events = map(json.loads, (tmp_path / "m.jsonl").read_text().splitlines())
        losses.append([event["loss"] for event in events if "loss" in event])
    assert len(losses[0]) == 12 and losses[1] == pytest.approx(losses[0], abs=1e-5)


def test_a_weight_that_overflows_on_the_device_stops_the_job(cluster, tmp_path):
    job = [*ON_DEVICE, "--model=mlp", "--lr=3e38", "--weight_decay=1e9", "--save=model.safetensors"]
    cluster.start("gradwire-trainer", *job).expect(1, "update of fc1.weight overflows")
    assert not (tmp_path / "model.safetensors").exists()


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The GPU check's folder, moved away from where it was packed."""
    folder = tmp_path_factory.mktemp("packed")
    pack = [sys.executable, "-B", "-m", "tests.cuda.pack", ".", folder / "made"]
    subprocess.run(pack, cwd=ROOT, check=True)
    return (folder / "made").rename(folder / "gpu-check")


def start_check(cluster, folder, *flags, env=None):
    check = [sys.executable, "-B", folder / "check.py", "--logs=logs", "--small"]
    return cluster.start(*check, f"--plugin={EMULATED}", "--pytorch_device=cpu", *flags, env=env)


def with_faults(packed, folder, **scripts):
    """A copy of the check in which each of the named programs is a shell script."""
    shutil.copytree(packed, folder / "faulty", copy_function=os.link)
    for name, script in scripts.items():
        program = folder / "faulty/bin" / name.replace("_", "-")
        program.unlink(missing_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    return folder / "faulty"


def test_the_check_passes_on_the_emulator_and_keeps_its_results(cluster, tmp_path, packed):
    parts = ["device", "versions", "conformance", "kernels", "tables", "slices", "modes"]
    parts += ["fashion_mnist"]
    out = start_check(cluster, packed, "--only", *parts).expect(0).out
    assert "Fashion-MNIST was not packed" in out
    assert out.endswith("PASS: 7 ok; skipped: fashion_mnist\n")
    logs = tmp_path / "logs"
    assert (logs / "summary.txt").read_text() == out
    assert "cuDNN 9" in (logs / "versions.txt").read_text()
    records = [json.loads(line) for line in (logs / "kernels.jsonl").read_text().splitlines()]
    engines = {r["run"] for r in records if "convolution" in r["operator"] and r["implementation"]}
    assert len(engines) == 4
    # A part that takes times starts after all earlier ones, and ends before any later one.
    writers = re.findall(r"^\[(\w+) ", (logs / "log.txt").read_text(), re.M)
    assert [name for name, _ in itertools.groupby(writers)].count("kernels") == 1


def test_the_check_fails_with_no_gpu(cluster, packed):
    flags = [f"--plugin={packed}/bin/{REAL.name}", "--only", "device", "cudnn_properties"]
    out = start_check(cluster, packed, *flags, env=NO_GPU).expect(1).out
    assert "FAIL: 0 ok; failed: " in out and "does not load" not in out


def test_the_check_tells_right_weights_from_wrong_ones(cluster, tmp_path, packed):
    faulty = with_faults(packed, tmp_path)
    expected = faulty / "cases/clicks/expected.safetensors"
    wrong = expected.read_bytes()[:-4] + struct.pack("<f", 7)
    expected.unlink()
    expected.write_bytes(wrong)
    out = start_check(cluster, faulty, "--only", "cases").expect(1).out
    assert "1 of 4 failed" in out and "clicks: 4 of 4 failed" in out and ", not 7\n" in out


def test_the_check_goes_on_after_a_hang_a_crash_and_a_fallback(cluster, tmp_path, packed):
    trainer = f"""case "$*" in
        *=mlp*) echo opening the device; exec sleep 1000 ;;
        *--tf32*) echo out of luck; exit 9 ;;
        *=bf16*) echo 'warning: a slow kernel computes a shape' >&2 ;;
        esac; exec {packed}/bin/gradwire-trainer "$@" """
    sanitizer = """case "$*" in
        *memcheck*) echo Invalid __global__ write ;;
        *) echo Device not supported; seq 20 ;;
        esac; exit 1"""
    faulty = with_faults(packed, tmp_path, gradwire_trainer=trainer, compute_sanitizer=sanitizer)
    env = {"PATH": f"{faulty}/bin:{ENVIRONMENT['PATH']}"}

    hung = start_check(cluster, faulty, "--only", "device", "--part_deadline=2").expect(1).out
    assert "it did not end in time" in hung and "opening the device" in hung
    assert "in open_device" in (tmp_path / "logs/log.txt").read_text()
    late = start_check(cluster, faulty, "--only", "device", "kernels", "--deadline=1").expect(1).out
    assert "it did not start, since the check ran out of time" in late

    parts = ["kernels", "memcheck", "racecheck"]
    out = start_check(cluster, faulty, "--only", *parts, env=env).expect(1).out
    assert "a fallback kernel ran: warning: a slow kernel computes a shape" in out
    assert "1 of 4 failed" in out and "exited with status 9\n        out of luck" in out
    assert "Invalid __global__ write" in out and "does not support this device" in out
    assert out.endswith("FAIL: 0 ok; failed: kernels, memcheck; skipped: racecheck\n")


def test_a_killed_check_leaves_its_log_and_no_process(cluster, tmp_path, packed):
    faulty = with_faults(packed, tmp_path, gradwire_trainer="echo pid $$; exec sleep 1000")
    check, log = start_check(cluster, faulty, "--only", "device"), tmp_path / "logs/log.txt"
    found = wait_until(lambda: log.exists() and re.search(r"pid (\d+)\n", log.read_text()), "a log")
    check.popen.kill()
    wait_until(lambda: not is_running(found[1]), "the trainer to end")


def test_a_flood_of_output_keeps_its_first_and_last_lines(tmp_path):
    log = Report(tmp_path, part_count=1000).open_log("flood")
    for number in range(10_000):
        log.write(f"line {number}")
    log.close()
    text = (tmp_path / "log.txt").read_text()
    assert len(text) < 2 * LOG_BYTES / 1000 and "lines are left out" in text
    assert " line 0\n" in text and text.endswith(" line 9999\n")
