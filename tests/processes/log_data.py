"""A made-up click log, and the built-in click models on it as docs/click-logs.md defines them."""

import io
import json

import numpy as np
import pandas as pd
import xxhash

from tests.processes.click_data import Saved

SITES = ["0a1b2c3d", "9f8e7d6c", "00ff00aa", "12345678"]
TITLES = ["Red Sky: The End", 'Say "Hi", Bob', "Café; Noir", "Two\nlines", "NA"]


def click_log(count, seed):
    """The site, the price and one of the tags decide the click. A tenth of most cells is empty."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "user": random.integers(10**6, 10**6 + 40, count),
            "site": random.choice(SITES, count),
            "title": random.choice(TITLES, count),
            "tags": [
                "|".join(random.choice(list("abcde"), n)) for n in random.integers(4, size=count)
            ],
            "price": np.round(random.lognormal(9, 2, count), 2),
            "views": random.geometric(0.001, count),
            "mobile": random.random(count) < 0.5,
        }
    )
    logits = (
        2 * (frame.site == SITES[0]) + 2 * frame.tags.str.contains("a") + np.log(frame.price) - 10
    )
    frame.insert(2, "click", (random.random(count) < 1 / (1 + np.exp(-logits))).astype(int))
    # So pandas writes the users as 1000017.0.
    for name in ("user", "title", "views"):
        frame[name] = frame[name].where(random.random(count) > 0.1)
    return frame


def text_of(value):
    if pd.isna(value):
        return ""
    if isinstance(value, (bool, np.bool_)):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


class SavedForLog(Saved):
    """Computes from the file's metadata alone."""

    def parse(self, row):
        x, lists = [], {}
        for spec in self.features["inputs"]:
            text = text_of(row.get(spec["name"]))
            if spec["type"] == "list":
                entries = text.split(spec["separators"]) if "separators" in spec else [text]
                lists[spec["name"]] = [
                    (xxhash.xxh3_64_intdigest(e.encode()), 1) for e in entries if e
                ]
            elif text:
                log = np.sign(float(text)) * np.log1p(abs(float(text)))
                x.append(np.clip((log - spec["mean"]) / spec["deviation"], -8, 8))
            else:
                x.append(spec["empty"])
        return np.array(x, np.float64), lists

    def kinds(self):
        return {
            spec["name"]: "lists"
            if "separators" in spec
            else "ids"
            if "hash" in spec
            else "numbers"
            for spec in self.features["inputs"]
        }


def train(cluster, *flags, save="m.safetensors", status=0):
    """One process trains `deepfm`, unless the flags name another model."""
    return cluster.start("gradwire-trainer", "--model=deepfm", *flags, f"--save={save}").expect(
        status
    )


def predict(cluster, data, *flags, model="m.safetensors"):
    process = cluster.start("gradwire", "predict", f"--model={model}", f"--data={data}", *flags)
    return pd.read_csv(io.StringIO(process.expect(0).out), keep_default_na=False)


def evaluate(cluster, data, *flags, model="m.safetensors"):
    process = cluster.start("gradwire", "eval", f"--model={model}", f"--data={data}", *flags)
    return json.loads(process.expect(0).out)
