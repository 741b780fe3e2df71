"""Times the move of half a table's rows, beside a plain TCP transfer of as many bytes, as JSON.

A second pserver is added and drained in turn. Each process gets a network namespace of its own, as
in links.py.
"""

import argparse
import contextlib
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from elastic import await_steps, spread, stalls
from links import add_host, run

MODEL = """
inputs {{ name: "ids" ids: true list: true }}
tables {{ name: "rows" width: {width} uniform: 0.01 }}
parameters {{ name: "fc" shape: [1, {width}] uniform: 0.01 }}
nodes {{ inputs: "ids" output: "pooled" lookup {{ table: "rows" pooling: SUM }} }}
nodes {{ inputs: ["pooled", "fc"] output: "logit" linear {{}} }}
output: "logit"
loss: "bce_with_logits"
"""
IDS_PER_SAMPLE, BATCH, STEPS_BETWEEN = 50, 200, 40


def resident_memory(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)
    view[::4096] = bytes(len(view[::4096]))
    return view


def send(size: int) -> None:
    data = resident_memory(size)
    with socket.create_server(("", 7001)) as server:
        print(flush=True)
        with server.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(data)


def receive(size: int) -> None:
    """Prints the seconds."""
    room = resident_memory(size)
    with socket.create_connection(("10.77.0.1", 7001)) as connection:
        start = time.monotonic()
        connection.send(b"!")
        while room:
            room = room[connection.recv_into(room) :]
        print(time.monotonic() - start)


def plain_transfer(hosts: list[list[str]], size: int) -> float:
    own = [sys.executable, __file__, f"--bytes={size}"]
    with subprocess.Popen([*hosts[0], *own, "--end=send"], stdout=subprocess.PIPE) as sender:
        assert sender.stdout is not None
        sender.stdout.readline()
        return float(subprocess.check_output([*hosts[1], *own, "--end=receive"]))


def write_job(folder: Path, rows: int, width: int) -> list[str]:
    """Returns the flags of a job whose first epoch makes this many rows."""
    (folder / "model.textproto").write_text(MODEL.format(width=width))
    with (folder / "ids.svm").open("w") as file:
        for first in range(0, rows, IDS_PER_SAMPLE):
            print(1, *(f"{first + i}:1" for i in range(IDS_PER_SAMPLE)), file=file)
    job = [f"--model={folder}/model.textproto", f"--data={folder}/ids.svm", "--optimizer=adagrad"]
    return [*job, f"--batch_size={BATCH}", "--steps=100000000", f"--metrics={folder}/metrics"]


def measure(args: argparse.Namespace, folder: Path) -> dict[str, object]:
    # A row travels with its id, its age and Adagrad's state.
    rows, metrics, plain = 2 * args.bytes // (16 + 8 * args.width), folder / "metrics", []
    flags = write_job(folder, rows, args.width)
    with contextlib.ExitStack() as stack:
        run("ip", "link", "add", "switch", "up", "type", "bridge")
        hosts = [add_host(stack, number, args).inside for number in (1, 2, 3)]
        first = ["--endpoints=10.77.0.1:7000", "--trainers=1", "--threads=1"]

        def start(*command: str) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def start_pserver(number: int, endpoint: str) -> None:
            own = [f"--current_endpoint={endpoint}", f"--pserver_id={number}"]
            start(*hosts[number], f"{args.gradwire}-pserver", *first, *own)

        start_pserver(0, "10.77.0.1:7000")
        trainer = start(*hosts[2], f"{args.gradwire}-trainer", *first, *flags)
        await_steps(metrics, rows // (IDS_PER_SAMPLE * BATCH) + STEPS_BETWEEN, trainer)
        for pservers in [2, 1] * args.rounds:
            if pservers == 2:
                start_pserver(1, "10.77.0.2:7000")
            resize = [args.gradwire, "resize", "--endpoints=10.77.0.1:7000,10.77.0.2:7000"]
            command = [*hosts[2], *resize, f"--pservers={pservers}"]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            await_steps(metrics, STEPS_BETWEEN, trainer)
            trainer.send_signal(signal.SIGSTOP)
            plain.append(plain_transfer(hosts, args.bytes))
            trainer.send_signal(signal.SIGCONT)
            await_steps(metrics, STEPS_BETWEEN, trainer)
    moves = [added for added, _ in stalls(metrics, STEPS_BETWEEN)]
    ratios = [own / floor for own, floor in zip(moves, plain, strict=True)]
    return {
        "rows": rows // 2,
        "stall_s": spread(moves),
        "plain_s": spread(plain),
        "ratio": spread(ratios),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--bytes", type=int, default=10**9)
    parser.add_argument("--width", type=int, default=16, help="of a row")
    parser.add_argument("--mbits", type=int, default=10000, help="of each link, each way")
    parser.add_argument("--congestion", help="TCP's congestion control, if not the machine's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--end", choices=["send", "receive"], help="of the plain transfer to be")
    args = parser.parse_args()
    if args.end:
        return {"send": send, "receive": receive}[args.end](args.bytes)
    os.environ["GRADWIRE_INSECURE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(measure(args, Path(name))))


if __name__ == "__main__":
    main()
