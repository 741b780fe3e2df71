"""Seeing into a job: `gradwire status`, its metrics, the event files and the straggler warning."""

import http.client
import json
import os
import re
import signal
import ssl
import time
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.processes.certificates import Authority, paths_of
from tests.processes.harness import (
    ENDLESS,
    MLP,
    PATIENCE,
    read_events,
    wait_until,
    write_dataset,
    write_token,
)

MLP_BYTES = 4 * (784 * 128 + 128 + 128 * 10 + 10)


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("mode", ["sync", "ssp"])
def test_it_names_a_trainer_that_is_absent_stopped_or_gone(cluster, mode):
    cluster.plan(pservers=2, trainers=3)
    pservers = [cluster.pserver(i) for i in range(2)]
    trainers = {i: cluster.trainer(i, *ENDLESS, f"--mode={mode}") for i in (0, 2)}
    wait_until(lambda: cluster.status()["waiting_for"] == [1], "the others to join")
    assert cluster.status()["trainers"][1]["state"] == "absent"
    trainers[1] = cluster.trainer(1, *ENDLESS, f"--mode={mode}")
    cluster.await_step(20)

    os.kill(trainers[2].pid, signal.SIGSTOP)
    wait_until(lambda: cluster.status()["waiting_for"] == [2], "the stop")
    wait_until(lambda: cluster.status()["trainers"][2]["state"] == "silent", "the silence")
    job = cluster.status()
    assert job["waiting_for"] == [2]
    assert [each["state"] for each in job["trainers"]] == ["connected", "connected", "silent"]
    assert sum(each["weight_bytes"] for each in job["pservers"]) == MLP_BYTES
    for seen, process in [(job["pservers"][1], pservers[1]), (job["trainers"][1], trainers[1])]:
        assert seen["memory_bytes"] == pytest.approx(resident_bytes(process.pid), rel=0.1)
    # Beside its steps, it has got the first weights and may have sent part of a further step.
    one = job["trainers"][1]
    assert 0.99 * one["step"] < one["sent_bytes"] / MLP_BYTES < 1.01 * one["step"] + 1.5
    assert one["received_bytes"] / MLP_BYTES > one["step"] - 1
    text = cluster.start("gradwire", "status", f"--endpoints={','.join(cluster.endpoints)}")
    assert "waiting for trainer 2, which has been silent for" in text.expect(0).out

    trainers[2].popen.kill()
    wait_until(lambda: cluster.status()["trainers"][2]["state"] == "disconnected", "the death")
    assert cluster.status()["waiting_for"] == [2]


def test_a_pserver_that_does_not_answer_is_named_beside_the_rest(cluster):
    cluster.plan(pservers=3, trainers=1)
    cluster.pserver(0)
    os.kill(cluster.pserver(1).pid, signal.SIGSTOP)
    status = cluster.start("gradwire", "status", f"--endpoints={','.join(cluster.endpoints)}")
    status.expect(1, f"pserver 1 ({cluster.endpoints[1]}): it did not answer", "pserver 2")
    assert re.findall("waiting|unreachable", status.out)[:3] == [
        "waiting",
        "unreachable",
        "unreachable",
    ]
    cluster.pserver(2)
    assert cluster.status(f"--endpoints={cluster.endpoints[2]}")["pservers"][0]["pserver"] == 2
    cluster.start("gradwire", "status").expect(2, "--endpoints or --run_dir")
    cluster.start("gradwire", "status", "--run_dir=.").expect(2, "no job with pservers")


def test_metrics_need_the_jobs_secrets_and_keep_names_as_text(cluster, tmp_path):
    name = 'a"} 1\nevil{b="\\ \x1b[2J é'
    quoted = json.dumps(name, ensure_ascii=False).replace("\\u001b", "\\033")
    (tmp_path / "model.textproto").write_text(f"""
        inputs {{ name: "features" ids: true list: true }}
        tables {{ name: {quoted} width: 2 uniform: 0.1 }}
        nodes {{ lookup {{ table: {quoted} }} inputs: "features" output: "y" }}
        output: "y"
    """)
    (tmp_path / "rows").write_text("".join(f"{i % 2} {i}:1\n" for i in range(50)))
    tls, token = Authority(tmp_path, "ours").issue("IP:127.0.0.1"), write_token(tmp_path / "token")
    job = ["--model=model.textproto", "--data=rows", "--steps=100000000", "--run_dir=run"]
    cluster.launch(2, 2, *job, *tls, token)
    access = ["--run_dir=run", *tls, token]
    assert {each["table"] for each in cluster.await_step(2, *access)["tables"]} == {name}
    assert "\x1b" not in cluster.start("gradwire", "status", *access).expect(0).out

    exporter = cluster.start("gradwire", "status", *access, "--prometheus=127.0.0.1:0")
    port = int(re.search(r":(\d+)/metrics", exporter.await_output("serving https://").out)[1])
    ca, certificate, key = paths_of(tls)
    context = ssl.create_default_context(cafile=ca)

    def get(path, secret):
        connection = http.client.HTTPSConnection(
            "127.0.0.1", port, timeout=PATIENCE, context=context
        )
        connection.request("GET", path, headers={"Authorization": f"Bearer {secret}"})
        response = connection.getresponse()
        return response.status, response.read().decode()

    secret = (tmp_path / "token").read_text().strip()
    with pytest.raises(OSError):
        get("/metrics", secret)
    context.load_cert_chain(certificate, key)
    assert get("/metrics", "wrong") == (401, "the token is not this job's\n")
    assert get("/../token", secret) == (404, "")
    families = {
        f.name: f.samples for f in text_string_to_metric_families(get("/metrics", secret)[1])
    }
    assert all(family.startswith("gradwire_") for family in families)
    assert {sample.labels["table"] for sample in families["gradwire_table_rows"]} == {name}
    assert sum(sample.value for sample in families["gradwire_table_rows"]) == 50
    assert [sample.value for sample in families["gradwire_trainer_up"]] == [1, 1]


def test_a_straggler_is_named(cluster):
    cluster.plan(pservers=1, trainers=2)
    pserver = cluster.pserver(0)
    job = ["--model=lenet", "--data=synthetic", "--steps=100000000", "--batch_size=256"]
    trainers = [cluster.trainer(i, *job) for i in range(2)]
    cluster.await_step(1)

    def slowed_until_warned():
        os.kill(trainers[1].pid, signal.SIGSTOP)
        time.sleep(0.05)
        os.kill(trainers[1].pid, signal.SIGCONT)
        return "straggler" in pserver.out

    wait_until(slowed_until_warned, "the warning")
    assert re.search(r"warning: trainer 1 \(127.0.0.1:\d+\) is a straggler", pserver.out)
    assert [each["straggler"] for each in cluster.status()["trainers"]] == [False, True]


def test_tensorboard_reads_what_the_metrics_have_across_a_restart(cluster, tmp_path):
    write_dataset(tmp_path / "data", 64)
    write_dataset(tmp_path / "data", 16, "t10k")
    job = [
        "--model=mlp",
        "--data=data",
        "--batch_size=16",
        "--warmup_steps=5",
        "--tensorboard=board",
    ]
    # The second run begins anew, and the third resumes it.
    cluster.launch(1, 2, *job, "--steps=9", "--seed=1").expect(0)
    for steps in (4, 8):
        cluster.launch(
            1, 2, *job, f"--steps={steps}", "--checkpoint_dir=run", "--metrics=m"
        ).expect(0)
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    steps, evaluations = read_events(tmp_path / "m"), read_events(tmp_path / "m", "eval")
    for tag, records in {
        "train/loss": steps,
        "train/lr": steps,
        "eval/accuracy": evaluations,
    }.items():
        expected = [(each["step"], np.float32(each[tag.partition("/")[2]])) for each in records]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == expected
    rates = [event.value for event in board.Scalars("train/samples_per_second")]
    assert [16 / rate for rate in rates] == pytest.approx([s["seconds"] for s in steps], abs=1e-6)
    cluster.launch(1, 1, *MLP, "--tensorboard=m").expect(1, "--tensorboard")
