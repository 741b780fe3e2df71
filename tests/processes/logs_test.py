"""The click models read logs as they are, and give scores that can be used."""

import csv
import gzip
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.processes.harness import ENVIRONMENT, read_losses
from tests.processes.log_data import SavedForLog, click_log, evaluate, predict, train

LOG = click_log(600, seed=0)
KINDS = {
    **dict.fromkeys(["user", "site", "title", "mobile"], "ids"),
    **{"tags": "lists", "price": "numbers", "views": "numbers"},
}


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "PATH", f"{ENVIRONMENT['PATH']}:{Path(sys.executable).parent}")
    LOG.to_csv(tmp_path / "log.csv", index=False)


def saved_bytes(cluster, data, *flags):
    train(cluster, f"--data={data}", *flags)
    return (cluster.folder / "m.safetensors").read_bytes()


def test_the_defaults_learn_a_log_and_numpy_gets_the_same_scores(cluster, tmp_path):
    click_log(20_000, seed=1).to_csv(tmp_path / "large.csv", index=False)
    job = cluster.launch(2, 2, "--model=deepfm", "--data=large.csv", "--save=m.safetensors")
    assert "numbers (--number_columns): price, views" in job.expect(0).out
    saved = SavedForLog(tmp_path / "m.safetensors")
    assert saved.kinds() == KINDS
    scores = predict(cluster, "log.csv", "--probabilities")
    expected = np.array([saved.deepfm(row) for _, row in LOG.iterrows()])
    np.testing.assert_allclose(scores.output_0, expected, atol=1e-5)
    np.testing.assert_allclose(scores.probability, 1 / (1 + np.exp(-expected)), atol=1e-6)
    assert evaluate(cluster, "log.csv")["auc"] > 0.85


def with_lists(frame):
    return frame.assign(tags=[tags.split("|") if tags else None for tags in frame.tags])


def parts(folder, write, suffix):
    folder.mkdir()
    for number, first in enumerate(range(0, len(LOG), 50)):
        write(LOG[first : first + 50], folder / f"part-{number}{suffix}")
    (folder / "_SUCCESS").touch()


VARIANTS = {
    "tabs": lambda p: LOG.to_csv(p, sep="\t", index=False),
    "bars": lambda p: LOG.to_csv(p, sep="|", index=False),
    "decimal commas": lambda p: LOG.to_csv(p, sep=";", decimal=",", index=False),
    "windows": lambda p: p.write_text(LOG.to_csv(index=False), "utf-8-sig", newline="\r\n"),
    "all quoted": lambda p: LOG.to_csv(p, index=False, quoting=csv.QUOTE_ALL),
    "nulls": lambda p: LOG.to_csv(p, index=False, na_rep="\\N"),
    "whole ids": lambda p: LOG.astype({"user": "Int64"}).to_csv(p, index=False),
    "words": lambda p: LOG.assign(click=LOG.click.map({0: "no", 1: "YES"})).to_csv(p, index=False),
    "signs": lambda p: LOG.assign(click=2 * LOG.click - 1).to_csv(p, index=False),
    "title": lambda p: p.write_text("Clicks, May: all\n,,,,,,,\n" + LOG.to_csv(index=False)),
    "joined": lambda p: p.write_text(LOG[:9].to_csv(index=False) + LOG[9:].to_csv(index=False)),
    "decomposed": lambda p: p.write_text(unicodedata.normalize("NFD", LOG.to_csv(index=False))),
    "hard spaces": lambda p: p.write_text(LOG.to_csv(index=False).replace(" ", "\xa0")),
    "brackets": lambda p: with_lists(LOG).to_csv(p, index=False),
    "hive": lambda p: LOG.to_csv(p, sep="\x01", index=False),
    "gzip": lambda p: p.write_bytes(gzip.compress(LOG.to_csv(index=False).encode())),
    "parquet": lambda p: with_lists(LOG).to_parquet(p, row_group_size=100),
    "parquet parts": lambda p: parts(p, lambda f, to: f.to_parquet(to, index=False), ".parquet"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_however_a_log_is_saved_it_gives_the_same_bytes(cluster, tmp_path, variant):
    VARIANTS[variant](tmp_path / "it's [a] variant")
    assert saved_bytes(cluster, "it's [a] variant") == saved_bytes(cluster, "log.csv")


def test_columns_go_by_name(cluster, tmp_path):
    train(cluster, "--data=log.csv")
    expected = predict(cluster, "log.csv")
    LOG[LOG.columns[::-1]].rename(columns=str.upper).assign(more=1).to_csv(tmp_path / "other.csv")
    LOG.drop(columns="click").to_csv(tmp_path / "bare.csv", index=False, header=False)
    for data in ("other.csv", "bare.csv"):
        pd.testing.assert_frame_equal(predict(cluster, data), expected)
    LOG[LOG.columns[::-1]].to_csv(tmp_path / "reversed.csv")
    train(cluster, "--data=reversed.csv")
    pd.testing.assert_frame_equal(predict(cluster, "log.csv"), expected)


def test_parquet_streams_and_resumes_as_text_does(cluster, tmp_path):
    LOG.to_parquet(tmp_path / "log.parquet")
    job = ["--shuffle_window=100", "--batch_size=32"]
    whole = saved_bytes(cluster, "log.csv", *job, "--epochs=2")
    train(cluster, "--data=log.parquet", *job, "--steps=11", "--checkpoint_dir=saved")
    assert (
        saved_bytes(cluster, "log.parquet", *job, "--epochs=2", "--checkpoint_dir=saved") == whole
    )


def test_parquet_that_cannot_be_read_says_why(cluster, tmp_path):
    LOG.to_parquet(tmp_path / "log.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "log.parquet").read_bytes()[:-9])
    assert (
        "cut.parquet: DuckDB cannot read it" in train(cluster, "--data=cut.parquet", status=1).err
    )
    trainer = shutil.which("gradwire-trainer", path=ENVIRONMENT["PATH"])
    job = cluster.start(trainer, "--model=deepfm", "--data=log.parquet", env={"PATH": "/nowhere"})
    job.expect(1, "needs the program duckdb")


def test_standard_input(cluster, tmp_path):
    expected = saved_bytes(cluster, "log.csv")
    script = """cat log.csv | gradwire-trainer --model=deepfm --data=- --save=m.safetensors &&
        gzip <log.csv | gradwire predict --model=m.safetensors --data=- --output=scores.csv"""
    cluster.start("sh", "-c", script).expect(0)
    assert (tmp_path / "m.safetensors").read_bytes() == expected
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scores.csv"), predict(cluster, "log.csv"))
    assert not list(tmp_path.glob("gradwire-stdin*"))
    cluster.launch(1, 2, "--model=deepfm", "--data=-").expect(2, "for one process")


def test_the_guess_goes_by_values_and_names_and_flags_correct_it(cluster, tmp_path):
    rows = np.arange(50)
    frame = pd.DataFrame(
        {
            "label": rows % 2,
            "position": rows % 3,
            "zip": [f"{row:05}" for row in rows],
            "adPrice": rows * 100,
            "price_id": rows,
            "change": rows - 9,
            "hashed": rows * -(10**15),
            "age": np.where(rows % 2, "18", "56+"),
            "ratio": np.where(rows % 9, rows / 7, "NA"),
            "address": [f"10.0.0.{row}" for row in rows],
            "ctr_by_type": rows / 99,
            "unused_yet": 0.0,
            "nothing": "",
        }
    )
    frame.to_csv(tmp_path / "kinds.csv", index=False)
    assert "left out: nothing" in train(cluster, "--data=kinds.csv").out
    kinds = SavedForLog(tmp_path / "m.safetensors").kinds()
    assert {name for name in kinds if kinds[name] != "ids"} == {
        "adPrice",
        "change",
        "ratio",
        "ctr_by_type",
        "unused_yet",
    }
    flags = [
        "--id_columns=ratio",
        "--number_columns=1",
        "--list_columns=zip",
        "--ignore_columns=age",
    ]
    train(cluster, "--data=kinds.csv", *flags)
    kinds = SavedForLog(tmp_path / "m.safetensors").kinds()
    assert [kinds.get(name) for name in ("ratio", "position", "zip", "age")] == [
        *("ids", "numbers", "lists", None)
    ]


@pytest.mark.parametrize(
    ("text", "flags", "error"),
    [
        ("a,b\n1,x\n", [], "say which has the label with --label_column"),
        ("click,label,b\n1,0,x\n", [], "each of click, label may be the label"),
        ("1,x,y\n0,z,y\n", [], "it is CSV with no header"),
        ("click,b\n1,x\n5,y\n", [], "bad.csv:3: label 5 is out of range"),
        ("click,b\n1,x\n,y\n", [], "bad.csv:3: it has no label"),
        ("click,b\n1,x\n0,y,z\n1,x\n", [], "bad.csv:3: it has 3 fields, but the header has 2"),
        ("click,b,b\n1,x,y\n", [], "several columns are named 'b'"),
        ('click,b\n1,"x\n0,y\n', [], "bad.csv:2: it has a quoted field that is not"),
        ("click,b\n1,caf\xe9\n", [], "bad.csv:2: it is not UTF-8"),
        ("click,b\n1,0.5\n0,1.5\n1,free\n", [], "bad.csv:4: column 'b': 'free' is not a number"),
        ("click,b\n1,$5\n0,$1.50\n", [], "bad.csv:2: column 'b': '$5' is not a number"),
        ("click;b\n1;1,234\n0;2,500\n", [], "see --decimal"),
        ("click,b\n1,0.5\n0,inf\n1,2.5\n", [], "inf is not a finite float32"),
        ("click,b,w\n1,x,-1\n", ["--weight_column=w"], "the weight '-1' is not"),
        ("click,b\n1,x\n", ["--id_columns=c"], "--id_columns: 'c' is none of its columns"),
        ("click,b\n1,2\n", ["--id_columns=b", "--number_columns=b"], "both name 'b'"),
        ('click,b\n1,"3,17"\n0,5\n', [], "--list_columns"),
        ('click\tb\n1\t"best tv\n0\tx\n1\tbig 7"\n', [], "bad.csv:2: a cell begins with a quote"),
        ("click,b\n1,2\n", ["--weight_column=click"], "two meanings"),
        ("click,b\n", [], "it has no rows"),
        ("1 3:1\n", ["--weight_column=w"], "--weight_column means nothing for libsvm"),
        ("click," + ",".join(f"c{i}" for i in range(2001)) + "\n" + "1," * 2001 + "1", [], "2000"),
    ],
    ids=range(22),
)
def test_a_bad_log_gets_an_error_that_names_the_cause(cluster, tmp_path, text, flags, error):
    (tmp_path / "bad.csv").write_bytes(text.encode("latin-1"))
    assert error in train(cluster, "--data=bad.csv", *flags, status=1).err


@pytest.mark.parametrize("separator", "^, ")
def test_a_list_may_have_another_separator(cluster, tmp_path, separator):
    train(cluster, "--data=log.csv")
    expected = predict(cluster, "log.csv")
    LOG.assign(tags=LOG.tags.str.replace("|", separator)).to_csv(tmp_path / "other.csv")
    train(cluster, "--data=other.csv", *["--list_columns=tags"] * (separator != "^"))
    for data in ("other.csv", "log.csv"):
        pd.testing.assert_frame_equal(predict(cluster, data), expected)


def test_the_files_of_one_training_may_differ_in_their_columns(cluster, tmp_path):
    LOG[:300].drop(columns="title").to_csv(tmp_path / "day_1.csv")
    LOG[300:].to_csv(tmp_path / "day_2.csv")
    LOG.assign(title=LOG.title.where(LOG.index >= 300)).to_csv(tmp_path / "joined.csv")
    assert "empty in the files that lack them: title" in train(cluster, "--data=day_*").out
    actual = predict(cluster, "log.csv")
    train(cluster, "--data=joined.csv")
    pd.testing.assert_frame_equal(actual, predict(cluster, "log.csv"))


def test_forty_columns_are_criteos_only_if_they_look_so(cluster, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(50, 39))).add_prefix("f")
    frame.assign(clicked=frame.f7).to_csv(tmp_path / "wide.csv", index=False)
    assert "(--label_column): clicked" in train(cluster, "--data=wide.csv").out
    frame.columns = [f"I{i}" for i in range(1, 14)] + [f"C{i}" for i in range(1, 27)]
    frame.assign(label=1, device=2).to_csv(tmp_path / "criteo.csv", index=False)
    job = train(cluster, "--data=criteo.csv", "--checkpoint_dir=saved")
    assert "26 categories, without device" in job.out
    job = train(cluster, "--data=criteo.csv", "--continue_from=saved", "--format=csv", status=1)
    assert "would give other ids" in job.err


def test_weights_multiply_the_losses(cluster, tmp_path):
    frame = LOG[["click", "price", "site"]].assign(w=np.arange(len(LOG)) % 4)
    frame.to_csv(tmp_path / "weighed.csv", index=False)
    job = ["--model=logistic", "--data=weighed.csv", "--weight_column=w", "--batch_size=50"]
    flags = ["--optimizer=sgd", "--lr=0.3", "--noshuffle", "--metrics=m.jsonl"]
    cluster.launch(2, 3, *job, *flags, "--save=m.safetensors").expect(0)

    price = np.log1p(frame.price)
    standard = (price - price.mean()) / price.std(ddof=0)
    x = np.column_stack([pd.get_dummies(frame.site), standard, np.ones(len(frame))])
    y, w, weights, losses = frame.click.to_numpy(), frame.w.to_numpy(), np.zeros(6), []
    for rows in np.arange(len(frame)).reshape(-1, 50):
        logits = x[rows] @ weights
        losses.append(np.mean(w[rows] * (np.logaddexp(0, logits) - logits * y[rows])))
        weights -= 0.3 * (w[rows] * (1 / (1 + np.exp(-logits)) - y[rows])) @ x[rows] / 50
    np.testing.assert_allclose(read_losses(tmp_path / "m.jsonl"), losses, rtol=1e-5)
    np.testing.assert_allclose(predict(cluster, "log.csv").output_0, x @ weights, atol=1e-5)

    # A row of weight 3 counts as three rows of data that has no weights.
    frame.loc[frame.index.repeat(frame.w)].drop(columns="w").to_csv(tmp_path / "repeated.csv")
    weighed, repeated = evaluate(cluster, "weighed.csv"), evaluate(cluster, "repeated.csv")
    for name in ("loss", "accuracy", "auc"):
        assert weighed[name] == pytest.approx(repeated[name], rel=1e-6)


def test_a_missing_column_is_an_error_and_unseen_ids_are_counted(cluster, tmp_path):
    train(cluster, "--data=log.csv")
    LOG.drop(columns="site").to_csv(tmp_path / "lacking.csv")
    for command in ("eval", "predict"):
        job = cluster.start("gradwire", command, "--model=m.safetensors", "--data=lacking.csv")
        job.expect(1, "it has no column for site")
    assert evaluate(cluster, "lacking.csv", "--ignore_columns=site")["unseen"]["site"] is None

    LOG.assign(site=LOG.site.where(LOG.index % 4 > 0, "new")).to_csv(tmp_path / "new.csv")
    unseen = evaluate(cluster, "new.csv")["unseen"]
    assert unseen == {"mobile": 0, "site": 0.25, "tags": 0, "title": 0, "user": 0}
    job = cluster.start("gradwire", "predict", "--model=m.safetensors", "--data=new.csv")
    job.expect(0, "unseen ids: mobile 0%, site 25%")


def test_kept_columns_stay_text_beside_their_scores(cluster, tmp_path):
    train(cluster, "--data=log.csv")
    keys = ["=1+1", "@SUM(A1)", "-5", "-ab_9", "", 'a,"b"']
    new = LOG[:6].drop(columns="click").assign(key=keys)
    # A row with nothing in it still gets its score.
    new.astype(object).mask(new.key == "").to_csv(tmp_path / "new.csv", index=False)
    scores = predict(cluster, "new.csv", "--keep_columns=key,title", "--probabilities")
    assert list(scores) == ["key", "title", "class", "output_0", "probability"]
    assert list(scores.key) == ["'=1+1", "'@SUM(A1)", *keys[2:]]
    assert list(scores.title[:4]) == list(new.title[:4].fillna(""))
    np.testing.assert_allclose(
        scores.output_0[:4], predict(cluster, "log.csv").output_0[:4], atol=1e-6
    )

    command = ["gradwire", "predict", "--model=m.safetensors", "--data=new.csv"]
    cluster.start(*command, "--probabilities", "--output=p.npy").expect(0)
    np.testing.assert_allclose(np.load(tmp_path / "p.npy")[:, 0], scores.probability, atol=1e-7)
    cluster.start(*command, "--keep_columns=kye").expect(1, "has no column 'kye'")


def test_a_model_of_numbers_keeps_columns_and_gives_each_class_a_probability(cluster, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((5, 784))).add_prefix("p")
    frame.assign(label=range(5)).to_parquet(tmp_path / "images.parquet")
    train(cluster, "--model=mlp", "--data=images.parquet")
    scores = predict(cluster, "images.parquet", "--keep_columns=label", "--probabilities")
    assert list(scores.label) == list(range(5))
    exponentials = np.exp(scores.filter(like="output_").to_numpy())
    expected = exponentials / exponentials.sum(1, keepdims=True)
    np.testing.assert_allclose(scores.filter(like="probability_"), expected, atol=1e-6)
