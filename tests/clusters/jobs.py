"""The jobs that the tests run on each kind of cluster."""

import json

from tests.processes.chaos import last_step
from tests.processes.harness import MLP, read_events, wait_until

MODEL = """
inputs { name: "x" shape: [8] }
parameters { name: "w" shape: [20000, 8] uniform: 0.1 }
parameters { name: "scale" shape: [8] constant: 1 }
parameters { name: "shift" shape: [8] constant: 0 }
parameters { name: "mean" shape: [8] constant: 0 role: STATISTIC }
parameters { name: "variance" shape: [8] constant: 1 role: STATISTIC }
nodes { batch_norm {} inputs: ["x", "scale", "shift", "mean", "variance"] output: "n" }
nodes { linear {} inputs: ["n", "w"] output: "y" }
output: "y"
"""


class Job:
    """Its trainers also connect to each other, for batch normalization."""

    def __init__(self, cluster, save="out.safetensors"):
        (cluster.folder / "model.textproto").write_text(MODEL)
        flags = [f"--model={cluster.folder}/model.textproto", "--data=synthetic", "--steps=10"]
        self._expected, self._saved = cluster.reference(*flags), cluster.folder / save
        self.flags = [*flags, f"--save={self._saved}"]

    def check(self):
        """That two trainers have saved what they do on one machine."""
        assert self._saved.read_bytes() == self._expected
        self._saved.unlink()


class SlicedJob:
    """It has no end, and is compared with one process once it has been stopped."""

    def __init__(self, cluster):
        self._cluster, self._metrics = cluster, cluster.folder / "out/m.jsonl"
        self._metrics.parent.mkdir()
        self._training = [*MLP, "--slices=4", "--momentum=0.9"]
        outputs = [f"--checkpoint_dir={cluster.folder}/out/saved", f"--metrics={self._metrics}"]
        self.flags = [*self._training, "--steps=100000000", *outputs]

    def await_size(self, pservers, trainers):
        def reached():
            text = self._metrics.read_text() if self._metrics.exists() else ""
            events = [json.loads(line) for line in text.split("\n")[:-1]]
            sizes = [(e["pservers"], e["trainers"]) for e in events if e["event"] == "resize"]
            return sizes[-1:] == [(pservers, trainers)]

        wait_until(reached, f"{pservers} pservers and {trainers} trainers")

    def await_step(self):
        goal = last_step(self._metrics) + 5
        wait_until(lambda: last_step(self._metrics) >= goal, "a step")

    def check(self):
        state = read_events(self._metrics, "state")[-1]
        alone = [*self._training, f"--steps={state['step']}", "--metrics=alone.jsonl"]
        self._cluster.start("gradwire-trainer", *alone).expect(0)
        assert read_events(self._cluster.folder / "alone.jsonl", "state") == [state]
