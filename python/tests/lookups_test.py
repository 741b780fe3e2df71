"""Lookups on real pservers: collections, rows that are fetched ahead, and guessed lookups."""

import textwrap

import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire.torch as gw
from gradwire.torch._lookup_guesses import LookupGuesses


def launch(scripts, source, *arguments, pservers=2, trainers=2, flags=()):
    command = scripts.write("import torch, gradwire.torch as gw\n" + textwrap.dedent(source))
    job = scripts.cluster.launch(
        pservers, trainers, *flags, "--", *command, *arguments, env=scripts.env
    )
    return job.expect(0)


MODEL = """
from torch import nn
WIDTHS, ROWS, STEPS = {"a": 4, "b": 1, "c": 7}, 50, 12

def start_of(key):
    return torch.randn(ROWS, WIDTHS[key], generator=torch.Generator().manual_seed(WIDTHS[key]))

def ids_of(step):
    return torch.randint(ROWS, (32, 4), generator=torch.Generator().manual_seed(step))

def fields_of(ids, step):
    # The columns change at times, so that a guess is wrong.
    columns = [0, 3, 1] if step % 5 == 4 else [0, 1, 2]
    return {key: ids[:, column] for key, column in zip(WIDTHS, columns)}

class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = tables, nn.Linear(12, 1)

    def forward(self, fields):
        if isinstance(self.tables, nn.ModuleDict):
            rows = [self.tables[key](ids) for key, ids in fields.items()]
        else:
            rows = list(self.tables(fields).values())
        return self.head(torch.cat(rows, 1)).sin()

def train(model, optimizer, step, fields):
    optimizer.zero_grad()
    model(fields).mean().backward()
    if step >= 8:
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
"""

TRAIN = """
from pathlib import Path
style = sys.argv[1]
if style in ("modules", "copies"):
    tables = nn.ModuleDict({key: gw.Embedding(key, n, 3) for key, n in WIDTHS.items()})
else:
    tables = gw.EmbeddingCollection(WIDTHS, padding_idx=3)
for key in WIDTHS:
    tables[key].load(torch.arange(ROWS), start_of(key))
model = Model(tables)
optimizer = gw.DistributedOptimizer(torch.optim.Adagrad(model.parameters(), 0.1, eps=0.01), model)

def own_fields(step):
    fields = fields_of(ids_of(step).chunk(2)[optimizer.rank], step)
    return {key: ids.clone() for key, ids in fields.items()} if style == "copies" else fields

for step in range(optimizer.step_count, STEPS):
    if step == 7 and style == "dies" and optimizer.rank == 1 and not os.path.exists("died"):
        while not any(Path("saved").glob("step-*/manifest")):
            time.sleep(0.01)
        open("died", "w").close()
        os.kill(os.getpid(), 9)
    train(model, optimizer, step, own_fields(step))
    if style in ("prefetch", "dies"):
        tables.prefetch(own_fields(step + 1))
    optimizer.step()
if optimizer.rank == 0:
    torch.save(model.state_dict(), f"{style}.pt")
"""


def test_every_way_to_look_up_has_the_same_bits_and_trains_as_pytorch_does(torch_scripts, tmp_path):
    saving = ["--checkpoint_dir=saved", "--checkpoint_every=3", "--max_restarts=2"]
    runs = {"copies": 2, "modules": 3, "collection": 1, "prefetch": 2, "dies": 2}
    for style, pservers in runs.items():
        flags = saving if style == "dies" else []
        launch(torch_scripts, MODEL + TRAIN, style, pservers=pservers, flags=flags)
    assert (tmp_path / "died").exists()
    first, *others = (torch.load(tmp_path / f"{style}.pt") for style in runs)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)

    script = {"torch": torch}
    exec(MODEL, script)
    widths, start_of = script["WIDTHS"], script["start_of"]
    tables = {key: nn.Embedding.from_pretrained(start_of(key), False, 3) for key in widths}
    plain = script["Model"](nn.ModuleDict(tables))
    optimizer = torch.optim.Adagrad(plain.parameters(), 0.1, eps=0.01)
    for step in range(script["STEPS"]):
        script["train"](plain, optimizer, step, script["fields_of"](script["ids_of"](step), step))
        optimizer.step()
    for key, value in plain.state_dict().items():
        torch.testing.assert_close(
            first[key.replace("weight", "rows") if "tables" in key else key], value
        )

    export = ["gradwire", "export", "--checkpoint_dir=saved", "--save=m.safetensors"]
    torch_scripts.cluster.start(*export).expect(0)
    served = script["Model"](gw.EmbeddingCollection(widths))
    served.load_state_dict(safetensors.torch.load_file(tmp_path / "m.safetensors"))
    torch.testing.assert_close(served.state_dict(), first, atol=0, rtol=0)


# Each step lowers the rows of its ids by 1.
COUNTING = """
tables = gw.EmbeddingCollection({"a": 1, "b": 1}, uniform=0)
optimizer = gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables)
batch = dict.fromkeys(tables, torch.arange(40))

def step(then=lambda: None):
    total = torch.cat(list(tables(batch).values()))
    then()
    total.sum().backward()
    optimizer.step()
    (updates,) = total.neg().int().unique().tolist()
    return updates
"""


@pytest.mark.parametrize(
    ("mode", "seen"), [("sync", [0, 1, 2, 3]), ("ssp", [0, 1, 2, 3]), ("async", [0, 0, 1, 2])]
)
def test_only_async_reads_rows_ahead_and_they_lack_one_update(torch_scripts, mode, seen):
    source = COUNTING + "print([step(lambda: tables.prefetch(batch)) for _ in range(4)])"
    assert str(seen) in launch(torch_scripts, source, trainers=1, flags=[f"--mode={mode}"]).out


def test_rows_that_were_fetched_ahead_serve_only_while_they_are_right(torch_scripts):
    source = """
    # A prefetch may come before the forward pass of the step before.
    step()
    tables.prefetch(batch), tables.prefetch(batch)
    assert [step(), step(), step()] == [1, 1, 3]

    # It lasts for one step.
    tables.prefetch(batch)
    optimizer.step(), optimizer.step()
    tables({"a": batch["a"].flip(0), "b": batch["b"].flip(0)})["a"].sum().backward()
    tables.prefetch(batch)
    optimizer.step(), optimizer.step()
    assert tables(batch)["a"].eq(-5).all()

    # Other ids do not get its rows, even in the same memory.
    ids = torch.tensor([1])
    tables.prefetch({"a": ids})
    assert tables({"a": ids.fill_(99)})["a"].item() == 0

    tables.prefetch(batch)
    tables["a"].load(batch["a"], torch.full((40, 1), 8.0))
    assert tables(batch)["a"].eq(8).all()

    tables.prefetch(batch)
    tables({"a": batch["a"].flip(0)})["a"].sum().backward()
    optimizer.step()
    optimizer.join()
    assert tables(batch)["a"].eq(7).all()

    for first in range(100):
        tables.prefetch({"a": torch.arange(first, first + 5)})
    assert tables({"a": torch.arange(5)})["a"].eq(7).all()
    tables.prefetch(batch)
    """
    launch(torch_scripts, COUNTING + textwrap.dedent(source), trainers=1, flags=["--mode=async"])


def test_rows_for_training_do_not_serve_an_evaluation(torch_scripts):
    source = """
    tables = gw.EmbeddingCollection({"a": 2})
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables)
    tables.prefetch(batch := {"a": torch.arange(9)})
    assert not tables.eval()(batch)["a"].any() and tables.train()(batch)["a"].all()
    """
    launch(torch_scripts, source, trainers=1, flags=["--mode=async"])


def test_prefetching_keeps_the_bound_of_ssp(torch_scripts):
    source = """
    tables = gw.EmbeddingCollection({"a": 1}, uniform=0)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables)
    batch = {"a": torch.arange(2)}
    for done in range(30):
        time.sleep(0.01 * optimizer.rank)
        rows = tables(batch)["a"]
        tables.prefetch(batch)
        # A trainer's row counts its steps.
        assert -rows.max() >= done - 1, (done, rows)
        rows[optimizer.rank].sum().backward()
        optimizer.step()
    """
    launch(torch_scripts, source, flags=["--mode=ssp", "--staleness=1"])


def test_slices_of_one_tensor_are_read_in_the_first_ones_exchange(torch_scripts):
    """Another trainer's update shows when a row was read."""
    source = """
    from pathlib import Path
    tables = torch.nn.ModuleList(gw.Embedding(name, 1, uniform=0) for name in "ab")
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables)

    def wait_for(name):
        while not Path(name).exists():
            time.sleep(0.01)

    if optimizer.rank == 0:
        for ids in torch.zeros(2, 2, 1, dtype=torch.int64):
            tables[0](ids[0]), tables[1](ids[1])
        ids = torch.full((2, 1), 5)
        tables[0](ids[0])
        Path("read").touch()
        wait_for("updated")
        print("rows", [tables[1](ids[1]).item() for _ in range(2)])
    else:
        wait_for("read")
        tables[1](torch.tensor([5])).sum().backward()
        optimizer.step()
        Path("updated").touch()
    """
    assert "rows [0.0, -1.0]" in launch(torch_scripts, source, flags=["--mode=async"]).out


def test_rows_that_one_message_cannot_hold_come_in_several(torch_scripts):
    source = """
    tables = gw.EmbeddingCollection(dict.fromkeys("abc", 1024))
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables)
    ids = torch.arange(10_000)
    rows = tables(dict.fromkeys(tables, ids))
    assert all(x.any() and torch.equal(x, tables[key](ids)) for key, x in rows.items())
    """
    launch(torch_scripts, source, pservers=1, trainers=1)


def guessed(guesses, lookups):
    """What is guessed at the first of these lookups. The others must lead to no guess."""
    first, *others = [guesses.following(table, ids) for table, ids in lookups]
    assert not any(others)
    return [(table, ids.tolist()) for table, ids in first]


def columns(ids):
    return [("a", ids[:, 0]), ("b", ids[:, 2]), ("c", ids[:, 1:])]


def test_slices_are_guessed_once_they_have_repeated():
    guesses, batches = LookupGuesses(), torch.arange(18).view(3, 2, 3)
    assert [guessed(guesses, columns(ids)) for ids in batches] == [
        [],
        [],
        [("b", [14, 17]), ("c", [[13, 14], [16, 17]])],
    ]
    assert guessed(guesses, columns(batches[0].clone()))[0] == ("b", [2, 5])
    # This tensor ends before the other tables' slices would.
    assert guessed(guesses, [("a", torch.arange(4).as_strided([2], [3]))]) == []


def test_ids_that_cannot_be_foreseen_are_not_guessed():
    def refilled(step, buffer):
        for table in "ab":
            yield table, buffer.fill_(step)

    for lookups_of in [
        lambda step: [(table, ids.clone()) for table, ids in columns(torch.ones(2, 3).long())],
        lambda step: zip("abc", torch.arange(20).tensor_split([2, 4 + step]), strict=True),
        lambda step: refilled(step, torch.ones(2).long()),
    ]:
        guesses = LookupGuesses()
        assert not any(guessed(guesses, lookups_of(step)) for step in range(5))
