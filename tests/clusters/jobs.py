"""A job whose trainers also connect to each other, for batch normalization."""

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
    def __init__(self, cluster, save="out.safetensors"):
        (cluster.folder / "model.textproto").write_text(MODEL)
        flags = [f"--model={cluster.folder}/model.textproto", "--data=synthetic", "--steps=10"]
        self._expected, self._saved = cluster.reference(*flags), cluster.folder / save
        self.flags = [*flags, f"--save={self._saved}"]

    def check(self):
        """That two trainers have saved what they do on one machine."""
        assert self._saved.read_bytes() == self._expected
        self._saved.unlink()
