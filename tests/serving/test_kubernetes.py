"""A real Kubernetes API server validates the manifests. The cluster has no nodes, so no pod runs."""

import json
import secrets
import subprocess

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from processes import DEPLOY, free_ports, program, run

APPLY = "apply", "--validate=strict", "--warnings-as-errors"


def start_cluster(launcher):
    """Starts etcd and the API server, and returns the start of a kubectl command for them."""
    etcd = program("etcd")
    api_server = program("kube-apiserver")
    kubectl = program("kubectl")
    folder = launcher.folder
    token = secrets.token_hex()
    client_port, peer_port, port = free_ports(3)
    store = f"http://127.0.0.1:{client_port}"
    urls = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    urls += [f"--{kind}-peer-urls=http://127.0.0.1:{peer_port}" for kind in ("listen", "initial-advertise")]
    launcher.start(etcd, f"--data-dir={folder}/etcd", f"--initial-cluster=default=http://127.0.0.1:{peer_port}", *urls)

    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
    (folder / "tokens.csv").write_text(f"{token},test,test\n")
    (folder / "kubeconfig").touch()
    server = launcher.start(
        api_server,
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={folder}/key.pem",
        f"--service-account-signing-key-file={folder}/key.pem",
        "--disable-admission-plugins=ServiceAccount",
    )
    command = [kubectl, f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache", f"--token={token}"]
    command += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"]
    server.wait_until(
        lambda: subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode == 0, "is ready"
    )
    # A pod that breaks the strictest security standard now draws a warning, which counts as an error.
    run(*command, "create", "namespace", "test")
    run(*command, "label", "namespace", "test", "pod-security.kubernetes.io/warn=restricted")
    return [*command, "--namespace=test"]


@pytest.fixture(scope="module")
def kubectl(module_launcher):
    return start_cluster(module_launcher)


def runtime_pod(**changes):
    runtime = yaml.safe_load((DEPLOY / "kserve" / "runtime.yaml").read_text())
    containers = [container | changes for container in runtime["spec"]["containers"]]
    return json.dumps(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": containers}}
    )


def test_the_manifests_are_accepted_and_fit_together(kubectl):
    run(*kubectl, *APPLY, "--kustomize", DEPLOY / "kubernetes")
    kinds = "deployments,services,horizontalpodautoscalers,poddisruptionbudgets"
    deployment, service, autoscaler, budget = json.loads(run(*kubectl, "get", kinds, "--output=json"))["items"]

    pod = deployment["spec"]["template"]
    assert service["spec"]["selector"] == budget["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    [container] = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [port["targetPort"] for port in service["spec"]["ports"]] == list(ports)
    assert {f"--{name}=0.0.0.0:{port}" for name, port in ports.items()} <= set(container["args"])


def test_the_container_of_the_kserve_runtime_is_accepted(kubectl):
    run(*kubectl, *APPLY, "--dry-run=server", "--filename=-", input=runtime_pod())


@pytest.mark.parametrize(("fault", "cause"), [({"imgae": "a"}, "imgae"), ({"securityContext": {}}, "restricted")])
def test_a_faulty_manifest_would_be_refused(kubectl, fault, cause):
    with pytest.raises(AssertionError, match=cause):
        run(*kubectl, *APPLY, "--dry-run=server", "--filename=-", input=runtime_pod(**fault))
