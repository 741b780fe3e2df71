"""Keeps the trainers' copies equal, of what the pservers do not keep equal for them."""

from collections.abc import Sequence

import torch

from gradwire.torch._checksums import checksum_of
from gradwire.torch._local_state import get_local_state, set_local_state
from gradwire.torch._mirror import check_plain, slots_of
from gradwire.torch._peers import Peers
from gradwire.torch._remote import Remote
from gradwire.torch._update import Update


class TrainerCopies:
    """That is what the trainers' own optimizers update, and the models that joined the job later.

    Copies differ after a trainer has sat a step out, after an edit on one trainer, and between
    processors that round differently. The lowest-numbered trainer that has worked then counts.
    """

    def __init__(self, remote: Remote, peers: Peers | None) -> None:
        """There are no `peers` if this trainer steps alone."""
        self._remote, self._peers = remote, peers
        # Where each tensor lies that the pservers do not have, by its name.
        self._slots: dict[str, tuple[dict[str, torch.Tensor], str]] = {}

    def add_model(self, model: torch.nn.Module, prefix: str, *, from_trainer_0: bool) -> None:
        """Follows those of the model's tensors that the pservers do not have."""
        known = {id(holder[key]) for holder, key in self._slots.values()}
        known |= {id(mirror.tensor) for mirror in self._remote.mirrors}
        known |= {id(table.handle) for table in self._remote.tables}
        new = []
        for name, holder, key in slots_of(model):
            if (x := holder[key]) is not None and id(x) not in known:
                check_plain(name, x)
                known.add(id(x))
                self._slots[prefix + name] = holder, key
                new.append(x)
        if self._peers and from_trainer_0:
            self._peers.broadcast(new, 0)

    def named_tensors(self) -> dict[str, torch.Tensor]:
        return {name: holder[key] for name, (holder, key) in self._slots.items()}

    def checksums(self, update: Update) -> list[int]:
        """Of what the optimizer trains, and of the later models' buffers."""
        return [checksum_of(_trained(update)), checksum_of(self._buffers())]

    def align(self, update: Update, checksums: Sequence[list[int] | None]) -> None:
        """Takes each trainer's checksums, or None for one that has sat the step out."""
        source, right = next((rank, sums) for rank, sums in enumerate(checksums) if sums)
        if any(sums is None or sums[0] != right[0] for sums in checksums):
            self.take_from(source, update, update.dense)
        if self._peers and any(sums is None or sums[1] != right[1] for sums in checksums):
            self._peers.broadcast(self._buffers(), source)

    def take_from(self, source: int, update: Update, weights: Sequence[torch.Tensor]) -> None:
        """Gives every trainer the optimizer's state and these weights, as `source` has them."""
        if not self._peers:
            return
        self._peers.broadcast(weights, source)
        is_source = self._peers.rank == source
        own = get_local_state(update.optimizer) if is_source else None
        state = self._peers.broadcast_object(own, source)
        if not is_source:
            set_local_state(update.optimizer, state, with_settings=True)

    def _buffers(self) -> list[torch.Tensor]:
        return [x for x in self.named_tensors().values() if not isinstance(x, torch.nn.Parameter)]


def _trained(update: Update) -> list[torch.Tensor]:
    return [parameter for parameter in update.dense if parameter.requires_grad]
