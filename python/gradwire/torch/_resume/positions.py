"""Where a job's `gw.DataLoader`s are, and where they go on after a restart."""

import math
import weakref
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from gradwire.torch._loader import Batch, Cursor, DataLoader, seeded
from gradwire.torch._resume.generators import get_generators, set_generators

# One loader's entry in a checkpoint. "settings" and "samples" say which loader it is, "at" has the
# run, the epoch and the batch that come next, and "generators" are as they were at that batch.
Entry = dict[str, Any]
_SAMPLES = 16


class Positions:
    """A batch counts as trained once it has been handed out and a step has followed."""

    def __init__(self, saved: list[Entry], *, saves: bool) -> None:
        self._entries, self._saves = saved, saves
        self._entry_of: weakref.WeakKeyDictionary[DataLoader, Entry] = weakref.WeakKeyDictionary()
        # The saved entries that no loader has taken, and those of loaders that have not trained.
        self._unclaimed, self._resuming = list(saved), list(saved)
        self._strangers: weakref.WeakSet[DataLoader] = weakref.WeakSet()
        # The passes that have handed out a batch since the last step, with the latest last.
        self._fetched: dict[Cursor, None] = {}
        self._trained: Cursor | None = None
        # The entry of the loader whose batch the last step had.
        self._main = next((entry for entry in saved if entry["is_main"]), None)
        self._knows_epoch = False

    def resume_point(self, loader: DataLoader) -> Cursor | None:
        if self._unclaimed and loader not in self._entry_of and loader not in self._strangers:
            self._claim(loader)
        if (entry := self._entry_of.get(loader)) and self._is_resuming(entry):
            return Cursor(loader, *entry["at"])
        # A loader that is made anew for each epoch shuffles anew, as PyTorch's does.
        if (last := self._trained) and last.run == 0 and _succeeds(loader, last.loader):
            if loader.dataset is last.loader.dataset and last.loader in self._entry_of:
                self._entry_of[loader] = self._entry_of[last.loader]
            return Cursor(loader, 0, last.epoch + 1)
        return None

    def mark(self, batch: Batch) -> bool:
        """Has the coming checkpoint resume at this batch, if it may be the next step's first."""
        cursor, entry = batch.cursor, self._entry_of.get(batch.cursor.loader)
        if entry is None or cursor in self._fetched or self._is_resuming(entry):
            return False
        entry.update(at=[cursor.run, cursor.epoch, cursor.index - 1], generators=get_generators())
        return True

    def on_batch(self, batch: Batch) -> bool:
        """Returns whether this is the batch at which the job resumes."""
        cursor, entry = batch.cursor, self._entry_of.get(batch.cursor.loader)
        self._fetched[cursor] = self._fetched.pop(cursor, None)
        at = [cursor.run, cursor.epoch, cursor.index - 1]
        if entry is None or not self._is_resuming(entry) or at != entry["at"]:
            return False
        # A loop that counts its own epochs can go on only within the first.
        self._knows_epoch |= cursor.run > 0 or (cursor.epoch == 0 and len(self._entries) == 1)
        if entry["generators"]:
            set_generators(entry["generators"])
        return True

    def after_step(self) -> None:
        cursors = list(self._fetched)
        for cursor in cursors:
            if not cursor.is_open and cursor is not cursors[-1]:
                continue
            cursor.has_trained, self._trained = True, cursor
            if self._saves:
                self._main = self._entry_of.get(cursor.loader) or self._add(cursor.loader)
                self._resuming = [entry for entry in self._resuming if entry is not self._main]
                ended = cursor.index == len(cursor.loader)
                at = [cursor.run, cursor.epoch + ended, 0 if ended else cursor.index]
                self._main.update(at=at, generators=None)
        self._fetched.clear()

    def state_dict(self) -> list[Entry]:
        # The coming step may be the first of another loader.
        goes_on = all(cursor.loader in self._entry_of for cursor in self._fetched)
        return [{**entry, "is_main": goes_on and entry is self._main} for entry in self._entries]

    def check_resumed(self) -> bool:
        """Returns whether a loader has told the script where to go on. Raises for other data."""
        if any(entry is self._main for entry in self._unclaimed):
            raise RuntimeError(
                "the checkpoint is of a job whose gw.DataLoader had other data, or another batch "
                "size, seed or order. To go on from it with this data, give it as --continue_from, "
                "with a new --checkpoint_dir"
            )
        return self._knows_epoch or any(cursor.run > 0 for cursor in self._fetched)

    def _is_resuming(self, entry: Entry) -> bool:
        return any(entry is other for other in self._resuming)

    def _add(self, loader: DataLoader) -> Entry:
        entry = self._entry_of[loader] = _identify(loader)
        self._entries.append(entry)
        return entry

    def _claim(self, loader: DataLoader) -> None:
        own = _identify(loader)
        for place, entry in enumerate(self._unclaimed):
            # Another processor may round a data set's own arithmetic differently.
            pairs = zip(entry["samples"], own["samples"], strict=False)
            if entry["settings"] == own["settings"] and all(
                math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6) for a, b in pairs
            ):
                self._entry_of[loader] = self._unclaimed.pop(place)
                return
        self._strangers.add(loader)


def _settings(loader: DataLoader) -> list[object]:
    return [len(loader.dataset), len(loader), loader.batch_size, loader.shuffle, loader.seed]


def _succeeds(loader: DataLoader, earlier: DataLoader) -> bool:
    return loader is not earlier and _settings(loader) == _settings(earlier)


def _identify(loader: DataLoader) -> Entry:
    size = len(loader.dataset)
    first, second = (_summarize_samples(loader.dataset, size) for _ in range(2))
    return {
        "settings": _settings(loader),
        # A data set with a random generator of its own cannot be told by its samples.
        "samples": first if first == second else [],
    }


def _summarize_samples(dataset: Any, size: int) -> list[float]:
    """The means of the arrays and numbers in a few samples, and checksums of their texts."""
    with seeded(0):
        indices = np.linspace(0, size - 1, min(size, _SAMPLES)).astype(int).tolist()
        leaves = tree_leaves([dataset[index] for index in indices])
    numbers = []
    for leaf in leaves:
        if isinstance(leaf, str | bytes):
            numbers.append(float(zlib.crc32(repr(leaf).encode()) % 9973))
        elif torch.is_tensor(leaf) and not leaf.is_complex():
            numbers.append(leaf.detach().to_dense().double().mean().nan_to_num().item())
        elif isinstance(leaf, int | float | np.number | np.ndarray):
            array = np.asarray(leaf)
            if array.dtype.kind in "biuf" and array.size:
                numbers.append(float(np.nan_to_num(array.mean(dtype=np.float64))))
    return numbers
