"""A model of 300 MB on two ranks."""

import itertools
import json
import re
import sys

from tests.processes.harness import ROOT


def run(scripts, pservers, *flags):
    command = [sys.executable, ROOT / "tools/bench/wide_mlp.py", *flags]
    env = {**scripts.env, "GLOO_SOCKET_IFNAME": "lo"}
    out = scripts.cluster.launch(pservers, 2, "--", *command, env=env).expect(0).out
    ranks = [json.loads(text) for text in re.findall(r"\{.*\}", out)]
    assert [len(rank["losses"]) for rank in ranks] == [5, 5]
    assert all(a > b for rank in ranks for a, b in itertools.pairwise(rank["losses"]))
    return [rank["peak_rss_mib"]["worker"] for rank in ranks]


def test_a_trainer_needs_30_percent_less_memory_than_a_ddp_rank(scripts):
    ours = run(scripts, 2, "--optimizer=adamw")
    assert max(ours) < 0.7 * min(run(scripts, 0, "--optimizer=adamw", "--system=ddp"))


def test_it_trains_compiled(scripts):
    run(scripts, 2, "--compile")
