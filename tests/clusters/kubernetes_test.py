"""A real kube-apiserver takes the manifests. With no kubelet, processes stand in for pods."""

import json
import subprocess

import pytest

from tests.clusters.jobs import Job
from tests.processes.certificates import Authority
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
