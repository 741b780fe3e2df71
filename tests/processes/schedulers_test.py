"""Roles from the variables that schedulers set. tests/clusters has the real schedulers."""

import json
import os
import re
import socket
import sys

import pytest

from tests.processes.harness import MLP, write_token
from tests.processes.pods import container_of, objects

JOB = [*MLP, "--steps=5"]
SAVE = "--save=out.safetensors"
SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def slurm(rank, size, nodes):
    place = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(size)}
    return {**place, "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": nodes}


def open_mpi(rank, size, host):
    place = {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": str(size)}
    return {**place, "OMPI_MCA_orte_hnp_uri": f"12.0;tcp://{host},127.0.0.9:4711"}


def open_mpi_5(rank, size, host):
    place = {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": str(size)}
    return {**place, "PMIX_NAMESPACE": f"prterun-{host}-4711@1"}


def port_flag(cluster):
    return "--port=" + cluster.closed_port().partition(":")[2]


@pytest.mark.parametrize(
    ("scheduler", "hosts"),
    [(slurm, "127.[0-3].0.[1,7-9],other"), (open_mpi, "127.0.0.1"), (open_mpi_5, "localhost")],
)
def test_tasks_find_their_roles_and_peers(cluster, tmp_path, scheduler, hosts):
    line = ["gradwire", "run", "--pservers=2", port_flag(cluster), write_token(tmp_path / "token")]
    tasks = [cluster.start(*line, *JOB, SAVE, env=scheduler(i, 5, hosts)) for i in range(5)]
    assert ["listening" in task.expect(0).out for task in tasks] == [
        False,
        False,
        True,
        False,
        True,
    ]
    assert (tmp_path / "out.safetensors").read_bytes() == cluster.reference(*JOB, trainers=3)


def test_a_command_is_told_its_place_on_its_host(cluster):
    line = ["gradwire", "run", "--pservers=0", port_flag(cluster)]
    hosts = ["127.0.0.1", "127.0.0.2", "127.0.0.2"]
    tasks = [
        cluster.start(*line, f"--listen={host}", "--", *SHOW, env=slurm(i, 3, "127.0.0.1"))
        for i, host in enumerate(hosts)
    ]
    seen = [json.loads(task.expect(0).out) for task in tasks]
    assert [(each["RANK"], each["LOCAL_RANK"]) for each in seen] == [
        ("0", "0"),
        ("1", "0"),
        ("2", "1"),
    ]
    assert (
        len({(each["MASTER_ADDR"], each["MASTER_PORT"], each["WORLD_SIZE"]) for each in seen}) == 1
    )


def test_what_run_cannot_do_is_explained(cluster):
    cluster.start("gradwire", "run", *JOB).expect(2, "srun or mpirun")
    line = ["gradwire", "run", *JOB, port_flag(cluster), "--timeout=1s"]
    cluster.start(*line, "--pservers=2", env=slurm(0, 2, "a")).expect(2, "leaves no trainer")
    cluster.start(*line, env=slurm(2, 2, "a")).expect(2, "SLURM_PROCID=2")
    cluster.start(*line, env=slurm(0, 2, "")).expect(2, "--master")
    cluster.start(*line, "--master=localhost", env=slurm(0, 2, "a")).expect(2, "several hosts")
    cluster.start(*line, env=slurm(0, 3, "127.0.0.1")).expect(1, "ranks 1, 2 did not join")


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "pserver", "trainer"),
    [
        ("127.0.0.1", ["gradwire-pserver"], ["gradwire-trainer", *JOB, SAVE]),
        ("localhost", ["gradwire-trainer", *JOB, SAVE], ["gradwire-trainer", *JOB, SAVE]),
        ("::1", ["gradwire", "run", *JOB, SAVE], ["gradwire", "run", *JOB, SAVE]),
    ],
)
def test_paddles_variables_stand_in_for_the_flags(cluster, tmp_path, host, pserver, trainer):
    if host == "::1" and not has_ipv6():
        pytest.skip("this machine's loopback has no IPv6")
    ports = [cluster.closed_port().partition(":")[2] for _ in range(2)]
    endpoints = ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for port in ports)
    job = {"PADDLE_PSERVERS_IP_PORT_LIST": endpoints, "PADDLE_TRAINERS_NUM": "2", "POD_IP": host}
    roles = [(pserver, {"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": port}) for port in ports]
    roles += [(trainer, {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": i}) for i in "01"]
    for process in [cluster.start(*command, env={**job, **own}) for command, own in roles]:
        process.expect(0)
    assert (tmp_path / "out.safetensors").read_bytes() == cluster.reference(*JOB)


def test_a_paddle_pserver_on_loopback_is_known_by_its_port(cluster):
    cluster.plan(pservers=2, trainers=1)
    job = {"PADDLE_PSERVERS_IP_PORT_LIST": ",".join(cluster.endpoints), "PADDLE_TRAINERS_NUM": "1"}
    role = {**job, "TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.1.1"}
    own = cluster.endpoints[1]
    pserver = cluster.start("gradwire-pserver", env={**role, "PADDLE_PORT": own.partition(":")[2]})
    pserver.await_output(f"pserver 1 listening on {own}")
    cluster.start("gradwire-pserver", env={**role, "PADDLE_PORT": "1"}).expect(2, "is not among")


def test_a_role_never_falls_back_to_local_training_and_a_launcher_overrides_it(cluster):
    trainer = ["gradwire-trainer", *JOB]
    cluster.start(*trainer, env={"TRAINING_ROLE": "TRAINER"}).expect(2, "needs --endpoints")
    cluster.start(*trainer, env={"TRAINING_ROLE": "PSERVER"}).expect(2, "--endpoints")
    cluster.start(*trainer, env={"TRAINING_ROLE": "CHIEF"}).expect(2, "PSERVER or TRAINER")
    stale = {"TRAINING_ROLE": "PSERVER", "PADDLE_PSERVERS_IP_PORT_LIST": cluster.closed_port()}
    cluster.launch(1, 2, *MLP, command="compare", env={**stale, "PADDLE_TRAINERS_NUM": "7"}).expect(
        0
    )


@pytest.mark.parametrize("command", [["gradwire-trainer"], ["gradwire", "run"]])
def test_a_paddle_pserver_binds_what_listen_says(cluster, command):
    port = cluster.closed_port().partition(":")[2]
    job = {"PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.2:{port}", "PADDLE_TRAINERS_NUM": "1"}
    role = {"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.2", "PADDLE_PORT": port}
    pserver = cluster.start(*command, *JOB, "--listen=127.0.0.1", env={**job, **role})
    pserver.await_output(f"listening on 127.0.0.1:{port}")


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("evicted", [0, 3])
def test_after_an_eviction_every_process_asks_to_be_restarted(cluster, mode, evicted):
    def start(*length):
        pservers = [cluster.pserver(i, "--checkpoint_dir=run", "--fail_if_stopped") for i in (0, 1)]
        job = [*MLP, *length, "--checkpoint_dir=run", f"--mode={mode}"]
        return pservers + [cluster.trainer(i, *job) for i in (0, 1)]

    cluster.plan(pservers=2, trainers=2)
    processes = start("--steps=100000000")
    cluster.await_step(2)
    processes[evicted].popen.terminate()
    for process in processes:
        process.expect(1, "stopped")
    done = re.search(r"checkpoint of step (\d+)", processes[2].err)[1]
    for process in start(f"--steps={int(done) + 2}"):
        process.expect(0)


def manifest(cluster, *flags):
    return cluster.launch(2, 3, "--image=registry.invalid/gradwire", *flags, command="manifest")


def test_a_manifest_keeps_a_users_text_as_text(cluster):
    words = ["python", "$(RANK)", "$$(RANK) $", '"}]\n- kind: Pod', "é"]
    written = json.loads(
        manifest(cluster, "--checkpoint_dir=/c/$(INDEX)", "--", *words).expect(0).out
    )
    jobs = objects(written, "Job")
    command, variables = container_of(jobs["gradwire-trainer"], 2)
    assert command == words
    assert (variables["RANK"], variables["GRADWIRE_CHECKPOINT_DIR"]) == ("2", "/c/$(INDEX)")
    command, _ = container_of(jobs["gradwire-pserver"], 1)
    assert "--checkpoint_dir=/c/$(INDEX)" in command
    assert "--current_endpoint=" + variables["GRADWIRE_ENDPOINTS"].split(",")[1] in command
    manifest(cluster, "--", os.fsdecode(b"\xff")).expect(2, "UTF-8")


def test_a_manifest_makes_only_the_secret_and_the_claim_that_are_lacking(cluster):
    def kinds(*flags):
        items = json.loads(manifest(cluster, *JOB, *flags).expect(0).out)["items"]
        return {item["kind"] for item in items} - {"Job", "Service"}

    assert kinds("--checkpoint_dir=/data2", "--volumes=/data=mine") == {
        "Secret",
        "PersistentVolumeClaim",
    }
    assert kinds("--checkpoint_dir=/data/run", "--volumes=/data=mine", "--token_secret=t") == set()
    assert kinds("--insecure") == set()
    lost = manifest(cluster, *JOB, SAVE, "--metrics=/data/m", "--volumes=/data/=mine").expect(0)
    assert re.findall(r"warning: (\S+)", lost.err) == ["out.safetensors"]
    for flag in ["--name=Big", "--name=a.b", "--volumes=data", "--checkpoint_dir=run", "--gpus=-1"]:
        manifest(cluster, *JOB, flag).expect(2, flag.partition("=")[0])


def test_a_manifest_takes_only_quantities_that_kubernetes_does(cluster):
    good = "--trainer_resources=cpu=500m,memory=1.5Gi,ephemeral-storage=12e9"
    manifest(cluster, *JOB, good, "--pserver_resources=cpu=.5", "--storage=1T").expect(0)
    for flag in ["--trainer_resources=memory=16GB", "--pserver_resources=cpu=-1", "--storage=Gi"]:
        name, *_, amount = flag.split("=")
        manifest(cluster, *JOB, flag).expect(2, f"{name}: '{amount}' is not a quantity")
