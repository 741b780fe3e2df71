"""Optimizers and tables, as proto/plan.proto and proto/program.proto describe them."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass


def _fields(**values: float) -> str:
    return " ".join(f"{name}: {float(value)!r}" for name, value in values.items())


@dataclass
class Optimizer:
    """Its figures may be changed between steps, on all trainers alike."""

    lr: float
    _: KW_ONLY
    weight_decay: float = 0

    def _kind(self) -> tuple[str, str]:
        """The message's name, and its further fields."""
        raise NotImplementedError

    def _text(self) -> str:
        kind, own = self._kind()
        return (
            f"groups {{ {kind} {{ {_fields(lr=self.lr, weight_decay=self.weight_decay)} {own} }} }}"
        )


@dataclass(kw_only=True)
class SGD(Optimizer):
    """As `torch.optim.SGD`."""

    momentum: float = 0
    nesterov: bool = False

    def _kind(self) -> tuple[str, str]:
        return "sgd", f"{_fields(momentum=self.momentum)} nesterov: {bool(self.nesterov)}"


@dataclass(kw_only=True)
class Adam(Optimizer):
    """As `torch.optim.Adam`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _kind(self) -> tuple[str, str]:
        beta1, beta2 = self.betas
        decoupled = isinstance(self, AdamW)
        return "adam", f"{_fields(beta1=beta1, beta2=beta2, eps=self.eps)} decoupled: {decoupled}"


@dataclass(kw_only=True)
class AdamW(Adam):
    """As `torch.optim.AdamW`, but with no decay unless it is given."""


@dataclass(kw_only=True)
class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    eps: float = 1e-10

    def _kind(self) -> tuple[str, str]:
        return "adagrad", _fields(eps=self.eps)


@dataclass(kw_only=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad for tables, with one sum for each row. It grows by the mean squared gradient."""

    eps: float = 1e-10

    def _kind(self) -> tuple[str, str]:
        return "rowwise_adagrad", _fields(eps=self.eps)


@dataclass(kw_only=True)
class Ftrl(Optimizer):
    """FTRL-Proximal."""

    l1: float = 0
    l2: float = 0
    beta: float = 1

    def _kind(self) -> tuple[str, str]:
        return "ftrl", _fields(l1=self.l1, l2=self.l2, beta=self.beta)


def hyperparameters(optimizers: Iterable[Optimizer], clip_norm: float | None) -> str:
    groups = " ".join(optimizer._text() for optimizer in optimizers)
    return f"{groups} average: true {_fields(clip_norm=clip_norm or 0)}"


@dataclass(frozen=True)
class Table:
    """A row of `width` for any 64-bit id. New rows are uniform in [-uniform, uniform).

    The limits mean what the job flags of the same names do, and 0 turns each off. `row_type` is
    how the pservers store the values: "float32", or "bf16" with stochastic rounding.
    """

    width: int
    _: KW_ONLY
    uniform: float = 0.01
    optimizer: Optimizer | None = None
    admit_after: int = 0
    expire_after: int = 0
    max_rows: int = 0
    row_type: str = "float32"

    def __post_init__(self) -> None:
        if self.row_type not in ("float32", "bf16"):
            raise ValueError(f'row_type must be "float32" or "bf16", not {self.row_type!r}')

    def _text(self) -> str:
        limits = " ".join(
            f"{name}: {getattr(self, name):d}"
            for name in ("admit_after", "expire_after", "max_rows")
        )
        rows = f'width: {self.width:d} type: "{self.row_type}" {_fields(uniform=self.uniform)}'
        return f"{rows} limits {{ {limits} }}"
