"""Scripts whose tables lie on disk, and whose checkpoints are increments by the clock."""

import re

SCRIPT = """
import torch, gradwire.torch as gw
from safetensors.torch import save_file
steps, name, options = int(sys.argv[1]), sys.argv[2], eval(sys.argv[3])
torch.manual_seed(0)
model = torch.nn.Sequential(gw.Embedding("users", 16), torch.nn.Linear(16, 1))
optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01), model, **options)
print("begins at", optimizer.step_count)
for step in range(optimizer.step_count, steps):
    random = np.random.default_rng([step, optimizer.rank])
    ids = torch.from_numpy((100_000 ** random.random(200)).astype(np.int64))
    optimizer.zero_grad()
    (model(ids)[:, 0] - ids % 3).square().mean().backward()
    optimizer.step()
if optimizer.rank == 0:
    save_file(model.state_dict(), name)
"""
ON_DISK = {"table_dir": "rows", "table_memory": "50KB"}


def run(scripts, steps, name, options, flags=None):
    """With `flags` it runs under the launcher."""
    command = [*scripts.write(SCRIPT), steps, name, repr(options)]
    if flags is None:
        return scripts.cluster.start(*command, env=scripts.env)
    return scripts.cluster.launch(2, 2, *flags, "--", *command, env=scripts.env)


def test_alone_a_script_takes_the_options_as_keywords(torch_scripts, tmp_path):
    run(torch_scripts, 150, "memory", {}).expect(0)
    run(torch_scripts, 150, "small", {"table_memory": "500KB"}).expect(1, "outgrown")
    saving = {"checkpoint_dir": "saved", "checkpoint_interval": "1ms", "keep_checkpoints": 100}
    run(torch_scripts, 100, "disk", ON_DISK | saving).expect(0)
    assert len(list(tmp_path.glob("saved/*/changes-0"))) > 3
    assert "begins at 100" in run(torch_scripts, 150, "disk", ON_DISK | saving).expect(0).out
    assert (tmp_path / "disk").read_bytes() == (tmp_path / "memory").read_bytes()


def test_under_the_launcher_it_takes_them_as_flags(torch_scripts, tmp_path):
    run(torch_scripts, 150, "memory", {}, []).expect(0)
    flags = [f"--{name}={value}" for name, value in ON_DISK.items()]
    flags += ["--checkpoint_dir=saved", "--checkpoint_interval=1ms", "--keep_checkpoints=100"]
    run(torch_scripts, 100, "disk", {}, flags).expect(0)
    assert len(list(tmp_path.glob("saved/*/changes-0"))) > 3
    out = run(torch_scripts, 150, "disk", {}, flags).expect(0).out
    assert "begins at 100" in out and len(re.findall(r"\d MB on disk", out)) == 2
    assert (tmp_path / "disk").read_bytes() == (tmp_path / "memory").read_bytes()


def test_an_interval_needs_its_unit(scripts):
    source = "import gradwire; gradwire.Client({'w': [0]}, gradwire.SGD(1), checkpoint_interval=5)"
    scripts.run(source).expect(1, "checkpoint_interval", "'5'")
