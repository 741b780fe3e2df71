"""Times a local `se_resnext50` step beside PyTorch's, in turns, and reads their peak host memory.

Run it from the repository's root, after `./dev build` and `./dev python`:
    dist/venv/bin/python -m tools.bench.se_resnext --batch_size=16 --threads=2
"""

import argparse
import importlib
import json
import os
import shlex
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
    torch.backends.cudnn.deterministic = not options.fast
    torch.backends.cudnn.benchmark = options.fast
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.fast
    model = model.to(options.device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(options.batch_size, 3, 224, 224).to(memory_format=layout)
    labels = torch.randint(1000, (options.batch_size,))
    for _ in range(options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(images.to(options.device))
        torch.nn.functional.cross_entropy(logits, labels.to(options.device)).backward()
        optimizer.step()
        if options.device != "cpu":
            torch.cuda.synchronize()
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
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--fast", action="store_true", help="allow TF32 and any algorithm")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    parser.add_argument("--trainer", default="dist/bin/gradwire-trainer", help="its command")
    parser.add_argument("--layout", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.layout:
        return train_in_pytorch(options)
    shared = ("batch_size", "threads", "steps", "device")
    flags = [f"--{name}={getattr(options, name)}" for name in shared]
    job = ["--model=se_resnext50", "--data=synthetic", "--momentum=0.9", "--metrics=/dev/stdout"]
    job += ["--tf32", "--nodeterministic"] if options.fast else []
    commands = {"Gradwire": [*shlex.split(options.trainer), *job, *flags]}
    peer = [sys.executable, "-m", "tools.bench.se_resnext", *flags, *["--fast"] * options.fast]
    if not options.alone:
        commands["PyTorch"] = [*peer, "--layout=contiguous_format"]
        commands["PyTorch, channels last"] = [*peer, "--layout=channels_last"]
    for _ in range(options.rounds):
        for name, command in commands.items():
            print(f"{name:24}{measure(command)}", flush=True)


if __name__ == "__main__":
    main()
