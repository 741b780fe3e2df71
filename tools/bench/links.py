"""Times dense rounds or all-reduces between network namespaces with shaped links, as JSON.

Each process gets a namespace of its own, on a bridge. It needs the right to make them, which
`unshare --map-root-user --net` gives.
"""

import argparse
import contextlib
import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path


def run(*command: str) -> None:
    subprocess.run(command, check=True)


@dataclass(frozen=True)
class Host:
    # What runs a command there, and its port on the bridge.
    inside: list[str]
    port: str

    def traffic(self) -> int:
        """The bytes that it has sent and received, with the packets' headers."""
        shown = subprocess.check_output(["ip", "-json", "-stats", "link", "show", self.port])
        counts = json.loads(shown)[0]["stats64"]
        return int(counts["rx"]["bytes"] + counts["tx"]["bytes"])


def add_host(stack: contextlib.ExitStack, number: int, flags: argparse.Namespace) -> Host:
    """Its address is 10.77.0.`number`."""
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sleep", "36000"]))
    stack.callback(holder.kill)
    while Path(f"/proc/{holder.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
        time.sleep(0.001)
    inside, port = ["nsenter", f"--target={holder.pid}", "--net"], f"port{holder.pid}"
    run("ip", "link", "add", port, "type", "veth", "peer", "eth0", "netns", str(holder.pid))
    run("ip", "link", "set", port, "master", "switch", "up")
    run(*inside, "ip", "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
    for device in ("lo", "eth0"):
        run(*inside, "ip", "link", "set", device, "up")
    if flags.congestion:
        route = ["10.77.0.0/24", "dev", "eth0", "congctl", flags.congestion]
        run(*inside, "ip", "route", "replace", *route)
    # A link that has been idle may send 4 ms' worth at once, or one large packet.
    burst = f"{min(512, max(80, flags.mbits * 512 // 1000))}kb"
    shape = ["root", "tbf", "rate", f"{flags.mbits}mbit", "burst", burst, "latency", "20ms"]
    run("tc", "qdisc", "add", "dev", port, *shape)
    run(*inside, "tc", "qdisc", "add", "dev", "eth0", *shape)
    return Host(inside, port)


def run_job(command: list[str], flags: argparse.Namespace) -> tuple[str, int]:
    """Runs the command as each trainer. Returns trainer 0's output, and all trainers' traffic."""
    trainers = flags.trainers
    endpoints = [f"10.77.0.{trainers + 1 + i}:7000" for i in range(flags.pservers)]
    cluster = [f"--endpoints={','.join(endpoints)}", f"--trainers={trainers}", "--threads=1"]
    with contextlib.ExitStack() as stack:
        run("ip", "link", "add", "switch", "up", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", "switch")
        hosts = [add_host(stack, 1 + i, flags) for i in range(trainers + flags.pservers)]

        def start(host: Host, words: list[str], **variables: str) -> subprocess.Popen[bytes]:
            environment = {**os.environ, "GRADWIRE_INSECURE": "1", **variables}
            process = subprocess.Popen(host.inside + words, env=environment, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        for host, own in zip(hosts[trainers:], endpoints, strict=True):
            start(host, [f"{flags.gradwire}-pserver", *cluster, f"--current_endpoint={own}"])
        ranks = [
            start(
                hosts[rank],
                command,
                GRADWIRE_BENCH_LAUNCHED=str(time.monotonic()),
                GRADWIRE_ENDPOINTS=",".join(endpoints),
                RANK=str(rank),
                WORLD_SIZE=str(trainers),
                MASTER_ADDR="10.77.0.1",
                MASTER_PORT="7001",
            )
            for rank in range(trainers)
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            raise SystemExit("a trainer has failed")
        return outputs[0].decode(), sum(host.traffic() for host in hosts[:trainers])


def new_parser(description: str, epilog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog=epilog)
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--pservers", type=int, default=2)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--mbits", type=int, default=1000, help="of each link, each way")
    parser.add_argument("--congestion", help="TCP's congestion control, if not the machine's")
    return parser


def share_sent(compression: str) -> float:
    kind, _, fraction = compression.partition(":")
    return float(fraction or {"none": 1, "fp16": 1 / 2, "bf16": 1 / 2, "int8": 65 / 256}[kind])


def measure(flags: argparse.Namespace, further: list[str]) -> dict[str, object]:
    trainers, workload = flags.trainers, "dense" if flags.pservers else "all_reduce"
    output, _ = run_job([flags.gradwire, "bench", workload, *further], flags)
    figures: dict[str, float] = json.loads(output)
    sent = figures["size"] * share_sent(str(figures.get("compression", "none")))
    busiest = sent * (max(1, trainers / flags.pservers) if flags.pservers else 2 - 2 / trainers)
    share = 8 * busiest / (flags.mbits * 1e6) / (figures["mean_ms"] / 1e3)
    return {**figures, "link_share": round(share, 3)}


def main() -> None:
    epilog = "With --pservers=0 it times an all-reduce. Other flags go to the benchmark."
    parser = new_parser(__doc__, epilog)
    print(json.dumps(measure(*parser.parse_known_args())))


if __name__ == "__main__":
    main()
