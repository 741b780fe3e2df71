"""`gw.DataLoader`, and the random numbers of a job's trainers."""

import collections
import json

import numpy as np
import pytest
import torch
from torch.utils import data

import gradwire.torch as gw

Pair = collections.namedtuple("Pair", "number name")


def parts_of(monkeypatch, trainers, make):
    """Each trainer's batches."""
    monkeypatch.setenv("GRADWIRE_ENDPOINTS", "127.0.0.1:1")
    monkeypatch.setenv("WORLD_SIZE", str(trainers))
    parts = []
    for rank in range(trainers):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(rank)
        loader = make()
        parts.append([batch for _ in loader.epochs(2) for batch in loader])
    return parts


@pytest.mark.parametrize("trainers", [1, 2, 3, 5])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_parts_make_up_pytorchs_batches(monkeypatch, trainers, drop_last):
    def make():
        return gw.DataLoader(range(23), 7, shuffle=True, seed=4, drop_last=drop_last)

    sampler, expected = data.DistributedSampler(range(23), 1, 0, seed=4), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += data.DataLoader(range(23), 7, sampler=sampler, drop_last=drop_last)
    parts = parts_of(monkeypatch, trainers, make)
    assert len(make()) * 2 == len(expected)
    for whole, *own in zip(expected, *parts, strict=True):
        torch.testing.assert_close(own, list(whole.tensor_split(trainers)))


def test_a_random_sampler_is_common_and_augmentation_is_not(monkeypatch):
    class Noisy:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return index, np.random.rand() + torch.rand(()).item()

    def make():
        return gw.DataLoader(Noisy(), 8, sampler=data.WeightedRandomSampler([1] * 40, 40, False))

    first, again = (parts_of(monkeypatch, 2, make) for _ in range(2))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    ids, noise = (torch.cat([b[i] for part in first for b in part[:5]]) for i in range(2))
    assert sorted(ids.tolist()) == list(range(40)) and len(noise.unique()) == 40


def test_an_empty_part_has_the_form_of_the_others(monkeypatch):
    def collate(samples):
        batch = data.default_collate(samples)
        return {**batch, "text": batch["text"].T}

    sample = {"text": torch.ones(4), "pair": Pair(1, "one")}
    full, empty = parts_of(monkeypatch, 2, lambda: gw.DataLoader([sample], collate_fn=collate))
    assert full[0]["text"].shape == (4, 1) and empty[0]["text"].shape == (4, 0)
    assert empty[0]["pair"].number.shape == (0,) and empty[0]["pair"].name == ()


def test_workers_change_no_batch(torch_scripts):
    source = """
    import torch, gradwire.torch as gw
    class Noisy:
        def __len__(self): return 9
        def __getitem__(self, index): return index + np.random.rand()
    runs = []
    for options in ({}, {"num_workers": 2, "persistent_workers": True}):
        loader = gw.DataLoader(Noisy(), 4, shuffle=True, collate_fn=list, **options)
        runs.append([batch for _ in range(2) for batch in loader])
    assert runs[0] == runs[1] and runs[0][:3] != runs[0][3:]
    """
    torch_scripts.run(source).expect(0)


def test_what_cannot_be_divided_is_refused():
    class Stream(data.IterableDataset):
        __iter__ = None

    for error, text, call in [
        (TypeError, "IterableDataset", lambda: gw.DataLoader(Stream())),
        (ValueError, "batch_size", lambda: gw.DataLoader([1], None)),
        (ValueError, "in_order", lambda: gw.DataLoader([1], in_order=False)),
        (
            ValueError,
            "Distrib",
            lambda: gw.DataLoader([1], sampler=data.DistributedSampler([1], 1, 0)),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()


RECORDING = """
import json, torch, gradwire.torch as gw
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), model)
loader = gw.DataLoader(range(23), 5, shuffle=True)
for epoch in loader.epochs(3):
    for ids in loader:
        model(ids.float()[:, None]).mean().backward()
        optimizer.step()
        with open(f"seen{optimizer.rank}", "a") as file:
            print(json.dumps([optimizer.step_count, ids.tolist()]), file=file)
        if optimizer.step_count == int(sys.argv[1]):
            sys.exit()
"""


def test_a_job_goes_on_where_it_was_on_any_number_of_trainers(torch_scripts, tmp_path):
    command = torch_scripts.write(RECORDING)
    for trainers, end in [(2, 3), (3, 5), (1, 12), (4, 99), (2, 99)]:
        flags = ["--checkpoint_dir=saved", "--", *command, end]
        torch_scripts.cluster.launch(1, trainers, *flags, env=torch_scripts.env).expect(0)
    batches = collections.defaultdict(list)
    for path in sorted(tmp_path.glob("seen*")):
        for step, ids in map(json.loads, path.read_text().splitlines()):
            batches[step] += ids
    orders = [torch.randperm(23, generator=torch.Generator().manual_seed(e)) for e in range(3)]
    expected = [batch.tolist() for order in orders for batch in order.split(5)]
    assert batches == dict(enumerate(expected, 1))


def test_a_loader_that_is_made_for_each_epoch_shuffles_anew():
    model, orders = torch.nn.Linear(1, 1), []
    with gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model) as optimizer:
        for _ in range(3):
            orders += [ids for ids in gw.DataLoader(range(9), 9, True) if not optimizer.step()]
    expected = [torch.randperm(9, generator=torch.Generator().manual_seed(e)) for e in range(3)]
    torch.testing.assert_close(orders, expected)


DROPOUT = """
import torch, gradwire.torch as gw
from torch.utils.checkpoint import checkpoint
rank = int(os.environ["RANK"])
torch.manual_seed(rank * int(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(1, 500), torch.nn.Dropout())
optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), model)
plain, masks = torch.get_rng_state(), []
for step in range(3):
    # The parts differ in size, and backward runs the whole model again.
    x = torch.ones(1 + rank, 1, requires_grad=True)
    output = checkpoint(model, x, use_reentrant=step == 1)
    output[0].sum().backward()
    torch.testing.assert_close(x.grad[0], 2 * model[0].weight[output[0] != 0].sum(0))
    optimizer.step(samples=len(x))
    masks.append(output[0] == 0)
shuffle = torch.randperm(50)
torch.set_rng_state(plain)
own = torch.stack([model[1].forward(torch.ones(1 + rank, 500))[0] == 0 for _ in range(3)])
torch.save([torch.stack(masks), shuffle, own], f"{rank}.pt")
"""


@pytest.mark.parametrize("own_seeds", [False, True])
def test_each_trainer_has_dropout_masks_of_its_own(torch_scripts, tmp_path, own_seeds):
    command = [*torch_scripts.write(DROPOUT), int(own_seeds)]
    torch_scripts.cluster.launch(1, 2, "--", *command, env=torch_scripts.env).expect(0)
    (masks, shuffle, plain), (others, other_shuffle, _) = (
        torch.load(tmp_path / f"{r}.pt") for r in "01"
    )
    for first, second in [(masks, others), (masks[0], masks[1]), (masks[1], others[0])]:
        assert 0.4 < (first == second).float().mean() < 0.6
    assert torch.equal(shuffle, other_shuffle) != own_seeds
    assert torch.equal(masks, plain) == own_seeds
