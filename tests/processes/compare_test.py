"""`gradwire compare` and `gradwire plan`."""

import re

from tests.processes.harness import MLP, ROOT, read_events


def compare(cluster, *flags):
    return cluster.launch(2, 2, *flags, command="compare")


def table(process):
    return re.findall(r"^ +(\d+) +([\d.]+) +([\d.]+) +\S+$", process.out, re.MULTILINE)


def test_passes_over_seven_steps_and_writes_a_page(cluster, tmp_path):
    model = f"--model={ROOT}/examples/small_cnn.textproto"
    process = compare(cluster, model, "--data=synthetic", "--delta=1e-5", "--report=r.html").expect(
        0
    )
    assert [row[0] for row in table(process)] == list("1234567")
    assert re.search(r"largest weight difference: \S+ in (conv|fc)\.", process.out)
    page = (tmp_path / "r.html").read_text()
    assert page.count("<svg") == 2
    assert table(process)[-1][1] in page
    assert not re.search(r"src=|href=|url\(|<script", page)
    assert not list(tmp_path.glob("gradwire-*"))


def test_fails_when_the_runs_really_differ(cluster, tmp_path):
    script = f'exec gradwire-trainer {" ".join(MLP)} --lr="0.${{WORLD_SIZE:-1}}"'
    process = compare(cluster, "--report=r.html", "--", "sh", "-c", script).expect(1)
    rows = table(process)
    assert rows[0][1][:6] == rows[0][2][:6]
    assert abs(float(rows[-1][1]) - float(rows[-1][2])) > 1e-3
    assert "FAIL" in process.out
    assert "FAIL" in (tmp_path / "r.html").read_text()


def test_fails_when_only_the_weights_differ(cluster):
    script = f'exec gradwire-trainer {" ".join(MLP)} --lr="${{WORLD_SIZE:-1}}"'
    process = compare(cluster, "--steps=1", "--", "sh", "-c", script).expect(1)
    ((_, local, distributed),) = table(process)
    assert abs(float(local) - float(distributed)) < 1e-5


def test_takes_a_users_own_program(cluster, tmp_path):
    assert len(table(compare(cluster, "--delta=1e-5", "--", "spirals").expect(0))) == 7
    assert len(table(compare(cluster, "--", "spirals", "--steps=3").expect(0))) == 3
    cluster.launch(2, 2, "--", "spirals", "--metrics=m.jsonl").expect(0)
    assert read_events(tmp_path / "m.jsonl", "eval")[-1]["accuracy"] > 0.95


def test_never_passes_on_nothing_or_on_stale_results(cluster):
    compare(cluster, *MLP, "--steps=0").expect(1, "no step to compare")
    compare(cluster, *MLP, "--run_dir=run").expect(0)
    compare(cluster, "--run_dir=run", "--", "true").expect(1, "true left no results")
    alone = ["env", "-uGRADWIRE_ENDPOINTS", "-uRANK", "-uWORLD_SIZE", "gradwire-trainer", *MLP]
    compare(cluster, "--", *alone).expect(1, "ended without using the pservers")
    compare(cluster, "--pservers=0", "--trainers=1", *MLP).expect(
        2, "--pservers must be at least 1"
    )
    compare(cluster, "--model=mlp", "--data=missing").expect(
        1, "the local run", "cannot read missing"
    )


def test_plan_shows_every_block_and_each_pservers_bytes(cluster):
    out = cluster.start("gradwire", "plan", "--pservers=2", "--model=wide_mlp").expect(0).out
    blocks = re.findall(r"^ *\d+  fc\S+ \[.*\] +\d+ +\d+ +(\d+) +(\d)$", out, re.MULTILINE)
    loads = [sum(int(size) for size, pserver in blocks if pserver == str(i)) for i in range(2)]
    assert sum(loads) == 4 * (3 * 224 * 224 * 500 + 500 + 500 * 10 + 10)
    assert abs(loads[0] - loads[1]) <= 1 << 20
    assert [int(n) for n in re.findall(r"pserver \d: \d+ blocks, (\d+) bytes", out)] == loads
