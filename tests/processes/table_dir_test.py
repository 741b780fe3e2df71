"""Tables that outgrow --table_memory, and go on in --table_dir."""

import glob
import http.client
import os
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.processes.click_data import criteo_rows
from tests.processes.harness import PATIENCE, in_own_mounts
from tests.processes.mixed_job import LONG_TAIL, ON_DISK, write_days

BUDGET = 20 << 10
DEEPFM = ["--model=deepfm", "--data=train.tsv", "--optimizer=adagrad", "--epochs=2"]
JOBS = {
    "expiry": [*LONG_TAIL, "--steps=400", "--batch_norm=local"],
    "deepfm": [*DEEPFM, "--clip_norm=0.1", "--eval_data=train.tsv"],
    "small rows": [*DEEPFM, "--table_type=bf16", "--table_optimizer=rowwise_adagrad"],
    "cap": [*DEEPFM, "--max_rows=300"],
}


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_days(tmp_path)
    (tmp_path / "train.tsv").write_text("".join(criteo_rows(2000, seed=0)))


def saved_bytes(cluster, name="m"):
    return (cluster.folder / f"{name}.safetensors").read_bytes()


def disk_bytes(output):
    """What each pserver has said of its disk at the job's end."""
    units = {"B": 1, "kB": 1e3, "MB": 1e6}
    return [float(size) * units[unit] for size, unit in re.findall(r"(\S+) (\S+) on disk", output)]


@pytest.mark.parametrize("name", JOBS)
def test_tables_of_ten_times_the_memory_save_the_same_bytes(cluster, tmp_path, name):
    flags = [*JOBS[name], "--slices=2", "--save=m.safetensors"]
    cluster.start("gradwire-trainer", *flags, "--save=memory.safetensors").expect(0)
    cluster.start("gradwire-trainer", *flags, ON_DISK[1]).expect(1, "outgrown", "--table_dir")
    cluster.start("gradwire-trainer", *flags, *ON_DISK).expect(0)
    assert saved_bytes(cluster) == saved_bytes(cluster, "memory")
    sizes = disk_bytes(cluster.launch(2, 2, *flags, *ON_DISK).expect(0).out)
    assert saved_bytes(cluster) == saved_bytes(cluster, "memory")
    assert len(sizes) == 2 and min(sizes) > 9 * BUDGET
    assert not any((tmp_path / "rows").iterdir())


def test_one_relaxed_trainer_saves_the_same_bytes_too(cluster):
    flags = [*JOBS["expiry"], "--mode=ssp", "--staleness=0"]
    cluster.launch(2, 1, *flags, *ON_DISK, "--save=m.safetensors").expect(0)
    assert saved_bytes(cluster) == cluster.reference(*flags, trainers=1)


def test_status_has_the_disk_and_the_hit_rate(cluster):
    cluster.launch(2, 1, *LONG_TAIL, *ON_DISK, "--steps=100000000", "--run_dir=run")
    tables = cluster.await_step(400, "--run_dir=run")["tables"]
    for table in tables:
        assert table["hit_rate"] == table["hits"] / (table["hits"] + table["misses"])
        # A row has a header, four values and Adam's two states.
        assert 0.1 < table["hit_rate"] < 0.9 and table["disk_bytes"] > 0.8 * 64 * table["rows"]
    text = cluster.start("gradwire", "status", "--run_dir=run").expect(0).out
    assert re.search(r"memory +disk +hit rate\nrows +0 +\d+ +\S+ kB +\S+ kB +\d\d\.\d%\n", text)

    exporter = cluster.start(
        "gradwire", "status", "--run_dir=run", "--prometheus=127.0.0.1:0"
    ).await_output("/metrics")
    token = (cluster.folder / "run/job.token").read_text().strip()
    port = int(re.search(r":(\d+)/metrics", exporter.out)[1])
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
    text = connection.getresponse().read().decode()
    first = {f.name: f.samples[0].value for f in text_string_to_metric_families(text)}
    assert first["gradwire_table_hits"] >= tables[0]["hits"]
    assert first["gradwire_table_misses"] >= tables[0]["misses"]
    assert first["gradwire_table_disk_bytes"] > 9 * BUDGET


@pytest.mark.parametrize("program", [["gradwire", "run", "--pservers=1"], ["gradwire-trainer"]])
def test_a_command_that_becomes_a_pserver_passes_the_folder_on(cluster, program):
    endpoint = cluster.closed_port()
    job = {"PADDLE_PSERVERS_IP_PORT_LIST": endpoint, "PADDLE_TRAINERS_NUM": "1"}
    command = [*program, *JOBS["expiry"], *ON_DISK]
    host, port = endpoint.split(":")
    own = {"TRAINING_ROLE": "PSERVER", "POD_IP": host, "PADDLE_PORT": port}
    pserver = cluster.start(*command, env=job | own)
    cluster.start(
        *command, env=job | {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "0"}
    ).expect(0)
    assert disk_bytes(pserver.expect(0).out)


def test_a_folder_that_cannot_be_used_is_an_error_at_the_start(cluster):
    flags = [*JOBS["expiry"], "--table_dir=tail.svm/rows", "--metrics=m.jsonl"]
    for job in (cluster.start("gradwire-trainer", *flags), cluster.launch(1, 1, *flags)):
        assert "step 1/" not in job.expect(1, "--table_dir=tail.svm/rows").out


def assert_resumes(cluster, flags):
    """The job's checkpoint is whole, and has the bytes of a job in memory."""
    last = max(cluster.folder.glob("saved/step-*/manifest")).parent
    steps = f"--steps={int(last.name.split('-')[1]) + 20}"
    job = cluster.launch(1, 1, *flags, steps, "--checkpoint_dir=saved", "--save=m.safetensors")
    assert "from its checkpoint" in job.expect(0).out and "damaged" not in job.err
    assert saved_bytes(cluster) == cluster.reference(*flags, steps, trainers=1)


@pytest.mark.parametrize("program", ["gradwire-trainer", "gradwire launch --trainers=1"])
def test_a_full_disk_is_an_error_and_the_last_checkpoint_stays(cluster, program):
    saving = ["--checkpoint_dir=saved", "--checkpoint_every=5", "--steps=1000"]
    job = " ".join([program, *LONG_TAIL, *ON_DISK, *saving])
    script = f"mkdir rows; mount -t tmpfs -o size=200k none rows; {job}"
    in_own_mounts(cluster, script).expect(1, "--table_dir=rows: cannot write", "No space left")
    assert_resumes(cluster, LONG_TAIL)


def test_a_disk_that_changes_rows_is_an_error_and_spoils_no_checkpoint(cluster, tmp_path):
    saving = ["--checkpoint_dir=saved", "--checkpoint_every=20", "--run_dir=run"]
    job = cluster.launch(1, 1, *LONG_TAIL, *ON_DISK, *saving, "--steps=100000000")
    cluster.await_step(200, "--run_dir=run")
    # The file has no name, but its pserver has a descriptor.
    descriptors = f"/proc/{int((tmp_path / 'run/pserver-0.pid').read_text())}/fd/*"
    (file,) = (path for path in glob.glob(descriptors) if "/rows/rows-" in os.path.realpath(path))
    with open(file, "r+b") as rows:
        rows.write(b"\1" * os.path.getsize(file))
    job.expect(1, "--table_dir=rows", "the disk may be failing")
    assert_resumes(cluster, LONG_TAIL)
