"""What `./dev bench` compares. Each command prints its figures as a line of JSON."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
DATA = "--data=/usr/share/datasets/fashion-mnist"
LARGE = 256 << 20
GRADWIRE = "dist/bin/gradwire"


@dataclass(frozen=True)
class Case:
    """Gradwire's run, and the runs that it is measured against. All are named in `commands`."""

    title: str
    own: str
    # With the ratio that Gradwire is meant to reach, if there is one.
    peers: dict[str, float | None]
    limits: list[str] = field(default_factory=list)
    # A rate goes by the whole run's time, and any other figure by the median step.
    items: int = 0


def commands(peers: Path) -> dict[str, list[str]]:
    """`peers` has a virtual environment for TensorFlow."""

    def script(name: str, *flags: str) -> list[str]:
        return [sys.executable, str(HERE / name), *flags]

    def job(*flags: str, pservers: int = 2) -> list[str]:
        shape = ["--pservers=2", "--trainers=2", "--batch_size=128"]
        alone = ["--pservers=0", "--trainers=1", "--batch_size=64", "--copies=2"]
        return script("measure.py", *(shape if pservers else alone), "--threads=1", *flags)

    def bench(*flags: str) -> list[str]:
        return [GRADWIRE, "bench", *flags]

    def torch(*flags: str) -> list[str]:
        return script("peers/pytorch.py", *flags)

    def tensorflow(*flags: str) -> list[str]:
        return [str(peers / "tensorflow/bin/python"), str(HERE / "peers/tensorflow_ps.py"), *flags]

    def link(*flags: str) -> list[str]:
        return script("links.py", "--size=128MB", "--steps=3", "--warmup=1", *flags)

    lenet = ["--model=lenet", DATA, "--lr=0.01", "--momentum=0.9", "--steps=404"]
    wide = ["--model=wide_mlp", "--data=synthetic", "--lr=0.02", "--steps=16"]
    in_python = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "OMP_NUM_THREADS=1", GRADWIRE]
    in_python += ["launch", "--pservers=2", "--trainers=2", "--"]
    large, small = [f"--size={LARGE}", "--steps=10"], ["--size=4096", "--steps=2000"]
    return {
        "lenet": job(*lenet),
        "lenet, DDP": torch("lenet", DATA, "--steps=400"),
        "lenet, no communication": job(*lenet, pservers=0),
        "wide_mlp": job(*wide),
        "wide_mlp, TCP": job(*wide, "--transport=tcp"),
        "wide_mlp, Python": [*in_python, *script("wide_mlp.py", "--steps=16")],
        "wide_mlp, DDP": torch("wide_mlp", "--steps=12"),
        "wide_mlp, TensorFlow": tensorflow("wide_mlp", "--steps=12"),
        "wide_mlp, no communication": job(*wide, pservers=0),
        "dense 256 MB": bench("dense", *large),
        "dense 256 MB, TensorFlow": tensorflow("dense", *large),
        "256 MB, plain TCP there and back": script("limits.py", "tcp", *large),
        "dense 4 KB": bench("dense", *small),
        "dense 4 KB, TensorFlow": tensorflow("dense", *small),
        "4 KB, plain TCP there and back": script("limits.py", "tcp", *small),
        "all_reduce 256 MB": bench("all_reduce", *large, "--transport=auto"),
        "all_reduce 256 MB, gloo": torch("all_reduce", *large),
        "256 MB, memcpy": script("limits.py", "memcpy", *large),
        "all_reduce 4 KB": bench("all_reduce", *small, "--transport=auto"),
        "all_reduce 4 KB, gloo": torch("all_reduce", *small),
        "sparse": bench("sparse", "--steps=200"),
        "sparse, TensorFlow": tensorflow("sparse", "--steps=200"),
        "1 Gbit/s": link(),
        "1 Gbit/s, one pserver": link("--pservers=1"),
        "1 Gbit/s, bf16": link("--compression=bf16"),
    }


_ALONE = ["wide_mlp, no communication"]
CASES = [
    Case("lenet", "lenet", {"lenet, DDP": 2}, ["lenet, no communication"], items=128),
    Case("wide_mlp, one host", "wide_mlp", {"wide_mlp, DDP": 1.4}, _ALONE),
    Case("wide_mlp, TCP", "wide_mlp, TCP", {"wide_mlp, TensorFlow": 1.3}, _ALONE),
    Case("wide_mlp in PyTorch", "wide_mlp, Python", {"wide_mlp, DDP": 1.1}),
    Case(
        "Dense round of 256 MB, TCP",
        "dense 256 MB",
        {"dense 256 MB, TensorFlow": 1.5},
        ["256 MB, plain TCP there and back"],
    ),
    Case(
        "Dense round of 4 KB, TCP",
        "dense 4 KB",
        {"dense 4 KB, TensorFlow": 12},
        ["4 KB, plain TCP there and back"],
    ),
    Case(
        "All-reduce of 256 MB, one host",
        "all_reduce 256 MB",
        {"all_reduce 256 MB, gloo": 2},
        ["256 MB, memcpy"],
    ),
    Case("All-reduce of 4 KB", "all_reduce 4 KB", {"all_reduce 4 KB, gloo": None}),
    Case("Sparse ids, TCP", "sparse", {"sparse, TensorFlow": 3}, items=2 * 26 * 4096),
]
# These compare Gradwire with itself.
LINK_CASES = [
    Case("Two pservers at 1 Gbit/s", "1 Gbit/s", {"1 Gbit/s, one pserver": 1.8}),
    Case("bf16 at 1 Gbit/s", "1 Gbit/s, bf16", {"1 Gbit/s": 1.8}),
]
