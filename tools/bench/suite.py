"""Runs Gradwire and its peers in turn, several times over, and prints how they compare."""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import chart
from cases import CASES, Case, commands

Figures = dict[str, Any]
Runs = dict[str, list[Figures]]


def run(name: str, command: list[str]) -> Figures:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = [line[line.index("{") :] for line in done.stdout.splitlines() if "_ms" in line]
    if done.returncode or not lines:
        raise SystemExit(f"{done.stderr[-3000:]}\n{name} has failed: {' '.join(command)}")
    figures: Figures = json.loads(lines[0])
    print(f"  {name}: {figures['median_ms']} ms", file=sys.stderr)
    return figures


def times(case: Case, runs: list[Figures]) -> list[float]:
    return [figures["mean_ms" if case.items else "median_ms"] for figures in runs]


def speeds(case: Case, runs: Runs, peer: str) -> list[float]:
    """Gradwire's speed in multiples of the peer's, for each round."""
    pairs = zip(times(case, runs[peer]), times(case, runs[case.own]), strict=True)
    return [theirs / ours for theirs, ours in pairs]


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def describe(case: Case, runs: list[Figures]) -> str:
    ms = times(case, runs)
    if case.items:
        text = spread([1e3 * case.items / each for each in ms], ",.0f") + " a second"
    else:
        text = spread(ms, ".0f" if ms[0] > 20 else ".3g") + " ms"
    if "link_share" in runs[0]:
        text += f", {statistics.median(f['link_share'] for f in runs):.0%} of the link"
    for role in ("worker", "server"):
        memory = (figures.get("peak_rss_mib", {}) for figures in runs)
        if peaks := [mib for each in memory for name, mib in each.items() if role in name]:
            text += f", {role} {max(peaks)} MiB"
    return text


def report(case: Case, runs: Runs) -> None:
    print(f"\n{case.title}\n  {'Gradwire':40}{describe(case, runs[case.own])}")
    for name in [*case.peers, *case.baselines]:
        print(f"  {name:40}{describe(case, runs[name])}")
    for peer in case.peers:
        print(f"  {spread(speeds(case, runs, peer), '.2f')} times as fast as {peer}")
    for baseline in case.baselines:
        durations = [1 / speed for speed in speeds(case, runs, baseline)]
        print(f"  {spread(durations, '.2f')} times as long as {baseline}")


def bar_of(case: Case, runs: Runs) -> chart.Bar:
    """It is against the fastest of the case's peers."""
    peer = min(case.peers, key=lambda name: statistics.median(speeds(case, runs, name)))
    return chart.Bar(case.title, peer.rpartition(", ")[2], speeds(case, runs, peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that has them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases whose titles match this pattern")
    parser.add_argument("--chart", type=Path, default="dist/speed.svg")
    flags = parser.parse_args()
    cases = [case for case in CASES if re.search(flags.only, case.title)]
    if not cases or flags.rounds < 1:
        parser.error("there is nothing to run")
    needed = {name for case in cases for name in (case.own, *case.peers, *case.baselines)}
    runs: Runs = defaultdict(list)
    for number in range(flags.rounds):
        print(f"round {number + 1} of {flags.rounds}", file=sys.stderr)
        for name, command in commands(flags.peers).items():
            if name in needed:
                runs[name].append(run(name, command))
    for case in cases:
        report(case, runs)
    Path("dist/bench.json").write_text(json.dumps(runs))
    bars = [bar_of(case, runs) for case in cases if case.peers]
    if bars:
        flags.chart.write_text(chart.draw(bars))
        print(f"\nThe chart is in {flags.chart}, and every run's figures in dist/bench.json.")


if __name__ == "__main__":
    main()
