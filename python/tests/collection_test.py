"""`gw.EmbeddingCollection` and `gw.EmbeddingBagCollection`, in a job of one process."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import gradwire
import gradwire.torch as gw

# "items" and "type" are methods of a ModuleDict.
WIDTHS = {"user": 3, "items": 5, "type": 1}
ROWS = 7


class Separate(nn.Module):
    """Calls a module for each key, as a collection's results are defined."""

    def __init__(self, modules):
        super().__init__()
        self.names, self.each = list(modules), nn.ModuleList(modules.values())

    def __getitem__(self, key):
        return self.each[self.names.index(key)]

    def forward(self, batch):
        return {k: self[k](*x) if isinstance(x, tuple) else self[k](x) for k, x in batch.items()}


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = tables, nn.Linear(sum(WIDTHS.values()), 2)

    def forward(self, batch):
        rows = self.tables(batch)
        like = next(iter(rows.values()))
        parts = [rows.get(key, like.new_zeros(len(like), width)) for key, width in WIDTHS.items()]
        return self.head(torch.cat(parts, 1)).tanh()


def start_of(key):
    return torch.randn(ROWS, WIDTHS[key], generator=torch.Generator().manual_seed(WIDTHS[key]))


def plain(kind=nn.Embedding, **keywords):
    tables = {key: kind.from_pretrained(start_of(key), freeze=False, **keywords) for key in WIDTHS}
    return Model(Separate(tables))


def loaded(tables):
    for key in WIDTHS:
        tables[key].load(torch.arange(ROWS), start_of(key))
    return Model(tables)


def ids_of(step, keys=WIDTHS):
    generator = torch.Generator().manual_seed(step)
    return {key: torch.randint(ROWS, (12,), generator=generator) for key in keys}


def bags_of(step):
    ids, offsets = ids_of(step), torch.tensor([0, 4, 4, 9])
    return {"user": ids["user"].view(4, 3), "items": (ids["items"], offsets)}


def weighted_bags_of(step):
    ids, offsets, weights = ids_of(step), torch.tensor([0, 1, 5]), torch.linspace(-1, 2, 12)
    return {key: (x, offsets, weights) for key, x in ids.items()}


def one_pass(model, optimizer, step, batch_of=ids_of):
    model(batch_of(step)).square().sum().backward()


def accumulate_and_clip(model, optimizer, step, batch_of=ids_of):
    for part in (step, 100 + step):
        one_pass(model, optimizer, part, batch_of)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)


def clip_in_the_optimizer(model, optimizer, step):
    one_pass(model, optimizer, step)
    if isinstance(optimizer, gw.DistributedOptimizer):
        optimizer.clip_grad_norm_(0.3)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)


def use_a_subset(model, optimizer, step):
    model(ids_of(step, [["type", "user"], ["items"]][step % 2])).sum().backward()


def use_one_result_at_a_time(model, optimizer, step):
    rows = model.tables(ids_of(step))
    rows["user"].mul_(2).sin().sum().backward()
    # These gradients are one number that is expanded, and zeros with no memory.
    rows["items"].sum().backward()
    rows["type"].sgn().sum().backward()


def transpose(model, optimizer, step):
    rows = model.tables({key: ids.view(3, 4).T for key, ids in ids_of(step).items()})
    sum(
        (x.transpose(0, 2) @ torch.arange(8.0).view(4, 2)).sin().sum() for x in rows.values()
    ).backward()


def train(model, passes, steps=range(4), optimizer=None):
    if optimizer is None:
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1, eps=0.01)
        if not isinstance(model.tables["user"], nn.Embedding | nn.EmbeddingBag):
            optimizer = gw.DistributedOptimizer(optimizer, model)
    for step in steps:
        optimizer.zero_grad()
        passes(model, optimizer, step)
        optimizer.step()
    return optimizer


def weights(model):
    tables = [model.tables[key] for key in WIDTHS]
    rows = [x.export()[1] if hasattr(x, "export") else x.weight.float() for x in tables]
    return [*rows, model.head.weight]


def assert_same_training(reference, ours, passes):
    for model in (reference, ours):
        train(model, passes)
    assert not torch.equal(weights(ours)[0], start_of("user"))
    torch.testing.assert_close(weights(ours), weights(reference))


PASSES = [
    one_pass,
    accumulate_and_clip,
    clip_in_the_optimizer,
    use_a_subset,
    use_one_result_at_a_time,
    transpose,
]


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("passes", PASSES)
def test_it_trains_as_pytorch_does_and_has_the_bits_of_separate_modules(passes, padding_idx):
    ours = loaded(gw.EmbeddingCollection(WIDTHS, padding_idx=padding_idx))
    assert_same_training(plain(padding_idx=padding_idx), ours, passes)
    separate = loaded(Separate({k: gw.Embedding(k, n, padding_idx) for k, n in WIDTHS.items()}))
    train(separate, passes)
    torch.testing.assert_close(weights(ours), weights(separate), atol=0, rtol=0)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(
    ("mode", "batch_of"),
    [("sum", weighted_bags_of), ("sum", bags_of), ("mean", bags_of), ("max", bags_of)],
)
def test_bags_train_as_pytorchs_do(mode, batch_of, padding_idx):
    keywords = {"mode": mode, "padding_idx": padding_idx}
    assert_same_training(
        plain(nn.EmbeddingBag, **keywords),
        loaded(gw.EmbeddingBagCollection(WIDTHS, **keywords)),
        lambda *arguments: accumulate_and_clip(*arguments, batch_of),
    )


def test_two_keys_may_share_a_table_and_a_bag_may_stand_among_embeddings():
    def run(collect, embedding, bag):
        tables = collect({"user": embedding, "friend": embedding, "items": bag})
        optimizer = torch.optim.SGD(tables.parameters(), 0.1)
        if not isinstance(embedding, nn.Embedding):
            embedding.load(torch.arange(ROWS), start_of("user"))
            bag.load(torch.arange(ROWS), start_of("items"))
            optimizer = gw.DistributedOptimizer(optimizer, tables)
        for step in range(3):
            batch = ids_of(step, ["user", "friend", "items"])
            rows = tables(batch | {"items": batch["items"].view(12, 1)})
            optimizer.zero_grad()
            (rows["user"] * rows["friend"].sin() * rows["items"][:, :3]).sum().backward()
            optimizer.step()
        return [x.export()[1] if hasattr(x, "export") else x.weight for x in (embedding, bag)]

    ours, separate = (
        run(collect, gw.Embedding("users.all", 3), gw.EmbeddingBag("items", 5))
        for collect in (gw.EmbeddingCollection, Separate)
    )
    pytorch = plain().tables["user"], plain(nn.EmbeddingBag).tables["items"]
    torch.testing.assert_close(ours, run(Separate, *pytorch))
    torch.testing.assert_close(ours, separate, atol=0, rtol=0)


def test_a_table_whose_rows_the_loss_leaves_out_has_no_step():
    tables = gw.EmbeddingCollection({"a": 1, "b": 1})
    optimizer = gw.DistributedOptimizer(torch.optim.Adam(tables.parameters()), tables)
    tables({"a": torch.tensor([1]), "b": torch.tensor([1])})["a"].sum().backward()
    assert tables["b"].handle.grad is None
    optimizer.step()
    assert [state["step"] for state in optimizer.state_dict()["tables"].values()] == [1, 0]
    assert [len(tables[key].export()[0]) for key in tables] == [1, 0]


def test_a_frozen_table_stays_and_makes_no_rows():
    reference, ours = plain(), loaded(gw.EmbeddingCollection(WIDTHS))
    for model in (reference, ours):
        model.tables["items"].requires_grad_(False)
    assert_same_training(reference, ours, accumulate_and_clip)
    assert torch.equal(weights(ours)[1], start_of("items"))
    rows = ours.tables(dict.fromkeys(WIDTHS, torch.tensor([99])))
    assert [x.requires_grad for x in rows.values()] == [True, False, True]
    assert [bool(x.any()) for x in rows.values()] == [True, False, True]
    assert not any(x.any() for x in ours.tables.eval()({"user": torch.tensor([99])}).values())


def test_each_table_has_its_own_options():
    own = gw.Embedding("own", 1, uniform=0, optimizer=gradwire.SGD(10))
    tables = gw.EmbeddingCollection({"common": 1, "own": own}, uniform=0, admit_after=2)
    with gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables) as optimizer:
        sum(tables(dict.fromkeys(tables, torch.tensor([4, 4, 5]))).values()).sum().backward()
        optimizer.step()
        exports = [[x.tolist() for x in tables[key].export()] for key in tables]
    assert exports == [[[4], [[-2]]], [[4, 5], [[-20], [-10]]]]


def test_ids_may_be_unsigned_and_may_be_arrays():
    tables = gw.EmbeddingBagCollection({"bag": 2, "one": gw.Embedding("one", 2)}, mode="sum")
    ids = np.array([2**64 - 1, 2**63, 5], np.uint64)
    with gw.DistributedOptimizer(torch.optim.SGD(tables.parameters(), 1), tables):
        signed = torch.tensor([-1, -(2**63), 5])
        expected = tables({"bag": signed[None], "one": signed})
        assert expected["one"].all()
        for given in (ids, torch.from_numpy(ids), ids[::-1].copy()[::-1]):
            rows = tables({"bag": [given, np.array([0])], "one": given})
            torch.testing.assert_close(rows, expected, atol=0, rtol=0)
        assert torch.equal(tables["one"](ids), expected["one"])
        assert tables({"one": ids[:0]})["one"].shape == (0, 2) and tables({}) == {}


def test_the_ids_may_be_overwritten_before_backward():
    def overwrite(model, optimizer, step):
        loss = model(batch := ids_of(step)).square().sum()
        for ids in batch.values():
            ids.zero_()
        loss.backward()

    reference, ours = plain(), loaded(gw.EmbeddingCollection(WIDTHS))
    train(reference, one_pass)
    train(ours, overwrite)
    torch.testing.assert_close(weights(ours), weights(reference))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("convert", [copy.deepcopy, pickled, lambda x: x.double().float()])
def test_a_copied_or_converted_model_trains(convert):
    reference, ours = convert(plain()), convert(loaded(gw.EmbeddingCollection(WIDTHS)))
    assert_same_training(reference, ours, one_pass)


def test_each_table_has_its_own_dtype():
    collection = loaded(gw.EmbeddingCollection(WIDTHS))
    separate = loaded(Separate({key: gw.Embedding(key, width) for key, width in WIDTHS.items()}))
    for model in (collection, separate):
        model.tables["items"].to(torch.bfloat16)
        rows = model.tables({"items": torch.arange(ROWS)})["items"]
        assert rows.dtype == torch.bfloat16 and torch.equal(rows, start_of("items").bfloat16())
        train(model, accumulate_and_clip)
    torch.testing.assert_close(weights(collection), weights(separate), atol=0, rtol=0)


def test_a_compiled_model_trains():
    def compiled(model, optimizer, step):
        one_pass(torch.compile(model, backend="aot_eager"), optimizer, step)

    assert_same_training(plain(), loaded(gw.EmbeddingCollection(WIDTHS)), compiled)


def test_a_copy_serves_its_rows_with_no_job():
    model = Model(gw.EmbeddingCollection(WIDTHS))
    with train(model, one_pass):
        served, expected = copy.deepcopy(model), model.eval()(ids_of(9))
    served.tables.prefetch(ids_of(9))
    assert torch.equal(served(ids_of(9)), expected)


def test_state_dicts_resume_bit_for_bit():
    whole, first, second = (Model(gw.EmbeddingCollection(WIDTHS)) for _ in range(3))
    train(whole, one_pass)
    state = train(first, one_pass, range(2)).state_dict()
    assert list(first.state_dict())[:2] == ["tables.user.ids", "tables.user.rows"]
    second.load_state_dict(first.state_dict())
    optimizer = train(second, one_pass, [])
    optimizer.load_state_dict(state)
    train(second, one_pass, range(2, 4), optimizer)
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), atol=0, rtol=0)


class Doubled(gw.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


IDS = torch.tensor([1])


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (TypeError, "takes a dict", lambda _: gw.EmbeddingCollection(["a"])),
        (TypeError, "must be strings", lambda _: gw.EmbeddingCollection({1: 2})),
        (ValueError, "submodule 'a.b'", lambda _: gw.EmbeddingCollection({"a.b": 2})),
        (ValueError, "submodule 'training'", lambda _: gw.EmbeddingCollection({"training": 2})),
        (TypeError, "'a' needs a width", lambda _: gw.EmbeddingCollection({"a": 2.5})),
        (TypeError, "'a' needs a", lambda _: gw.EmbeddingCollection({"a": nn.Embedding(1, 1)})),
        (ValueError, "dim must be", lambda _: gw.EmbeddingCollection({"a": 0})),
        (TypeError, "forward of 'a'", lambda _: gw.EmbeddingCollection({"a": Doubled("a", 1)})),
        (ValueError, "uniform= is", lambda x: gw.EmbeddingCollection({"a": x["a"]}, uniform=1)),
        (KeyError, r"no table 'c', only \['a', 'b'\]", lambda x: x({"c": IDS})),
        (KeyError, "no table 'c'", lambda x: x.prefetch({"c": IDS})),
        (TypeError, "called with a dict", lambda x: x(IDS)),
        (TypeError, "'a': ids must be .* not torch.float32", lambda x: x({"a": IDS.float()})),
        (TypeError, "'a': ids must be .* not tuple", lambda x: x({"a": (IDS, IDS)})),
        (TypeError, "'a': ids must be .* not <U1", lambda x: x({"a": np.array(["x"])})),
        (TypeError, "the bag 'b' takes", lambda x: x({"b": (IDS,) * 4})),
        (RuntimeError, "'a' is trained only by", lambda x: x({"a": IDS})["a"].sum().backward()),
    ],
)
def test_mistakes_are_named(error, text, call):
    with pytest.raises(error, match=text):
        call(gw.EmbeddingCollection({"a": 2, "b": gw.EmbeddingBag("b", 2)}))
