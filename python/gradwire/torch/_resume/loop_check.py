"""Refuses a resumed script that would begin its loop again, or that has other data."""

from typing import Any

from gradwire.torch._resume.input_files import check_same_inputs, input_files

State = dict[str, Any]


class LoopCheck:
    def __init__(self, saved: State, checkpoint_dir: str) -> None:
        """`saved` is empty unless the job resumes."""
        self._saved, self._folder = saved, checkpoint_dir
        self._present = input_files(checkpoint_dir) if checkpoint_dir else {}
        self._has_asked = False
        # Checksums of the model's input in the job's first step, and in the coming one.
        self._first_data: int | None = saved.get("first_data")
        self.next_data: int | None = None

    def on_step_count(self) -> None:
        """The script has asked how far the job has come, and may now find no step left."""
        self._check_inputs()
        self._has_asked = True

    def before_first_step(self, steps: int, *, has_loader: bool, has_own_position: bool) -> None:
        """`has_loader` says that a `gw.DataLoader` has gone on where the job was."""
        self._check_inputs()
        expected = self._saved.get("next_data")
        repeats_first_batch = self.next_data == self._first_data and expected != self.next_data
        seems_right = (self._has_asked or has_own_position) and not (
            expected and repeats_first_batch
        )
        if steps > 0 and not has_loader and not seems_right:
            raise RuntimeError(
                f"the job resumes from a checkpoint of step {steps}, but the script's loop would "
                "begin again on top of it. Loop over loader.epochs(n) of a gw.DataLoader, or over "
                "range(optimizer.step_count, steps). A script that resumes from checkpoints of its "
                "own, as with Lightning or Hugging Face, needs no --checkpoint_dir. To train anew "
                "on these weights, give the checkpoint as --continue_from, with a new "
                "--checkpoint_dir"
            )
        self._first_data = self._first_data or self.next_data
        self._saved = {**self._saved, "finished": False}

    def state_dict(self, *, finished: bool) -> State:
        # What the script has made or changed since the job began is no input.
        inputs = self._saved.get("inputs", self._present)
        unchanged = input_files(self._folder).values() if finished else inputs.values()
        return {
            "finished": finished,
            "inputs": {name: x for name, x in inputs.items() if x in unchanged},
            "first_data": self._first_data,
            "next_data": None if finished else self.next_data,
        }

    def _check_inputs(self) -> None:
        # A job that has crashed must resume, whatever its script has written meanwhile.
        if self._saved.get("finished"):
            check_same_inputs(self._saved["inputs"], self._present)
