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
    parameters = [each for each in model.parameters() if each.requires_grad]
    with _training_mode(model), torch.enable_grad():
        own = _Pass(model, inputs, parameters)
        exported = _trace(model, inputs)
        _detach_no_grad_regions(exported)
        program = torch.onnx.export(
            exported, input_names=input_names, optimize=False, verbose=False
        )
        kept = _Pass(program.exported_program.module(), inputs, parameters)
    for name, parameter in model.named_parameters():
        if parameter in own.gradients and not own.agrees_with(kept, parameter):
            raise _unsupported(
                f"a hook, a backward pass of its own or the like changes the gradient of '{name}'"
            )
    program.model.metadata_props[_INTERFACE_KEY] = "".join(
        f"parameters {{ name: {json.dumps(name, ensure_ascii=False)} role: FROZEN }}\n"
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter not in own.gradients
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


class _Pass:
    """A seeded forward and backward pass, which leaves the module and the generators alone."""

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: tuple[torch.Tensor, ...],
        parameters: Sequence[torch.Tensor],
    ) -> None:
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        # An exported module updates its statistics in place, after it has used them.
        keeps_copies = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach().clone(), lambda copy: copy
        )
        with torch.random.fork_rng(), keeps_copies:
            torch.manual_seed(0)
            outputs = torch.func.functional_call(module, buffers, inputs)
            self.output = torch.utils._pytree.tree_leaves(outputs)[0]
            slope = torch.randn_like(self.output)
        # The parameters that get a gradient from the first output.
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        if self.output.requires_grad and parameters:
            found = torch.autograd.grad(self.output, parameters, slope, allow_unused=True)
            pairs = zip(parameters, found, strict=True)
            self.gradients = {key: value.to_dense() for key, value in pairs if value is not None}

    def agrees_with(self, other: "_Pass", parameter: torch.Tensor) -> bool:
        if parameter not in other.gradients:
            return False
        # Passes that have drawn different random numbers cannot be compared.
        if not torch.allclose(self.output, other.output, rtol=1e-3, atol=1e-4):
            return True
        # A gradient that should be 0 is all rounding, so the others set the scale too.
        largest = max(gradient.norm().item() for gradient in self.gradients.values())
        mine = self.gradients[parameter]
        return bool(
            (mine - other.gradients[parameter]).norm() <= 1e-2 * mine.norm() + 1e-4 * largest
        )


def _trace(
    model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, inputs, dynamic_shapes=shapes, strict=False)


def _detach_no_grad_regions(exported: torch.export.ExportedProgram) -> None:
    """Detaches the inputs of each region, since ONNX keeps a trace of that and none of no_grad."""
    buffers = exported.graph_signature.inputs_to_buffers
    for module in exported.graph_module.modules():
        for node in module.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled
        ):
            enabled, body, *operands = node.args
            if enabled:
                continue
            _check_region(getattr(module, body.target))
            for operand in operands:
                if operand.name in buffers or not isinstance(operand.meta.get("val"), torch.Tensor):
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
