"""A click model goes on from yesterday's checkpoint, whatever fields today's log has."""

import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from tests.processes.harness import ROOT
from tests.processes.log_data import SavedForLog, click_log, evaluate, predict, train

FIXTURE = ROOT / "tests/processes/fixtures/clicks"


@pytest.fixture(autouse=True)
def days(tmp_path):
    """The second day has gained the three fields that decide the click, and has lost the titles."""
    click_log(2000, 1).drop(columns=["site", "price", "tags"]).to_csv(tmp_path / "1.csv")
    click_log(8000, 2).drop(columns="title").to_csv(tmp_path / "2.csv")
    click_log(1000, 3).to_csv(tmp_path / "all.csv")


@pytest.mark.parametrize("model", ["logistic", "deepfm"])
def test_a_new_field_starts_without_effect_and_is_learned(cluster, tmp_path, model):
    train(cluster, f"--model={model}", "--data=1.csv", "--checkpoint_dir=1", save="1.safetensors")
    day = [f"--model={model}", "--data=2.csv", "--continue_from=1"]
    assert "absent, and so empty: title" in train(cluster, *day, "--steps=0").out
    before = predict(cluster, "all.csv", model="1.safetensors").output_0
    np.testing.assert_allclose(predict(cluster, "all.csv").output_0, before, atol=1e-6)
    assert evaluate(cluster, "all.csv")["auc"] < 0.6

    train(cluster, *day, "--epochs=2")
    assert evaluate(cluster, "all.csv")["auc"] > 0.85
    # The titles' rows are kept, and data that lacks them as the last training did can be scored.
    first, second = (SavedForLog(tmp_path / name) for name in ("1.safetensors", "m.safetensors"))
    np.testing.assert_equal(second.tables["linear.title"], first.tables["linear.title"])
    assert second.features["inputs"][:4] == first.features["inputs"]
    assert evaluate(cluster, "2.csv")["unseen"]["title"] is None


def test_a_field_that_is_always_empty_changes_no_weight_and_no_state(cluster, tmp_path):
    train(cluster, "--model=logistic", "--data=1.csv", "--checkpoint_dir=1")
    (tmp_path / "wider.csv").write_text(
        click_log(500, 4).drop(columns=["site", "price"]).assign(tags="").to_csv()
    )
    day = ["--model=logistic", "--data=wider.csv", "--continue_from=1"]
    train(cluster, *day, "--ignore_columns=tags", save="plain.safetensors")
    train(cluster, *day, "--number_columns=tags")
    plain, extended = (load_file(tmp_path / f"{name}.safetensors") for name in ("plain", "m"))
    assert not extended.pop("wide.extension1.weight").any()
    assert plain.keys() == extended.keys()
    for name in plain:
        np.testing.assert_allclose(extended[name], plain[name], atol=1e-6)


def test_an_extended_model_resumes_and_is_extended_again_on_any_cluster(cluster, tmp_path):
    train(cluster, "--data=1.csv", "--checkpoint_dir=1", "--ignore_columns=mobile")
    day = ["--model=deepfm", "--data=2.csv", "--slices=2", "--ignore_columns=price"]
    train(cluster, *day, "--continue_from=1", save="whole.safetensors")
    cluster.launch(3, 2, *day, "--continue_from=1", "--checkpoint_dir=2", "--steps=9").expect(0)
    shutil.rmtree(tmp_path / "1")
    cluster.launch(2, 1, *day, "--checkpoint_dir=2", "--save=m.safetensors").expect(0)
    assert (tmp_path / "m.safetensors").read_bytes() == (
        tmp_path / "whole.safetensors"
    ).read_bytes()

    # What was ignored stays so, until a flag says what it is.
    third = ["--data=all.csv", "--continue_from=2"]
    assert "left out: mobile" in train(cluster, *third, "--number_columns=price").out
    assert "fc1.extension2.weight" in load_file(tmp_path / "m.safetensors")
    assert "takes as numbers" in train(cluster, *third, "--id_columns=views", status=1).err
    assert "another model" in train(cluster, *third, "--embedding_size=4", status=1).err


def test_the_first_ids_of_a_model_of_numbers_learn_their_pairs(cluster, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.random(6000), "a": 0, "b": 0})
    frame[["a", "b"]] = random.integers(4, size=(6000, 2))
    frame["click"] = (frame.a + frame.b) % 2
    frame[["x", "click"]].to_csv(tmp_path / "numbers.csv")
    frame.to_csv(tmp_path / "pairs.csv")
    train(cluster, "--data=numbers.csv", "--checkpoint_dir=1")
    train(cluster, "--data=pairs.csv", "--continue_from=1", "--epochs=3")
    assert evaluate(cluster, "pairs.csv")["auc"] > 0.99


def test_a_log_with_none_of_the_fields_is_refused(cluster, tmp_path):
    train(cluster, "--data=1.csv", "--checkpoint_dir=1")
    (tmp_path / "bare.csv").write_text("1,7,8\n0,7,9\n")
    job = train(cluster, "--data=bare.csv", "--label_column=0", "--continue_from=1", status=1)
    assert "it has no column for mobile" in job.err


def test_weights_to_start_from_bring_their_fields_and_scaling(cluster):
    train(cluster, "--data=2.csv", save="2.safetensors")
    train(cluster, "--data=all.csv", "--init_from=2.safetensors", "--steps=0")
    expected = predict(cluster, "all.csv", model="2.safetensors")
    assert predict(cluster, "all.csv").equals(expected)


def test_a_released_checkpoint_goes_on_with_the_defaults_of_its_start(cluster, tmp_path):
    """It has 3 steps of SGD at 0.01. The release's own model after 6 steps lies beside it."""
    shutil.copytree(FIXTURE / "checkpoint", tmp_path / "saved")
    job = [f"--data={FIXTURE}/slots.txt", "--embedding_size=2", "--batch_size=4"]
    train(cluster, *job, "--checkpoint_dir=saved", "--steps=6")
    actual, expected = load_file(tmp_path / "m.safetensors"), load_file(FIXTURE / "6.safetensors")
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-6)

    (tmp_path / "new.txt").write_text("click:1 user:1 city:7 dense_y:2\nclick:0 user:2 city:8\n")
    day = ["--data=new.txt", "--embedding_size=2", f"--continue_from={FIXTURE}/checkpoint"]
    cluster.launch(2, 2, "--model=deepfm", *day, "--save=m.safetensors").expect(0)
    # One step of Adagrad would have moved them by its whole rate.
    rows = load_file(tmp_path / "m.safetensors")["linear.city.rows"]
    np.testing.assert_allclose(np.abs(rows), 0.01 * 0.5 / 2, rtol=0.2)
