"""Made-up rows in Criteo's format, and the built-in click models as docs/tables.md defines them."""

import json

import numpy as np
from safetensors import safe_open

NAMES = ["dense"] * 13 + [f"C{i}" for i in range(1, 27)]


def criteo_rows(count, seed, labelled=True):
    """Ids are skewed, shared by the columns, and some are above 2^63. A fifth of all is empty."""
    random = np.random.default_rng(seed)
    ranks = random.zipf(1.3, (count, 26))
    numbers = random.geometric(0.1, (count, 13)) - 3
    labels = (ranks[:, 0] % 2 + (numbers[:, 0] > 4) + random.random(count) > 1.5).astype(int)
    lines = []
    for label, values, ids in zip(labels, numbers, ranks, strict=True):
        fields = [*map(str, values), *(f"{int(i) * 0x9E3779B97F4A7C15 % 2**64:x}" for i in ids)]
        fields = ["" if random.random() < 0.2 else field for field in fields]
        lines.append("\t".join([str(label)] * labelled + fields) + "\n")
    return lines


class Saved:
    def __init__(self, path):
        with safe_open(path, "np") as file:
            self.tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self.features = json.loads(file.metadata()["gradwire.features"])
        self.tables = {
            name[:-4]: dict(zip(ids.tolist(), self.tensors[name[:-3] + "rows"], strict=True))
            for name, ids in self.tensors.items()
            if name.endswith(".ids")
        }

    def rows(self, table, entries):
        """The weighted rows of (id, weight) pairs."""
        unseen = np.zeros(self.tensors[f"{table}.rows"].shape[1])
        rows = [weight * self.tables[table].get(key, unseen) for key, weight in entries]
        return np.array(rows, np.float64).reshape(-1, len(unseen))

    def parse(self, line):
        """Returns the numbers, and each list by name."""
        if self.features["format"] == "libsvm":
            pairs = [word.split(":") for word in line.split() if ":" in word]
            return np.zeros(0), {"features": [(int(key), float(value)) for key, value in pairs]}
        fields = list(zip(NAMES, line.rstrip("\n").split("\t"), strict=True))
        x, lists = [], {}
        for spec in self.features["inputs"]:
            texts = [text for name, text in fields if name == spec["name"]]
            if spec["type"] == "list":
                lists[spec["name"]] = [(int(text, spec["radix"]), 1) for text in texts if text]
            else:
                assert spec["transform"] == "signed_log"
                x += [float(text or spec["empty"]) for text in texts]
        return np.sign(x) * np.log1p(np.abs(x)), lists

    def deepfm(self, line):
        x, lists = self.parse(line)
        logit = self.tensors["wide.bias"][0] + (self.tensors["wide.weight"][0] @ x if len(x) else 0)
        logit += sum(self.rows(f"linear.{name}", ids).sum() for name, ids in lists.items())
        rows = [self.rows(f"embedding.{name}", ids) for name, ids in lists.items()]
        fields = [each.sum(0) for each in rows]
        vectors = rows[0] if self.features["format"] == "libsvm" else np.array(fields)
        logit += np.triu(vectors @ vectors.T, 1).sum()
        x = np.concatenate([*fields, x])
        for layer in ("fc1", "fc2", "fc3"):
            x = x if layer == "fc1" else np.maximum(x, 0)
            x = self.tensors[f"{layer}.weight"] @ x + self.tensors[f"{layer}.bias"]
        return logit + x[0]
