"""`gw.follow` keeps a script's serving copy at one whole step of the job."""

import textwrap

MODEL = """
import copy, logging, pickle, shutil, threading
from pathlib import Path
import pytest, torch
import gradwire.torch as gw

class Model(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.users = gw.Embedding("users", width, expire_after=30)
        self.norm = torch.nn.BatchNorm1d(width)
        self.conv = torch.nn.Conv2d(2, 2, (2, 1)).to(memory_format=torch.channels_last)
        self.first, self.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, ids):
        x = self.conv(self.norm(self.users(ids)).view(-1, 2, 2, 1)).flatten(1)
        # An update that came now would mix two steps.
        time.sleep(0 if self.training else 0.002)
        return self.second(self.first(x)).sum(1) + self.users(ids).sum(1)

IDS = torch.arange(3000)

def publish(step):
    [path] = Path("all").glob(f"step-{step:09}-*")
    Path("live").mkdir(exist_ok=True)
    return shutil.copytree(path, "draft") and Path("draft").rename(Path("live") / path.name)
"""
TRAINING = """
model = Model()
optimizer = gw.DistributedOptimizer(
    torch.optim.Adam(model.parameters(), lr=0.1), model,
    checkpoint_dir="all", checkpoint_every=2, keep_checkpoints=100,
)
states = {}
for step in range(1, 61):
    optimizer.zero_grad()
    (model(torch.randint(3000, (50,))) - 1).square().mean().backward()
    optimizer.step()
    states[step] = copy.deepcopy(model.state_dict())
torch.save(states, "states.pt")
"""
EXPECTED = """
states, expected = torch.load("states.pt"), {}
for step, state in states.items():
    plain = Model().eval()
    plain.load_state_dict(state)
    expected[step] = plain(IDS).detach()
"""


def serve(scripts, source):
    scripts.run(MODEL + TRAINING).expect(0)
    return scripts.run(MODEL + EXPECTED + textwrap.dedent(source)).expect(0)


def test_each_call_sees_one_whole_step(torch_scripts, tmp_path):
    serve(
        torch_scripts,
        """
        model = Model()
        follower = gw.follow(model, checkpoint_dir="live")
        assert follower.step is None and not follower.wait(timeout=0.01)
        with pytest.raises(RuntimeError, match="no checkpoint yet"):
            model(IDS)
        publish(2)
        assert follower.wait()
        answers, done = [], threading.Event()

        def ask():
            while not done.is_set():
                answers.append(model(IDS).detach())

        threads = [threading.Thread(target=ask) for _ in range(3)]
        [thread.start() for thread in threads]
        try:
            for step in range(4, 61, 2):
                publish(step)
                follower.wait(step)
                with follower.pinned() as pinned:
                    assert pinned == step
                    torch.testing.assert_close(model.state_dict(), states[step], rtol=0, atol=0)
        finally:
            done.set()
            [thread.join() for thread in threads]
        seen = [[s for s in expected if torch.equal(expected[s], x)] for x in answers]
        assert all(seen) and len({steps[0] for steps in seen}) > 1
        follower.close()
        assert torch.equal(model(IDS), expected[60]) and "forward" not in vars(model)
        """,
    )
    assert len(list(tmp_path.glob("all/*/changes-*"))) > 10


def test_a_pin_holds_for_other_threads_and_across_coroutines(torch_scripts):
    serve(
        torch_scripts,
        """
        import asyncio, concurrent.futures, time

        publish(10)
        model = Model()
        follower = gw.follow(model, "live")

        def await_the_update():
            while not follower._lock._has_writer:
                assert follower.step is not None
                time.sleep(0.001)

        with follower.pinned(), concurrent.futures.ThreadPoolExecutor(2) as pool:
            publish(20)
            await_the_update()
            assert all(torch.equal(x, expected[10]) for x in pool.map(model, [IDS] * 4))
        follower.wait(20)

        async def handle(outlasts_the_other):
            with follower.pinned():
                await asyncio.sleep(0)
                if outlasts_the_other:
                    publish(30)
                    await_the_update()
                    await asyncio.sleep(0.2)
                assert torch.equal(model(IDS), expected[20])

        async def handle_both():
            await asyncio.gather(handle(False), handle(True))

        asyncio.run(handle_both())
        assert follower.wait(30)
        """,
    )


def test_copies_stay_behind_and_forked_children_follow(torch_scripts):
    serve(
        torch_scripts,
        """
        torch.set_num_threads(1)
        publish(10)
        model = Model()
        with gw.follow(model, "live") as follower:
            assert follower.step == 10
            copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
            with pytest.raises(ValueError, match="already follows"):
                gw.follow(model, "live")
            if (child := os.fork()) == 0:
                os._exit(not (follower.wait(20) and torch.equal(model(IDS), expected[20])))
            publish(20)
            follower.wait(20)
            assert os.waitpid(child, 0)[1] == 0
        assert all(torch.equal(each(IDS), expected[10]) for each in copies)
        """,
    )


def test_damage_and_other_models(torch_scripts):
    process = serve(
        torch_scripts,
        """
        publish(40)
        with pytest.raises(ValueError, match="no tensor norm.weight of the shape .8."):
            gw.follow(Model(8), "live")
        with pytest.raises(ValueError, match="no table 'items'"):
            gw.follow(gw.Embedding("items", 4), "live")
        model = Model()
        follower = gw.follow(model, "live")
        [own] = Path("all").glob("step-000000042-*/[cs]ha*-0")
        whole = own.read_bytes()
        own.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        warned = threading.Event()
        logging.getLogger("gradwire").addFilter(lambda _: warned.set() or True)
        publish(42)
        own.write_bytes(whole)
        assert warned.wait(120) and torch.equal(model(IDS), expected[40])
        publish(44)
        assert follower.wait(44) and torch.equal(model(IDS), expected[44])
        """,
    )
    assert "step 42 is damaged" in process.err
    refused = torch_scripts.cluster.start("gradwire", "serve", "--checkpoint_dir=live")
    refused.expect(1, "gw.follow")
