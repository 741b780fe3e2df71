"""The modules that look up several tables in one exchange with the pservers."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex, TypeAlias

import torch

from gradwire.torch._embedding import Embedding, EmbeddingBag
from gradwire.torch._ids import Ids
from gradwire.torch._lookup import Lookup, look_up, prefetch
from gradwire.torch._table import Table

# For each key: its ids, or for a bag the arguments of its call, which begin with the ids.
Batch: TypeAlias = Mapping[str, Ids | tuple[Any, ...] | list[Any]]


class _Collection(torch.nn.Module):  # type: ignore[misc]
    """Its children are the tables, under their keys.

    Unlike a ModuleDict it allows keys such as "items" and "type", which fields often have.
    """

    # What a width stands for.
    _kind: type[Table]

    def __init__(
        self, tables: Mapping[str, int | Embedding | EmbeddingBag], **options: Any
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping):
            raise TypeError(
                f'a collection takes a dict such as {{"user": 16}}, not a {type(tables).__name__}'
            )
        if options and all(isinstance(table, torch.nn.Module) for table in tables.values()):
            raise ValueError(
                f"{next(iter(options))}= is for the tables that are given by their widths, and "
                "this collection has none; give it to each module"
            )
        for key, table in tables.items():
            self._check_key(key)
            self._modules[key] = self._table_of(key, table, options)

    def __getitem__(self, key: str) -> Table:
        if key not in self._modules:
            raise KeyError(f"the collection has no table {key!r}, only {list(self._modules)}")
        table: Table = self._modules[key]
        return table

    def __iter__(self) -> Iterator[str]:
        yield from self._modules

    def __len__(self) -> int:
        return len(self._modules)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns what each key's table would, for the keys of `batch` and in their order."""
        lookups, pooling = self._parse(batch)
        return {
            key: x.table._pool(x, rows, *pooling[key]) if key in pooling else rows
            for key, x, rows in zip(batch, lookups, look_up(lookups), strict=True)
        }

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, batch: Batch) -> None:
        """Announces a call that will come in this step or the next, and returns without waiting.

        In `async` its rows are fetched meanwhile. In the other modes they must be newer than that,
        so only its distinct ids are found ahead, while the step waits for the pservers.
        """
        prefetch(self._parse(batch)[0])

    def _parse(self, batch: Batch) -> tuple[list[Lookup], dict[str, list[Any]]]:
        """Each key's lookup, and for each bag the arguments that follow its ids."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"a collection is called with a dict, not a {type(batch).__name__}")
        lookups, pooling = [], {}
        for key, given in batch.items():
            table, ids = self[key], given
            if isinstance(table, EmbeddingBag):
                arguments = given if isinstance(given, tuple | list) else [given]
                if not 1 <= len(arguments) <= 3:
                    raise TypeError(
                        f"the bag {key!r} takes ids, (ids, offsets) or (ids, offsets, weights), "
                        f"not {len(arguments)} values"
                    )
                ids, *pooling[key] = arguments
            try:
                lookups.append(Lookup(table, ids))
            except TypeError as error:
                raise TypeError(f"{key!r}: {error}") from None
        return lookups, pooling

    def _check_key(self, key: object) -> None:
        if not isinstance(key, str):
            raise TypeError(f"a collection's keys must be strings, not {key!r}")
        if not key or "." in key or key in vars(self):
            raise ValueError(
                f"PyTorch cannot name a submodule {key!r}; use another key, whose value may be a "
                "module for a table of any name"
            )

    def _table_of(self, key: str, table: object, options: Mapping[str, Any]) -> Table:
        if isinstance(table, Table):
            if type(table).forward not in (Embedding.forward, EmbeddingBag.forward):
                raise TypeError(f"a collection would not call the own forward of {key!r}")
            return table
        if isinstance(table, bool) or not isinstance(table, SupportsIndex):
            raise TypeError(
                f"{key!r} needs a width, a gw.Embedding or a gw.EmbeddingBag, not {table!r}"
            )
        return self._kind(key, operator.index(table), **options)


class EmbeddingCollection(_Collection):
    """Several tables, which a call with a dict of ids reads in one exchange.

    A value of `tables` is a width, which stands for `Embedding(key, width, **options)`, or else a
    ready `Embedding` or `EmbeddingBag`. Several keys may have the same module.
    """

    _kind = Embedding


class EmbeddingBagCollection(_Collection):
    """As `EmbeddingCollection`, but a width stands for `EmbeddingBag(key, width, **options)`.

    A bag's value in a call is its ids, `(ids, offsets)` or `(ids, offsets, per_sample_weights)`.
    """

    _kind = EmbeddingBag
