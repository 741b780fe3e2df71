"""Roles from the variables that schedulers set. tests/clusters has the real schedulers."""

import json
import os
import re
import socket
import sys

import pytest

from tests.processes.harness import MLP, write_token
from tests.processes.pods import claims_of, container_of, objects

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


def hydra(rank, size, nodes):
    """Slurm has started one proxy on each node, whose variables the tasks inherit."""
    place = {"PMI_RANK": str(rank), "PMI_SIZE": str(size), "MPI_LOCALNRANKS": "3"}
    return {**slurm(rank // 3, 2, nodes), **place}


def port_flag(cluster):
    return "--port=" + cluster.closed_port().partition(":")[2]


@pytest.mark.parametrize(
    ("scheduler", "hosts"),
    [
        (slurm, "127.[0-3].0.[1,7-9],other"),
        (open_mpi, "127.0.0.1"),
        (open_mpi_5, "localhost"),
        (hydra, "127.0.0.[1-2]"),
    ],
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


def test_tasks_with_gpus_become_the_trainers(cluster):
    line = ["gradwire", "run", "--pservers=1", port_flag(cluster), "--", *SHOW]
    pserver, *trainers = [
        cluster.start(*line, env={**slurm(i, 3, "127.0.0.1"), "CUDA_VISIBLE_DEVICES": gpus})
        for i, gpus in enumerate(["", "0", "1"])
    ]
    seen = [json.loads(task.expect(0).out) for task in trainers]
    assert [each["RANK"] for each in seen] == ["0", "1"]
    pserver.await_output("listening on " + seen[0]["GRADWIRE_ENDPOINTS"])


def test_a_script_that_is_killed_has_logged_what_it_printed(cluster):
    script = [sys.executable, "-c", "import os; print('epoch 1'); os.kill(os.getpid(), 9)"]
    run = ["env", "-u", "PYTHONUNBUFFERED", "gradwire", "run", "--pservers=0", port_flag(cluster)]
    task = cluster.start(*run, "--", *script, env=slurm(0, 1, "127.0.0.1"))
    assert task.expect(-9).out == "epoch 1\n"
    command, variables = container_of(jobs_of(cluster, "--", *script)["trainer"], 0)
    pod = cluster.start(*command, env={"PYTHONUNBUFFERED": "", **variables})
    assert pod.expect(-9).out == "epoch 1\n"


def test_what_run_cannot_do_is_explained(cluster):
    cluster.start("gradwire", "run", *JOB).expect(2, "srun or mpirun")
    line = ["gradwire", "run", *JOB, port_flag(cluster), "--timeout=1s"]
    cluster.start(*line, "--pservers=2", env=slurm(0, 2, "a")).expect(2, "leaves no trainer")
    cluster.start(*line, env=slurm(2, 2, "a")).expect(2, "SLURM_PROCID=2")
    cluster.start(*line, env=slurm(0, 2, "")).expect(2, "--master")
    cluster.start(*line, "--master=localhost", env=slurm(0, 2, "a")).expect(2, "several hosts")
    cluster.start(*line, env=slurm(0, 3, "127.0.0.1")).expect(1, "ranks 1, 2 did not join")
    pmi = {"PMI_RANK": "0", "PMI_SIZE": "2"}
    cluster.start(*line, env={**slurm(0, 1, "a"), **pmi}).expect(2, "0 of 1, but PMI_SIZE is 2")
    cluster.start("gradwire", "run", *JOB, env={**pmi, "MPI_LOCALNRANKS": "2"}).expect(2, "--port")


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


def manifest(cluster, *flags, user="state"):
    line = ["--image=registry.invalid/gradwire", *flags]
    env = {"XDG_STATE_HOME": str(cluster.folder / user)}
    return cluster.launch(2, 3, *line, command="manifest", env=env)


def jobs_of(cluster, *flags):
    """The manifest's Jobs by their role."""
    jobs = objects(json.loads(manifest(cluster, *flags).expect(0).out), "Job")
    return {name.removeprefix("gradwire-"): job for name, job in jobs.items()}


def pod_of(job):
    return job["spec"]["template"]["spec"]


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


def test_a_manifest_adds_servers_and_leaves_the_job_as_it_is(cluster):
    job = [*JOB, "--checkpoint_dir=/c", "--table_dir=/rows"]
    plain = json.loads(manifest(cluster, *job).expect(0).out)
    served = json.loads(manifest(cluster, *job, "--servers=2").expect(0).out)
    assert served["items"][:-2] == plain["items"]
    servers = objects(served, "Deployment")["gradwire-server"]
    assert servers["spec"]["replicas"] == 2
    assert claims_of(servers) == {"/c": ("gradwire-checkpoints", False)}
    command, variables = container_of(servers, 0)
    assert command == ["gradwire", "serve", "--checkpoint_dir=/c", "--listen=0.0.0.0:8000"]
    assert "GRADWIRE_TOKEN_FILE" in variables
    pservers = objects(served, "Job")["gradwire-pserver"]
    assert "--table_dir=/rows" in container_of(pservers, 0)[0]
    mounts = {x["mountPath"]: x["name"] for x in pod_of(pservers)["containers"][0]["volumeMounts"]}
    assert {"name": mounts["/rows"], "emptyDir": {}} in pod_of(pservers)["volumes"]
    manifest(cluster, *JOB, "--servers=1").expect(2, "--checkpoint_dir")
    manifest(cluster, "--checkpoint_dir=/c", "--servers=1", "--", "python").expect(2, "gw.follow")
    for folder in ("/c/rows", "rows", "/"):
        manifest(cluster, *job, f"--table_dir={folder}").expect(2, "--table_dir")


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
    for flag in ["--name=Big", "--name=a.b", "--volumes=data", "--checkpoint_dir=run", "--gpus=-1"]:
        manifest(cluster, *JOB, flag).expect(2, flag.partition("=")[0])
    for volumes in ["/a=x,/a/=y", "/a=x:rw", "/=x", "/dev/shm=x"]:
        manifest(cluster, *JOB, f"--volumes={volumes}").expect(2, "--volumes")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([*JOB, SAVE], "--save=out.safetensors lies in no volume"),
        ([*JOB, "--save=/output/m.onnx"], "lies in no volume"),
        ([*JOB, "--save=/out/../m.onnx", "--checkpoint_dir=/c"], "lies in no volume"),
        *[
            ([*JOB, f"--{name}=m"], f"--{name}=m lies")
            for name in ["metrics", "tensorboard", "trace", "profile"]
        ],
        ([*JOB, "--save=/out/in/m.onnx"], "read-only volume /out/in"),
        ([*JOB, "--checkpoint_dir=/out/in"], "read-only volume /out/in"),
        (["--model=mlp", "--data=/out/in/a.npz", "--metrics=/out/m"], "model would be lost"),
        (["--", "/bin/gradwire-trainer", "--model", "mlp", "--data", "a"], "model would be lost"),
        (["--", "python", "a.py", "--save", "m.pt"], "--save=m.pt lies in no volume"),
        (["--", "python", "a.py", "--output-dir=runs"], "--output_dir=runs lies in no volume"),
        (["--", "sh", "-c", "cd /a && exec a.py --save '/m.pt'"], "--save=/m.pt lies in no volume"),
        (["--trace=t.json", "--", "python", "a.py"], "--trace=t.json lies in no volume"),
    ],
)
def test_a_manifest_that_would_lose_an_output_is_refused(cluster, flags, error):
    assert (
        not manifest(cluster, "--volumes=/out=models,/out/in=days:ro", *flags).expect(2, error).out
    )


def test_a_manifest_takes_outputs_that_outlive_the_pods(cluster):
    job = ["--model=mlp", "--data=a.npz", "--volumes=/out/=models"]
    manifest(cluster, *job, "--save=/out/a/m.onnx", "--metrics=/dev/stdout").expect(0)
    manifest(cluster, *job, "--checkpoint_dir=/c/", "--tensorboard=/c").expect(0)
    script = ["python", "a.py", "--save", "--metrics", "auc", "--output_dir=s3://b/m", "--out=0.5"]
    manifest(cluster, "--", *script).expect(0)


def test_pods_mount_only_the_claims_that_they_need_and_leave_the_data_as_it_is(cluster):
    job = ["--model=mlp", "--data=/data/*.npz", "--volumes=/data=days,/out=models,/old=models"]
    jobs = jobs_of(cluster, *job, "--save=/out/m.onnx", "--checkpoint_dir=/c")
    checkpoints = {"/c": ("gradwire-checkpoints", True)}
    assert claims_of(jobs["pserver"]) == checkpoints
    models = {"/out": ("models", True), "/old": ("models", True)}
    assert claims_of(jobs["trainer"]) == {**checkpoints, **models, "/data": ("days", False)}
    assert json.dumps(pod_of(jobs["trainer"])).count('"models"') == 1
    assert pod_of(jobs["trainer"])["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"

    for each in jobs_of(cluster, *job, "--checkpoint_dir=/data/run").values():
        assert claims_of(each)["/data"] == ("days", True)
        assert "fsGroup" not in pod_of(each)["securityContext"]

    jobs = jobs_of(cluster, "--volumes=/data=days:ro,/out=models", "--", "python", "a.py")
    assert claims_of(jobs["pserver"]) == {}
    assert claims_of(jobs["trainer"]) == {"/data": ("days", False), "/out": ("models", True)}


def test_a_manifest_is_the_same_each_time_and_cannot_change_another(cluster, tmp_path):
    def written(*flags, user="state"):
        return json.loads(manifest(cluster, *JOB, *flags, user=user).expect(0).out)

    def token(each):
        secret = objects(each, "Secret")["gradwire-secret"]
        assert secret["immutable"]
        return secret["data"]["token"]

    first, other = written(), written("--max_restarts=1")
    assert written() == first
    for name, job in objects(other, "Job").items():
        assert job["spec"]["template"] != objects(first, "Job")[name]["spec"]["template"]
    (tmp_path / "no folder").touch()
    strangers = [written(user=user) for user in ["another", "no folder", "no folder"]]
    (tmp_path / "state/gradwire/manifest.key").chmod(0o644)
    assert len({token(each) for each in [first, other, *strangers, written()]}) == 6


@pytest.mark.parametrize("secret", [True, False])
def test_only_its_owner_can_read_a_manifest_with_a_secret(cluster, tmp_path, secret):
    access = write_token(tmp_path / "token") if secret else "--token_secret=mine"
    line = ["gradwire", "manifest", "--image=image", *JOB, access]
    cluster.start("sh", "-c", 'umask 022; "$@" >job.json', "-", *line).expect(0)
    assert (tmp_path / "job.json").stat().st_mode & 0o777 == (0o600 if secret else 0o644)


def test_a_pod_gets_its_signals_and_time_for_a_checkpoint(cluster):
    for job in jobs_of(cluster, "--timeout=1h", "--", "python", "a.py").values():
        assert pod_of(job)["shareProcessNamespace"]
        assert pod_of(job)["terminationGracePeriodSeconds"] == 3600


@pytest.mark.parametrize(("cpu", "threads"), [("4", "4"), ("2500m", "2"), (".5", "1")])
def test_a_pod_starts_as_many_threads_as_it_has_cores(cluster, cpu, threads):
    jobs = jobs_of(cluster, f"--trainer_resources=cpu={cpu}", "--", "python", "a.py")
    assert container_of(jobs["trainer"], 0)[1]["OMP_NUM_THREADS"] == threads


def test_a_manifest_takes_only_quantities_that_kubernetes_does(cluster):
    good = "--trainer_resources=cpu=500m,memory=1.5Gi,ephemeral-storage=12e9"
    manifest(cluster, *JOB, good, "--pserver_resources=cpu=.5", "--storage=1T").expect(0)
    for flag in ["--trainer_resources=memory=16GB", "--pserver_resources=cpu=-1", "--storage=Gi"]:
        name, *_, amount = flag.split("=")
        manifest(cluster, *JOB, flag).expect(2, f"{name}: '{amount}' is not a quantity")
