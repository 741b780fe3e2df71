"""The modules for one table each, which stand in for PyTorch's embeddings."""

from typing import Any

import torch
from torch.nn import functional

from gradwire.torch._ids import Ids
from gradwire.torch._lookup import Lookup, look_up
from gradwire.torch._table import Table


def _look_up_alone(table: Table, ids: Ids) -> tuple[Lookup, torch.Tensor]:
    """The same exchange brings the rows of the lookups that are expected to follow."""
    lookup, guesses = Lookup(table, ids), table._link.guesses if table._link else None
    following = guesses.following(table, ids) if guesses else []
    return lookup, look_up([lookup], [Lookup(*guess) for guess in following])[0]


class Embedding(Table):
    """As `torch.nn.Embedding`, with a row for any 64-bit id.

    New rows are uniform in [-uniform, uniform). With no `optimizer` of its own, the table is
    trained as its parameter group says. The limits mean what the job flags of the same names do.
    `row_type` is how the pservers store the rows: "float32" or "bf16".

    A negative `padding_idx` is the id with the same bits. `sparse` and `norm_type` change nothing,
    and `max_norm` and `scale_grad_by_freq` are refused.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: Ids) -> torch.Tensor:
        return _look_up_alone(self, ids)[1]


class EmbeddingBag(Table):
    """As `torch.nn.EmbeddingBag`, with the further arguments of `Embedding`."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **table: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be sum, mean or max, not {mode!r}")
        super().__init__(name, dim, **table)
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        ids: Ids,
        offsets: Ids | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._pool(*_look_up_alone(self, ids), offsets, per_sample_weights)

    def _pool(
        self,
        lookup: Lookup,
        rows: torch.Tensor,
        offsets: Ids | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, device = rows.view(-1, self.dim), rows.device
        places, padding_place = torch.arange(len(rows), device=device), None
        if lookup.padding is not None:
            # PyTorch leaves out one index, so all the padding takes the place of the first.
            padding_place = int(lookup.padding.numpy().argmax())
            places.masked_fill_(lookup.padding.to(device), padding_place)
        return functional.embedding_bag(
            places.view(lookup.shape),
            rows,
            None if offsets is None else torch.as_tensor(offsets, dtype=torch.int64, device=device),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding_place,
        )
