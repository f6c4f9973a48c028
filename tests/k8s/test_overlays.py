"""What an API server cannot see: whether the manifests would run our command, and survive a lost pod."""

import re
import shlex
from pathlib import PurePosixPath

import pytest
import yaml

from actors.runtime.placement import compute_placement
from silent_exit.cli.main import parse_arguments
from silent_exit.config.study import load_study_config
from tests.k8s.manifests import (
    DOCKERFILE,
    OVERLAYS,
    STUDIES,
    build_manifests,
    get_cluster,
    get_node_groups,
    get_pods,
    get_single,
    require_programs,
)

pytestmark = require_programs("kubectl")
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)
each_study = pytest.mark.parametrize("overlay", STUDIES)


def parse_entrypoint(overlay):
    program, *argv = shlex.split(get_single(overlay, "RayJob")["spec"]["entrypoint"])
    assert (program, argv[0]) == ("silent-exit", "study")
    return parse_arguments(argv)


def get_container(group):
    (container,) = group["template"]["spec"]["containers"]
    return container


def get_resources(group):
    """KubeRay gives Ray a container's limits, unless the start parameters say otherwise."""
    limits, start = get_container(group)["resources"]["limits"], group["rayStartParams"]
    return {
        "CPU": float(start.get("num-cpus", limits["cpu"])),
        "GPU": float(start.get("num-gpus", limits.get("nvidia.com/gpu", 0))),
    }


def find_volume(group, path):
    (mount,) = [m for m in get_container(group)["volumeMounts"] if PurePosixPath(path).is_relative_to(m["mountPath"])]
    assert not mount.get("readOnly")
    return next(volume for volume in group["template"]["spec"]["volumes"] if volume["name"] == mount["name"])


def parse_bytes(quantity):
    return int(quantity.removesuffix("Gi")) * 2**30


def test_each_device_has_a_cluster_and_a_study_that_brings_its_own():
    for device in ("cpu", "gpu"):
        assert [manifest["kind"] for manifest in build_manifests(f"{device}/cluster")] == ["RayCluster"]
        assert [manifest["kind"] for manifest in build_manifests(f"{device}/study")] == ["RayJob"]
        assert get_cluster(f"{device}/study") == get_cluster(f"{device}/cluster")


@each_study
def test_the_entrypoint_is_a_study_whose_pool_fills_the_workers(overlay):
    args = parse_entrypoint(overlay)
    study = load_study_config(
        args.study, args.base, args.seeds, args.steps, args.settings, lambda: pytest.fail("it chose by the head")
    )
    head, *workers = get_node_groups(overlay)
    nodes = [get_resources(group) for group in workers for _ in range(group["replicas"])]
    assert get_resources(head) == {"CPU": 0, "GPU": 0}
    for config in study.configs.values():
        placement = compute_placement(config.pool, nodes)
        assert placement.device == ("cuda" if overlay.startswith("gpu") else "cpu")
        assert len(placement.bundles) == len(nodes)


@each_study
def test_a_lost_head_is_retried_and_every_pod_finds_the_study_on_shared_storage(overlay):
    job, claim = get_single(overlay, "RayJob"), get_single("setup", "PersistentVolumeClaim")
    assert job["spec"]["backoffLimit"] > 0
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert claim["metadata"]["namespace"] == job["metadata"]["namespace"]
    for group in get_node_groups(overlay):
        volume = find_volume(group, parse_entrypoint(overlay).out)
        assert volume["persistentVolumeClaim"] == {"claimName": claim["metadata"]["name"]}


@each_overlay
def test_shared_memory_holds_the_object_store_and_leaves_the_pod_enough_memory(overlay):
    for group in get_node_groups(overlay):
        volume = find_volume(group, "/dev/shm")["emptyDir"]
        store, size = int(group["rayStartParams"]["object-store-memory"]), parse_bytes(volume["sizeLimit"])
        assert volume["medium"] == "Memory"
        assert store + 2**30 <= size <= parse_bytes(get_container(group)["resources"]["limits"]["memory"]) / 2


@each_overlay
def test_ray_start_takes_the_start_parameters(overlay):
    from ray.scripts.scripts import start

    for group in get_node_groups(overlay):
        flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        assert start.make_context("start", flags).params["object_store_memory"] > 0  # parsed, and not run


@each_study
def test_ray_takes_the_runtime_environment(overlay):
    from ray.runtime_env import RuntimeEnv

    runtime_env = yaml.safe_load(get_single(overlay, "RayJob")["spec"]["runtimeEnvYAML"])
    assert set(runtime_env) <= RuntimeEnv.known_fields  # Ray would take any other key for a plugin's
    assert int(RuntimeEnv(**runtime_env).env_vars()["RAY_JOB_STOP_WAIT_TIME_S"]) >= 60


@each_overlay
def test_every_pod_runs_the_image_for_its_device_as_the_images_user(overlay):
    (user,) = re.findall(r"^USER (\d+)$", DOCKERFILE, re.MULTILINE)
    (image,) = {container["image"] for pod in get_pods(overlay) for container in pod["containers"]}
    assert image.endswith("-" + overlay.partition("/")[0])
    assert {pod["securityContext"]["runAsUser"] for pod in get_pods(overlay)} == {int(user)}
    assert f"ray=={get_cluster(overlay)['rayVersion']}" in DOCKERFILE.split()


@each_overlay
def test_every_ray_pod_gets_its_credentials_from_secrets(overlay):
    for container in map(get_container, get_node_groups(overlay)):
        (token,) = [variable for variable in container["env"] if variable["name"] == "HF_TOKEN"]
        assert token["valueFrom"]["secretKeyRef"]["name"] == "hugging-face"
        assert [source["secretRef"]["name"] for source in container["envFrom"]] == ["s3"]


@each_overlay
def test_the_cluster_asks_for_a_token_and_opens_no_port_outside(overlay):
    cluster = get_cluster(overlay)
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not {"enableIngress", "headService"} & set(cluster["headGroupSpec"])


def test_the_network_policy_covers_every_pod_and_admits_only_its_own_and_the_operator():
    policy = get_single("setup", "NetworkPolicy")["spec"]
    own, operator = policy["ingress"]
    assert (policy["podSelector"], policy["policyTypes"]) == ({}, ["Ingress"])
    assert own == {"from": [{"podSelector": {}}]}
    assert operator["ports"] == [{"port": 8265}]
    assert all(peer["podSelector"]["matchLabels"] for peer in operator["from"])


@each_overlay
def test_names_fit_the_services_and_pods_that_kuberay_derives_from_them(overlay):
    """The API server takes a longer name, and the operator then rejects it."""
    (manifest,) = build_manifests(overlay)
    for name in [manifest["metadata"]["name"], *(group["groupName"] for group in get_node_groups(overlay)[1:])]:
        assert len(name) <= 47 and re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
