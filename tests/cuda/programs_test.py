"""The programs with the emulated CUDA plugin, and with the real one where no GPU is seen."""

import sys

import pytest

from tests.processes.harness import MLP, ROOT, read_losses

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


def test_the_packed_check_passes_on_the_emulator_and_fails_with_no_gpu(cluster, tmp_path):
    pack = [sys.executable, "-B", "-m", "tests.cuda.pack", ".", tmp_path / "made/gpu-check"]
    cluster.start("env", f"--chdir={ROOT}", *pack, "--archive").expect(0)
    cluster.start("tar", "xzf", "made/gpu-check.tar.gz").expect(0)
    check = [sys.executable, "gpu-check/check.py"]
    out = cluster.start(*check, env=NO_GPU).expect(1).out
    assert out.endswith("FAIL: device\n") and "does not load" not in out
    parts = ["conformance", "cases", "compare"]
    out = cluster.start(*check, f"--plugin={EMULATED}", "--only", *parts).expect(0).out
    assert out.endswith("PASS: conformance, cases, compare\n") and "[  PASSED  ] 4 tests" in out


@pytest.mark.parametrize("mode", ["sync", "ssp"])
def test_tables_train_on_the_device_as_on_the_host(cluster, tmp_path, mode):
    job = [*JOB, "--model=deepfm", "--lr=0.5", "--steps=4", f"--mode={mode}", "--metrics=m.jsonl"]
    losses = []
    for device in ("cpu", "cuda"):
        cluster.launch(2, 1, *job, f"--device={device}", env={"CUDA_VISIBLE_DEVICES": "0"}).expect(
            0
        )
        losses.append(read_losses(tmp_path / "m.jsonl"))
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
