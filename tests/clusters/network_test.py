"""Jobs whose processes each have a network namespace and an address of their own."""

import pytest

from tests.clusters.jobs import Job
from tests.processes.certificates import Authority
from tests.processes.harness import wait_until, write_token


def start(cluster, hosts, endpoints, job, access):
    """`access` has the flags of the two pservers, and then of the two trainers."""
    shape = [f"--endpoints={','.join(endpoints)}", "--trainers=2"]
    roles = [["gradwire-pserver", f"--current_endpoint={own}"] for own in endpoints]
    roles += [["gradwire-trainer", f"--trainer_id={i}", *job.flags] for i in range(2)]
    return [
        cluster.start(*host, *role, *shape, *own)
        for host, role, own in zip(hosts, roles, access, strict=True)
    ]


@pytest.mark.parametrize("form", ["10.78.0.{}", "[fd78::{}]"])
def test_each_host_has_a_certificate_for_its_address(cluster, network, tmp_path, form):
    job, authority, token = (
        Job(cluster),
        Authority(tmp_path, "job"),
        write_token(tmp_path / "token"),
    )
    hosts = [network.add_host(number) for number in range(2, 6)]
    addresses = [form.format(number) for number in range(2, 6)]
    access = [[*authority.issue(f"IP:{address.strip('[]')}"), token] for address in addresses]
    for process in start(cluster, hosts, [f"{a}:7000" for a in addresses[:2]], job, access):
        process.expect(0)
    job.check()


def test_names_may_resolve_late(cluster, network):
    job, hosts = Job(cluster), [network.add_host(number) for number in range(2, 6)]
    processes = start(
        cluster, hosts, ["first.test:7000", "second.test:7000"], job, [["--insecure"]] * 4
    )
    for process in processes:
        wait_until(
            lambda process=process: "waiting for the name" in process.err, "a failed look-up"
        )
    network.publish(2, "first.test")
    processes[0].await_output("listening")
    wait_until(
        lambda: cluster.status("--endpoints=first.test:7000")["waiting_for"] == [], "the trainers"
    )
    network.publish(3, "second.test")
    for process in processes:
        process.expect(0)
    job.check()


def test_a_name_that_never_resolves_or_that_leads_beyond_loopback_is_named(cluster, network):
    def pserver(host):
        own = [f"--endpoints={host}:7000", f"--current_endpoint={host}:7000"]
        return cluster.start("gradwire-pserver", *own, "--trainers=1", "--timeout=1s")

    pserver("never.test").expect(1, "never.test did not resolve within 1s")
    network.publish(1, "open.test")
    pserver("open.test").expect(2, "anyone could connect to open.test")
