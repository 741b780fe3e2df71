"""Mode geo and the compressions that carry errors, for scripts and the plain client.

A NumPy model of the formulas in docs/modes.md and docs/tuning.md says what the jobs must give.
"""

import signal

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes.chaos import SEEDS, SUPERVISED, kill_at_random, last_step
from tests.processes.harness import wait_until

F = np.float32
STEPS, TRAINERS, SIZE, BLOCK, IDS = 23, 3, 1000, 300, 6
BLOCKS = [slice(first, first + BLOCK) for first in range(0, SIZE, BLOCK)]

CLIENT = f"""
import gradwire
data = np.load("data.npz")
tables = {{"e": gradwire.Table(2, uniform=0)}}
sgd = gradwire.SGD(0.125, momentum=0.5)
with gradwire.Client({{"w": data["w"]}}, sgd, tables=tables, block_bytes={4 * BLOCK}) as client:
    for step in range({STEPS}):
        at = step, client.rank
        client.push("w", client.pull("w") - data["targets"][at])
        ids = data["ids"][at]
        client.push("e", client.pull("e", ids) - data["targets"][at][:2], ids)
        client.wait(samples=1 + client.rank)
    client.catch_up()
    np.savez(f"out{{client.rank}}.npz", w=client.pull("w"), e=client.pull("e", np.arange({IDS})))
"""
SHARES = np.arange(1, TRAINERS + 1, dtype=F) / F(6)


def compress(values, compression):
    """Returns one block as it arrives."""
    if compression == "int8":
        runs = np.split(values, range(256, len(values), 256))
        scales = [np.abs(run).max() / F(127) for run in runs]
        return np.concatenate([s * np.rint(run / s) for run, s in zip(runs, scales, strict=True)])
    if compression.startswith("topk:"):
        count = int(np.ceil(float(compression[5:]) * len(values)))
        values = values.copy()
        values[np.argsort(-np.abs(values), kind="stable")[count:]] = 0
    return values.astype(ml_dtypes.bfloat16).astype(F)


class Link:
    """One direction of one link, which carries what it has left out into the next message."""

    def __init__(self, compression):
        self.compression, self.error = compression, np.zeros(SIZE, F)

    def send(self, block, values):
        if self.compression == "none":
            return values
        self.error[block] += values
        sent = compress(self.error[block], self.compression)
        self.error[block] -= sent
        return sent


class Model:
    """Weights and rows with SGD's velocities. Both go by an index, which is a block or an id."""

    def __init__(self, weights):
        self.values = {"w": weights.copy(), "e": np.zeros((IDS, 2), F)}
        self.velocities = {name: np.zeros_like(x) for name, x in self.values.items()}

    def stepped(self, name, index, gradient, lr=0.125, momentum=0.5, nesterov=False):
        velocity = F(momentum) * self.velocities[name][index] + gradient
        self.velocities[name][index] = velocity
        direction = gradient + F(momentum) * velocity if nesterov else velocity
        return self.values[name][index] - F(lr) * direction

    def update(self, name, index, gradient, link, **sgd):
        """A pserver's weights change by just what it sends."""
        new, old = self.stepped(name, index, gradient, **sgd), self.values[name][index]
        is_exact = name == "e" or link.compression == "none"
        self.values[name][index] = new if is_exact else old + link.send(index, new - old)


def mean(terms):
    return sum(SHARES[rank] * term for rank, term in terms)


def sync_model(data, compression):
    shared, (down, *ups) = Model(data["w"]), [Link(compression) for _ in range(1 + TRAINERS)]
    w, e = shared.values["w"], shared.values["e"]
    for targets, ids in zip(data["targets"], data["ids"], strict=True):
        for b in BLOCKS:
            gradients = [(r, ups[r].send(b, w[b] - targets[r, b])) for r in range(TRAINERS)]
            shared.update("w", b, mean(gradients), down)
        for i in set(ids.flat):
            gradients = [(r, e[i] - targets[r, :2]) for r in range(TRAINERS) if i in ids[r]]
            shared.update("e", i, mean(gradients), down)
    return shared.values


def bucket_of(key):
    z = (key + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        z = (z ^ z >> shift) * factor % 2**64
    return (z ^ z >> 31) >> 56


class Geo:
    def __init__(self, start, compression, fragments, **outer):
        self.fragments, self.outer, self.open = fragments, outer, []
        self.shared, *self.own = [Model(start) for _ in range(1 + TRAINERS)]
        self.down, *self.ups = [Link(compression) for _ in range(1 + TRAINERS)]
        self.bases = [Model(start).values for _ in range(TRAINERS)]

    def exchange(self, fragment):
        middles = [(b.start + min(b.stop, SIZE)) // 2 for b in BLOCKS]
        blocks = [
            ("w", BLOCKS[i])
            for i, x in enumerate(middles)
            if x * self.fragments // SIZE == fragment
        ]
        rows = [("e", i) for i in range(IDS) if bucket_of(i) % self.fragments == fragment]
        for name, index in blocks + rows:
            differences = []
            for rank, (own, bases) in enumerate(zip(self.own, self.bases, strict=True)):
                if (drift := bases[name][index] - own.values[name][index]).any():
                    sent = self.ups[rank].send(index, drift) if name == "w" else drift
                    differences.append((rank, sent))
                    bases[name][index] = own.values[name][index]
            if differences:
                self.shared.update(name, index, mean(differences), self.down, **self.outer)
                self.open.append((name, index))

    def merge(self):
        for name, index in self.open:
            for own, bases in zip(self.own, self.bases, strict=True):
                shared = self.shared.values[name][index]
                own.values[name][index] = shared + (own.values[name][index] - bases[name][index])
                bases[name][index] = shared
        self.open = []


def geo_model(data, compression, local_steps, fragments, merge_delay, outer_lr, outer_momentum):
    geo = Geo(
        data["w"], compression, fragments, lr=outer_lr, momentum=outer_momentum, nesterov=True
    )
    turns = {(f + 1) * local_steps // fragments % local_steps: f for f in range(fragments)}
    merge_at = None
    for step, (targets, ids) in enumerate(zip(data["targets"], data["ids"], strict=True), 1):
        for own, target, used in zip(geo.own, targets, ids, strict=True):
            w, e = own.values["w"], own.values["e"]
            w[:] = own.stepped("w", slice(None), w - target)
            e[used] = own.stepped("e", used, e[used] - target[:2])
        if step == merge_at:
            geo.merge()
        if step % local_steps in turns:
            geo.exchange(turns[step % local_steps])
            merge_at = step + merge_delay
            if merge_delay == 0:
                geo.merge()
    for fragment in range(fragments):
        geo.merge()
        geo.exchange(fragment)
    return geo.shared.values


@pytest.fixture
def data(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "w": random.standard_normal(SIZE, F),
        "targets": random.standard_normal((STEPS, TRAINERS, SIZE), F),
        "ids": random.random((STEPS, TRAINERS, IDS)).argsort()[..., :2],
    }
    np.savez(tmp_path / "data.npz", **arrays)
    return arrays


def assert_client_gives(scripts, expected, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    scripts.cluster.launch(
        2, TRAINERS, *flags, "--", *scripts.write(CLIENT), env=scripts.env
    ).expect(0)
    for rank in range(TRAINERS):
        result = np.load(scripts.cluster.folder / f"out{rank}.npz")
        np.testing.assert_array_equal(result["w"], expected["w"])
        np.testing.assert_allclose(result["e"], expected["e"], atol=1e-6)


@pytest.mark.parametrize("compression", ["int8", "topk:0.05"])
def test_compressed_sync_matches_numpy(scripts, data, compression):
    assert_client_gives(scripts, sync_model(data, compression), compression=compression)


@pytest.mark.parametrize(
    "values",
    [
        ("none", 5, 1, 0, 1, 0),
        ("none", 7, 3, 2, 0.7, 0.9),
        ("int8", 8, 2, 3, 0.7, 0.9),
        ("topk:0.05", 4, 4, 1, 1, 0.5),
        ("bf16", 6, 2, 3, 1, 0),
    ],
    ids=str,
)
def test_geo_matches_numpy(scripts, data, values):
    names = ["compression", "local_steps", "fragments", "merge_delay", "outer_lr", "outer_momentum"]
    options = dict(zip(names, values, strict=True))
    assert_client_gives(scripts, geo_model(data, **options), mode="geo", **options)


SCRIPT = """
import torch, gradwire.torch as gw
from safetensors.torch import save_file
from torch import nn
name, rank = sys.argv[1], int(os.environ["RANK"])

torch.manual_seed(0)
layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten()
model = nn.ModuleDict({"net": nn.Sequential(*layers), "t": gw.Embedding("t", 12)})
data = torch.utils.data.TensorDataset(torch.randn(190, 2, 3, 3), torch.randint(50, (190,)))
optimizer = gw.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 0.01), model)
loader = gw.DataLoader(data, 9, shuffle=True)
for epoch in loader.epochs(3):
    for x, ids in loader:
        optimizer.zero_grad()
        (model.net(x) - model.t(ids) - 1).square().mean().backward()
        optimizer.step()
        model.net[0].weight.data.clamp_(-0.3, 0.3)
        if rank == 0:
            with open(f"{name}.jsonl", "a") as file:
                print(f'{{"step": {optimizer.step_count}}}', file=file)
        time.sleep(0.02 * (name == "m"))
save_file(model.state_dict(), f"{name}{rank}.safetensors")
"""
GEO = ["--mode=geo", "--local_steps=10", "--fragments=3", "--outer_lr=0.7", "--outer_momentum=0.5"]
SAVING = ["--checkpoint_dir=saved", "--checkpoint_every=7"]


def launch(scripts, name, *flags):
    return scripts.cluster.launch(2, 2, *flags, "--", *scripts.write(SCRIPT), name, env=scripts.env)


def assert_undisturbed(scripts, *flags):
    launch(scripts, "whole", *flags).expect(0)
    paths = [scripts.cluster.folder / f"{name}.safetensors" for name in ("whole0", "whole1", "m0")]
    assert len({path.read_bytes() for path in paths}) == 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "flags", [[*GEO, "--compression=int8"], ["--compression=topk:0.2"]], ids=["geo", "sync"]
)
def test_kills_change_no_byte(scripts, torch_scripts, seed, flags):
    job = launch(scripts, "m", *flags, *SUPERVISED, *SAVING, "--timeout=40s")
    victims = ["trainer-0", "trainer-1", "pserver-0", "pserver-1"]
    kill_at_random(scripts.cluster, job, seed, 66, victims, kills=4)
    assert_undisturbed(torch_scripts, *flags)


def test_a_stopped_script_resumes_with_the_same_bits(scripts, torch_scripts, tmp_path):
    job = launch(scripts, "m", *GEO, *SAVING)
    wait_until(lambda: last_step(tmp_path / "m.jsonl") > 3, "a step")
    job.popen.terminate()
    job.expect(128 + signal.SIGTERM)
    launch(torch_scripts, "m", *GEO, *SAVING).expect(0)
    assert len((tmp_path / "m.jsonl").read_text().splitlines()) == 66
    assert_undisturbed(torch_scripts, *GEO)


UNEVEN = """
import torch, gradwire.torch as gw
model = torch.nn.Linear(1, 1, bias=False)
optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
if optimizer.step_count == 0:
    model.load_state_dict({"weight": torch.tensor([[100.0]])})
for step in range(optimizer.step_count, 14 if optimizer.rank else 3):
    optimizer.zero_grad()
    model.weight.sum().backward()
    optimizer.step(samples=1)
print("joined", optimizer.join(), optimizer.step_count, model.weight.item())
"""


def test_a_trainer_may_run_out_of_data_and_weights_that_are_loaded_are_not_scaled(torch_scripts):
    flags = ["--mode=geo", "--local_steps=8", "--fragments=1", "--merge_delay=0", "--outer_lr=0.5"]
    flags += ["--checkpoint_dir=saved", "--checkpoint_every=2", "--"]
    command = torch_scripts.write(UNEVEN)
    out = torch_scripts.cluster.launch(1, 2, *flags, *command, env=torch_scripts.env).expect(0).out
    # The first exchange has 3 steps of one trainer and 8 of the other, and the last has 6.
    lines = sorted(line.split()[2:] for line in out.splitlines() if "joined" in line)
    assert [line[:2] for line in lines] == [["0", "14"], ["11", "14"]]
    for line in lines:
        assert float(line[2]) == pytest.approx(100 - 0.5 * (3 * 3 + 8 * 8) / 11 - 0.5 * 6)
    torch_scripts.cluster.start(
        "gradwire", "export", "--checkpoint_dir=saved", "--save=e.safetensors"
    ).expect(0)
    assert load_file(torch_scripts.cluster.folder / "e.safetensors")["weight"] == float(lines[0][2])


def test_each_trainer_loads_its_own_optimizer_state(torch_scripts):
    source = """
    import io, torch, gradwire.torch as gw
    model = torch.nn.Sequential(gw.Embedding("t", 2), torch.nn.Linear(2, 1))
    optimizer = gw.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)

    def train():
        optimizer.zero_grad()
        model(torch.tensor([optimizer.rank, 7])).square().sum().backward()
        optimizer.step()

    train()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    train()
    optimizer.load_state_dict(saved := torch.load(io.BytesIO(file.getvalue())))
    for key in ("state", "tables"):
        torch.testing.assert_close(optimizer.state_dict()[key], saved[key], atol=0, rtol=0)
    """
    command = ["--mode=geo", "--local_steps=64", "--", *torch_scripts.write(source)]
    torch_scripts.cluster.launch(1, 2, *command, env=torch_scripts.env).expect(0)


@pytest.mark.parametrize(
    ("optimizer", "then", "message"),
    [
        ("RMSprop", "", 'RMSprop needs mode="sync"'),
        ("SGD", "model.load_state_dict(model.state_dict())", "load their rows before you wrap"),
    ],
)
def test_what_geo_cannot_do_is_refused(torch_scripts, optimizer, then, message):
    source = f"""
    import torch, gradwire, gradwire.torch as gw
    table = gw.Embedding("t", 2, optimizer=gradwire.SGD(1))
    model = torch.nn.Sequential(table, torch.nn.Linear(2, 1))
    gw.DistributedOptimizer(torch.optim.{optimizer}(model.parameters(), 1), model)
    {then}
    """
    command = ["--mode=geo", "--local_steps=4", "--", *torch_scripts.write(source)]
    torch_scripts.cluster.launch(1, 1, *command, env=torch_scripts.env).expect(1, message)
