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

# An address and a number of elements.
_RawSpan = tuple[int, int]

class Client:
    rank: int
    world_size: int
    steps: int
    def __init__(
        self,
        mode: int,
        staleness: int,
        seed: int,
        tensors: Sequence[tuple[str, _RawSpan, int]],
        tables: Sequence[tuple[str, str, int]],
        hyperparameters: str,
        /,
    ) -> None: ...
    def push(self, tensor: int, gradient: _RawSpan, /) -> None: ...
    def push_rows(self, table: int, ids: _RawSpan, gradients: _RawSpan, /) -> None: ...
    def pull_rows(self, table: int, ids: _RawSpan, values: _RawSpan, training: bool, /) -> None: ...
    def set_hyperparameters(self, text: str, /) -> None: ...
    def wait(self, weight: float, /) -> None: ...
    def catch_up(self) -> None: ...
    def export(self, table: int, /) -> tuple[bytearray, bytearray]: ...
    def finish(self) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def abandon(self) -> None: ...
