"""Gathers the scripts as people write them. As a program it is one trainer of the named case."""

import sys

import gradient_cases  # noqa: F401
import optimizer_cases  # noqa: F401
import resume_cases  # noqa: F401
import torch
from script_runs import CASES, Wrapped

if __name__ == "__main__":
    run = Wrapped()
    result = CASES[sys.argv[1]](run)
    torch.save([result, run.optimizer.update], f"result{run.rank}.pt")
