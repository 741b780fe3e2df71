"""Loading a table or its optimizer state in a running job, whose trainers differ in speed."""

import textwrap

import pytest

# Each step raises the dense weight, and the row of id 1, by 1. Id 0 is the padding.
SCRIPT = """
import pytest, torch, gradwire.torch as gw
dense, table = torch.nn.Linear(1, 1, bias=False), gw.Embedding("t", 1, 0, uniform=0)
torch.nn.init.zeros_(dense.weight)
model = torch.nn.ModuleDict({{"dense": dense, "table": table}})
optimizer = gw.DistributedOptimizer(torch.optim.{optimizer}, model, update="{update}")
IDS = torch.tensor([0, 1])

def step():
    optimizer.zero_grad()
    (-table(IDS).sum() - dense.weight.sum()).backward()
    optimizer.step()

def rows():
    return table(IDS).flatten().tolist()

def load(value):
    table.load(IDS, torch.full((2, 1), float(value)))

def delay(rank):
    time.sleep(0.3 * (optimizer.rank == rank))
"""


def launch(scripts, source, *flags, update="auto", optimizer="SGD(model.parameters(), 1)"):
    command = scripts.write(
        SCRIPT.format(optimizer=optimizer, update=update) + textwrap.dedent(source)
    )
    scripts.cluster.launch(2, 2, *flags, "--", *command, env=scripts.env).expect(0)


@pytest.mark.parametrize("update", ["pservers", "trainers"])
def test_in_sync_each_trainer_sees_what_one_process_would(torch_scripts, update):
    source = """
    for slow in (0, 1):
        load(7), step(), delay(slow)
        state, before = model.state_dict(), dense.weight.item()
        model.load_state_dict({k: x / 2 if x.is_floating_point() else x for k, x in state.items()})
        step()
        assert rows() == [3.5, 5] and dense.weight.item() == before / 2 + 1

        # A lookup that comes before a load has the old rows, and one after two has the last.
        delay(slow)
        assert rows() == [3.5, 5]
        load(9), delay(slow), load(2), delay(1 - slow)
        assert rows() == [2, 2]

    load(optimizer.rank + 10)
    assert rows() == [10, 10]
    """
    launch(torch_scripts, source, update=update)


@pytest.mark.parametrize("update", ["pservers", "trainers"])
def test_a_load_is_served_by_trainers_that_step_sit_out_or_have_finished(torch_scripts, update):
    source = """
    step()
    if optimizer.rank == 1:
        load(7)
    step()
    assert rows() == [7, 8]
    if optimizer.rank == 1:
        load(3), step()
    optimizer.join()
    assert rows() == [3, 4]
    if optimizer.rank == 1:
        load(5)
        assert rows() == [5, 5]
    """
    launch(torch_scripts, source, update=update)


def test_a_slow_trainers_rows_do_not_undo_the_loaded_optimizer_state(torch_scripts):
    source = """
    import copy
    step(), step()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    step(), delay(1)
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    step()
    assert rows()[1] == pytest.approx(1 + 2**-0.5 + 3**-0.5) == dense.weight.item()

    # Only the trainer that writes learns that a state does not fit, and the job goes on.
    saved[1]["tables"]["t"]["states"] = torch.zeros(5)
    try:
        optimizer.load_state_dict(saved[1])
        assert optimizer.rank == 1
    except ValueError as error:
        assert "does not fit" in str(error)
    step()
    assert rows()[1] == pytest.approx(1 + 2**-0.5 + 3**-0.5 + 4**-0.5)
    """
    launch(torch_scripts, source, optimizer="Adagrad(model.parameters(), 1)")


@pytest.mark.parametrize("mode", ["async", "ssp"])
def test_without_sync_only_trainer_0s_rows_count(torch_scripts, mode):
    source = """
    from gradwire import dist
    dist.init()
    def in_turn(action):
        for rank in (0, 1):
            if optimizer.rank == rank:
                action()
            dist.barrier()

    # A late load loses no step.
    in_turn(lambda: (load(7), step()))
    assert rows() == [7, 9]

    # An early one leaves no old padding row behind.
    dist.barrier()
    if optimizer.rank == 1:
        load(3)
        assert rows() == [7, 9]
    dist.barrier()
    if optimizer.rank == 0:
        load(3)
    dist.barrier()
    assert rows() == [3, 3]
    """
    launch(torch_scripts, source, f"--mode={mode}")
