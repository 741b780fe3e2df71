"""Prints the processor time of a job with batch normalization, over all its processes, as JSON.

The model is tiny and each trainer has four samples, so the time is that of the messages. A step's
time is the difference between a long run and a short one, and the rest of the short one is the
start.
"""

import argparse
import json
import resource
import subprocess
import tempfile
from pathlib import Path

LAYERS, WIDTH = 4, 32


def program() -> str:
    lines = [f'inputs {{ name: "x0" shape: {WIDTH} }}', f'output: "x{LAYERS}"']
    for i in range(LAYERS):
        lines += [
            f'parameters {{ name: "w{i}" shape: [{WIDTH}, {WIDTH}] uniform: 0.1 }}',
            f'parameters {{ name: "s{i}" shape: {WIDTH} constant: 1 }}',
            f'parameters {{ name: "b{i}" shape: {WIDTH} constant: 0 }}',
            f'parameters {{ name: "m{i}" shape: {WIDTH} constant: 0 role: STATISTIC }}',
            f'parameters {{ name: "v{i}" shape: {WIDTH} constant: 1 role: STATISTIC }}',
            f'nodes {{ inputs: ["x{i}", "w{i}"] output: "y{i}" linear {{}} }}',
            f'nodes {{ inputs: ["y{i}", "s{i}", "b{i}", "m{i}", "v{i}"] output: "x{i + 1}"',
            "  batch_norm {} }",
        ]
    return "\n".join(lines)


def processor_seconds(command: list[str]) -> float:
    def so_far() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = so_far()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return so_far() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--trainers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    flags, further = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.textproto"
        model.write_text(program())
        job = [flags.gradwire, "launch", "--pservers=2", f"--trainers={flags.trainers}", *further]
        job += [f"--model={model}", "--data=synthetic", "--eval_data=none", "--threads=1"]
        job += [f"--batch_size={4 * flags.trainers}"]
        short, long = (processor_seconds([*job, f"--steps={n}"]) for n in (1, 1 + flags.steps))
    step = (long - short) / flags.steps
    print(json.dumps({"median_ms": round(1e3 * step, 3), "start_s": round(short - step, 2)}))


if __name__ == "__main__":
    main()
