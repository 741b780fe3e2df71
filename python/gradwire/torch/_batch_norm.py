"""Batch normalization over all trainers' samples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from gradwire._arrays import Staged
from gradwire._errors import CollectiveError
from gradwire._group import World
from gradwire.torch._device import pinned

# A round begins with how many trainers are at a layer, and the sums of their tags and of the tags'
# squares, which show whether all are at the same one.
_HEADER = 3


def layers_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    base = torch.nn.modules.batchnorm._BatchNorm
    return {name: module for name, module in model.named_modules() if isinstance(module, base)}


class Statistics:
    """All rounds have one size, so a trainer that has no samples can join in without the model."""

    def __init__(
        self, world: World, layers: dict[str, torch.nn.Module], on_failure: Callable[[], None]
    ) -> None:
        self._world, self._layers, self._on_failure = world, layers, on_failure
        self._size = _HEADER + 2 + 2 * max(layer.num_features for layer in layers.values())
        # This trainer's samples and all trainers', over the step's rounds.
        self.rows = self.all_rows = 0.0
        for tag, layer in enumerate(layers.values()):
            layer.forward = _Forward(layer, self, 2 * tag)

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
            raise RuntimeError(
                f"this trainer is in the {('forward', 'backward')[tag % 2]} pass of the batch "
                f"normalization {list(self._layers)[tag // 2]!r}, but another is elsewhere; call "
                'model.eval() before evaluating on one rank, or pass batch_norm="local"'
            )
        return place.to(values.device, non_blocking=True), sums[_HEADER:start].tolist()

    def end_step(self) -> None:
        """Adds zeros to the others' rounds until they have all come here."""
        while self._round(torch.zeros(self._size, dtype=torch.float64, device="cpu"))[0]:
            pass

    def release(self) -> None:
        for layer in self._layers.values():
            layer.__dict__.pop("forward", None)

    def close(self) -> None:
        self._world.close()

    def _round(self, sums: torch.Tensor) -> list[float]:
        staged = Staged(sums)
        try:
            self._world.group._start("all_reduce", staged, output=staged).wait()
        except CollectiveError:
            self._on_failure()
            raise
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
        count, mean, variance = self._moments(x.detach())
        if running_mean is not None and running_var is not None and count > 0:
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
        add_up = functools.partial(self._statistics.add_up, self._tag + 1)
        return _Normalize.apply(x, weight, bias, mean.float(), variance.float(), eps, count, add_up)

    def _moments(self, x: torch.Tensor) -> tuple[float, torch.Tensor, torch.Tensor]:
        channels = x.shape[1]
        count = x.numel() // channels
        if count > 0:
            variance, mean = (
                m.double() for m in torch.var_mean(x.float(), _others(x), correction=0)
            )
            own = torch.cat([count * mean, count * (variance + mean**2)])
        else:
            own = torch.zeros(2 * channels, dtype=torch.float64, device=x.device)
        sums, (total, rows) = self._statistics.add_up(self._tag, own, [count, len(x)])
        if total == 1:
            raise ValueError("batch normalization needs more than 1 value per channel to train")
        self._statistics.rows += len(x)
        self._statistics.all_rows += rows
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
        add_up: Callable[[torch.Tensor], tuple[torch.Tensor, list[float]]],
    ) -> torch.Tensor:
        scale, shift = (None if p is None else p.float() for p in (weight, bias))
        context.save_for_backward(x, scale, mean, (variance + eps).rsqrt())
        context.count, context.add_up = count, add_up
        return functional.batch_norm(x, mean, variance, scale, shift, eps=eps)

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('create_graph=True needs batch_norm="local"')
        x, scale, mean, inverse = context.saved_tensors
        shape = (-1,) + (1,) * (x.dim() - 2)
        dy, normal = dy.float(), (x - mean.view(shape)) * inverse.view(shape)
        d_bias, d_weight = dy.sum(_others(x)), (dy * normal).sum(_others(x))
        # Each trainer's loss is a mean over its own samples, and the pservers will weigh its
        # gradients by their number. What it takes from the others must be in the same unit.
        rows = len(x)
        sums, _ = context.add_up(rows * torch.cat([d_bias, d_weight]).double())
        shift, slope = (sums / max(1, rows * context.count)).float().chunk(2)
        dx = torch.addcmul(dy - shift.view(shape), normal, slope.view(shape), value=-1)
        dx *= (inverse if scale is None else inverse * scale).view(shape)
        given = zip(context.needs_input_grad, (dx, d_weight, d_bias), strict=False)
        return *(gradient if needed else None for needed, gradient in given), *[None] * 5
