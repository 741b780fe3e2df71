"""Scripts on three trainers with uneven parts, beside plain PyTorch on the global batch."""

import pytest
import torch
from script_cases import CASES
from script_runs import KILLED, PLACES, Plain, Wrapped

from tests.processes.harness import ROOT


def launch(scripts, name, *flags):
    env = {**scripts.env, "PYTHONPATH": f"{ROOT / 'python'}:{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*scripts.python, ROOT / "python/tests/script_cases.py", name]
    job = scripts.cluster.launch(2, 3, *flags, "--", *command, env=env).expect(0)
    return job, [torch.load(scripts.cluster.folder / f"result{rank}.pt") for rank in range(3)]


@pytest.mark.parametrize("name", CASES)
def test_with_no_launcher(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.testing.assert_close(CASES[name](Wrapped()), CASES[name](Plain()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_on_three_trainers(torch_scripts, name, monkeypatch, tmp_path):
    killed = name in KILLED
    flags = ["--checkpoint_dir=saved", "--checkpoint_every=3", "--max_restarts=1"] * killed
    job, ((result, place), *others) = launch(torch_scripts, name, *flags)
    assert (tmp_path / "died").exists() == killed
    assert place == PLACES[name] and f"runs on the {place}" in job.err
    monkeypatch.chdir(tmp_path)
    torch.testing.assert_close(result, CASES[name](Plain()), atol=1e-4, rtol=0)
    weights = result if isinstance(result, dict) else result[0]
    for other, _ in others:
        theirs = other if isinstance(other, dict) else other[0]
        torch.testing.assert_close(theirs, weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["AdamW", "gan_of_two_models", "epochs", "all_that_a_model_holds"])
def test_neither_checkpoints_nor_a_kill_change_a_bit(torch_scripts, name):
    _, undisturbed = launch(torch_scripts, name)
    flags = ["--checkpoint_dir=saved", "--checkpoint_every=1", "--max_restarts=1"]
    _, killed = launch(torch_scripts, name, *flags)
    torch.testing.assert_close(killed[0][0], undisturbed[0][0], atol=0, rtol=0)
