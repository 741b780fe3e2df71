"""Model files: what is trained of an ONNX file, and files that are large, odd or hostile."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import load_file, save_file

node = helper.make_node
RANDOM = np.random.default_rng(0)
X, LABEL = RANDOM.integers(256, size=(8, 4)).astype("f4"), RANDOM.normal(size=(8, 2))
WEIGHTS = {"W": RANDOM.normal(size=(4, 2)) / 4, "B": np.zeros(2)}
JOB = ["gradwire-trainer", "--model=m.onnx", "--data=d.npz", "--loss=mse"]
SAVE = "--save=out.safetensors"


def constant(name, value, dtype="f4"):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, dtype)))


def write_model(folder, nodes, tensors):
    """The nodes make `h` of `x`, and a linear layer follows."""
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", size])
        for name, size in [("x", 4), ("y", 2)]
    )
    nodes = [*nodes, node("MatMul", ["h", "W"], ["p"]), node("Add", ["p", "B"], ["y"])]
    stored = [numpy_helper.from_array(np.array(v, "f4"), k) for k, v in (WEIGHTS | tensors).items()]
    graph = helper.make_graph(nodes, "g", [x], [y], stored)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), folder / "m.onnx"
    )
    np.savez(folder / "d.npz", x=X, label=LABEL)


def test_constants_stay_fixed_and_a_doubtful_tensor_is_refused(cluster, tmp_path):
    nodes = [node("Mul", ["x", "scale"], ["u"]), node("Sub", ["u", "mean"], ["h"])]
    write_model(tmp_path, nodes, {"scale": 1 / 255, "mean": np.full(4, 0.5)})
    cluster.start(*JOB).expect(1, "constants and buffers: mean\n", "--train or --freeze")

    cluster.start(*JOB, "--freeze=mean", "--save=first.safetensors").expect(0)
    cluster.start(*JOB, "--model=first.safetensors", SAVE).expect(0)
    h, w, b = X / 255 - 0.5, *WEIGHTS.values()
    for _ in range(2):
        slope = 2 * (h @ w + b - LABEL) / LABEL.size
        w, b = w - 0.01 * h.T @ slope, b - 0.01 * slope.sum(0)
    saved = load_file(tmp_path / "out.safetensors")
    for name, expected in {"W": w, "B": b, "scale": 1 / 255, "mean": 0.5}.items():
        np.testing.assert_allclose(saved[name], expected, atol=1e-6)

    cluster.start(*JOB, "--train=mean,scale", SAVE).expect(0)
    saved = load_file(tmp_path / "out.safetensors")
    assert saved["scale"] != np.float32(1 / 255) and (saved["mean"] != 0.5).all()


def test_a_head_that_only_a_later_output_uses_is_not_left_untrained_unasked(cluster, tmp_path):
    write_model(tmp_path, [node("Mul", ["x", "x"], ["h"])], {})
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.output.insert(0, helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "m.onnx")
    cluster.start(*JOB).expect(1, "only the first output gets a loss: W, B")


def test_negative_pads_a_range_of_floats_and_a_constant_first(cluster, tmp_path):
    nodes = [
        constant("pads", [0, -1, 0, 1], "i8"),
        *(constant(name, value) for name, value in [("a", 0.5), ("b", 2.5), ("c", 100)]),
        node("Pad", ["x", "pads"], ["moved"]),
        node("Range", ["a", "b", "a"], ["range"]),
        node("Max", ["c", "moved"], ["bounded"]),
        node("Mul", ["bounded", "range"], ["h"]),
    ]
    write_model(tmp_path, nodes, {})
    cluster.start("gradwire", "predict", *JOB[1:3], "--output=y.npy").expect(0)
    h = np.maximum(np.pad(X[:, 1:], [(0, 0), (0, 1)]), 100) * np.arange(0.5, 2.5, 0.5)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), h @ WEIGHTS["W"], atol=1e-3)


def test_a_large_constant_is_saved_as_a_tensor(cluster, tmp_path):
    large = RANDOM.normal(size=(1 << 21, 4)).astype("f4")
    nodes = [constant("large", large), constant("row", 77, "i8")]
    nodes += [node("Gather", ["large", "row"], ["one"]), node("Add", ["x", "one"], ["h"])]
    write_model(tmp_path, nodes, {})
    cluster.start(*JOB, "--steps=0", SAVE).expect(0)
    assert len(load_file(tmp_path / "out.safetensors")) == 3
    command = ["gradwire", "predict", "--model=out.safetensors", "--data=d.npz", "--output=y.npy"]
    cluster.start(*command).expect(0)
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), (X + large[77]) @ WEIGHTS["W"], atol=1e-3
    )


def test_weights_come_from_shards_and_beside_empty_tensors(cluster, tmp_path):
    write_model(tmp_path, [node("Identity", ["x"], ["h"])], {})
    weights = {"W": np.full((4, 2), 3, "f4"), "B": np.full(2, 5, "f4")}
    for name, values in weights.items():
        save_file({name: values, "empty": np.zeros((0, 3), "f4")}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    cluster.start(*JOB, "--steps=0", "--init_from=m.safetensors.index.json", SAVE).expect(0)
    np.testing.assert_equal(load_file(tmp_path / "out.safetensors"), weights)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("m.onnx", "compute constants"),
        ("big.onnx", "larger than"),
        ("big.textproto", "larger than"),
    ],
)
def test_a_file_past_the_limits_is_refused_in_little_memory(cluster, tmp_path, model, message):
    bounds = [constant(name, value, "i8") for name, value in [("a", 0), ("b", 1 << 20), ("c", 1)]]
    ranges = [node("Range", ["a", "b", "c"], [f"r{i}"]) for i in range(2000)]
    write_model(tmp_path, [*bounds, *ranges, node("Identity", ["x"], ["h"])], {})
    for name in ["big.onnx", "big.textproto"]:
        with (tmp_path / name).open("w") as file:
            file.truncate(3 << 30)
    command = f"ulimit -v 1000000; exec gradwire-trainer --model={model} --data=synthetic"
    cluster.start("sh", "-c", command).expect(1, message)


def test_what_is_saved_under_names_that_are_not_utf8_opens_again(cluster, tmp_path):
    program = """inputs {{ name: 'x' shape: 1 }}
        parameters {{ name: '{0}' shape: [2, 1] constant: 0 }}
        nodes {{ inputs: ['x', '{0}'] output: 'y' linear {{}} }} output: 'y'"""
    (tmp_path / "tensor.textproto").write_text(program.format("w\\351"))
    (tmp_path / "mod\udce9l.textproto").write_text(program.format("w"))
    (tmp_path / "d.csv").write_bytes(b"caf\xe9,th\xe9\n1,0.5\n")
    job = ["--data=d.csv", "--label_column=caf\udce9", "--checkpoint_dir=saved"]
    cluster.launch(1, 1, *job, "--model=tensor.textproto").expect(1, "is not UTF-8")
    cluster.launch(1, 1, *job, "--model=mod\udce9l.textproto").expect(0)
    cluster.start("gradwire", "export", "--checkpoint_dir=saved", SAVE).expect(0)
    cluster.start("gradwire", "eval", "--model=out.safetensors", "--data=d.csv").expect(0)
