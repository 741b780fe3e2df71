"""Times a local `se_resnext50` step beside PyTorch's, in turns, and reads both peak memories.

Run it from the repository's root, after `./dev build` and `./dev python`:
    dist/venv/bin/python -m tools.bench.se_resnext --batch_size=16 --threads=2
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time

WARM_STEPS = 2


def train_in_pytorch(options: argparse.Namespace) -> None:
    torch = importlib.import_module("torch")
    torch.set_num_threads(options.threads)
    layout = getattr(torch, options.layout)
    model = importlib.import_module("tests.processes.se_resnext").SeResNeXt50()
    model = model.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(options.batch_size, 3, 224, 224).to(memory_format=layout)
    labels = torch.randint(1000, (options.batch_size,))
    for _ in range(options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        print(json.dumps({"seconds": time.perf_counter() - start}))


def measure(command: list[str]) -> str:
    environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    assert process.stdout is not None
    seconds = [json.loads(line)["seconds"] for line in process.stdout if line.startswith("{")]
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    step = statistics.median(seconds[WARM_STEPS:])
    return f"{1000 * step:6.0f} ms a step, peak {usage.ru_maxrss / 1024:5.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch_size": 16, "threads": 2, "steps": 8, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--layout", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.layout:
        return train_in_pytorch(options)
    flags = [f"--{name}={getattr(options, name)}" for name in ("batch_size", "threads", "steps")]
    job = ["--model=se_resnext50", "--data=synthetic", "--momentum=0.9", "--metrics=/dev/stdout"]
    peer = [sys.executable, "-m", "tools.bench.se_resnext", *flags]
    for _ in range(options.rounds):
        for name, command in {
            "Gradwire": ["dist/bin/gradwire-trainer", *job, *flags],
            "PyTorch": [*peer, "--layout=contiguous_format"],
            "PyTorch, channels last": [*peer, "--layout=channels_last"],
        }.items():
            print(f"{name:24}{measure(command)}", flush=True)


if __name__ == "__main__":
    main()
