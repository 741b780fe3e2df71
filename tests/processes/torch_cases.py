"""Exports a PyTorch model as a user would, and trains it in float64 for comparison."""

import copy
import warnings

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

LOSSES = {
    "cross_entropy": functional.cross_entropy,
    "bce_with_logits": lambda out, y: functional.binary_cross_entropy_with_logits(out.flatten(), y),
    "mse": functional.mse_loss,
}

OLD = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
EXPORTERS = {
    "old": {**OLD, "opset_version": 17},
    "old, fixed batch": OLD,
    "old, defaults": {"dynamo": False},
    "new": {"optimize": False, "verbose": False},
    "new, defaults": {"verbose": False},
}


def export(model, inputs, path, exporter):
    options = dict(EXPORTERS[exporter], input_names=list(inputs), output_names=["output"])
    if exporter.startswith("new"):
        batch = torch.export.Dim("batch")
        options["dynamic_shapes"] = [{0: batch} for _ in inputs]
    elif "fixed" not in exporter:
        options["dynamic_axes"] = {name: {0: "batch"} for name in [*inputs, "output"]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Tracing moves the running statistics, so training starts from the moved ones.
        torch.onnx.export(model, tuple(x[:2] for x in inputs.values()), str(path), **options)


def write_npz(path, inputs, label):
    np.savez(path, **{name: x.numpy() for name, x in inputs.items()}, label=label.numpy())


def double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def train(model, inputs, label, loss, batch_size, steps, lr):
    """SGD with a momentum of 0.9 on the rows in order. Returns each loss, and a trained copy."""
    model = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    batches, losses = torch.arange(len(label)).split(batch_size), []
    for step in range(steps):
        rows = batches[step % len(batches)]
        optimizer.zero_grad()
        value = LOSSES[loss](
            model(*(double(x[rows]) for x in inputs.values())), double(label[rows])
        )
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses, model


def assert_same_weights(path, model, tolerance):
    """The saved file has each of the model's float tensors, a tied one under one of its names."""
    saved, state = load_file(path), model.state_dict()
    for name, tensor in saved.items():
        torch.testing.assert_close(
            tensor.double(),
            state[name].double(),
            rtol=0,
            atol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    wanted = {tensor.data_ptr() for tensor in state.values() if tensor.is_floating_point()}
    assert {state[name].data_ptr() for name in saved} == wanted
