class CollectiveError(RuntimeError):
    """A call failed, as when a rank has died. The group cannot be used any more."""


class InvalidCallError(CollectiveError, ValueError):
    """The ranks' calls make no sense, or do not fit together. The group stays usable."""


class JobError(RuntimeError):
    """A job on the pservers has failed, as when a process has died. It cannot go on."""


class LaunchError(RuntimeError):
    """A rank that `dist.launcher` started has failed. The message has its traceback."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
