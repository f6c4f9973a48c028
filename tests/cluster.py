"""A real Ray cluster of several nodes, and a real S3 server, on loopback."""

import contextlib
import itertools
import os
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import psutil
from pyarrow import fs

from actors.runtime import cluster
from tests.commands import is_alive, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
# Each node has a loopback address of its own. Given 127.0.0.1, Ray would look for the machine's public one.
HEAD_ADDRESS = "127.0.0.2"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-0123456789"}
S3_KEYS |= {"AWS_EC2_METADATA_DISABLED": "true"}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def list_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def kill_process_tree(process):
    members = list_process_tree(process) if process.poll() is None else []
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    wait_until(lambda: not any(map(is_alive, members)), "a node's processes to end")


class Cluster:
    """A head with no CPUs, as under KubeRay, and worker nodes of one CPU each, behind token authentication."""

    def __init__(self, workers, dashboard=False, installed=True, **environment):
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        self.directory, self._port, self.dashboard_port = (
            Path(self._temporary_directory.name),
            find_free_port(),
            find_free_port(),
        )
        self.address, self._count, self._dashboard = f"{HEAD_ADDRESS}:{self._port}", workers, dashboard
        self.environment = cluster.LOCAL_HEAD_VARIABLES | cluster.prepare_head_home(self.directory) | environment
        self.environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_health_check_period_ms": "1000"}
        self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or it rejects a second node
        self._hosts = itertools.count(2)
        self._python = sys.executable
        if not installed:
            # It finds our libraries and not our editable package. Ray copies it for a job, so it must be thin.
            venv.create(self.directory / "venv", symlinks=True)
            libraries = next(self.directory.glob("venv/lib/*/site-packages"))
            (libraries / "libraries.pth").write_text(sysconfig.get_path("purelib"))
            self._python = self.directory / "venv" / "bin" / "python"
        self.head, self.workers = None, []

    def __enter__(self):
        try:
            self.head = self._start(
                *("--head", "--num-cpus=0", f"--port={self._port}", f"--temp-dir={self.directory}"),
                *(f"--include-dashboard={self._dashboard}", f"--dashboard-port={self.dashboard_port}"),
                f"--ray-client-server-port={find_free_port()}",
            )
            for _ in range(self._count):
                self.add_worker()
        except BaseException:
            self.__exit__()
            raise
        return self

    def add_worker(self):
        # In one directory, the nodes would install a job's environment over each other's.
        own = f"--temp-dir={self.directory}/{secrets.token_hex(2)}"
        self.workers.append(self._start(f"--address={self.address}", "--num-cpus=1", own))

    def _start(self, *options):
        log = self.directory / f"node-{secrets.token_hex(4)}.txt"
        shared = [
            f"--node-ip-address=127.0.0.{next(self._hosts)}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--block",
        ]
        shared += [
            f"--dashboard-agent-listen-port={find_free_port()}",
            "--object-store-memory=200000000",
            "--num-gpus=0",
        ]
        with log.open("w") as output:
            node = subprocess.Popen(
                [self._python, RAY, "start", *options, *shared],
                cwd=self.directory,
                env=os.environ | self.environment | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
            )
        wait_until(lambda: "--block" in log.read_text() or node.poll() is not None, "a node to start", interval=0.1)
        assert node.poll() is None, log.read_text()
        return node

    def processes(self):
        return [process for node in [self.head, *self.workers] for process in list_process_tree(node)]

    def __exit__(self, *_):
        for node in filter(None, [*self.workers, self.head]):
            kill_process_tree(node)
        self._temporary_directory.cleanup()


@contextlib.contextmanager
def run_s3_server():
    """SeaweedFS with an empty bucket. Gives a function from a prefix to its URI. Clients need `S3_KEYS` set."""
    ports = {name: find_free_port() for name in ("master", "volume", "filer", "s3")}
    options = [f"-{name}.port={port}" for name, port in ports.items()]
    options += [f"-{name}.port.grpc={find_free_port()}" for name in ports]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    with tempfile.TemporaryDirectory() as data:
        server = subprocess.Popen(
            ["weed", "server", f"-dir={data}", "-s3", "-volume.max=64", *options],
            cwd=data,
            env=os.environ | S3_KEYS,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            wait_until(lambda: is_listening(ports["s3"]), "the S3 server", 90, interval=0.1)
            endpoint = f"127.0.0.1:{ports['s3']}"
            fs.S3FileSystem(
                access_key=S3_KEYS["AWS_ACCESS_KEY_ID"],
                secret_key=S3_KEYS["AWS_SECRET_ACCESS_KEY"],
                endpoint_override=endpoint,
                scheme="http",
                region="us-east-1",
                allow_bucket_creation=True,
            ).create_dir("bucket")
            yield lambda prefix: f"s3://bucket/{prefix}?scheme=http&endpoint_override={endpoint}"
        finally:
            kill_process_tree(server)
