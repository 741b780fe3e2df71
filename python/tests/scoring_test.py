"""`gradwire.load` gives the scores of `gradwire predict`, and `hash_ids` the programs' ids."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash

import gradwire
from tests.processes.click_data import criteo_rows
from tests.processes.harness import ENVIRONMENT
from tests.processes.log_data import SavedForLog, click_log, evaluate, predict, train

LOG = click_log(500, seed=0)


@pytest.fixture
def model(cluster, tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    train(cluster, "--data=log.csv")
    return gradwire.load(tmp_path / "m.safetensors")


def assert_same(scores, expected):
    np.testing.assert_array_equal(scores, np.float32(expected))


def test_any_mapping_of_columns_gets_the_programs_scores(cluster, tmp_path, model):
    expected = predict(cluster, "log.csv", "--probabilities")
    lists = LOG.assign(tags=[tags.split("|") for tags in LOG.tags])
    texts = pd.read_csv(tmp_path / "log.csv", dtype=str, keep_default_na=False)
    frames = [
        LOG,
        LOG.convert_dtypes(),
        lists.to_dict("list"),
        LOG.to_dict(),
        texts,
        pa.Table.from_pandas(lists),
    ]
    frames.append({name.upper(): LOG[name].to_numpy() for name in LOG.columns[::-1]})
    with ThreadPoolExecutor(3) as pool:
        for scores in pool.map(model.predict, frames):
            assert_same(scores, expected.probability)
    assert_same(model.predict(LOG, logits=True), expected.output_0)
    assert model.predict(LOG[:0]).shape == (0,)
    np.testing.assert_allclose(model.predict(LOG[7:8]), expected.probability[7], atol=1e-6)


def test_a_frame_its_parquet_and_its_csv_give_the_same_ids(cluster, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "PATH", f"{ENVIRONMENT['PATH']}:{Path(sys.executable).parent}")
    days = pd.Series(pd.date_range("2024-01-01", periods=4))
    frame = pd.DataFrame(
        {
            "click": [0, 1, 0, 1],
            "day": days,
            "zoned": days.dt.tz_localize("Asia/Kolkata"),
            "exact": days + pd.Timedelta("120ms"),
            "version": np.float32([1.7, 2.1, 3, np.nan]),
        }
    )
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_csv(tmp_path / "log.csv")
    train(cluster, "--data=log.parquet")
    assert set(evaluate(cluster, "log.csv")["unseen"].values()) == {0}
    expected = predict(cluster, "log.parquet").output_0
    arrays = {name: frame[name].to_numpy() for name in frame}
    for rows in (frame, pa.Table.from_pandas(frame), arrays):
        assert_same(gradwire.load(tmp_path / "m.safetensors").predict(rows, logits=True), expected)


def test_bad_rows_and_files_are_refused(cluster, tmp_path, model):
    with pytest.raises(KeyError, match="no column for site"):
        model.predict(LOG.drop(columns="site"))
    with pytest.raises(ValueError, match="differ in length"):
        model.predict({**LOG, "site": ["a"]})
    with pytest.raises(ValueError, match="row 0: column 'price': 'free' is not a number"):
        model.predict(LOG.assign(price="free"))
    with pytest.raises(TypeError, match="a value for each row"):
        model.predict(LOG.iloc[0].to_dict())
    with pytest.raises(FileNotFoundError):
        gradwire.load(tmp_path / "absent.safetensors")
    train(cluster, "--model=mlp", "--data=synthetic", "--steps=0", save="mlp.safetensors")
    with pytest.raises(ValueError, match="no named fields"):
        gradwire.load(tmp_path / "mlp.safetensors")


def test_models_of_records_take_their_fields_as_columns(cluster, tmp_path):
    text = "".join(criteo_rows(100, seed=0))
    names = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
    criteo = pd.read_csv(io.StringIO(text), sep="\t", names=names, dtype=str)
    slots = "click:1 user:7 tag:3 tag:4:0.5 dense:1 dense:2\nclick:0 user:18446744073709551615\n"
    fields = {"user": [7, 2**64 - 1], "tag": [[3, "4:0.5"], []], "dense": [[1, 2], None]}
    for rows, frame in ((text, criteo), (slots, fields)):
        (tmp_path / "rows.txt").write_text(rows)
        train(cluster, "--data=rows.txt")
        scores = gradwire.load(tmp_path / "m.safetensors").predict(frame, logits=True)
        np.testing.assert_allclose(scores, predict(cluster, "rows.txt").output_0, atol=1e-6)


def test_hash_ids(tmp_path, model):
    texts = ["u-17", "Café", "007", "17", "true", "x" * 300]
    expected = [xxhash.xxh3_64_intdigest(text.encode()) for text in texts]
    assert gradwire.hash_ids(texts).tolist() == expected
    assert set(gradwire.hash_ids([17, 17.0, "17.00", " 17", "1.7e+01", np.int8(17)]).tolist()) == {
        expected[3]
    }
    assert set(gradwire.hash_ids([True, "TRUE"]).tolist()) == {expected[4]}
    users = SavedForLog(tmp_path / "m.safetensors").tables["embedding.user"]
    assert set(gradwire.hash_ids(LOG.user.dropna()).tolist()) == set(users)
    with pytest.raises(ValueError, match="value 1 is empty or missing"):
        gradwire.hash_ids(["a", None])
    with pytest.raises(ValueError, match="has lost digits"):
        gradwire.hash_ids([2.0**60])
    with pytest.raises(TypeError):
        gradwire.hash_ids("u-17")
