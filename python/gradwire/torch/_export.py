"""Writes a module as an ONNX file that `--model` trains as PyTorch would train the module."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence

import torch

# The key of the file's metadata that trainer/onnx/metadata.h describes.
_INTERFACE_KEY = "gradwire.interface"


def export_onnx(
    model: torch.nn.Module,
    args: torch.Tensor | Sequence[torch.Tensor],
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
) -> None:
    """Writes `model` to `path`, for `gradwire launch --model=PATH`.

    `args` are the arguments of `forward` for a batch of any size, which is their first axis. The
    file's inputs are named as those arguments are, unless `input_names` is given.

    The file keeps `requires_grad`, buffers, `padding_idx`, `detach()` and `no_grad` regions. A
    model in training mode keeps each submodule's mode, and one in evaluation mode is exported as
    after `model.train()`. The model itself is left as it was.

    Raises ValueError for what an ONNX file cannot hold, such as a custom backward pass.
    """
    inputs = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    # PyTorch would take a batch of one row for a constant size.
    inputs = tuple(torch.cat([x, x]) if len(x) == 1 else x for x in inputs)
    _check_layers(model)
    with _training_mode(model), torch.enable_grad():
        trained = _parameters_with_gradients(model, inputs)
        exported = _trace(model, inputs)
    _detach_no_grad_regions(exported)
    program = torch.onnx.export(exported, input_names=input_names, optimize=False, verbose=False)
    program.model.metadata_props[_INTERFACE_KEY] = "".join(
        f"parameters {{ name: {json.dumps(name, ensure_ascii=False)} role: FROZEN }}\n"
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter not in trained
    )
    program.save(path)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"{what}, which an ONNX file cannot hold; train the module in a script, with "
        "gradwire.torch.DistributedOptimizer"
    )


def _check_layers(model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Embedding):
            if layer.max_norm is not None:
                raise _unsupported(f"the embedding '{name}' has max_norm")
            if layer.scale_grad_by_freq:
                raise _unsupported(f"the embedding '{name}' has scale_grad_by_freq")
        if getattr(layer, "track_running_stats", False) and layer.momentum is None:
            raise _unsupported(f"the normalization '{name}' has momentum=None")
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks:
            raise _unsupported(f"the parameter '{name}' has a gradient hook")


@contextlib.contextmanager
def _training_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    if not model.training:
        model.train()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _parameters_with_gradients(
    model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
) -> set[torch.Tensor]:
    """Runs the model once, and follows its autograd graph to the parameters that it reaches."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.random.fork_rng(devices=[x.device for x in inputs[:1] if x.is_cuda]):
        output = torch.func.functional_call(model, buffers, inputs)
    waiting = [x.grad_fn for x in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(x)]
    seen = set()
    while waiting:
        function = waiting.pop()
        if function is None or function in seen:
            continue
        if isinstance(function, torch.autograd.function.BackwardCFunction):
            raise _unsupported(f"the model has a backward pass of its own in {function.name()}")
        seen.add(function)
        waiting += [source for source, _ in function.next_functions]
    return {function.variable for function in seen if hasattr(function, "variable")}


def _trace(
    model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, inputs, dynamic_shapes=shapes, strict=False)


def _detach_no_grad_regions(exported: torch.export.ExportedProgram) -> None:
    """Detaches the inputs of each region, since ONNX keeps a trace of that and none of no_grad."""
    for module in exported.graph_module.modules():
        for node in module.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled
        ):
            enabled, body, *operands = node.args
            if enabled:
                continue
            _check_region(getattr(module, body.target))
            for operand in operands:
                if not isinstance(operand.meta.get("val"), torch.Tensor):
                    continue
                with module.graph.inserting_before(node):
                    detached = module.graph.call_function(torch.ops.aten.detach.default, (operand,))
                detached.meta["val"] = operand.meta["val"].detach()
                node.replace_input_with(operand, detached)
        module.recompile()


def _check_region(body: torch.fx.GraphModule) -> None:
    """Refuses a change in place to a tensor from outside: its gradient would pass through it."""
    outside = set(body.graph.find_nodes(op="placeholder"))
    for node in body.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None or not node.args or node.all_input_nodes[:1] != [node.args[0]]:
            continue
        alias = schema.arguments[0].alias_info
        if alias is None or node.args[0] not in outside:
            continue
        outside.add(node)
        if alias.is_write and node.args[0].meta["val"].is_floating_point():
            raise _unsupported(f"the model calls {schema.name} under no_grad to change a tensor")
