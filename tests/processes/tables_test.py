"""The click models, their tables' limits, and their saved files."""

import json
import re

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.processes.click_data import Saved, criteo_rows
from tests.processes.harness import ROOT, read_events

DEEPFM = ["--model=deepfm", "--data=train.tsv", "--optimizer=adagrad", "--lr=0.01", "--steps=20"]
LIMITS = ["--admit_after=embedding=3", "--expire_after=linear=4", "--max_rows=embedding.C1*=300"]


@pytest.fixture(autouse=True)
def data(tmp_path):
    (tmp_path / "train.tsv").write_text("".join(criteo_rows(1500, seed=0)))


def predict(cluster, model, data):
    command = ["gradwire", "predict", f"--model={model}", f"--data={data}", "--output=out.npy"]
    cluster.start(*command).expect(0)
    return np.load(cluster.folder / "out.npy")[:, 0]


def libsvm_rows(ids_by_row):
    return "".join(
        f"{i % 2} {' '.join(f'{k}:1' for k in ids)}\n" for i, ids in enumerate(ids_by_row)
    )


@pytest.mark.parametrize("flags", [[], [*LIMITS, "--clip_norm=0.05"]])
def test_deepfm_equals_local_and_the_pservers_change_no_bit(cluster, tmp_path, flags):
    cluster.launch(2, 2, *DEEPFM, *flags, command="compare").expect(0)
    for pservers in (1, 3):
        cluster.launch(pservers, 3, *DEEPFM, *flags, f"--save={pservers}.safetensors").expect(0)
    assert (tmp_path / "1.safetensors").read_bytes() == (tmp_path / "3.safetensors").read_bytes()
    cluster.launch(2, 1, *DEEPFM, *flags, "--mode=ssp", "--save=one.safetensors").expect(0)
    cluster.start("gradwire-trainer", *DEEPFM, *flags, "--save=local.safetensors").expect(0)
    assert (tmp_path / "one.safetensors").read_bytes() == (
        tmp_path / "local.safetensors"
    ).read_bytes()


def test_numpy_scores_raw_rows_with_unseen_ids_as_predict_does(cluster, tmp_path):
    lines = criteo_rows(50, seed=1, labelled=False)
    (tmp_path / "new.tsv").write_text("".join(lines))
    cluster.launch(2, 2, *DEEPFM, "--save=fm.safetensors").expect(0)
    saved = Saved(tmp_path / "fm.safetensors")
    ids = [key for line in lines for key, _ in saved.parse(line)[1]["C1"]]
    assert 0 < sum(key in saved.tables["embedding.C1"] for key in ids) < len(ids)
    assert max(saved.tables["embedding.C1"]) >= 2**63
    expected = [saved.deepfm(line) for line in lines]
    np.testing.assert_allclose(predict(cluster, "fm.safetensors", "new.tsv"), expected, atol=1e-5)

    cluster.launch(2, 2, *DEEPFM, "--model=logistic", "--save=lr.safetensors").expect(0)
    manual = {}
    exec(re.search("```python(.*?)```", (ROOT / "docs/tables.md").read_text(), re.S)[1], manual)
    expected = [manual["logistic_of_criteo"](tmp_path / "lr.safetensors", line) for line in lines]
    np.testing.assert_allclose(predict(cluster, "lr.safetensors", "new.tsv"), expected, atol=1e-5)


def test_on_libsvm_every_two_ids_interact(cluster, tmp_path):
    random = np.random.default_rng(0)
    lines = [
        " ".join(
            [
                str(i % 2 * 2 - 1),
                *(f"{random.integers(40)}:{random.normal():.3f}" for _ in range(i % 7)),
            ]
        )
        for i in range(300)
    ]
    (tmp_path / "rows.svm").write_text("\n".join(lines))
    job = [*DEEPFM, "--data=rows.svm", "--lr=0.1", "--embedding_size=5", "--save=fm.safetensors"]
    cluster.launch(2, 2, *job).expect(0)
    saved = Saved(tmp_path / "fm.safetensors")
    expected = [saved.deepfm(line) for line in lines]
    np.testing.assert_allclose(predict(cluster, "fm.safetensors", "rows.svm"), expected, atol=1e-4)


def test_admission_expiry_and_evaluation_decide_which_rows_there_are(cluster, tmp_path):
    rows = [[1, 2, 3], [1, 1, 4], [2, 5], [5, 2**64 - 1], [3, 2**64 - 1], [4], [6], [6]]
    (tmp_path / "rows.svm").write_text(libsvm_rows(rows))
    (tmp_path / "other.svm").write_text(libsvm_rows([[7], [8]]))
    job = ["--model=logistic", "--data=rows.svm", "--eval_data=other.svm", "--batch_size=2"]
    job += ["--noshuffle", "--epochs=2", "--save=m.safetensors"]
    for flags, expected in [
        ([], {1, 2, 3, 4, 5, 6, 2**64 - 1}),
        (["--steps=2", "--admit_after=2"], {1, 2, 5}),
        (["--expire_after=2"], {3, 4, 6, 2**64 - 1}),
        (["--steps=4", "--expire_after=1", "--admit_after=2"], {6}),
    ]:
        cluster.launch(2, 2, *job, *flags).expect(0)
        assert set(Saved(tmp_path / "m.safetensors").tables["linear.features"]) == expected, flags


def test_strided_ids_balance_and_a_cap_or_the_memory_limit_holds(cluster, tmp_path):
    (tmp_path / "rows.svm").write_text(libsvm_rows(np.arange(60000).reshape(-1, 20) * (3 << 40)))
    job = ["--model=deepfm", "--data=rows.svm", "--noshuffle", "--metrics=m.jsonl"]
    out = cluster.launch(3, 2, *job).expect(0).out
    rows = read_events(tmp_path / "m.jsonl", "table")[0]["rows"]
    assert sum(rows) == 60000 and max(rows) < 1.05 * min(rows)
    assert "120000 rows in 2 tables" in out and out.count("rows of 2 tables") == 3

    cluster.launch(3, 2, *job, "--table_memory=1MB").expect(1, "outgrown", "embedding.features")
    cluster.launch(
        3, 2, *job, "--max_rows=5e3", "--table_memory=1MB", "--save=m.safetensors"
    ).expect(0)
    kept = np.array(list(Saved(tmp_path / "m.safetensors").tables["linear.features"])) // (3 << 40)
    assert 4300 < len(kept) <= 5000 and kept.min() > 45000


def test_ftrl_follows_its_paper_and_zeroes_weights(cluster, tmp_path):
    random = np.random.default_rng(0)
    x = random.random((400, 30)) < 0.2
    y = (x[:, 0] | (random.random(400) < 0.3)).astype(int)
    lines = [
        " ".join([str(label), *(f"{k}:1" for k in np.flatnonzero(row))])
        for label, row in zip(y, x, strict=True)
    ]
    (tmp_path / "rows.svm").write_text("\n".join(lines))
    job = ["--model=logistic", "--data=rows.svm", "--batch_size=20", "--noshuffle", "--lr=0.2"]
    ftrl = [
        "--optimizer=sgd",
        "--table_optimizer=ftrl",
        "--table_lr=0.5",
        "--ftrl_l1=0.1",
        "--ftrl_l2=0.3",
        "--ftrl_beta=0.7",
    ]
    cluster.launch(2, 3, *job, *ftrl, "--save=m.safetensors").expect(0)

    w, z, n, bias = np.zeros(30), np.zeros(30), np.zeros(30), 0
    for rows in np.arange(400).reshape(-1, 20):
        error = (1 / (1 + np.exp(-(x[rows] @ w + bias))) - y[rows]) / 20
        g = error @ x[rows]
        z += g - (np.sqrt(n + g * g) - np.sqrt(n)) / 0.5 * w
        n += g * g
        w = np.where(abs(z) <= 0.1, 0, -(z - np.sign(z) * 0.1) / ((0.7 + np.sqrt(n)) / 0.5 + 0.3))
        bias -= 0.2 * error.sum()
    table = Saved(tmp_path / "m.safetensors").tables["linear.features"]
    np.testing.assert_allclose([table[k][0] for k in range(30)], w, atol=1e-6)
    assert [table[k][0] == 0 for k in range(30)] == list(w == 0) and 5 < sum(w == 0) < 30


def test_saved_tables_train_on_in_any_order_and_can_be_frozen(cluster, tmp_path):
    cluster.launch(2, 2, *DEEPFM, "--save=a.safetensors").expect(0)
    with safe_open(tmp_path / "a.safetensors", "np") as file:
        metadata = file.metadata()
    first = Saved(tmp_path / "a.safetensors")
    flipped = {
        name: tensor[::-1].copy() if name.endswith((".ids", ".rows")) else tensor
        for name, tensor in first.tensors.items()
    }
    save_file(flipped, tmp_path / "flipped.safetensors", metadata)
    again = ["--model=flipped.safetensors", "--data=train.tsv", "--steps=0", "--save=b.safetensors"]
    cluster.launch(3, 2, *again).expect(0)
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()

    (tmp_path / "next.tsv").write_text("".join(criteo_rows(300, seed=5)))
    tuning = ["--data=next.tsv", "--init_from=a.safetensors", "--freeze=embedding"]
    cluster.launch(2, 2, *DEEPFM, *tuning, "--save=c.safetensors").expect(0)
    tuned = Saved(tmp_path / "c.safetensors")
    np.testing.assert_array_equal(
        tuned.tensors["embedding.C3.rows"], first.tensors["embedding.C3.rows"]
    )
    assert set(tuned.tables["linear.C3"]) > set(first.tables["linear.C3"])

    flipped["linear.C1.ids"][0] = flipped["linear.C1.ids"][1]
    save_file(flipped, tmp_path / "flipped.safetensors", metadata)
    cluster.start("gradwire-trainer", *again).expect(1, "table linear.C1", "has two rows")


def test_the_manuals_own_model_trains_on_streamed_slots(cluster, tmp_path):
    text = re.search("```textproto(.*?)```", (ROOT / "docs/tables.md").read_text(), re.S)[1]
    (tmp_path / "tags.textproto").write_text(text)
    lines = [f"click:{i % 2} " + f"tags:{i % 10}:2 " * (1 + i % 4) + "tags:99" for i in range(500)]
    (tmp_path / "rows.txt").write_text("\n".join(lines))
    job = ["--model=tags.textproto", "--data=rows.txt", "--shuffle_window=100", "--lr=0.3"]
    cluster.launch(2, 2, *job, "--epochs=3", "--save=m.safetensors").expect(0)
    out = (
        cluster.start("gradwire", "eval", "--model=m.safetensors", "--data=rows.txt").expect(0).out
    )
    assert json.loads(out)["auc"] == 1


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--max_rows=10"], 2, "at least 256"),
        (["--table_optimizer=linear=lion"], 2, "--table_optimizer: lion is unknown"),
        (["--table_memory=lots"], 2, "--table_memory needs"),
        (["--staleness=2"], 2, "--staleness is for --mode=ssp"),
        (["--admit_after=emb=2"], 1, "'emb' matches none of"),
        (["--freeze=linear"], 1, "table linear.C1 is frozen but has no rows"),
        (["--ftrl_l1=1"], 1, "need ftrl"),
        (["--save=m.onnx"], 1, "ONNX has no tables"),
        (["--tables=fc1.weight"], 1, "does more with it than to pick rows"),
        (["--format=libsvm"], 1, "train.tsv:1: "),
        (["--model=mlp", "--data=synthetic", "--expire_after=5"], 1, "the model has no tables"),
    ],
)
def test_errors_name_their_cause(cluster, flags, status, message):
    cluster.start("gradwire-trainer", *DEEPFM, *flags).expect(status, message)
