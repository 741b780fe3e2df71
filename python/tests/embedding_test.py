"""`gw.Embedding` and `gw.EmbeddingBag`."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import gradwire
import gradwire.torch as gw
from gradwire.torch._row_gradients import ids_and_rows


def wrap(model, kind=torch.optim.SGD, **options):
    return gw.DistributedOptimizer(kind(model.parameters(), **options), model)


IDS = torch.tensor([[0, 1, 1], [2, 4, 3]])


def twins(**keywords):
    """A model with an nn.Embedding, and the same with the table "users"."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(5, 3, **keywords), nn.Linear(3, 2), nn.Tanh())
    nn.init.normal_(plain[0].weight)
    ours = nn.Sequential(gw.Embedding("users", 3, **keywords), *copy.deepcopy(plain[1:]))
    ours[0].load(torch.arange(5), plain[0].weight)
    return plain, ours


def backward(model):
    model(IDS).square().sum().backward()


def assert_trains_as_pytorch(plain, ours, set_gradients=backward, **tolerance):
    optimizers = torch.optim.SGD(plain.parameters(), 0.1), wrap(ours, lr=0.1)
    for model, optimizer in zip((plain, ours), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            set_gradients(model)
            optimizer.step()
    torch.testing.assert_close(ours[0].export()[1], plain[0].weight.float(), **tolerance)
    torch.testing.assert_close(ours[1].weight, plain[1].weight, **tolerance)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_equal_pytorchs_with_accumulation_and_clip_grad_norm(mode, padding_idx):
    keywords = {"mode": mode, "padding_idx": padding_idx}
    plain = nn.ModuleList([nn.EmbeddingBag(5, 3, **keywords), nn.Linear(3, 1)])
    nn.init.normal_(plain[0].weight)
    ours = nn.ModuleList([gw.EmbeddingBag("t", 3, **keywords), copy.deepcopy(plain[1])])
    ours[0].load(torch.arange(5), plain[0].weight)
    optimizers = (
        torch.optim.Adam(plain.parameters(), 0.1, eps=0.1),
        wrap(ours, torch.optim.Adam, lr=0.1, eps=0.1),
    )
    for step in range(5):
        # Every row is used, since only those would move.
        ids, offsets = torch.randperm(12) % 5, torch.tensor([0, 4, 4, 9])
        weights = torch.rand(12) if mode == "sum" else None
        for model, optimizer in zip((plain, ours), optimizers, strict=True):
            model[0](ids.view(3, 4)).sum().backward()
            model.zero_grad(set_to_none=step % 2 == 0)
            model[1](model[0](ids, offsets, weights)).square().sum().backward()
            (model[0](ids.view(2, 6)) * model[0](ids.view(2, 6).flip(0))).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.7)
            optimizer.step()
    torch.testing.assert_close(ours[0].export(), (torch.arange(5), plain[0].weight))
    torch.testing.assert_close(ours[1].weight, plain[1].weight)


def test_any_id_limits_and_evaluation():
    table = gw.Embedding(
        "t", 2, uniform=0, optimizer=gradwire.SGD(1), admit_after=2, expire_after=2
    )
    with wrap(table, lr=99) as optimizer:
        table(torch.tensor([2**64 - 1, 2**63, 2**63, 5], dtype=torch.uint64)).sum().backward()
        optimizer.step()
        assert table.export()[0].tolist() == [-(2**63)]
        for _ in range(2):
            table(torch.tensor([-1])).sum().backward()
            optimizer.step()
        assert [x.tolist() for x in table.export()] == [[-1], [[-2, -2]]]
    fresh = gw.Embedding("t", 2)
    with wrap(fresh):
        assert fresh(torch.tensor(3)).all() and not fresh.eval()(torch.tensor(3)).any()
        assert fresh(torch.zeros(0, 4, dtype=torch.int32)).shape == (0, 4, 2)


RESUME = """
import torch, gradwire.torch as gw
table = gw.Embedding("t", 3, admit_after=3, expire_after=4, max_rows=256)
first, last, order = map(int, sys.argv[1:])
saved = torch.load("5.pt") if first else None
if order == 1:
    table.load_state_dict(saved[0])
optimizer = gw.DistributedOptimizer(torch.optim.Adam(table.parameters(), 0.1), table)
if first:
    optimizer.load_state_dict(saved[1])
if order == 2:
    table.load_state_dict(saved[0])
for step in range(first, last):
    torch.manual_seed(2 * step + optimizer.rank)
    optimizer.zero_grad()
    (table(torch.randint(900, (300,))) - 1).square().sum().backward()
    optimizer.step()
    if step + 1 == last and optimizer.rank == 0:
        torch.save([table.state_dict(), optimizer.state_dict()["tables"]], f"{order}.out")
    if step == 4 and optimizer.rank == 0:
        torch.save([table.state_dict(), optimizer.state_dict()], "5.pt")
"""


def test_state_dicts_resume_bit_for_bit_on_other_pservers(torch_scripts, tmp_path):
    command = torch_scripts.write(RESUME)
    for pservers, first, order in [(2, 0, 0), (3, 5, 1), (1, 5, 2)]:
        torch_scripts.cluster.launch(
            pservers, 2, "--", *command, first, 10, order, env=torch_scripts.env
        ).expect(0)
    whole, *resumed = (torch.load(tmp_path / f"{order}.out") for order in range(3))
    assert len(whole[0]["ids"]) > 50 and len(whole[1]["t"]["candidates"]) > 50
    for each in resumed:
        torch.testing.assert_close(each, whole, atol=0, rtol=0)


@pytest.mark.parametrize("keywords", [{"padding_idx": 1}, {"sparse": True, "device": "cpu"}])
def test_keywords_mean_what_pytorchs_do(keywords):
    assert_trains_as_pytorch(*twins(**keywords))


@pytest.mark.parametrize("padding_idx", [-1, 2**64 - 1])
@pytest.mark.parametrize("admit_after", [0, 2])
def test_padding_reads_as_zeros_until_loaded_and_gets_no_row(padding_idx, admit_after):
    table = gw.Embedding("t", 2, padding_idx, admit_after=admit_after)
    with wrap(table, lr=1) as optimizer:
        for ids in ([-1, 7, -1, 7], [-1, -1], [7, -1]):
            rows = table(torch.tensor(ids))
            assert not rows[torch.tensor(ids) == -1].any()
            rows.sum().backward()
            optimizer.step()
        assert table.export()[0].tolist() == [7]
        table.load(torch.tensor([-1]), torch.ones(1, 2))
        assert table(torch.tensor(-1)).tolist() == [1, 1]


def penalize_the_gradient_of_the_rows(model):
    rows = model[0](IDS)
    loss = model[1:](rows).sum()
    (gradient,) = torch.autograd.grad(loss, rows, create_graph=True)
    (loss + gradient.square().sum()).backward()


def penalize_the_gradient_of_a_layer(model):
    (gradient,) = torch.autograd.grad(model(IDS).sum(), model[1].weight, create_graph=True)
    gradient.square().sum().backward()


def train_the_table_in_one_of_two_passes(model):
    model(IDS).sum().backward(inputs=list(model[0].parameters()))
    model(IDS).square().sum().backward(inputs=list(model[1].parameters()))


def scale_in_several_ways(model):
    backward(model)
    for p in model.parameters():
        p.grad = p.grad / -3
        p.grad.data.mul_(0.7)
    backward(model)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3, foreach=True)


def clip_by_a_value_that_nothing_reaches(model):
    backward(model)
    nn.utils.clip_grad_value_(model.parameters(), 100)


@pytest.mark.parametrize(
    "set_gradients",
    [
        penalize_the_gradient_of_the_rows,
        penalize_the_gradient_of_a_layer,
        train_the_table_in_one_of_two_passes,
        scale_in_several_ways,
        clip_by_a_value_that_nothing_reaches,
    ],
)
def test_gradients_equal_pytorchs(set_gradients):
    assert_trains_as_pytorch(*twins(), set_gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_not_taken_for_an_edit(dtype):
    plain, ours = (model.to(dtype) for model in twins(dtype=dtype))
    assert_trains_as_pytorch(plain, ours, scale_in_several_ways, atol=0.02, rtol=0)


def test_a_scaler_unscales_the_rows_and_sees_their_overflow():
    plain, ours = twins()
    optimizers = torch.optim.SGD(plain.parameters(), 0.1), wrap(ours, lr=0.1)
    for model, optimizer in zip((plain, ours), optimizers, strict=True):
        scaler = torch.amp.GradScaler("cpu", init_scale=1000)
        for factor in (1, math.inf, math.nan, 1):
            optimizer.zero_grad()
            scaler.scale(model(IDS).sum() + factor * model[0](IDS).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 2)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 250
    torch.testing.assert_close(ours[0].export()[1], plain[0].weight)


def add_an_earlier_gradient(model, handle):
    earlier = handle.grad.clone()
    model.zero_grad()
    model(IDS[0]).sum().backward()
    handle.grad += earlier


def set_a_gradient_by_hand(model, handle):
    model.zero_grad()
    handle.grad = torch.ones_like(handle)


def replace_nan(model, handle):
    (model(IDS) * math.nan).sum().backward()
    handle.grad.nan_to_num_()


def clamp_in_a_hook(model, handle):
    handle.register_hook(lambda gradient: gradient.clamp(-1, 1))
    backward(model)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    "edit",
    [
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1e-6),
        lambda model, h: nn.utils.clip_grad_value_(model.parameters(), 0.99 * h.grad.norm()),
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type="inf"),
        lambda model, _: torch.autograd.grad(model(IDS).sum(), list(model.parameters())),
        lambda model, _: model(IDS).sum().backward(create_graph=True),
        lambda _, h: h.grad.add_(torch.randn_like(h), alpha=1e-3),
        lambda _, h: h.grad.add_(h.data, alpha=0.01),
        lambda _, h: h.grad.sign_(),
        add_an_earlier_gradient,
        set_a_gradient_by_hand,
        replace_nan,
        clamp_in_a_hook,
    ],
)
def test_what_the_rows_gradients_cannot_follow_is_refused_before_the_step(edit):
    plain, model = twins()
    optimizer = wrap(model, lr=1)
    backward(model)
    with pytest.raises(RuntimeError, match="table 'users'"):
        edit(model, model[0].handle)
        optimizer.step()
    assert torch.equal(model[0].export()[1], plain[0].weight)
    assert torch.equal(model[1].weight, plain[1].weight)


def test_scalings_count_from_the_norm_that_the_optimizer_shows():
    table = gw.Embedding("t", 1)
    with wrap(table):
        table._show_norm(3)
        table.handle.grad.mul_(2)
        assert table._gradient() is None
        table(torch.tensor([4])).sum().backward()
        gradient = table.handle.grad
        table._show_norm(8)
        assert gradient.norm() == 8 and ids_and_rows(table._gradient(), 1)[1].tolist() == [[1]]
        gradient.div_(4)
        assert [x.tolist() for x in ids_and_rows(table._gradient(), 1)] == [[4], [[0.25]]]
        table._clear_gradient()
        assert table.handle.grad is None and table._gradient() is None


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: swa_utils.AveragedModel(model).update_parameters(model),
        lambda model, h: copy.deepcopy(model)[0].handle.data.mul_(0.9).add_(h.data, alpha=0.1),
        lambda model, h: torch.no_grad()(pickled(model)[0].handle.lerp_)(h, 0.1),
        lambda model, _: torch._foreach_mul_([p.detach() for p in model.parameters()], 0.9),
        lambda model, _: sum(p.square().sum() for p in model.parameters()),
        lambda model, _: nn.utils.parameters_to_vector(model.parameters()),
        lambda model, _: [nn.init.xavier_uniform_(p) for p in model.parameters() if p.dim() > 1],
        lambda model, h: torch.func.functional_call(model, {"0.handle": h.clone()}, IDS),
        lambda _, h: 0.9 * h.detach().clone().cpu().double(),
        lambda _, h: nn.init.normal_(h),
        lambda _, h: h.data.add_(torch.randn_like(h)),
        lambda _, h: h.data.__setitem__(0, 0),
        lambda _, h: setattr(h, "data", torch.zeros_like(h)),
    ],
)
def test_arithmetic_on_the_handle_is_refused(use):
    model = twins()[1]
    with pytest.raises(RuntimeError, match="table 'users'"):
        use(model, model[0].handle)


def test_a_moving_average_of_the_state_averages_the_rows():
    outputs = []
    plain, ours = twins()
    optimizers = torch.optim.SGD(plain.parameters(), 0.1), wrap(ours, lr=0.1)
    for model, optimizer in zip((plain, ours), optimizers, strict=True):
        average = copy.deepcopy(model)
        backward(model)
        optimizer.step()
        for key, value in average.state_dict().items():
            value.copy_(0.9 * value + 0.1 * model.state_dict()[key])
        outputs.append(average(IDS))
    torch.testing.assert_close(*outputs)


def by_swapping_tensors(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def through_the_meta_device(model):
    model[0].to("meta").to_empty(device="cpu")
    return model


@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        pickled,
        through_the_meta_device,
        by_swapping_tensors,
        lambda model: model.double().to("cpu", torch.float32).share_memory(),
        lambda model: copy.deepcopy(model.requires_grad_(False)).requires_grad_(),
    ],
)
def test_a_copied_or_converted_model_trains_and_keeps_its_guard(convert):
    plain, ours = map(convert, twins(padding_idx=0))
    plain[0].load_state_dict(twins()[0][0].state_dict())
    assert sum(p.numel() for p in ours.parameters()) == 2 + 8
    assert_trains_as_pytorch(plain, ours)
    with pytest.raises(RuntimeError, match="table 'users'"):
        ours[0].handle.sum()


def test_a_compiled_model_trains():
    def compiled_backward(model):
        def loss(ids):
            return model(ids.to(next(model.parameters()).device)).square().sum()

        torch.compile(loss, backend="aot_eager")(IDS).backward()

    assert_trains_as_pytorch(*twins(padding_idx=0), compiled_backward)


def test_distributed_data_parallel_can_be_built_around_a_table(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plain, ours = twins()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        torch.testing.assert_close(nn.parallel.DistributedDataParallel(ours)(IDS), plain(IDS))
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_loads_the_keys_that_gradwire_export_writes():
    def build():
        a, b, c = (gw.Embedding(name, 1) for name in "abc")
        # The modules "a", "b" and "c" are not the tables of those names.
        return nn.ModuleDict({"b": a, "a": b, "x": nn.Sequential(c, c), "c": nn.ReLU()}), (a, b, c)

    exported = {}
    for number, name in enumerate("abc"):
        exported[f"{name}.ids"] = torch.tensor([2**64 - 1], dtype=torch.uint64)
        exported[f"{name}.rows"] = torch.full((1, 1), float(number))
    (first, first_tables), (second, second_tables) = build(), build()
    first.load_state_dict(exported)
    second.load_state_dict(first.state_dict())
    for tables in (first_tables, second_tables):
        assert [table(torch.tensor(-1)).item() for table in tables] == [0, 1, 2]
    alone = gw.Embedding("c", 1)
    result = alone.load_state_dict(exported, strict=False)
    assert not result.missing_keys and result.unexpected_keys == list(exported)[:4]
    assert alone(torch.tensor(-1)).item() == 2


def test_a_copy_serves_its_rows_with_no_job():
    table = gw.Embedding("t", 2)
    ids = torch.tensor([7, -3, 1])
    with wrap(table) as optimizer:
        table(ids[:2]).sum().backward()
        optimizer.step()
        served, rows = copy.deepcopy(table), table.eval()(ids)
    assert rows[:2].all() and torch.equal(served(ids), rows)
    with pytest.raises(RuntimeError, match="trained only by a DistributedOptimizer"):
        served(ids).sum().backward()


def test_mistakes_are_named():
    table = gw.Embedding("t", 2)
    dense = nn.Linear(1, 1)
    for error, text, call in [
        (TypeError, "its name", lambda: gw.Embedding(1000, 16)),
        (ValueError, "max_norm of the table 't'", lambda: gw.Embedding("t", 2, max_norm=1)),
        (ValueError, "by_freq of", lambda: gw.EmbeddingBag("t", 2, scale_grad_by_freq=True)),
        (TypeError, "'t' needs a floating", lambda: gw.Embedding("t", 2, dtype=torch.int8)),
        (ValueError, "64 bits", lambda: gw.Embedding("t", 2, padding_idx=2**64)),
        (AttributeError, "'t' has no weight", lambda: table.weight),
        (AttributeError, "'t' has no weight", lambda: setattr(table, "weight", dense.weight)),
        (RuntimeError, "'t' cannot be traced", lambda: torch.export.export(table, (IDS,))),
        (
            ValueError,
            "padding row of 't' must be zeros",
            lambda: gw.Embedding("t", 1, 0, expire_after=9).load(IDS[0, :1], torch.ones(1, 1)),
        ),
        (TypeError, "integers", lambda: table(torch.ones(1))),
        (ValueError, "two rows", lambda: table.load(torch.tensor([1, 1]), torch.ones(2, 2))),
        (ValueError, "shape", lambda: table.load(torch.tensor([1]), torch.ones(1, 3))),
        (ValueError, "two tables", lambda: wrap(nn.Sequential(table, gw.Embedding("t", 2)))),
        (ValueError, "max_rows must be", lambda: wrap(gw.Embedding("t", 2, max_rows=3))),
        (
            ValueError,
            "no optimizer trains",
            lambda: gw.DistributedOptimizer(
                torch.optim.SGD(dense.parameters()), nn.Sequential(dense, table)
            ),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_row_totals_of_a_fast_and_a_slow_trainer_are_exact(torch_scripts, mode):
    source = f"""
    import torch, gradwire.torch as gw
    table = gw.Embedding("t", 1, uniform=0)
    inner = torch.optim.SGD(table.parameters(), 2)
    optimizer = gw.DistributedOptimizer(inner, table, mode={mode!r})
    for step in range(10_000):
        time.sleep(optimizer.rank * (step % 100 == 0) / 100)
        table(torch.tensor([step % 4, 9, 9])).sum().backward()
        optimizer.step()
    optimizer.join()
    print(table.export()[1].div(-2 if {mode!r} == "sync" else -4).flatten().tolist())
    """
    job = torch_scripts.cluster.launch(
        2, 2, "--", *torch_scripts.write(source), env=torch_scripts.env
    )
    assert job.expect(0).out.count("[2500.0, 2500.0, 2500.0, 2500.0, 20000.0]") == 2
