"""Times a local `se_resnext50` step beside PyTorch's at equal precision, in interleaved rounds.

Run it from the repository's root, after `./dev build` and `./dev python`:
    dist/venv/bin/python -m tools.bench.se_resnext --precision float32 bf16 --threads=2
"""

import argparse
import contextlib
import importlib
import itertools
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

WARM_STEPS = 2
# A PyTorch process prints this once it has loaded.
READY = "ready"
ENVIRONMENT = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
PRECISION_FLAGS = {"float32": [], "tf32": ["--tf32"], "bf16": ["--precision=bf16"]}
# PyTorch's settings for each precision. On a GPU its defaults allow TF32 in convolutions, and
# every setting but "defaults" lets cuDNN choose its algorithms by timing them.
CPU_PEERS = {"float32": ["channels last"], "bf16": ["channels last"]}
GPU_PEERS = {
    "float32": ["channels first", "channels last"],
    "tf32": ["defaults", "channels last"],
    "bf16": ["channels last"],
}


@dataclass
class Round:
    """One contender's median step in one round, and its peak host memory so far."""

    seconds: float
    peak_kib: int


# Each call runs one round. It returns None if the contender has failed.
Contender = Callable[[], Round | None]


def make_pytorch_step(torch: Any, options: argparse.Namespace) -> Callable[[], None]:
    """Returns a function that trains one step. On a GPU it does not wait for the step to end."""
    (precision,), device = options.precision, torch.device(options.device)
    torch.set_num_threads(options.threads)
    if options.peer != "defaults":
        torch.backends.cudnn.benchmark = True
        tf32 = precision != "float32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    layout = torch.channels_last if options.peer == "channels last" else torch.contiguous_format
    model = importlib.import_module("tests.processes.se_resnext").SeResNeXt50()
    model = model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batch = [
        torch.randn(options.batch_size, 3, 224, 224).to(memory_format=layout),
        torch.randint(1000, (options.batch_size,)),
    ]
    if device.type == "cuda":
        batch, upload_stream = [tensor.pin_memory() for tensor in batch], torch.cuda.Stream()

    def upload() -> list[Any]:
        """Copies the batch on a stream of its own, so that the copy overlaps the previous step."""
        with torch.cuda.stream(upload_stream):
            copies = [tensor.to(device, non_blocking=True) for tensor in batch]
        torch.cuda.current_stream().wait_stream(upload_stream)
        for copy in copies:
            copy.record_stream(torch.cuda.current_stream())
        return copies

    def step() -> None:
        images, labels = upload() if device.type == "cuda" else batch
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def serve_pytorch_rounds(options: argparse.Namespace) -> None:
    """Runs a round for each line of standard input, and prints its result as JSON."""
    torch = importlib.import_module("torch")
    step, on_gpu = make_pytorch_step(torch, options), options.device != "cpu"
    print(READY, flush=True)
    for _ in sys.stdin:
        ends: list[Any] = []
        for _step in range(options.steps):
            step()
            ends.append(torch.cuda.Event(enable_timing=True) if on_gpu else time.perf_counter())
            if on_gpu:
                ends[-1].record()
        if on_gpu:
            torch.cuda.synchronize()
            ends = [ends[0].elapsed_time(end) / 1000 for end in ends]
        seconds = [end - start for start, end in itertools.pairwise(ends[WARM_STEPS - 1 :])]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps(vars(Round(statistics.median(seconds), peak))), flush=True)


@contextlib.contextmanager
def pytorch_contender(command: list[str]) -> Iterator[Contender]:
    """One process serves all the rounds, so that PyTorch starts and tunes itself only once."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, env=ENVIRONMENT) as process:

        def run_round() -> Round | None:
            assert process.stdin is not None and process.stdout is not None
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"\n")
            results = (json.loads(line) for line in process.stdout if line.startswith(b"{"))
            return next((Round(**result) for result in results), None)

        # Loading takes seconds, and must not slow another contender's round.
        assert process.stdout is not None
        any(line.strip() == READY.encode() for line in process.stdout)
        yield run_round


def gradwire_contender(command: list[str]) -> Contender:
    def run_round() -> Round | None:
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
            assert process.stdout is not None
            events = [json.loads(line) for line in process.stdout if line.startswith(b"{")]
            _, status, usage = os.wait4(process.pid, 0)
        seconds = [event["seconds"] for event in events if event["event"] == "step"][WARM_STEPS:]
        return Round(statistics.median(seconds), usage.ru_maxrss) if status == 0 else None

    return run_round


def start_contenders(
    options: argparse.Namespace, precision: str, stack: contextlib.ExitStack
) -> dict[str, Contender]:
    shared = ("batch_size", "threads", "steps", "device")
    flags = [f"--{name}={getattr(options, name)}" for name in shared]
    trainer = [*shlex.split(options.trainer), *flags, *PRECISION_FLAGS[precision]]
    trainer += ["--model=se_resnext50", "--data=synthetic", "--momentum=0.9"]
    trainer += ["--metrics=/dev/stdout"]
    contenders = {"Gradwire": gradwire_contender(trainer)}
    if options.device != "cpu":
        any_engine = gradwire_contender([*trainer, "--nodeterministic"])
        contenders["Gradwire, --nodeterministic"] = any_engine
    peers = (CPU_PEERS if options.device == "cpu" else GPU_PEERS)[precision]
    script = [sys.executable, "-m", "tools.bench.se_resnext", *flags, f"--precision={precision}"]
    for peer in [] if options.alone else peers:
        contender = pytorch_contender([*script, f"--peer={peer}"])
        contenders[f"PyTorch, {peer}"] = stack.enter_context(contender)
    return contenders


def run_rounds(options: argparse.Namespace, precision: str) -> dict[str, list[Round]]:
    """Returns each contender's rounds. One that fails gets none, and the others go on."""
    with contextlib.ExitStack() as stack:
        contenders = start_contenders(options, precision, stack)
        rounds: dict[str, list[Round]] = {name: [] for name in contenders}
        for number in range(1, options.rounds + 1):
            for name, run_round in list(contenders.items()):
                if result := run_round():
                    rounds[name].append(result)
                else:
                    rounds[name].clear()
                    del contenders[name]
                outcome = f"{1000 * result.seconds:8.1f} ms" if result else "  failed"
                print(f"round {number}  {precision:8}{name:28}{outcome}", flush=True)
    return rounds


def summarize(rounds: list[Round], gradwires: list[Round]) -> str:
    """A contender's median, and Gradwire's speed over the contender's, round by round."""
    if not rounds:
        return "  failed"
    step = statistics.median(each.seconds for each in rounds)
    text = f"{1000 * step:8.1f} ms a step, peak {max(r.peak_kib for r in rounds) / 1024:5.0f} MiB"
    if gradwires and rounds is not gradwires:
        ratios = [r.seconds / ours.seconds for r, ours in zip(rounds, gradwires, strict=True)]
        text += f", Gradwire's speed {statistics.median(ratios):.2f}x"
        text += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch_size": 16, "threads": 2, "steps": 8, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", nargs="+", action="extend", choices=list(PRECISION_FLAGS))
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    parser.add_argument("--trainer", default="dist/bin/gradwire-trainer", help="its command")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.precision = options.precision or ["float32"]
    if options.device == "cpu" and "tf32" in options.precision:
        parser.error("tf32 needs --device=cuda")
    if options.steps <= WARM_STEPS or options.rounds < 1:
        parser.error(f"it needs a round, and more steps than the {WARM_STEPS} that are not timed")
    return options


def main() -> int:
    options = parse_options()
    if options.peer:
        serve_pytorch_rounds(options)
        return 0
    results = {precision: run_rounds(options, precision) for precision in options.precision}
    for precision, contenders in results.items():
        for name, rounds in contenders.items():
            print(f"median   {precision:8}{name:28}{summarize(rounds, contenders['Gradwire'])}")
    return 0 if all(all(contenders.values()) for contenders in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
