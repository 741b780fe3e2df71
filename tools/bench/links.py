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
from pathlib import Path


def run(*command: str) -> None:
    subprocess.run(command, check=True)


def add_host(stack: contextlib.ExitStack, number: int, flags: argparse.Namespace) -> list[str]:
    """Returns what runs a command on 10.77.0.`number`."""
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sleep", "3600"]))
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
    shape = ["root", "tbf", "rate", f"{flags.mbits}mbit", "burst", "512kb", "latency", "20ms"]
    run("tc", "qdisc", "add", "dev", port, *shape)
    run(*inside, "tc", "qdisc", "add", "dev", "eth0", *shape)
    return inside


def measure(flags: argparse.Namespace, further: list[str]) -> dict[str, object]:
    trainers, workload = flags.trainers, "dense" if flags.pservers else "all_reduce"
    endpoints = [f"10.77.0.{trainers + 1 + i}:7000" for i in range(flags.pservers)]
    cluster = [f"--endpoints={','.join(endpoints)}", f"--trainers={trainers}", "--threads=1"]
    with contextlib.ExitStack() as stack:
        run("ip", "link", "add", "switch", "up", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", "switch")
        hosts = [add_host(stack, 1 + i, flags) for i in range(trainers + flags.pservers)]

        def start(command: list[str], **variables: str) -> subprocess.Popen[bytes]:
            environment = {**os.environ, "GRADWIRE_INSECURE": "1", **variables}
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        for host, own in zip(hosts[trainers:], endpoints, strict=True):
            start([*host, f"{flags.gradwire}-pserver", *cluster, f"--current_endpoint={own}"])
        ranks = [
            start(
                [*hosts[rank], flags.gradwire, "bench", workload, *further],
                GRADWIRE_BENCH_LAUNCHED=str(time.monotonic()),
                GRADWIRE_ENDPOINTS=",".join(endpoints),
                RANK=str(rank),
                WORLD_SIZE=str(trainers),
                MASTER_ADDR="10.77.0.1",
                MASTER_PORT="7001",
            )
            for rank in range(trainers)
        ]
        lines = [rank.communicate()[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            raise SystemExit("a trainer has failed")
    figures: dict[str, float] = json.loads(lines[0])
    sent = figures["size"] * (0.5 if str(figures.get("compression", "none")) != "none" else 1)
    busiest = sent * (max(1, trainers / flags.pservers) if flags.pservers else 2 - 2 / trainers)
    share = 8 * busiest / (flags.mbits * 1e6) / (figures["mean_ms"] / 1e3)
    return {**figures, "link_share": round(share, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the benchmark.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--pservers", type=int, default=2, help="with 0, it times an all-reduce")
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--mbits", type=int, default=1000, help="of each link, each way")
    parser.add_argument("--congestion", help="TCP's congestion control, if not the machine's")
    print(json.dumps(measure(*parser.parse_known_args())))


if __name__ == "__main__":
    main()
