"""A model remembers how its data was read, and reads later data alike or refuses it."""

import bz2
import io
import json
import lzma
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.processes.harness import write_idx

LINEAR = """
inputs { name: "x" shape: 2 }
parameters { name: "w" shape: [1, 2] uniform: 1 }
nodes { inputs: ["x", "w"] output: "y" linear {} }
output: "y" loss: "mse"
"""
RANDOM = np.random.default_rng(0)
TABLE = {name: RANDOM.normal(size=12) for name in ["id", "price", "rooms", "floor", "more"]}
JOB = ["--model=m.textproto", "--data=train.csv", "--label_column=price", "--ignore_columns=id"]


def write_table(path, names, header=True):
    columns = np.column_stack([TABLE[name.lower()] for name in names.split(",")])
    np.savetxt(path, columns, delimiter=",", header=names if header else "", comments="")


def predict(cluster, model, data, *flags):
    command = ["gradwire", "predict", f"--model={model}", f"--data={data}", *flags]
    out = cluster.start(*command).expect(0).out
    return np.loadtxt(io.StringIO(out), delimiter=",", skiprows=1)


@pytest.fixture
def houses(cluster, tmp_path):
    """Trains m.safetensors, and returns what it should predict."""
    (tmp_path / "m.textproto").write_text(LINEAR)
    write_table(tmp_path / "train.csv", "id,price,rooms,floor")
    cluster.launch(1, 2, *JOB, "--checkpoint_dir=day1", "--save=m.safetensors").expect(0)
    weights = load_file(tmp_path / "m.safetensors")["w"][0]
    return np.column_stack([TABLE["rooms"], TABLE["floor"]]) @ weights


@pytest.mark.parametrize("model", ["m.safetensors", "exported.onnx"])
def test_later_columns_go_by_name_or_by_the_trained_positions(cluster, tmp_path, houses, model):
    cluster.start("gradwire", "export", "--checkpoint_dir=day1", "--save=exported.onnx").expect(0)
    for names, header in [
        ("floor,rooms", True),
        ("more,Floor,price,Rooms", True),
        ("id,price,rooms,floor", False),
        ("rooms,floor", False),
    ]:
        write_table(tmp_path / "new.csv", names, header)
        np.testing.assert_allclose(predict(cluster, model, "new.csv"), houses, atol=1e-6)
        if "price" in names:
            out = cluster.start("gradwire", "eval", f"--model={model}", "--data=new.csv").expect(0)
            loss = ((houses - TABLE["price"]) ** 2).mean()
            assert json.loads(out.out)["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_table_that_does_not_fit_the_record_is_refused(cluster, tmp_path, houses):
    command = ["gradwire", "predict", "--model=m.safetensors", "--data=new.csv"]
    write_table(tmp_path / "new.csv", "rooms,more")
    cluster.start(*command).expect(1, "no column for floor", "--ignore_layout")
    cluster.start(*command, "--ignore_layout").expect(0)
    write_table(tmp_path / "new.csv", "id,rooms,floor", header=False)
    cluster.start(*command).expect(1, "it may lack either the label or what training ignored")
    found = predict(cluster, "m.safetensors", "new.csv", "--ignore_columns=0")
    np.testing.assert_allclose(found, houses, atol=1e-6)


@pytest.mark.usefixtures("houses")
@pytest.mark.parametrize(
    "start",
    [
        [*JOB[2:], "--model=m.textproto", "--checkpoint_dir=day1", "--epochs=2"],
        ["--model=m.textproto", "--continue_from=day1"],
        ["--model=m.textproto", "--init_from=m.safetensors"],
        ["--model=m.safetensors"],
    ],
)
def test_a_job_goes_on_with_columns_in_another_order(cluster, tmp_path, start):
    cluster.start("gradwire-trainer", *JOB, "--epochs=2", "--save=whole.safetensors").expect(0)
    write_table(tmp_path / "new.csv", "floor,rooms,id,price")
    cluster.launch(1, 2, *start, "--data=new.csv", "--save=next.safetensors").expect(0)
    np.testing.assert_allclose(
        predict(cluster, "next.safetensors", "new.csv"),
        predict(cluster, "whole.safetensors", "train.csv"),
        atol=1e-6,
    )


def test_a_header_that_names_the_inputs_is_believed(cluster, tmp_path):
    (tmp_path / "m.textproto").write_text("""
        inputs { name: "size" shape: 2 } inputs { name: "age" shape: 1 }
        parameters { name: "w" shape: [1, 3] values { data: [1, 10, 100] } }
        nodes { inputs: ["size", "age"] output: "x" concat { axis: 1 } }
        nodes { inputs: ["x", "w"] output: "y" linear {} } output: "y" loss: "mse"
    """)
    (tmp_path / "d.csv").write_text("price,age,size_0,size_1\n0,3,1,2\n")
    job = ["gradwire-trainer", "--model=m.textproto", "--steps=0"]
    cluster.start(*job, "--data=d.csv", "--save=m.safetensors").expect(0)
    assert predict(cluster, "m.safetensors", "d.csv") == 321
    # A model with no record may have been trained on these columns by position.
    cluster.start(*job, "--data=synthetic", "--save=old.safetensors").expect(0)
    cluster.start("gradwire", "predict", "--model=old.safetensors", "--data=d.csv").expect(
        1, "does not record how it was trained"
    )


def test_pixels_are_scaled_as_in_training(cluster, tmp_path):
    pixels, label = RANDOM.integers(256, size=(8, 28, 28)), RANDOM.integers(10, size=8)
    pixels[1] //= 128
    resized = pixels.astype("f4")
    resized[0, 0, 0] = 127.5
    files = {"bytes": pixels, "resized": resized, "unit": pixels / 255, "dark": pixels[1:2]}
    for name, images in {**files, "centred": pixels / 64 - 2}.items():
        np.savez(tmp_path / f"{name}.npz", image=images, label=label[: len(images)])
    write_idx(tmp_path / "images", pixels)
    for name, others in [("bytes", ["resized.npz", "unit.npz"]), ("resized", ["bytes.npz"])]:
        model = f"{name}.safetensors"
        cluster.start(
            "gradwire-trainer", "--model=mlp", f"--data={name}.npz", f"--save={model}"
        ).expect(0)
        expected = predict(cluster, model, f"{name}.npz")
        for data in [*others, "images"]:
            np.testing.assert_allclose(predict(cluster, model, data)[1:], expected[1:], atol=1e-5)
        np.testing.assert_allclose(predict(cluster, model, "dark.npz"), expected[1], rtol=1e-4)
    mixed = predict(cluster, "bytes.safetensors", "[bu][yn]*.npz")
    np.testing.assert_allclose(mixed[:8], mixed[8:], atol=1e-5)
    cluster.start("gradwire", "eval", "--model=resized.safetensors", "--data=unit.npz").expect(
        1, "trained on 0 to 255"
    )
    cluster.start("gradwire", "eval", "--model=bytes.safetensors", "--data=centred.npz").expect(
        1, "trained on pixels from 0 to 255"
    )


def test_libsvms_own_labels_are_kept(cluster, tmp_path):
    (tmp_path / "train").write_text("2 1:1\n1 2:1\n")
    (tmp_path / "ones").write_text("1 2:1\n")
    job = ["--model=logistic", "--data=train", "--eval_data=ones", "--save=m.safetensors"]
    assert "accuracy 100" in cluster.start("gradwire-trainer", *job).expect(0).out
    assert list(predict(cluster, "m.safetensors", "train")[:, 0]) == [2, 1]


def test_the_flags_for_slots_are_kept(cluster, tmp_path):
    (tmp_path / "d").write_text("sold:1 user:4 note:a\nsold:0 user:5 note:b\n")
    job = ["--model=logistic", "--data=d", "--label_column=sold", "--ignore_columns=note"]
    cluster.start("gradwire-trainer", *job, "--save=m.safetensors").expect(0)
    out = cluster.start("gradwire", "eval", "--model=m.safetensors", "--data=d").expect(0).out
    assert json.loads(out)["accuracy"] == 1


def test_large_text_that_is_sorted_by_label_trains_as_small_text_does(cluster, tmp_path):
    def row(label, digits):
        return f"{label}," + ",".join([f"{label / 10:.{digits}f}"] * 784) + "\n"

    for name, digits in [("small", 1), ("large", 15)]:
        with (tmp_path / name).open("w") as file:
            file.writelines(row(label, digits) * 2000 for label in range(10))
        job = ["--model=mlp", f"--data={name}", "--label_column=0", "--steps=3"]
        cluster.start("gradwire-trainer", *job, f"--save={name}.safetensors").expect(0)
    assert (tmp_path / "large").stat().st_size > 256 << 20
    small, large = ((tmp_path / f"{name}.safetensors").read_bytes() for name in ["small", "large"])
    assert small == large
    (tmp_path / "large").unlink()


def test_memory_follows_the_ids_and_not_the_slots(cluster, tmp_path):
    (tmp_path / "d").write_text("".join(f"{i % 2} s{i % 2000}:7\n" for i in range(100_000)))
    job = "gradwire-trainer --model=logistic --data=d --steps=0"
    cluster.start("sh", "-c", f"ulimit -v 700000; exec {job}").expect(0)


def test_a_format_that_is_not_read_is_named(cluster, tmp_path):
    for name, data in {
        "bzip2": bz2.compress(b"1 3:1\n"),
        "xz": lzma.compress(b"1 3:1\n"),
        "pickle": pickle.dumps([1]),
        "Parquet": b"PAR1\x15\x04",
    }.items():
        (tmp_path / "d").write_bytes(data)
        cluster.start("gradwire-trainer", "--model=logistic", "--data=d").expect(1, name)
