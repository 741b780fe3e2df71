"""Every data format gives the same training, and the scores are NumPy's."""

import gzip
import io
import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes.harness import read_events, write_idx

LINEAR = """
inputs {{ name: "x" shape: {inputs} }}
parameters {{ name: "w" shape: [{outputs}, {inputs}] uniform: 1 }}
nodes {{ inputs: ["x", "w"] output: "y" linear {{}} }}
output: "y"
"""


def trained(cluster, model, data, *flags):
    job = [f"--model={model}", f"--data={data}", "--batch_size=8", "--epochs=2", *flags]
    cluster.start("gradwire-trainer", *job, "--save=out.safetensors").expect(0)
    return {k: v.tobytes() for k, v in load_file(cluster.folder / "out.safetensors").items()}


def write_linear(folder, inputs, outputs):
    (folder / "m.textproto").write_text(LINEAR.format(inputs=inputs, outputs=outputs))
    return "m.textproto"


def test_every_format_of_the_same_pixels_trains_to_the_same_weights(cluster, tmp_path):
    random = np.random.default_rng(0)
    x, label = random.integers(256, size=(20, 28, 28)), random.integers(10, size=20)
    table = np.column_stack([x.reshape(20, -1), label])
    write_idx(tmp_path / "idx/train-images-idx3-ubyte", x)
    write_idx(tmp_path / "idx/train-labels-idx1-ubyte", label)
    np.savez(tmp_path / "scaled.npz", image=x.astype("f4") / 255, label=label)
    np.savez_compressed(
        tmp_path / "odd.npz",
        x=np.asfortranarray(x, ">f8"),
        y=label[:, None].astype("i4"),
        names=["a"],
    )
    np.save(tmp_path / "table.npy", np.asfortranarray(table, "f2"))
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/image.npy", x.astype("u1"))
    np.save(tmp_path / "arrays/label.npy", label.astype("f4"))
    np.savetxt(tmp_path / "plain.csv.gz", table, "%d", ",")
    np.savetxt(tmp_path / "spaces.txt", table)
    names = "\t".join(["label", *(f"pixel {i}" for i in range(784))])
    np.savetxt(
        tmp_path / "kaggle.tsv", np.roll(table, 1, 1), "%d", "\t", "\r\n", names, comments=""
    )
    np.savetxt(tmp_path / "pandas.csv", [range(785), *table], "%d", ",")
    for day, rows in ((2, slice(0, 7)), (10, slice(7, 20))):
        np.savez(tmp_path / f"day_{day}.npz", image=x[rows], label=label[rows])
        np.savetxt(tmp_path / f"day_{day}.csv", table[rows], "%d", ";")

    expected = trained(cluster, "mlp", "idx")
    others = "scaled.npz odd.npz table.npy arrays plain.csv.gz spaces.txt kaggle.tsv pandas.csv"
    for data in [*others.split(), "day_*.npz", "day_*.csv"]:
        assert trained(cluster, "mlp", data) == expected, data


@pytest.mark.parametrize("labels", [1, 2])
def test_cifar(cluster, tmp_path, labels):
    random = np.random.default_rng(0)
    records = random.integers(256, size=(12, labels + 3072), dtype="u1")
    records[:, :labels] %= 10
    (tmp_path / "cifar").mkdir()
    (tmp_path / "cifar/data_batch_1.bin").write_bytes(records[:5].tobytes())
    (tmp_path / "cifar/data_batch_2.bin.gz").write_bytes(gzip.compress(records[5:].tobytes()))
    (tmp_path / "cifar/test_batch.bin").write_bytes(records[:3].tobytes())
    np.savez(
        tmp_path / "d.npz", x=records[:, labels:] / np.float32(255), label=records[:, labels - 1]
    )
    model = write_linear(tmp_path, 3072, 10)
    assert trained(cluster, model, "d.npz") == trained(cluster, model, "cifar", "--metrics=m.jsonl")
    assert len(read_events(tmp_path / "m.jsonl", "eval")) == 2
    (tmp_path / "cut.bin").write_bytes(records.tobytes()[:-1])
    cluster.start("gradwire-trainer", f"--model={model}", "--data=cut.bin").expect(
        1, "cut.bin: it is truncated"
    )


def test_streamed_text_is_the_same_distributed_and_in_memory(cluster, tmp_path):
    random = np.random.default_rng(0)
    table = np.column_stack([random.normal(size=(101, 3)), random.integers(2, size=101)])
    np.savetxt(tmp_path / "d.csv.gz", table, delimiter=",")
    model, order = write_linear(tmp_path, 3, 2), "--shuffle=false"
    assert trained(cluster, model, "d.csv.gz", order) == trained(
        cluster, model, "d.csv.gz", order, "--shuffle_window=13"
    )
    job = [f"--model={model}", "--data=d.csv.gz", "--shuffle_window=13", "--batch_size=31"]
    cluster.launch(2, 3, *job, "--epochs=3", "--delta=1e-6", command="compare").expect(0)


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 2), ("bce_with_logits", 1)])
def test_accuracy_and_auc_count_each_sample_once(cluster, tmp_path, loss, outputs):
    random = np.random.default_rng(0)
    # Few distinct rows, so that many scores tie.
    x = random.integers(-1, 2, size=(333, 2)) + 0.5
    label = (x[:, 0] + random.normal(size=333) > 0).astype(int)
    np.savetxt(tmp_path / "d.csv", np.column_stack([label, x]), delimiter=",", header="clicked,a,b")
    np.savetxt(tmp_path / "unlabelled.csv", x, delimiter=",")
    data = ["--data=d.csv", "--label_column=clicked"]
    job = [f"--model={write_linear(tmp_path, 2, outputs)}", f"--loss={loss}", "--eval_data=d.csv"]
    cluster.launch(2, 3, *job, *data, "--metrics=m.jsonl", "--save=m.safetensors").expect(0)

    logits = x @ load_file(tmp_path / "m.safetensors")["w"].T
    score = logits[:, -1] - (logits[:, 0] if outputs == 2 else 0)
    margins = score[label == 1][:, None] - score[label == 0]
    expected = {
        "loss": np.logaddexp(0, score * (1 - 2 * label)).mean(),
        "accuracy": ((score > 0) == label).mean(),
        "auc": (np.sign(margins).mean() + 1) / 2,
    }
    alone = cluster.start("gradwire", "eval", "--model=m.safetensors", *data).expect(0).out
    for scores in (*read_events(tmp_path / "m.jsonl", "eval"), json.loads(alone)):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    for flags in (data, ["--data=unlabelled.csv"]):
        out = cluster.start("gradwire", "predict", "--model=m.safetensors", *flags).expect(0).out
        predicted = np.loadtxt(io.StringIO(out), delimiter=",", skiprows=1)
        np.testing.assert_allclose(predicted, np.column_stack([score > 0, logits]), atol=1e-6)


def test_bad_arrays_are_named(cluster, tmp_path):
    x, label = np.ones((4, 3)), np.zeros(4)
    np.savez(tmp_path / "short.npz", x=x, label=label[:3])
    np.savez(tmp_path / "nan.npz", x=x * [[1], [1], [np.nan], [1]], label=label)
    np.savez(tmp_path / "words.npz", x=x, label=["a", "b", "a", "b"])
    np.savez(tmp_path / "one_hot.npz", x=x, label=np.ones((4, 2)))
    np.savez(tmp_path / "names.npz", a=x, b=x, label=label)
    np.savez(tmp_path / "two.npz", x=x, labels=label, target=label)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**11, 4)}
    )
    (tmp_path / "boast.npy.gz").write_bytes(gzip.compress(header.getvalue()))
    with zipfile.ZipFile(tmp_path / "boast.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    (tmp_path / "cut.npz").write_bytes((tmp_path / "short.npz").read_bytes()[:-30])
    model = write_linear(tmp_path, 3, 2)
    for data, message in {
        "short.npz": "array 'label': it has 3 rows, but short.npz: array 'x' has 4",
        "nan.npz": "array 'x': row 2: nan is not a finite float32",
        "words.npz": "array 'label': its type '<U1' is not a plain number",
        "one_hot.npz": "its shape is [4, 2], but the loss takes one class for each row",
        "names.npz": "no array for the model's input 'x', only a, b, label",
        "boast.npy.gz": "its header promises 1600000000000 bytes",
        "boast.npz": "its header promises 1600000000000 bytes",
        "two.npz": "both 'labels' and 'target' may be the labels",
        "cut.npz": "it is truncated",
    }.items():
        cluster.start("gradwire-trainer", f"--model={model}", f"--data={data}").expect(
            1, data, message
        )
