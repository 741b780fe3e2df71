"""A server that follows a job answers from one whole step, with the scores of that step."""

import concurrent.futures
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.processes.harness import Cluster, wait_until
from tests.processes.log_data import click_log, predict
from tests.processes.server import INFER, Server, request_of

STEPS = 60
JOB = ["--model=deepfm", "--data=log.csv", "--batch_size=64", "--embedding_size=32"]
LIMITS = ["--expire_after=37", "--admit_after=2", "--table_type=bf16"]


def write_log(path, rows, seed, **further):
    """Most users are rare, so a step changes few of the rows."""
    random = np.random.default_rng(seed)
    log = click_log(rows, seed).assign(user=random.integers(rows // 3, size=rows), **further)
    log.to_csv(path, index=False)
    return log


class History:
    """A finished job with all of its checkpoints, which a test shows to a server one by one."""

    def __init__(self, cluster, *flags):
        self.cluster, self.folder = cluster, cluster.folder
        write_log(self.folder / "log.csv", 64 * 600, 0).head(1000).to_csv(
            self.folder / "new.csv", index=False
        )
        self.request = request_of(self.folder / "new.csv")
        self.job = [*JOB, *flags]
        cluster.launch(2, 2, *self.job, "--steps=300", "--checkpoint_dir=first").expect(0)
        every = ["--checkpoint_dir=all", "--checkpoint_every=2", "--keep_checkpoints=100"]
        cluster.launch(2, 2, *self.job, "--continue_from=first", f"--steps={STEPS}", *every).expect(
            0
        )
        self.checkpoints = {int(path.name[5:14]): path for path in self.folder.glob("all/step-*")}
        self.increments = [s for s, path in self.checkpoints.items() if any(path.glob("changes-*"))]
        assert len(self.increments) > 10
        self._scores = {}

    def scores(self, step):
        """What `predict` gives for a job that ends at this step and has no checkpoints."""
        if step not in self._scores:
            flags = ["--continue_from=first", f"--steps={step}", "--save=m.safetensors"]
            self.cluster.launch(2, 2, *self.job, *flags).expect(0)
            self._scores[step] = predict(self.cluster, "new.csv")[["output_0"]].to_numpy("f4")
        return self._scores[step]

    def publish(self, step, folder, damage=None):
        draft = folder.parent / "draft"
        shutil.copytree(self.checkpoints[step], draft)
        if damage:
            path = next(path for path in sorted(draft.glob(damage)) if path.stat().st_size > 999)
            data = bytearray(path.read_bytes())
            data[-9] ^= 1
            path.write_bytes(data)
        folder.mkdir(exist_ok=True)
        return draft.rename(folder / self.checkpoints[step].name)

    def check(self, server, step):
        version, outputs = server.infer(self.request)
        assert version == step
        np.testing.assert_array_equal(outputs["output"], self.scores(step))


@pytest.fixture(scope="module", params=[[], LIMITS], ids=["plain", "limits"])
def history(request, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("history"))
    yield History(cluster, *request.param)
    cluster.close()


def test_every_answer_is_of_one_whole_step(history, cluster, tmp_path):
    server = Server(cluster, "--checkpoint_dir=live")
    assert server.call("/v2/health/live")[0] == 200
    for path, body in [
        ("/v2/health/ready", None),
        ("/v2/models/model", None),
        (INFER, history.request),
    ]:
        assert server.call(path, body)[0] == 503
    # Some are left out, as when a server is slower than its job.
    steps = [step for step in sorted(history.checkpoints) if step % 10 not in (4, 6)]
    history.publish(steps[0], tmp_path / "live")
    server.await_step(steps[0])
    done, answers = threading.Event(), {}

    def ask():
        last = 0
        while not done.is_set():
            step, outputs = server.infer(history.request)
            assert step >= last
            answers.setdefault(last := step, set()).add(outputs["output"].tobytes())

    with concurrent.futures.ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(3)]
        try:
            for step in steps[1:]:
                history.publish(step, tmp_path / "live")
                wait_until(lambda: step in answers or any(c.done() for c in clients), step)  # noqa: B023
        finally:
            done.set()
        for client in clients:
            client.result()
    for step in steps:
        assert answers[step] == {history.scores(step).tobytes()}, step
    assert server.metric("failed_updates_total") == 0 and not server.process.err


def test_a_damaged_checkpoint_is_passed_over(history, cluster, tmp_path):
    live = tmp_path / "live"
    first = min(step - 4 for step in history.increments if step - 2 in history.increments)
    history.publish(first, live)
    server = Server(cluster, "--checkpoint_dir=live")
    for count, (step, file) in enumerate([(first + 2, "changes-*"), (first + 4, "manifest")], 1):
        history.publish(step, live, damage=file)
        wait_until(lambda: server.metric("failed_updates_total") >= count, "the damage")  # noqa: B023
        assert f"step {step} is damaged" in server.process.err
        # The folder with the damaged manifest has a whole copy of the checkpoint before.
        server.await_step(step - 2)
        history.check(server, step - 2)
    history.check(Server(cluster, "--checkpoint_dir=live"), first + 2)
    history.publish(first + 6, live)
    server.await_step(first + 6)
    history.check(server, first + 6)

    shutil.rmtree(live)
    history.check(server, first + 6)
    history.publish(first + 8, live)
    server.await_step(first + 8)


def test_a_checkpoint_that_is_being_copied_in_is_loaded_once_it_is_whole(
    history, cluster, tmp_path
):
    history.publish(2, tmp_path / "live")
    server = Server(cluster, "--checkpoint_dir=live")
    source = history.checkpoints[STEPS]
    (target := tmp_path / "live" / source.name).mkdir()
    shutil.copy(source / "manifest", target)
    wait_until(lambda: server.metric("failed_updates_total"), "the missing files")
    for path in source.iterdir():
        shutil.copy(path, tmp_path / "draft").rename(target / path.name)
    server.await_step(STEPS)
    history.check(server, STEPS)


def test_export_merges_the_increments(history, cluster, tmp_path):
    for step in (8, 30, STEPS):
        history.publish(step, tmp_path / "live")
        cluster.start("gradwire", "export", "--checkpoint_dir=live", "--save=m.safetensors").expect(
            0
        )
        flags = [f"--continue_from={history.folder}/first", f"--data={history.folder}/log.csv"]
        cluster.launch(
            2, 2, *history.job, *flags, f"--steps={step}", "--save=n.safetensors"
        ).expect(0)
        assert (tmp_path / "m.safetensors").read_bytes() == (
            tmp_path / "n.safetensors"
        ).read_bytes()


def test_it_goes_on_to_the_next_days_job_with_its_new_column(cluster, tmp_path):
    write_log(tmp_path / "monday.csv", 3000, 0)
    write_log(tmp_path / "tuesday.csv", 1000, 1, country="fr")
    (tmp_path / "live").symlink_to("monday")
    server = Server(cluster, "--checkpoint_dir=live")
    for day, steps, flags in [("monday", 24, []), ("tuesday", 8, ["--continue_from=monday"])]:
        (tmp_path / "next").symlink_to(day)
        (tmp_path / "next").rename(tmp_path / "live")
        job = [f"--data={day}.csv", f"--checkpoint_dir={day}", "--save=m.safetensors", *flags]
        cluster.launch(1, 1, "--model=deepfm", *job).expect(0)
        server.await_step(steps)
        scores = server.infer(request_of(tmp_path / "tuesday.csv"))[1]["output"]
        expected = predict(cluster, "tuesday.csv")[["output_0"]].to_numpy("f4")
        np.testing.assert_array_equal(scores, expected)
    assert json.loads(server.call("/v2/models/model")[1])["inputs"][-1]["name"] == "country"


def test_it_keeps_up_with_a_running_job_in_steady_memory(cluster, tmp_path):
    users = np.random.default_rng(0).integers(30_000, size=200_000)
    pd.DataFrame({"user_id": users, "click": users % 2}).to_csv(tmp_path / "log.csv", index=False)
    request = {"inputs": [{"name": "user_id", "datatype": "INT64", "shape": [1], "data": [7]}]}
    server = Server(cluster, "--checkpoint_dir=live")
    flags = ["--epochs=1000000", "--checkpoint_dir=live", "--checkpoint_every=20"]
    job = cluster.launch(1, 1, *JOB, "--batch_size=128", *flags)

    def memory_after(updates):
        """The least over some updates, since for a moment a new base lies beside the old rows."""
        wait_until(lambda: server.metric("updates_total") >= updates, f"{updates} updates")
        sizes, end = [], server.metric("updates_total") + 30
        while server.metric("updates_total") < end:
            server.infer(request)
            pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()
            sizes.append((int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE"))
        return min(sizes)

    wait_until(lambda: server.metric("table_rows") > 59_000, "nearly all users")
    early = memory_after(server.metric("updates_total") + 30)
    late = memory_after(server.metric("updates_total") + 200)
    # Each update has some 0.7 MB.
    assert late < early + 15e6
    job.popen.terminate()
    job.expect(143)
    last = max(int(path.parent.name[5:14]) for path in tmp_path.glob("live/step-*/manifest"))
    server.await_step(last)
    assert server.metric("failed_updates_total") == 0 and not server.process.err
