"""Batch normalization over all trainers' samples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from gradwire.torch._device import pinned
from gradwire.torch._peers import Peers

# A round begins with how many trainers are at a layer, and the sums of their tags and of the tags'
# squares, which show whether all are at the same one.
_HEADER = 3


def layers_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    for name, module in model.named_modules():
        if _trains_in_torchscript(module):
            raise ValueError(
                f"the batch normalization {name!r} is in TorchScript, where it cannot use the "
                'global batch; train the plain model, or pass batch_norm="local"'
            )
    base = torch.nn.modules.batchnorm._BatchNorm
    return {name: module for name, module in model.named_modules() if isinstance(module, base)}


def _trains_in_torchscript(module: torch.nn.Module) -> bool:
    """Whether it is a scripted batch normalization that trains, or may do so after `train()`."""
    if not isinstance(module, torch.jit.ScriptModule) or "BatchNorm" not in module.original_name:
        return False
    return module.training or any(p.requires_grad for p in module.parameters())


class Statistics:
    """All rounds have one size, so a trainer that has no samples can join in without the model."""

    def __init__(self, peers: Peers, samples: Callable[[], float | None]) -> None:
        """`samples` returns what the present pass will weigh in its step, if that is known."""
        self._peers, self.samples = peers, samples
        self._layers: dict[torch.nn.Module, str] = {}
        self._size = 0
        # What this trainer and all trainers were taken to weigh, over the step's rounds.
        self.weight = self.all_weights = 0.0

    def share(self, layers: dict[str, torch.nn.Module]) -> None:
        """Makes these layers use the global batch. Every trainer calls it alike."""
        for name, layer in layers.items():
            if layer not in self._layers:
                self._peers.connect()
                layer.forward = _Forward(layer, self, 2 * len(self._layers))
                self._layers[layer] = name
                self._size = max(self._size, _HEADER + 2 + 2 * layer.num_features)

    def check_share(self, share: float | None) -> None:
        """Ends a step in which this trainer had this share, or None if it had no single one."""
        own, total, self.weight, self.all_weights = self.weight, self.all_weights, 0, 0
        if share is not None and total and abs(own / total - share) > 1e-3:
            raise RuntimeError(
                f"batch normalization took this trainer to have {own / total:.0%} of the batch, "
                f"but it had {share:.0%} of the step's weight; set optimizer.samples before the "
                "forward pass, to the number of samples that the loss is a mean of"
            )

    def add_up(
        self, tag: int, values: torch.Tensor, counts: Sequence[float] = ()
    ) -> tuple[torch.Tensor, list[float]]:
        """Sums `values` and up to two `counts` over the trainers. It waits for a device once."""
        if values.is_cpu:
            sums = torch.zeros(self._size, dtype=torch.float64, device="cpu")
        else:
            sums = pinned([self._size], torch.float64).zero_()
        start = _HEADER + len(counts)
        sums[:start] = torch.tensor([1, tag, tag**2, *counts], dtype=torch.float64, device="cpu")
        place = sums[start : start + len(values)].copy_(values)
        count, tags, squares = self._round(sums)
        if (tags, squares) != (count * tag, count * tag**2):
            name = list(self._layers.values())[tag // 2]
            raise RuntimeError(
                f"this trainer is in the {('forward', 'backward')[tag % 2]} pass of the batch "
                f"normalization {name!r}, but another is elsewhere; call model.eval() before "
                'evaluating on one rank, or pass batch_norm="local"'
            )
        return place.to(values.device, non_blocking=True), sums[_HEADER:start].tolist()

    def end_step(self) -> None:
        """Adds zeros to the others' rounds until they have all come here."""
        more = bool(self._layers)
        while more:
            more = self._round(torch.zeros(self._size, dtype=torch.float64, device="cpu"))[0] > 0

    def release(self) -> None:
        for layer in self._layers:
            layer.__dict__.pop("forward", None)

    def _round(self, sums: torch.Tensor) -> list[float]:
        self._peers.all_reduce(sums)
        return list(sums[:_HEADER].tolist())


class _Forward:
    """Stands in for a layer's own `forward`, which may be a subclass's."""

    def __init__(self, layer: torch.nn.Module, statistics: Statistics, tag: int) -> None:
        self._layer, self._statistics, self._tag = layer, statistics, tag

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._layer.training:
            return self._train(*args, **kwargs)
        return type(self._layer).forward(self._layer, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _train(self, *args: Any, **kwargs: Any) -> Any:
        with _Interception(self._statistics, self._tag):
            return type(self._layer).forward(self._layer, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is a plain one."""
        return functools.partial, (type(self._layer).forward, self._layer)


class _Interception(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, statistics: Statistics, tag: int) -> None:
        super().__init__()
        self._statistics, self._tag = statistics, tag

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (self._normalize if func is functional.batch_norm else func)(*args, **kwargs or {})

    def _normalize(
        self,
        x: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        if not training:
            return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
        samples = self._statistics.samples()
        samples = len(x) if samples is None else samples
        count, mean, variance = self._moments(x.detach(), samples)
        if running_mean is not None and running_var is not None and count > 0:
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
        add_up = functools.partial(self._statistics.add_up, self._tag + 1)
        moments = mean.float(), variance.float()
        return _Normalize.apply(x, weight, bias, *moments, eps, count, samples, add_up)

    def _moments(self, x: torch.Tensor, samples: float) -> tuple[float, torch.Tensor, torch.Tensor]:
        channels = x.shape[1]
        count = x.numel() // channels
        if count > 0:
            variance, mean = (
                m.double() for m in torch.var_mean(x.float(), _others(x), correction=0)
            )
            own = torch.cat([count * mean, count * (variance + mean**2)])
        else:
            own = torch.zeros(2 * channels, dtype=torch.float64, device=x.device)
        sums, (total, weights) = self._statistics.add_up(self._tag, own, [count, samples])
        if total == 1:
            raise ValueError("batch normalization needs more than 1 value per channel to train")
        self._statistics.weight += samples
        self._statistics.all_weights += weights
        mean, square = (sums / max(total, 1)).chunk(2)
        return total, mean, (square - mean**2).clamp(min=0)


def _others(x: torch.Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


class _Normalize(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        count: float,
        samples: float,
        add_up: Callable[[torch.Tensor], tuple[torch.Tensor, list[float]]],
    ) -> torch.Tensor:
        scale, shift = (None if p is None else p.float() for p in (weight, bias))
        context.save_for_backward(x, scale, mean, (variance + eps).rsqrt())
        context.count, context.samples, context.add_up = count, samples, add_up
        return functional.batch_norm(x, mean, variance, scale, shift, eps=eps)

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('create_graph=True needs batch_norm="local"')
        x, scale, mean, inverse = context.saved_tensors
        shape = (-1,) + (1,) * (x.dim() - 2)
        dy, normal = dy.float(), (x - mean.view(shape)) * inverse.view(shape)
        d_bias, d_weight = dy.sum(_others(x)), (dy * normal).sum(_others(x))
        # Each trainer's loss is a mean over its own samples, and the step will weigh its gradients
        # by their number. What it takes from the others must be in the same unit.
        samples = context.samples
        sums, _ = context.add_up(samples * torch.cat([d_bias, d_weight]).double())
        shift, slope = (sums / (samples * context.count or 1)).float().chunk(2)
        dx = torch.addcmul(dy - shift.view(shape), normal, slope.view(shape), value=-1)
        dx *= (inverse if scale is None else inverse * scale).view(shape)
        given = zip(context.needs_input_grad, (dx, d_weight, d_bias), strict=False)
        return *(gradient if needed else None for needed, gradient in given), *[None] * 6
