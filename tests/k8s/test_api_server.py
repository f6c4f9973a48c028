"""The manifests on a real Kubernetes API server that has KubeRay's definitions. No pod runs."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.k8s.manifests import OVERLAYS, build_manifests, get_pods, get_single, require_programs

# The directory with ray.io_rayclusters.yaml and ray.io_rayjobs.yaml: ray-operator/config/crd/bases in KubeRay's source.
DEFINITIONS = Path(os.environ.get("KUBERAY_CRDS") or "")
FILES = [DEFINITIONS / f"ray.io_{kind}.yaml" for kind in ("rayclusters", "rayjobs")]
pytestmark = [
    require_programs("etcd", "kube-apiserver", "kubectl", "openssl"),
    pytest.mark.skipif(not all(map(Path.is_file, FILES)), reason="set KUBERAY_CRDS to KubeRay's definitions"),
]


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def run_process(directory, program, flags):
    with (directory / f"{program}.log").open("w") as log:
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    directory, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    client, peer, port = find_free_ports(3)
    store, key = f"http://127.0.0.1:{client}", directory / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (directory / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    (directory / "config").touch()  # so that the user's own cluster is never reached
    etcd = {
        "data-dir": directory / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": f"http://127.0.0.1:{peer}",
    }
    api = {
        "etcd-servers": store,
        "cert-dir": directory,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "token-auth-file": directory / "tokens.csv",
        "disable-admission-plugins": "ServiceAccount",  # no controller runs to make the default account
    }
    command = ["kubectl", f"--kubeconfig={directory}/config", f"--cache-dir={directory}/cache", f"--token={token}"]
    command += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={directory}/apiserver.crt"]

    def run(*argv, manifests=()):
        text = "\n".join(map(json.dumps, manifests))
        return subprocess.run([*command, *argv], input=text, capture_output=True, text=True, timeout=300)

    with run_process(directory, "etcd", etcd), run_process(directory, "kube-apiserver", api) as server:

        def wait_for(*argv):
            deadline = time.monotonic() + 300
            while (result := run("get", *argv)).returncode:
                alive = server.poll() is None and time.monotonic() < deadline
                assert alive, result.stderr + (directory / "kube-apiserver.log").read_text()[-2000:]
                time.sleep(1)

        wait_for("--raw=/readyz")
        is_successful(run("apply", "--server-side", *(f"--filename={file}" for file in FILES)))
        wait_for("rayclusters,rayjobs")  # `kubectl wait` fails on a definition that has no conditions yet
        is_successful(run("apply", "--validate=strict", "--filename=-", manifests=build_manifests("setup")))
        yield run


def is_successful(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def create_dry_run(kubectl, manifests):
    return kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", manifests=manifests)


def build_pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial", "namespace": "silent-exit"}, "spec": spec}


@pytest.mark.parametrize("directory", ["base", "reader", *OVERLAYS])
def test_every_manifest_is_accepted(kubectl, directory):
    assert (
        len(is_successful(create_dry_run(kubectl, build_manifests(directory)))) == len(build_manifests(directory)) > 0
    )


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_pod_template_is_a_pod_that_the_restricted_namespace_admits(kubectl, overlay):
    """KubeRay's definitions do not check a template as a pod: they would pass a missing image or volume."""
    pods = [build_pod(spec) for spec in get_pods(overlay)]
    assert len(is_successful(create_dry_run(kubectl, pods))) == len(pods) > 1


def test_a_misspelt_key_is_rejected(kubectl):
    job = get_single("gpu/study", "RayJob")
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicass"] = 2
    result = create_dry_run(kubectl, [job])
    assert result.returncode and 'unknown field "spec.rayClusterSpec.workerGroupSpecs[0].replicass"' in result.stderr


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [({"image": ""}, "image: Required value"), ({"securityContext": {"runAsUser": 0}}, "must not set runAsUser=0")],
)
def test_a_pod_without_an_image_or_run_as_root_is_rejected(kubectl, change, expected_error):
    spec = get_pods("cpu/cluster")[0]
    spec["containers"][0] |= change
    result = create_dry_run(kubectl, [build_pod(spec)])
    assert result.returncode and expected_error in result.stderr
