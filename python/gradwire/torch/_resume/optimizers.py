"""An optimizer's entry in a script's state."""

from typing import Any

from gradwire.torch._local_state import get_local_state, set_local_state, settings_of
from gradwire.torch._update import Update

Entry = dict[str, Any]


def save_optimizer(update: Update, *, whole: bool) -> Entry:
    """Only with `whole` does it have the state of an optimizer on the trainers."""
    entry = {
        "kind": update.name,
        "steps": update.steps,
        "groups": [settings_of(group) for group in update.optimizer.param_groups],
        "reads": (update.reads_norm, update.reads_after_step),
    }
    if whole and not update.on_pservers:
        entry["weights"] = [parameter.detach() for parameter in update.unmirrored()]
        entry["state"] = get_local_state(update.optimizer)
    return entry


def restore_counts(update: Update, entry: Entry) -> None:
    """Release 0.1.0 saved none of these."""
    update.steps = entry.get("steps", update.steps)
    update.reads_norm, update.reads_after_step = entry.get("reads", (False, False))


def restore_state(update: Update, entry: Entry, *, with_settings: bool) -> None:
    """Takes the state and the weights out of a whole entry."""
    saved, own = len(entry["groups"]), len(update.optimizer.param_groups)
    if (entry["kind"], saved) != (update.name, own):
        raise ValueError(
            f"the checkpoint is of another optimizer: it has {entry['kind']} with {saved} groups, "
            f"and this script {update.name} with {own}"
        )
    parameters, weights = update.unmirrored(), entry.pop("weights")
    if [p.shape for p in parameters] != [x.shape for x in weights]:
        raise ValueError(f"the checkpoint is of another model: {update.name} has other parameters")
    for parameter, values in zip(parameters, weights, strict=True):
        # A frozen one may change in the forward pass, so its model has kept it from before.
        if parameter.requires_grad:
            parameter.detach().copy_(values)
    set_local_state(update.optimizer, entry.pop("state"), with_settings=with_settings)
