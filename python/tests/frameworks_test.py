"""Scripts for transformers and Lightning, beside the same scripts without Gradwire."""

import contextlib
import csv
import json
import signal
import sys
import tempfile

import pytest
import torch
from safetensors.torch import load_file

from tests.processes.harness import ROOT, Cluster, wait_until

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(ROOT / "python"),
    "PYTHONUNBUFFERED": "1",
}
# Imports the frameworks, and then runs fork_server.py.
SERVER = """
import runpy, sys
sys.modules["triton"] = None
import lightning
from transformers import GPT2LMHeadModel, Trainer
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# In the first run, trainer 1 waits to be killed in the step that follows STALL_AFTER steps. All the
# scripts here call `backward` twice in a step.
STALL = """
import itertools, os, pathlib, signal, torch
def backward(*args, passes=itertools.count(), plain=torch.Tensor.backward, **kwargs):
    if next(passes) == 2 * int(os.environ["STALL_AFTER"]):
        pathlib.Path("stalled").touch()
        signal.pause()
    plain(*args, **kwargs)
if os.environ["RANK"] == "1" and not os.path.exists("stalled"):
    torch.Tensor.backward = backward
"""


class Runs:
    """Runs each script in a new folder, in forks of a process that has imported the frameworks."""

    def __init__(self, python, new_folder):
        self._python, self._new_folder = python, new_folder

    def alone(self, source, *arguments):
        """Runs it with no launcher, and returns its folder."""
        with self._cluster(source) as cluster:
            cluster.start(*self._python, "script.py", *arguments, env=ENVIRONMENT).expect(0)
        return cluster.folder

    def launch(self, source, *arguments, flags=(), kill_after=0, checkpoint_at=0, refused=False):
        """Runs it on two trainers, and returns its folder.

        One is killed after `kill_after` steps, once the job has a checkpoint of `checkpoint_at`.
        """
        pservers = 2 if "gw.DistributedOptimizer" in source else 0
        env = {**ENVIRONMENT, "STALL_AFTER": str(kill_after)}
        if kill_after:
            source, flags = STALL + source, [*flags, "--run_dir=run", "--max_restarts=1"]
        if checkpoint_at:
            flags = [*flags, "--checkpoint_dir=saved", f"--checkpoint_every={checkpoint_at}"]
        with self._cluster(source) as cluster:
            command, folder = [*self._python, "script.py", *arguments], cluster.folder
            job = cluster.launch(pservers, 2, *flags, "--", *command, env=env)

            def await_file(pattern):
                wait_until(
                    lambda: any(folder.glob(pattern)) or job.popen.poll() is not None, pattern
                )

            if kill_after:
                await_file("stalled")
                if checkpoint_at:
                    await_file(f"saved/step-{checkpoint_at:09}-*/manifest")
                assert cluster.signal(folder / "run/trainer-1.pid", signal.SIGKILL), job.err
            if refused:
                job.expect(1, "the job resumes from a checkpoint of step")
            else:
                job.expect(0)
        return folder

    def _cluster(self, source):
        folder = self._new_folder("run")
        (folder / "script.py").write_text(source)
        return contextlib.closing(Cluster(folder))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    # A socket's path would be too long in the test's own folder.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        contextlib.closing(Cluster(tmp_path_factory.mktemp("fork_server"))) as processes,
    ):
        arguments = [ROOT / "python/tests/fork_server.py", f"{folder}/socket"]
        server = processes.start(sys.executable, "-c", SERVER, *arguments, env=ENVIRONMENT)
        server.await_output("listening")
        yield Runs([sys.executable, *arguments], tmp_path_factory.mktemp)


def replaced(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


def without_gradwire(example):
    lines = example.splitlines(keepends=True)
    rest = [
        line for line in lines if "gw.Distributed" not in line and "import gradwire" not in line
    ]
    assert len(rest) == len(lines) - 2
    return "".join(rest)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


# A script for DistributedDataParallel, whose ranks have different seeds.

GPT2 = """
import contextlib, os, sys
from pydoc_data.topics import topics
import torch
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup
# IMPORT
STEPS, dropout = 12, float(sys.argv[1])
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(rank)
text = torch.tensor(list(" ".join(topics.values()).encode()[: STEPS * 512]))
batches = text.view(STEPS, 2, 2, 4, 32)[:, rank]

rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, **rates)
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-3)
# WRAP
schedule = get_cosine_schedule_with_warmup(optimizer, 3, STEPS)
start = 0
# RESUME
for step in range(start, STEPS):
    for number, x in enumerate(batches[step]):
        with model.no_sync() if number == 0 else contextlib.nullcontext():
            (model(x, labels=x).loss / 2).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    # SAVE
torch.save(model.state_dict(), f"weights{rank}.pt")
torch.distributed.destroy_process_group()
"""
WRAP = "optimizer = gw.DistributedOptimizer(optimizer, model)"
TWO_LINES = replaced(replaced(GPT2, "# IMPORT", "import gradwire.torch as gw"), "# WRAP", WRAP)
FROM_STEP_COUNT = replaced(TWO_LINES, "start = 0", "start = optimizer.step_count")
# Many scripts keep checkpoints of their own. This one is of step 6.
SAVE = """if step + 1 == 6:
        state = [x.state_dict() for x in (model, optimizer, schedule)]
        torch.save([step + 1, torch.get_rng_state(), *state], f"own{rank}.pt")
"""
RESUME = """if os.path.exists(f"own{rank}.pt"):
    start, generator, *state = torch.load(f"own{rank}.pt")
    torch.set_rng_state(generator)
    for x, saved in zip((model, optimizer, schedule), state):
        x.load_state_dict(saved)
"""
OWN_RESUME = replaced(replaced(TWO_LINES, "# SAVE", SAVE), "# RESUME", RESUME)


def gpt2_weights(folder):
    first, second = (torch.load(folder / f"weights{rank}.pt") for rank in range(2))
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    return first


@pytest.fixture(scope="module")
def ddp_with_dropout(runs):
    return gpt2_weights(runs.launch(GPT2, 0.1))


def test_two_lines_match_ddp(runs):
    assert_same(gpt2_weights(runs.launch(TWO_LINES, 0)), gpt2_weights(runs.launch(GPT2, 0)))


def test_two_lines_match_ddp_with_dropout(runs, ddp_with_dropout):
    assert_same(gpt2_weights(runs.launch(TWO_LINES, 0.1)), ddp_with_dropout)


def test_a_loop_from_step_count_matches_ddp_across_a_kill(runs, ddp_with_dropout):
    folder = runs.launch(FROM_STEP_COUNT, 0.1, checkpoint_at=8, kill_after=10)
    assert_same(gpt2_weights(folder), ddp_with_dropout)


@pytest.mark.parametrize("checkpoint_at", [0, 5, 6, 8], ids=["none", "earlier", "same", "later"])
def test_a_scripts_own_resume_matches_ddp_across_a_kill(runs, ddp_with_dropout, checkpoint_at):
    folder = runs.launch(OWN_RESUME, 0.1, checkpoint_at=checkpoint_at, kill_after=9)
    assert_same(gpt2_weights(folder), ddp_with_dropout)


def test_a_loop_from_zero_is_refused_after_a_kill(runs):
    runs.launch(TWO_LINES, 0, checkpoint_at=4, kill_after=6, refused=True)


# Hugging Face's Trainer. It saves after every third step.

HUGGING_FACE = (ROOT / "examples/hugging_face.py").read_text()
TWELVE_STEPS = ["--steps=12", "--output=out"]


def trainer_results(folder):
    """The weights, and the figures that the Trainer has logged."""
    log = json.loads((folder / "out/checkpoint-12/trainer_state.json").read_text())["log_history"]
    keys = ("loss", "grad_norm", "learning_rate", "epoch")
    figures = {key: torch.tensor([entry[key] for entry in log]) for key in keys}
    assert figures["grad_norm"].max() > 1, "no gradient was clipped"
    return load_file(folder / "out/model.safetensors") | figures


@pytest.fixture(scope="module")
def trainer_on_ddp(runs):
    return trainer_results(runs.launch(without_gradwire(HUGGING_FACE), *TWELVE_STEPS))


def test_the_trainer_with_no_launcher(runs, trainer_on_ddp):
    wrapped, plain = (
        trainer_results(runs.alone(source, *TWELVE_STEPS))
        for source in (HUGGING_FACE, without_gradwire(HUGGING_FACE))
    )
    assert_same(wrapped, plain)
    # Two trainers, each with its own rows, get twice as far through the data.
    assert float(trainer_on_ddp["epoch"][-1] / plain["epoch"][-1]) == pytest.approx(2, rel=0.01)


def test_the_trainer_matches_ddp(runs, trainer_on_ddp):
    assert_same(trainer_results(runs.launch(HUGGING_FACE, *TWELVE_STEPS)), trainer_on_ddp)


def test_the_trainer_takes_a_process_group_of_gradwires(runs, trainer_on_ddp):
    start = 'import torch, gradwire.torch\ntorch.distributed.init_process_group("gradwire")\n'
    end = 'assert torch.distributed.get_backend() == "gradwire"\n'
    folder = runs.launch(start + HUGGING_FACE + end, *TWELVE_STEPS)
    assert_same(trainer_results(folder), trainer_on_ddp)


@pytest.mark.parametrize("checkpoint_at", [0, 7], ids=["none", "later"])
def test_the_trainer_resumes_from_its_checkpoint(runs, trainer_on_ddp, checkpoint_at):
    folder = runs.launch(HUGGING_FACE, *TWELVE_STEPS, checkpoint_at=checkpoint_at, kill_after=8)
    assert_same(trainer_results(folder), trainer_on_ddp)


NO_RESUME = replaced(HUGGING_FACE, "get_last_checkpoint(flags.output)", "None")


def test_a_trainer_that_does_not_resume_is_refused_after_a_kill(runs):
    runs.launch(NO_RESUME, *TWELVE_STEPS, checkpoint_at=4, kill_after=6, refused=True)


def test_a_trainer_that_does_not_resume_is_refused_on_a_finished_job(runs, tmp_path):
    """Accelerate calls the optimizer's `load_state_dict` even so."""
    flags = [f"--checkpoint_dir={tmp_path}"]
    runs.launch(NO_RESUME, *TWELVE_STEPS, flags=flags)
    runs.launch(NO_RESUME, *TWELVE_STEPS, flags=flags, refused=True)


# Lightning. It saves after each epoch, which on two trainers has four steps.

LIGHTNING = (ROOT / "examples/lightning_module.py").read_text()
THREE_EPOCHS = ["--epochs=3", "--rows=1024", "--output=out"]


def lightning_results(folder):
    """The weights, the steps, and the losses that Lightning has logged in all runs."""
    checkpoint = torch.load(folder / "out/last.ckpt")
    logs = sorted(folder.glob("out/lightning_logs/*/metrics.csv"))
    rows = [row for log in logs for row in csv.DictReader(log.read_text().splitlines())]
    losses = {f"loss {row['step']}": torch.tensor(float(row["loss"])) for row in rows}
    return {**checkpoint["state_dict"], **losses, "steps": torch.tensor(checkpoint["global_step"])}


@pytest.fixture(scope="module")
def lightning_on_ddp(runs):
    results = lightning_results(runs.launch(without_gradwire(LIGHTNING), *THREE_EPOCHS))
    # Each trainer has half of the rows.
    assert results["steps"] == 12
    return results


def test_lightning_with_no_launcher(runs):
    wrapped, plain = (
        lightning_results(runs.alone(source, *THREE_EPOCHS))
        for source in (LIGHTNING, without_gradwire(LIGHTNING))
    )
    assert_same(wrapped, plain)


def test_lightning_matches_ddp(runs, lightning_on_ddp):
    assert_same(lightning_results(runs.launch(LIGHTNING, *THREE_EPOCHS)), lightning_on_ddp)


@pytest.mark.parametrize("checkpoint_at", [0, 4], ids=["none", "same"])
def test_lightning_resumes_from_its_checkpoint(runs, lightning_on_ddp, checkpoint_at):
    folder = runs.launch(LIGHTNING, *THREE_EPOCHS, checkpoint_at=checkpoint_at, kill_after=7)
    assert_same(lightning_results(folder), lightning_on_ddp)


def test_lightning_is_refused_if_the_jobs_checkpoint_is_of_another_step(runs):
    """It loads its weights before the optimizer is wrapped, which replaces them with the job's."""
    runs.launch(LIGHTNING, *THREE_EPOCHS, checkpoint_at=6, kill_after=7, refused=True)
