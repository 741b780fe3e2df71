"""A real kube-apiserver takes the manifests. With no kubelet, processes stand in for pods."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.clusters.jobs import Job, SlicedJob
from tests.processes.certificates import Authority, paths_of
from tests.processes.harness import wait_until, write_token
from tests.processes.pods import container_of, objects, write_secrets


@pytest.fixture
def kubectl(cluster, network, servers, tmp_path):
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "signing.key"], check=True)
    (tmp_path / "users.csv").write_text("password,admin,1,system:masters\n")
    cluster.start(servers / "etcd", "--data-dir=etcd")
    cluster.start(
        servers / "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=10.78.0.1",
        "--cert-dir=api",
        "--token-auth-file=users.csv",
        "--service-account-issuer=test",
        "--service-account-key-file=signing.key",
        "--service-account-signing-key-file=signing.key",
        "--service-cluster-ip-range=10.79.0.0/24",
    )
    login = ["--server=https://127.0.0.1:6443", "--token=password", f"--cache-dir={tmp_path}/cache"]
    login += [f"--certificate-authority={tmp_path}/api/apiserver.crt", "--warnings-as-errors"]

    def call(*arguments, text=None):
        command = [servers / "kubectl", *login, *arguments]
        return subprocess.run(command, input=text, text=True, capture_output=True)

    strict = ["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]
    wait_until(lambda: call(*strict).returncode == 0, "the API server")
    return call


def manifest(cluster, *flags, user="state"):
    env = {"XDG_STATE_HOME": str(cluster.folder / user)}
    line = ["--image=registry.invalid/gradwire:1", *flags]
    return cluster.launch(2, 2, *line, command="manifest", env=env).expect(0).out


def apply(cluster, kubectl, *flags):
    """Returns the objects as the server has stored them."""
    text = manifest(cluster, *flags)
    stored = kubectl("apply", "--validate=strict", "--output=json", "--filename=-", text=text)
    assert stored.returncode == 0, stored.stderr
    return json.loads(stored.stdout)


def test_a_second_apply_changes_nothing(cluster, kubectl, tmp_path):
    def stored():
        listed = kubectl("get", "job,service,secret,pvc", ours, "--output=json")
        return {
            (item["kind"], item["metadata"]["name"]): item["metadata"]["resourceVersion"]
            for item in json.loads(listed.stdout)["items"]
        }

    def apply_again(*flags, user="state"):
        return kubectl("apply", "--filename=-", text=manifest(cluster, *job, *flags, user=user))

    ours = "--selector=app.kubernetes.io/instance=gradwire"
    job = ["--model=mlp", "--data=/data/a.npz", "--volumes=/data=days", "--checkpoint_dir=/c"]
    apply(cluster, kubectl, *job)
    first = stored()
    assert len(first) == 6
    again = apply_again()
    assert again.returncode == 0, again.stderr
    assert stored() == first

    others = ["--lr=0.5", "--max_restarts=1", "--trainers=3", write_token(tmp_path / "token")]
    for refused in [*map(apply_again, others), apply_again(user="another")]:
        assert refused.returncode != 0 and "immutable" in refused.stderr
    assert stored() == first

    assert kubectl("delete", "job,service,secret", ours).returncode == 0
    assert list(stored()) == [("PersistentVolumeClaim", "gradwire-checkpoints")]
    apply(cluster, kubectl, *job, "--lr=0.5", "--save=/data/m.onnx")


def test_the_server_accepts_the_objects_and_their_commands_train(
    cluster, network, kubectl, tmp_path
):
    existing = ["--token_secret=token", "--tls_secret=tls", "--volumes=/data=clicks", "--gpus=1"]
    apply(
        cluster,
        kubectl,
        f"--name={'a' * 50}",
        *existing,
        "--pserver_resources=cpu=2,memory=1Gi",
        "--",
        "sh",
    )
    apply(
        cluster,
        kubectl,
        "--name=ranks",
        "--pservers=0",
        "--insecure",
        "--max_restarts=0",
        "--",
        "sh",
    )

    job, tls = Job(cluster, save="out/model.safetensors"), Authority(tmp_path, "job").issue()
    stored = apply(
        cluster,
        kubectl,
        *tls,
        f"--checkpoint_dir={tmp_path}/checkpoints",
        f"--volumes={tmp_path}/out=models",
        "--threads=1",
        "--servers=1",
        f"--table_dir={tmp_path}/rows",
        *job.flags,
    )
    assert objects(stored, "PersistentVolumeClaim")
    pods = []
    for name, each in objects(stored, "Job").items():
        template = each["spec"]["template"]
        service = objects(stored, "Service")[template["spec"]["subdomain"]]["spec"]
        assert service["clusterIP"] == "None"
        assert service["selector"].items() <= template["metadata"]["labels"].items()
        write_secrets(stored, each)
        for index in range(each["spec"]["completions"]):
            host = network.add_host(2 + len(pods))
            command, variables = container_of(each, index)
            pods.append(cluster.start(*host, *command, env=variables))
            network.publish(1 + len(pods), f"{name}-{index}.{template['spec']['subdomain']}")
            if probe := template["spec"]["containers"][0].get("livenessProbe"):
                pods[-1].await_output("listening")
                cluster.start(*host, *probe["exec"]["command"], env=variables).expect(0)
    for pod in pods:
        pod.expect(0)
    job.check()
    assert list(tmp_path.glob("checkpoints/step-*/manifest"))

    command, variables = container_of(objects(stored, "Deployment")["gradwire-server"], 0)
    cluster.start(*network.add_host(9), *command, env=variables).await_output("serving https://")
    ca, certificate, key = paths_of(tls)
    ask = ["curl", "-sS", "--noproxy", "*", "--resolve", "gradwire:8000:10.78.0.9"]
    identity = ["--cacert", ca, "--cert", certificate, "--key", key]
    ready = "gradwire:8000/v2/models/model/ready"
    assert "token is needed" in cluster.start(*ask, *identity, f"https://{ready}").expect(0).out
    token = Path(variables["GRADWIRE_TOKEN_FILE"]).read_text().strip()
    identity += ["--oauth2-bearer", token]
    answer = cluster.start(*ask, *identity, f"https://{ready}").expect(0).out
    assert json.loads(answer).get("ready"), answer
    assert "use https" in cluster.start(*ask, f"http://{ready}").expect(0).out


def test_patched_jobs_resize_it_and_it_restarts_at_its_new_size(
    cluster, network, kubectl, tmp_path
):
    job, pods, hosts = SlicedJob(cluster), {}, {}
    stored = apply(cluster, kubectl, f"--volumes={tmp_path}/out=models", *job.flags)

    def start_pod(name, index):
        if (name, index) not in hosts:
            hosts[name, index] = network.add_host(2 + len(hosts))
            network.publish(1 + len(hosts), f"{name}-{index}.{name}")
        command, variables = container_of(objects(stored, "Job")[name], index)
        pods[name, index] = cluster.start(*hosts[name, index], *command, env=variables)

    def scale(role, count):
        """Does what the Job controller would."""
        name, sizes = f"gradwire-{role}", {"spec": {"completions": count, "parallelism": count}}
        patched = kubectl("patch", "job", name, "--patch", json.dumps(sizes))
        assert patched.returncode == 0, patched.stderr
        write_secrets(stored, objects(stored, "Job")[name])
        for index in range(4):
            if index < count and (name, index) not in pods:
                start_pod(name, index)
            elif index >= count and (name, index) in pods:
                pods[name, index].popen.terminate()
                pods.pop((name, index)).expect(0)

    def resize_pservers(count):
        _, variables = container_of(objects(stored, "Job")["gradwire-pserver"], 0)
        endpoints = ",".join(f"gradwire-pserver-{i}.gradwire-pserver:7000" for i in range(3))
        command = ["gradwire", "resize", f"--endpoints={endpoints}", f"--pservers={count}"]
        cluster.start(*hosts["gradwire-pserver", 0], *command, env=variables).expect(0)

    def evict_a_pserver():
        job.await_step()
        pods["gradwire-pserver", 0].popen.terminate()
        for pod in pods.values():
            pod.expect(1)

    scale("pserver", 2)
    scale("trainer", 2)
    job.await_step()
    scale("trainer", 4)
    scale("pserver", 3)
    resize_pservers(3)
    job.await_size(3, 4)
    scale("trainer", 3)
    resize_pservers(1)
    scale("pserver", 1)
    job.await_size(1, 3)
    evict_a_pserver()
    for name, index in pods:
        start_pod(name, index)
    evict_a_pserver()
    job.check()
