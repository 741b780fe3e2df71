import sys


class CollectiveError(RuntimeError):
    """A call failed, as when a rank has died. The group cannot be used any more."""


class InvalidCallError(CollectiveError, ValueError):
    """The ranks' calls make no sense, or do not fit together. The group stays usable."""


class JobError(RuntimeError):
    """A job on the pservers has failed, as when a process has died. It cannot go on."""


class Restart(SystemExit):
    """Another process has been restarted. A loop cannot rewind, so this one exits to follow it."""

    STATUS = 75

    def __init__(self, cause: str) -> None:
        super().__init__(self.STATUS)
        print(f"exiting to be restarted, because of {cause}", file=sys.stderr)


class LaunchError(RuntimeError):
    """A rank that `dist.launcher` started has failed. The message has its traceback."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
