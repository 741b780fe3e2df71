from collections.abc import Callable, Sequence

# Type, shape and address.
_RawArray = tuple[int, Sequence[int], int] | None

class Options:
    rank: int
    world_size: int
    master_addr: str
    master_port: int
    @property
    def timeout(self) -> float: ...
    @staticmethod
    def from_environment() -> Options: ...

class Result:
    has_array: bool
    dtype: int
    shape: list[int]
    rows: list[int]
    note: str
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Work:
    def wait(self, timeout: float, /) -> Result | None: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...

class Group:
    def start(
        self,
        kind: str,
        source: _RawArray,
        output: _RawArray,
        root: int,
        op: int,
        tag: int,
        ragged: bool,
        splits: Sequence[int],
        label: str,
        note: str,
        /,
    ) -> Work: ...

class Connection:
    def __init__(
        self, options: Options, timeout: float, exchange: Callable[[str], list[str]] | None, /
    ) -> None: ...
    def addresses(self) -> list[str]: ...
    def world(self) -> Group: ...
    def new_group(self, ranks: Sequence[int], /) -> Group: ...
    def close(self) -> None: ...
    def abandon(self) -> bool: ...
