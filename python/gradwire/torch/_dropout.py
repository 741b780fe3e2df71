"""Gives each trainer random numbers of its own within the model, and leaves the rest in common."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import torch


class Dropout:
    """Trainers that were seeded alike would draw the same masks for different samples.

    So while the model runs, PyTorch's generators get a seed from their state and the rank, and
    afterwards they get their state back. The masks follow from that state alone, so activation
    checkpointing can draw them again.
    """

    def __init__(self, rank: int, trainers: int) -> None:
        self._rank, self._trainers = rank, trainers
        self._seeds_repeat = trainers > 1
        self._model_draws = False

    def take_seeds(self, seeds: Sequence[int]) -> None:
        """Takes the seeds of all trainers, if it gets them. Distinct ones are left alone."""
        if len(seeds) == self._trainers:
            self._seeds_repeat = len(set(seeds)) < len(seeds)

    def own_numbers(self) -> contextlib.AbstractContextManager[None]:
        return self._reseeded() if self._seeds_repeat else contextlib.nullcontext()

    def state_dict(self) -> dict[str, bool]:
        return {"seeds_repeat": self._seeds_repeat, "model_draws": self._model_draws}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._seeds_repeat, self._model_draws = state["seeds_repeat"], state["model_draws"]

    @contextlib.contextmanager
    def _reseeded(self) -> Iterator[None]:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            generators += torch.cuda.default_generators
        common = [generator.get_state() for generator in generators]
        seed = zlib.crc32(common[0].numpy(), self._rank)
        fresh = [generator.manual_seed(seed).get_state() for generator in generators]
        try:
            yield
        finally:
            for generator, start, state in zip(generators, fresh, common, strict=True):
                self._model_draws = self._model_draws or not generator.get_state().equal(start)
                generator.set_state(state)
            # The next call must get another seed, whatever the size of this trainer's part was.
            if self._model_draws:
                torch.rand(1, device="cpu")
