"""The manifests as `kubectl apply -k` would send them."""

import copy
import functools
import shutil
import subprocess

import pytest
import yaml

from tests.commands import ROOT

K8S = ROOT / "k8s"
DOCKERFILE = (K8S / "Dockerfile").read_text()
OVERLAYS = sorted(path.parent.relative_to(K8S).as_posix() for path in K8S.glob("*/*/kustomization.yaml"))
STUDIES = [overlay for overlay in OVERLAYS if overlay.endswith("/study")]


def require_programs(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)} on PATH")


@functools.cache
def _run_kustomize(directory):
    done = subprocess.run(["kubectl", "kustomize", K8S / directory], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def build_manifests(directory):
    return copy.deepcopy(_run_kustomize(directory))


def get_single(directory, kind):
    (actual,) = [manifest for manifest in build_manifests(directory) if manifest["kind"] == kind]
    return actual


def get_cluster(overlay):
    (manifest,) = build_manifests(overlay)
    return manifest["spec"].get("rayClusterSpec", manifest["spec"])


def get_node_groups(overlay):
    cluster = get_cluster(overlay)
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def get_pods(overlay):
    """The spec of each kind of pod that the operator would make."""
    templates = [group["template"] for group in get_node_groups(overlay)]
    if overlay in STUDIES:
        templates.append(get_single(overlay, "RayJob")["spec"]["submitterPodTemplate"])
    return [template["spec"] for template in templates]
