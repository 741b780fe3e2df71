"""`gw.DistributedOptimizer` beside plain PyTorch on the global batch."""

import re

import pytest
import torch
from training_cases import CASES, Plain, Wrapped

from tests.processes.harness import ROOT

SHAPES = {"uneven_data": (2, 3), "empty_parts": (1, 3), "rate_of_zero": (3, 2)}


def assert_same(result, name):
    torch.testing.assert_close(result, CASES[name](Plain()), atol=1e-4, rtol=0)


def launch(scripts, pservers, trainers, *arguments, **options):
    env = {**scripts.env, "PYTHONPATH": f"{ROOT / 'python'}:{ROOT}"}
    return scripts.cluster.launch(
        pservers, trainers, "--", *scripts.python, *arguments, env=env, **options
    )


@pytest.mark.parametrize("name", CASES)
def test_with_no_launcher(name):
    assert_same(CASES[name](Wrapped()), name)


@pytest.mark.parametrize("name", CASES)
def test_under_the_launcher(torch_scripts, tmp_path, name):
    pservers, trainers = SHAPES.get(name, (2, 2))
    job = launch(
        torch_scripts, pservers, trainers, ROOT / "python/tests/training_cases.py", name
    ).expect(0)
    assert ("runs on the trainers" in job.err) == (name in ("edited_gradients", "scaled_losses"))
    first, *others = (torch.load(tmp_path / f"result{rank}.pt") for rank in range(trainers))
    assert_same(first, name)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


@pytest.mark.parametrize("example", ["language_model.py", "click_model.py"])
def test_compare_checks_a_script(scripts, example):
    out = launch(scripts, 2, 2, ROOT / "examples" / example, command="compare").expect(0).out
    assert "PASS: every loss and every weight" in out and "\n   7 " in out


def test_the_language_model_learns(torch_scripts):
    out = (
        launch(torch_scripts, 2, 2, ROOT / "examples/language_model.py", "--steps=150")
        .expect(0)
        .out
    )
    # Guessing by the bytes' frequencies alone gives above 3.
    assert float(re.search(r"step 150  loss (\S+)", out)[1]) < 3


@pytest.mark.parametrize("mode", ["sync", "async", "ssp"])
def test_the_click_model_learns_in_each_mode(torch_scripts, mode):
    out = (
        launch(torch_scripts, 2, 2, ROOT / "examples/click_model.py", f"--mode={mode}")
        .expect(0)
        .out
    )
    assert float(re.search(r"accuracy (\S+)", out)[1]) > 0.7
