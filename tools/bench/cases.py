"""What `./dev bench` compares. Each command prints its figures as a line of JSON."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
DATA = "--data=/usr/share/datasets/fashion-mnist"
GRADWIRE = "dist/bin/gradwire"
# Each size's bytes, and how many steps are timed.
SIZES = {
    "4 KB": (4 << 10, 10_000),
    "1 MB": (1 << 20, 1000),
    "16 MB": (16 << 20, 60),
    "256 MB": (256 << 20, 10),
}
# Every program that allocates with malloc gets huge pages, and keeps what it has freed.
TUNED_MALLOC = (
    "GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
    ":glibc.malloc.trim_threshold=17179869184"
)


@dataclass(frozen=True)
class Case:
    """Gradwire's run, and the runs that it is measured against. All are named in `commands`."""

    title: str
    own: str
    # Other systems that do the same work.
    peers: list[str] = field(default_factory=list)
    # Runs that do less, such as a floor. Gradwire's time is given in multiples of theirs.
    baselines: list[str] = field(default_factory=list)
    # A rate goes by the whole run's time, and any other figure by the median step.
    items: int = 0


def script(name: str, *flags: str) -> list[str]:
    return [sys.executable, str(HERE / name), *flags]


def job(*flags: str, pservers: int = 2) -> list[str]:
    shape = ["--pservers=2", "--trainers=2", "--batch_size=128"]
    alone = ["--pservers=0", "--trainers=1", "--batch_size=64", "--copies=2"]
    return script("measure.py", *(shape if pservers else alone), "--threads=1", *flags)


def bench(*flags: str) -> list[str]:
    return [GRADWIRE, "bench", *flags]


def torch(*flags: str) -> list[str]:
    return ["env", TUNED_MALLOC, *script("peers/pytorch.py", *flags)]


def two_ranks(command: list[str], pservers: int = 2) -> list[str]:
    environment = ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo"]
    launch = [GRADWIRE, "launch", f"--pservers={pservers}", "--trainers=2"]
    return [*environment, *launch, "--", *command]


def link(*flags: str) -> list[str]:
    return script("links.py", "--size=128MB", "--steps=3", "--warmup=1", *flags)


def commands(peers: Path) -> dict[str, list[str]]:
    """`peers` has a virtual environment for each peer from PyPI, and the compiled peers."""

    def tensorflow(*flags: str) -> list[str]:
        python = str(peers / "tensorflow/bin/python")
        return ["env", TUNED_MALLOC, python, str(HERE / "peers/tensorflow_ps.py"), *flags]

    lenet = ["--model=lenet", DATA, "--lr=0.01", "--momentum=0.9", "--steps=404"]
    wide = ["--model=wide_mlp", "--data=synthetic", "--lr=0.02", "--steps=16"]
    torchrec = [str(peers / "torchrec/bin/python"), str(HERE / "dlrm.py"), "torchrec"]
    wabbit = script("click_log.py", "vowpal_wabbit", f"--python={peers}/vowpal_wabbit/bin/python")
    mpirun = ["env", TUNED_MALLOC, "mpirun", "--allow-run-as-root", "--mca", "btl", "self,vader"]
    runs = {
        "lenet": job(*lenet),
        "lenet, DDP": torch("lenet", DATA, "--steps=400"),
        "lenet, two local runs": job(*lenet, pservers=0),
        "wide_mlp": job(*wide),
        "wide_mlp, Python": ["env", TUNED_MALLOC, *two_ranks(script("wide_mlp.py", "--steps=16"))],
        "wide_mlp, DDP": torch("wide_mlp", "--steps=12"),
        "wide_mlp, two local runs": job(*wide, pservers=0),
        "wide_mlp, TCP": job(*wide, "--transport=tcp"),
        "wide_mlp, TensorFlow": tensorflow("wide_mlp", "--steps=12"),
    }
    for name, (size, steps) in SIZES.items():
        flags, arguments = [f"--size={size}", f"--steps={steps}"], [str(size), str(steps)]
        fewer = [f"--size={size}", f"--steps={max(10, steps // 5)}"]
        runs |= {
            f"dense {name}, one host": bench("dense", *flags, "--transport=auto"),
            f"dense {name}, shm floor": [str(peers / "floor"), "shm", *arguments],
            f"dense {name}, TCP": bench("dense", *flags, "--transport=tcp"),
            f"dense {name}, tcp floor": [str(peers / "floor"), "tcp", *arguments],
            f"dense {name}, gRPC": bench("dense", *fewer, "--transport=grpc"),
            f"dense {name}, TLS": script("encrypted.py", *bench("dense", *fewer)),
            f"dense {name}, TensorFlow": tensorflow("dense", *fewer),
            f"all_reduce {name}": bench("all_reduce", *flags, "--transport=auto"),
            f"all_reduce {name}, Open MPI": [
                *mpirun,
                "-n",
                "2",
                str(peers / "open_mpi"),
                *arguments,
            ],
            f"all_reduce {name}, gloo": torch("all_reduce", *fewer),
        }
    return runs | {
        "sparse": bench("sparse", "--steps=200"),
        "sparse, TensorFlow": tensorflow("sparse", "--steps=200"),
        "dlrm, collection": two_ranks(script("dlrm.py", "collection")),
        "dlrm, TorchRec": ["env", TUNED_MALLOC, *two_ranks(torchrec, pservers=0)],
        "dlrm, tables": two_ranks(script("dlrm.py", "tables")),
        "click log": script("click_log.py", "gradwire"),
        "click log, Vowpal Wabbit": wabbit,
        "click log with 24 bits, Vowpal Wabbit": [*wabbit, "--bits=24"],
        "batch norm, 40 trainers": script("batch_norm.py", "--trainers=40", "--steps=200"),
        "batch norm, 4 trainers": script("batch_norm.py", "--trainers=4", "--steps=2000"),
        "1 Gbit/s": link(),
        "1 Gbit/s, one pserver": link("--pservers=1"),
        "1 Gbit/s, bf16": link("--compression=bf16"),
    }


def dense_over_tcp(size: str) -> Case:
    dense = f"dense {size}"
    peers, floors = [f"{dense}, TensorFlow"], [f"{dense}, tcp floor"]
    return Case(f"Dense round of {size}, TCP", f"{dense}, TCP", peers, floors)


def dense_on_one_host(size: str) -> Case:
    dense = f"dense {size}"
    return Case(
        f"Dense round of {size}, one host", f"{dense}, one host", [], [f"{dense}, shm floor"]
    )


def encrypted(size: str) -> Case:
    dense = f"dense {size}"
    return Case(
        f"Encrypted round of {size}", f"{dense}, TLS", [], [f"{dense}, gRPC", f"{dense}, TCP"]
    )


def all_reduce(size: str) -> Case:
    own = f"all_reduce {size}"
    return Case(f"All-reduce of {size}, one host", own, [f"{own}, Open MPI", f"{own}, gloo"])


CASES = [
    Case("lenet", "lenet", ["lenet, DDP"], ["lenet, two local runs"], items=128),
    Case("wide_mlp, one host", "wide_mlp", ["wide_mlp, DDP"], ["wide_mlp, two local runs"]),
    Case("wide_mlp in PyTorch", "wide_mlp, Python", ["wide_mlp, DDP"]),
    Case("wide_mlp, TCP", "wide_mlp, TCP", ["wide_mlp, TensorFlow", "wide_mlp, DDP"]),
    *map(dense_over_tcp, SIZES),
    *map(dense_on_one_host, SIZES),
    *map(encrypted, SIZES),
    *map(all_reduce, ["4 KB", "1 MB", "256 MB"]),
    Case("Sparse ids, TCP", "sparse", ["sparse, TensorFlow"], items=2 * 26 * 4096),
    Case("DLRM, a collection", "dlrm, collection", ["dlrm, TorchRec"], items=2 * 2048),
    Case("DLRM, a module a table", "dlrm, tables", ["dlrm, TorchRec"], items=2 * 2048),
    Case(
        "logistic from CSV, a core",
        "click log",
        ["click log, Vowpal Wabbit", "click log with 24 bits, Vowpal Wabbit"],
        items=500_000,
    ),
    Case("Batch normalization", "batch norm, 40 trainers", [], ["batch norm, 4 trainers"]),
    Case("One pserver at 1 Gbit/s", "1 Gbit/s, one pserver", [], ["1 Gbit/s"]),
    Case("No compression at 1 Gbit/s", "1 Gbit/s", [], ["1 Gbit/s, bf16"]),
]
