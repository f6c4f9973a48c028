"""Connection to a Ray cluster, or the start of a private one that listens on loopback alone.

Ray reads some of its settings at import, so this module imports it only after setting them.
"""

import contextlib
import functools
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from actors.runtime.process_reaper import list_descendants, reap_on_exit
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.process_environment import QUIET_VARIABLES, override_variables

# Under `uv run`, Ray would upload the working directory and build its workers an environment without the extras.
DRIVER_VARIABLES = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
LOCAL_HEAD_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to 127.0.0.1, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray would report that its reports are disabled
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",  # our workers have their own runtime environment, so these would only idle
    "RAY_prestart_worker_first_driver": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_WORKER_SETUP = {"worker_process_setup_hook": "silent_exit.namespace.register_packages"}


def prepare_head_home(home_directory: Path) -> dict[str, str]:
    """A head queries three cloud metadata addresses unless its home directory has this file, so it gets its own."""
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home_directory), "PYTHONUSERBASE": site.getuserbase()}


def is_local() -> bool:
    """False if RAY_ADDRESS names a cluster, as it does in a submitted job."""
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


@contextlib.contextmanager
def connect_to_ray(log_message: Callable[[str], None], dashboard: bool = False) -> Iterator[None]:
    """Make this process a Ray driver for the duration of the block, unless the caller has done so already."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with (
        override_variables(DRIVER_VARIABLES | QUIET_VARIABLES),
        _start_local_cluster(log_message, dashboard) if is_local() else _join_cluster(),
    ):
        yield


def _init_ray(address: str, **options: Any) -> Any:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        return ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    finally:
        if threading.current_thread() is threading.main_thread():  # where Ray installs a handler of its own
            signal.signal(signal.SIGTERM, sigterm_handler)


def _join_cluster() -> contextlib.AbstractContextManager[Any]:
    import ray

    try:
        return _init_ray(os.environ["RAY_ADDRESS"], runtime_env=_WORKER_SETUP)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise ExecutionError(f"Cannot join the cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from None


@functools.cache
def _generate_auth_token() -> str:
    """One token for the life of the process, since Ray caches the first that it reads."""
    return secrets.token_hex(32)


@contextlib.contextmanager
def _start_local_cluster(log_message: Callable[[str], None], dashboard: bool) -> Iterator[None]:
    if dashboard and not os.environ.get("RAY_AUTH_TOKEN"):
        raise InvalidInputError("--dashboard needs a token to sign in with. Set RAY_AUTH_TOKEN to one of your own.")
    # Given a token, Ray writes none to the user's home directory.
    token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _generate_auth_token()}
    with (
        override_variables(LOCAL_HEAD_VARIABLES | token),
        tempfile.TemporaryDirectory(prefix="silent-exit-", ignore_cleanup_errors=True) as temporary_directory,
    ):
        # Workers need the real home directory for the model cache. Their temporary files are deleted with ours.
        runtime_env = {**_WORKER_SETUP, "env_vars": {"HOME": str(Path.home()), "TMPDIR": temporary_directory}}
        existing_processes = list_descendants()
        with override_variables(prepare_head_home(Path(temporary_directory))):
            driver = _init_ray("local", include_dashboard=dashboard, runtime_env=runtime_env)
        with reap_on_exit(list_descendants() - existing_processes, temporary_directory), driver:
            if dashboard:
                log_message(f"Ray's dashboard is at http://{driver.dashboard_url}. It asks for RAY_AUTH_TOKEN.")
            yield


def get_node_resources() -> list[dict[str, float]]:
    """The resources of each live node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def get_max_node_resources(max_count: int) -> list[dict[str, float]]:
    """The nodes that an autoscaler may start, up to `max_count` of each type. Empty without an autoscaler."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return [
        dict(group.resources)
        for group in (config.node_group_configs if config else [])
        for _ in range(max_count if group.max_count < 0 else min(group.max_count, max_count))
    ]
