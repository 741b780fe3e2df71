"""Checks, from their notes, that the trainers' steps add up to one process's."""

import math
import warnings
from collections.abc import Collection, Mapping

from gradwire.torch._gradients.samples import Basis
from gradwire.torch._rounds import Note, Want

Workers = Mapping[int, Note]


def common_want(workers: Workers) -> Note:
    """Returns the first note, if all trainers want the same."""
    (first_rank, first), *others = workers.items()
    for rank, note in others:
        if (note.want, note.optimizer) != (first.want, first.optimizer):
            raise RuntimeError(
                f"the trainers are out of step: trainer {first_rank} is {first.want.value} "
                f"(optimizer {first.optimizer + 1}), but trainer {rank} is {note.want.value} "
                f"(optimizer {note.optimizer + 1}); all must step the same optimizers in the same "
                "order"
            )
    return first


def check_weights(workers: Workers) -> None:
    """Raises unless weighing the trainers as their notes say gives one process's gradient."""
    counted = {rank: note for rank, note in workers.items() if note.weight > 0}
    notes = counted.values()
    if len({tuple(note.source) for note in notes if note.source}) > 1:
        raise RuntimeError(
            "the trainers' gw.DataLoaders are not at the same batch; give them the same data set, "
            "batch size and seed. To skip a step, decide by what all trainers share, such as the "
            "result of clip_grad_norm_"
        )
    bases, same_rows = {note.basis for note in notes}, len({note.rows for note in notes}) <= 1
    if bases <= {Basis.GIVEN} or bases == {Basis.SCALED}:
        return
    if bases == {Basis.LOADER}:
        # Rows that are equal on all trainers count something else than samples, such as time.
        is_right = same_rows or _are_close([note.rows / note.weight for note in notes], 1e-9)
    else:
        is_right = same_rows and len({note.weight for note in notes}) == 1
    if not is_right:
        raise uneven_parts(", ".join(f"{n.rows} on trainer {rank}" for rank, n in counted.items()))


def uneven_parts(sizes: str) -> RuntimeError:
    return RuntimeError(
        f"the trainers' parts of the batch seem to differ in size ({sizes}); call "
        "optimizer.step(samples=len(x)) on every trainer, or give the model whole batches of a "
        "gw.DataLoader"
    )


def check_whole_batch(workers: Workers, trainers: int) -> None:
    """Raises if a trainer has left a loop over a `gw.DataLoader`, with its part of the batch."""
    notes = workers.values()
    total = max(note.source[-1] if note.source else 0 for note in notes)
    if len(workers) < trainers and sum(note.weight for note in notes) < total:
        absent = min(set(range(trainers)).difference(workers))
        raise RuntimeError(
            f"trainer {absent} has left the loop over a gw.DataLoader, so its part of each batch "
            "is missing. Decide to stop by what all trainers share, such as a validation loss from "
            "PyTorch's own DataLoader"
        )


def check_updates(workers: Workers) -> None:
    """Raises if the trainers have used the merged gradient in different ways."""
    rates = [note.rates for note in workers.values()]
    if not _are_close(rates, 1e-6):
        raise RuntimeError(
            f"the trainers disagree on the learning rates, whose sums are {rates}; give every "
            "trainer's scheduler the same steps and the same metric"
        )
    norms = [n.norm for n in workers.values() if n.norm is not None and n.want is Want.STEP]
    # A 16-bit norm has only so many digits.
    if not _are_close(norms, 1e-2):
        raise RuntimeError(
            "the trainers have edited the merged gradient in different ways, which gives it norms "
            f"from {min(norms):.4g} to {max(norms):.4g}; put what is particular to a trainer into "
            "its loss"
        )


def warn_of_equal_inputs(workers: Workers) -> None:
    inputs = [note.data for note in workers.values()]
    if len(inputs) > 1 and len(set(inputs)) == 1 and inputs[0] is not None:
        warnings.warn(
            "all trainers have given the model the same input, so more trainers bring no more "
            "data; divide each batch among them with gw.DataLoader, or tell your framework how "
            "many there are. If the input is noise, seed each trainer differently",
            stacklevel=2,
        )


def _are_close(values: Collection[float], tolerance: float) -> bool:
    return not values or math.isclose(min(values), max(values), rel_tol=tolerance)
