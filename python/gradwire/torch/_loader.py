"""A loader that divides each global batch among the trainers, and that a job can resume."""

import contextlib
import gc
import itertools
import operator
import random
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils import data

from gradwire._options import describe


@dataclass(eq=False)
class Cursor:
    """How far one pass over a loader has come."""

    loader: "DataLoader"
    # Which call of `epochs` it is in, from 1. It is 0 in a loop that counts its own epochs.
    run: int
    epoch: int
    # The next batch.
    index: int = 0
    # A checksum of the epoch's order.
    order: int = 0
    is_open: bool = True
    has_trained: bool = False


@dataclass(frozen=True, eq=False)
class Batch:
    # The samples of this trainer's part, and of the global batch.
    size: int
    total: int
    cursor: Cursor


class Consumer(Protocol):
    """A job, as its loaders see it."""

    def resume_point(self, loader: "DataLoader") -> Cursor | None:
        """Where a loader that has not trained yet should begin, if not at its start."""

    def on_batch(self, batch: Batch) -> None: ...

    def after_epochs(self) -> None:
        """A loop over `DataLoader.epochs` that has trained has come to its end."""


consumers: weakref.WeakSet[Consumer] = weakref.WeakSet()


class DataLoader:
    """As `torch.utils.data.DataLoader`, but `batch_size` is the global batch.

    Each trainer gets its own part of every batch, and `step` learns that part's size. The order
    follows from `seed` and the epoch alone. A `sampler` or `batch_sampler` is of the whole data
    set, and other keywords are PyTorch's.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise TypeError(
                "gw.DataLoader needs a data set with indices; divide an IterableDataset by "
                "optimizer.rank, and call step(samples=len(x))"
            )
        if isinstance(getattr(batch_sampler, "sampler", sampler), data.DistributedSampler):
            raise ValueError("gw.DataLoader divides the data itself; drop the DistributedSampler")
        if not options.get("in_order", True):
            raise ValueError("gw.DataLoader needs in_order=True, to keep the trainers together")
        if seed is None:
            seed = generator.initial_seed() if generator else 0
        self.seed, self.shuffle = operator.index(seed), bool(shuffle)
        if shuffle and sampler is None and batch_sampler is None:
            sampler, shuffle = data.DistributedSampler(dataset, 1, 0, seed=self.seed), False
        # PyTorch checks these arguments, and makes the sampler of whole batches.
        whole = data.DataLoader(
            dataset, batch_size, shuffle, sampler, batch_sampler, drop_last=drop_last
        )
        if whole.batch_sampler is None:
            raise ValueError("gw.DataLoader needs a batch_size or a batch_sampler")
        self.dataset, self.batch_size, self.drop_last = dataset, whole.batch_size, drop_last
        self.collate_fn = collate_fn or data.default_collate
        self._batches = whole.batch_sampler
        cluster = describe({})
        self._rank, self._trainers = cluster.rank, cluster.world_size
        self._requests = _Requests()
        self._loader = data.DataLoader(
            _PartLoader(dataset, self.collate_fn),
            None,
            sampler=self._requests,
            collate_fn=_unchanged,
            # It would otherwise draw from the generator that the trainers have in common.
            generator=torch.Generator().manual_seed(_mix(self.seed, self._rank)),
            **options,
        )
        self._runs = 0
        # The pass that `epochs` has set up, and the latest pass outside it.
        self._planned: Cursor | None = None
        self._previous: Cursor | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def epochs(self, count: int) -> Iterator[int]:
        """As `range(count)`, but a job that resumes gets only the epochs that it has left."""
        self._runs += 1
        run, start = self._runs, self._resume_point()
        resumes = start is not None and start.run == run
        if start is None or start.run < run:
            start = Cursor(self, run, 0)
        try:
            for epoch in range(start.epoch, count if start.run == run else 0):
                self._planned = Cursor(self, run, epoch, start.index * (epoch == start.epoch))
                yield epoch
        finally:
            self._planned = None
        if resumes or (self._previous and self._previous.has_trained):
            for consumer in list(consumers):
                consumer.after_epochs()

    def __iter__(self) -> Iterator[Any]:
        if self._trainers > 1 and not torch.is_grad_enabled():
            warnings.warn(
                "a gw.DataLoader gives each trainer only its part of the data; evaluate with "
                "PyTorch's own DataLoader, or add up the trainers' results",
                stacklevel=2,
            )
        cursor = self._next_pass()
        with seeded(_mix(self.seed, cursor.epoch)):
            for sampler in (self._batches, getattr(self._batches, "sampler", None)):
                getattr(sampler, "set_epoch", _unchanged)(cursor.epoch)
            batches = [np.asarray(batch) for batch in itertools.islice(self._batches, len(self))]
        for batch in batches:
            cursor.order = zlib.crc32(batch.tobytes(), cursor.order)
        self._requests.items = [
            (
                _mix(self.seed, cursor.epoch, index, self._rank),
                self._part_of(batch),
                batch[0].item(),
            )
            for index, batch in itertools.islice(enumerate(batches), cursor.index, None)
        ]
        parts = self._deliver(cursor, batches, iter(self._loader))
        return _Resumed(parts, cursor.index, len(batches)) if cursor.index else parts

    def _deliver(
        self, cursor: Cursor, batches: Sequence[Any], parts: Iterator[Any]
    ) -> Iterator[Any]:
        try:
            for part in parts:
                whole = batches[cursor.index]
                cursor.index += 1
                for consumer in consumers:
                    consumer.on_batch(Batch(len(self._part_of(whole)), len(whole), cursor))
                yield part
        finally:
            cursor.is_open = False

    def _part_of(self, batch: Any) -> Any:
        """As `torch.tensor_split` divides it."""
        size, rest = divmod(len(batch), self._trainers)
        start = self._rank * size + min(self._rank, rest)
        return batch[start : start + size + (self._rank < rest)]

    def _resume_point(self) -> Cursor | None:
        return next(filter(None, (each.resume_point(self) for each in consumers)), None)

    def _next_pass(self) -> Cursor:
        """A pass that trains nothing, such as one trainer's evaluation, does not end the epoch."""
        if self._planned:
            plan, last = self._planned, self._previous
            again = last and last.has_trained and (last.run, last.epoch) == (plan.run, plan.epoch)
            cursor = Cursor(self, plan.run, plan.epoch, 0 if again else plan.index)
            cursor.has_trained = bool(again)
        elif (start := self._resume_point()) and start.run == 0:
            cursor = Cursor(self, 0, start.epoch, start.index)
        elif last := self._previous:
            cursor = Cursor(self, 0, last.epoch + (last.has_trained or not consumers))
        else:
            cursor = Cursor(self, 0, 0)
        self._previous = cursor
        return cursor


class _Resumed:
    """The rest of an epoch. An `enumerate` around it goes on counting where the job was."""

    def __init__(self, parts: Iterator[Any], skipped: int, length: int) -> None:
        self._parts, self._skipped, self._length = parts, skipped, length
        self._is_counting = False

    def __iter__(self) -> "_Resumed":
        return self

    def __next__(self) -> Any:
        if self._is_counting:
            return None
        if skipped := self._skipped:
            self._skipped, self._is_counting = 0, True
            for counter in gc.get_referrers(self):
                if type(counter) is enumerate and self._counts_from_epoch_start(counter):
                    deque(itertools.islice(counter, skipped), maxlen=0)
            self._is_counting = False
        return next(self._parts)

    def _counts_from_epoch_start(self, counter: Any) -> bool:
        """Any other start, such as `step_count`, is where the job was already."""
        start = counter.__reduce__()[1][1]
        return bool(start == 1 or start % self._length == 0)


def _mix(*numbers: int) -> int:
    return zlib.crc32(repr(numbers).encode())


def _unchanged(value: Any) -> Any:
    return value


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it the host's generators have this seed, and afterwards they are as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class _Requests:
    """The sampler of the loader within. It outlives a pass, as persistent workers need."""

    def __init__(self) -> None:
        self.items: list[tuple[int, Any, Any]] = []

    def __iter__(self) -> Iterator[tuple[int, Any, Any]]:
        return iter(self.items)


class _PartLoader:
    """A data set of parts. Each has a seed of its own, so augmentation survives a restart."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` looks for the script's own data set here."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitem__(self, request: tuple[int, Any, Any]) -> Any:
        seed, indices, example = request
        with seeded(seed):
            if len(indices) > 0:
                return self._collate(self._samples(indices.tolist()))
            one, two = (self._collate(self._samples([example] * count)) for count in (1, 2))
            return _emptied(one, two)

    def _samples(self, indices: list[Any]) -> list[Any]:
        fetch = getattr(self._dataset, "__getitems__", None)
        return list(fetch(indices)) if fetch else [self._dataset[index] for index in indices]


def _emptied(one: Any, two: Any) -> Any:
    """A batch of no samples. The batches of one and of two show which axes count them."""
    if isinstance(one, torch.Tensor | np.ndarray):
        return one[
            tuple(slice(a if a == b else 0) for a, b in zip(one.shape, two.shape, strict=True))
        ]
    if isinstance(one, Mapping):
        return type(one)({key: _emptied(one[key], two[key]) for key in one})  # type: ignore[call-arg]
    if not isinstance(one, list | tuple):
        return one
    items = list(map(_emptied, one, two)) if len(one) == len(two) else []
    return getattr(type(one), "_make", type(one))(items)
