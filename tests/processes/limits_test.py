"""A low limit on memory or descriptors gives an error that names it, and never an abort."""

import resource

import pytest

from tests.processes.harness import MLP

JOB = f"{' '.join(MLP)} --steps=2 --batch_size=16"


def limited(cluster, limit, command):
    return cluster.start("sh", "-c", f"ulimit {limit}; exec {command}")


def test_a_model_that_does_not_fit_in_the_address_space(cluster):
    trainer = "gradwire-trainer --model=wide_mlp --data=synthetic --steps=1"
    limited(cluster, "-v 400000", trainer).expect(1, "memory")


@pytest.mark.parametrize("megabytes", [200, 250, 300, 400])
def test_a_job_runs_or_names_the_memory(cluster, megabytes):
    job = limited(cluster, f"-v {megabytes * 1024}", f"gradwire launch --timeout=5s {JOB}")
    assert job.popen.wait() == 0 or "memory" in job.expect(1).err
    assert "killed by" not in job.err


@pytest.mark.parametrize("descriptors", [5, 6, 7])
def test_too_few_descriptors_are_named(cluster, descriptors):
    cluster.plan(pservers=1, trainers=1)
    endpoint = cluster.endpoints[0]
    pserver = f"gradwire-pserver --endpoints={endpoint} --current_endpoint={endpoint} --trainers=1"
    limited(cluster, f"-n {descriptors}", f"{pserver} --timeout=1s").expect(1, "open files")


def test_a_pserver_that_is_refused_threads_exits(cluster):
    sizes = range(50, 130, 8)
    cluster.plan(pservers=len(sizes), trainers=1)
    pservers = []
    for megabytes, endpoint in zip(sizes, cluster.endpoints, strict=True):
        flags = f"--endpoints={endpoint} --current_endpoint={endpoint} --trainers=1 --timeout=1s"
        pservers.append(limited(cluster, f"-v {megabytes * 1024}", f"gradwire-pserver {flags}"))
    errors = [pserver.expect(1).err for pserver in pservers]
    assert any("cannot start a thread" in error for error in errors)


def test_a_trainer_without_descriptors_does_not_ask_for_a_token(cluster):
    cluster.plan(pservers=1, trainers=1)
    cluster.pserver(0)
    trainer = f"gradwire-trainer {JOB} --endpoints={cluster.endpoints[0]} --trainers=1"
    failed = limited(cluster, "-n 6", f"{trainer} --trainer_id=0 --timeout=2s")
    assert "token" not in failed.expect(1, "ulimit -n").err


def test_the_launcher_raises_its_own_soft_limit_and_not_its_childrens(cluster):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 256:
        pytest.skip("the hard limit on descriptors is low")
    launch = "gradwire launch --pservers=0 --trainers=40 -- sh -c 'ulimit -Sn'"
    assert limited(cluster, "-Sn 64", launch).expect(0).out.count("] 64\n") == 40
