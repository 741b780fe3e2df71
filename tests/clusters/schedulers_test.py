"""`gradwire run` under the real Slurm and Open MPI."""

import os
import re
import subprocess
import sys

import pytest

from tests.clusters.jobs import Job, SlicedJob
from tests.processes.certificates import Authority
from tests.processes.harness import ENDLESS, PATIENCE, wait_until, write_token

RUN = ["gradwire", "run", "--pservers=2"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "4"]
SLURM = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=node[1-{nodes}] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def start_slurm(cluster, hosts):
    """Returns the variables for its commands."""
    folder = cluster.folder
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder, nodes=len(hosts)))
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "state").mkdir()
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    munge = cluster.start("munged", "--foreground", "--force", "--socket=/run/munge.socket", *files)
    wait_until(lambda: "thread" in munge.err, "munged")
    cluster.start("slurmctld", "-D", env=env)
    for host in hosts:
        cluster.start(*host, "slurmd", "-D", env=env)

    def idle():
        states = subprocess.run(["sinfo", "-hNo%T"], env={**os.environ, **env}, capture_output=True)
        return states.stdout.split() == [b"idle"] * len(hosts)

    wait_until(idle, "the nodes")
    return env


@pytest.mark.usefixtures("network")
def test_srun_on_one_node(cluster):
    job, env = Job(cluster), start_slurm(cluster, [[]])
    cluster.start("srun", "-n", "4", *RUN, *job.flags, env=env).expect(0)
    job.check()
    failed = cluster.start("srun", "-n", "4", "-K", *RUN, *job.flags, "--data=missing", env=env)
    assert failed.popen.wait(30) != 0
    assert "missing" in failed.err


@pytest.mark.usefixtures("network")
def test_scancel_brings_a_checkpoint(cluster, tmp_path):
    env = start_slurm(cluster, [[]])
    job = [*ENDLESS, "--checkpoint_dir=run", "--checkpoint_every=100000000", "--metrics=metrics"]
    step = cluster.start("srun", "-n", "4", "-K", *RUN, *job, env=env)
    metrics = tmp_path / "metrics"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size, "the first step")
    cluster.start("scancel", "--user=root", env=env).expect(0)
    assert step.popen.wait(PATIENCE) != 0
    assert list(tmp_path.glob("run/step-*/manifest")), step.err


@pytest.mark.usefixtures("network")
def test_further_slurm_jobs_lend_trainers_and_a_pserver(cluster):
    job, env = SlicedJob(cluster), start_slurm(cluster, [[]])
    main = cluster.start(
        "srun", "-n2", "-K", "gradwire", "run", "--pservers=1", *job.flags, env=env
    )
    endpoints = re.search(r"can join with (\S+)", main.await_output("can join with").out)[1]
    helpers = ["srun", "-n2", "--job-name=helpers", "gradwire-trainer", endpoints, *job.flags]
    cluster.start(*helpers, env=env)
    job.await_size(1, 3)
    cluster.start("scancel", "--name=helpers", env=env).expect(0)
    job.await_size(1, 1)

    new = cluster.closed_port()
    place = [endpoints, "--trainers=1", "--pserver_id=1", f"--current_endpoint={new}"]
    saved = f"--checkpoint_dir={cluster.folder}/out/saved"
    pserver = cluster.start("srun", "-n1", "gradwire-pserver", *place, saved, env=env)
    for count in (2, 1):
        cluster.start("gradwire", "resize", f"{endpoints},{new}", f"--pservers={count}").expect(0)
    pserver.expect(0)
    cluster.start("scancel", "--user=root", env=env).expect(0)
    main.popen.wait(PATIENCE)
    job.check()


def test_srun_on_two_nodes_with_tls(cluster, network, tmp_path):
    network.publish(2, "node2")
    job, env = Job(cluster), start_slurm(cluster, [[], network.add_host(2)])
    line = ["srun", "-N", "2", "-n", "4", *RUN, *job.flags]
    cluster.start(*line, env=env).expect(1, "--token_file", "--insecure")
    done = cluster.start(*line, *Authority(tmp_path, "job").issue(), env=env).expect(0)
    assert "listening on 10.78.0.1:" in done.out and "listening on 10.78.0.2:" in done.out
    job.check()


@pytest.mark.usefixtures("network")
def test_mpirun_on_one_host(cluster):
    job = Job(cluster)
    done = cluster.start(*MPIRUN, *RUN, *job.flags).expect(0)
    assert "samples/s" in done.out and "\033" not in done.out
    job.check()


def test_mpirun_on_two_hosts(cluster, network, tmp_path):
    network.add_host(2)
    network.publish(2, "node2")
    remote_shell = tmp_path / "enter"
    remote_shell.write_text(
        f'#!/bin/sh\nshift\nexec nsenter -t {network.pids[2]} -n -u sh -c "$*"\n'
    )
    remote_shell.chmod(0o755)
    hosts = ["--host", "node1:2,node2:2", "--map-by", "ppr:2:node"]
    hosts += ["--mca", "plm_rsh_agent", remote_shell]
    job, token = Job(cluster), write_token(tmp_path / "token")
    done = cluster.start(*MPIRUN, *hosts, *RUN, token, *job.flags).expect(0)
    assert "listening on 10.78.0.2:" in done.out
    job.check()

    script = "import os; assert os.environ['LOCAL_RANK'] == str(int(os.environ['RANK']) % 2)"
    ranks = ["gradwire", "run", "--pservers=0", token, "--", sys.executable, "-c", script]
    cluster.start(*MPIRUN, *hosts, *ranks).expect(0)


def test_the_first_host_may_know_its_own_name_as_loopback(cluster, network, tmp_path):
    """As Debian's installer leaves it."""
    (tmp_path / "own").write_text("127.0.0.1 localhost\n127.0.1.1 node1\n")
    first = ["unshare", "--mount", "sh", "-c", 'mount --bind own /etc/hosts && exec "$@"', "-"]
    hosts = [first, first, *[network.add_host(2)] * 2]
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "node[1-2]"}
    job, token = Job(cluster), write_token(tmp_path / "token")
    tasks = [
        cluster.start(*host, *RUN, token, *job.flags, env={**step, "SLURM_PROCID": str(rank)})
        for rank, host in enumerate(hosts)
    ]
    for task in tasks:
        task.expect(0)
    job.check()
