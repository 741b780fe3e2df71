"""PyTorch scripts whose job is resized."""

import signal

import pytest
from safetensors.numpy import load_file

from tests.processes.harness import wait_until

# Each visit of a sample adds 1 to a weight of its own.
SCRIPT = """
import torch, gradwire.torch as gw
from safetensors.torch import save_file
model = torch.nn.ParameterDict({"visits": torch.zeros(50)})
optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 10), model)
loader = gw.DataLoader(torch.arange(50), 10, shuffle=True)
for epoch in loader.epochs(int(sys.argv[1])):
    for ids in loader:
        optimizer.zero_grad()
        (-model["visits"][ids]).mean().backward()
        optimizer.step()
        if optimizer.rank == 0:
            print(epoch, optimizer.world_size, file=open("progress", "a"))
optimizer.join()
if optimizer.rank == 0:
    save_file(model.state_dict(), "m.safetensors")
"""


def progress(scripts):
    """The epoch and the number of trainers of each step."""
    path = scripts.cluster.folder / "progress"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def launch(scripts, trainers, epochs, *flags):
    command = [*scripts.write(SCRIPT), epochs]
    return scripts.cluster.launch(
        2, trainers, "--run_dir=run", *flags, "--", *command, env=scripts.env
    )


def await_steps(scripts):
    goal = len(progress(scripts)) + 7
    wait_until(lambda: len(progress(scripts)) >= goal, "a step")


def resize(scripts, flag):
    await_steps(scripts)
    return scripts.cluster.start("gradwire", "resize", "--run_dir=run", flag)


def test_pservers_move_at_once_and_trainers_through_the_checkpoint(scripts, tmp_path):
    job = launch(scripts, 2, 10**6, "--checkpoint_dir=saved")
    resize(scripts, "--pservers=3").expect(0)
    resize(scripts, "--pservers=1").expect(0)
    assert "restarting" not in job.err
    resize(scripts, "--trainers=3").expect(0)
    await_steps(scripts)
    job.popen.terminate()
    job.expect(128 + signal.SIGTERM, "restarting the job with 1 pserver and 3 trainers")
    assert {trainers for _, trainers in progress(scripts)} == {2, 3}
    epochs = progress(scripts)[-1][0] + 2
    launch(scripts, 1, epochs, "--checkpoint_dir=saved").expect(0)
    assert load_file(tmp_path / "m.safetensors")["visits"] == pytest.approx([epochs] * 50, abs=0.01)


def test_with_no_checkpoints_a_script_keeps_its_trainers(scripts):
    launch(scripts, 1, 10**6)
    resize(scripts, "--trainers=2").expect(1, "only through its checkpoint", "no --checkpoint_dir")
    await_steps(scripts)
