"""The actors of a pool: started together, called with a timeout, and shut down together."""

import errno
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.rollout.requests import RolloutRequest
from actors.runtime.cluster import get_max_node_resources, get_node_resources
from actors.runtime.placement import Placement, Slot, can_schedule, compute_placement
from actors.runtime.workers import LearnerRank, RolloutWorker
from silent_exit.config.run import PoolConfig, RunConfig
from silent_exit.episodes import Group
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.process_environment import QUIET_VARIABLES
from silent_exit.redaction import redact_text

# By default glibc returns each large tensor to the kernel, and faulting it in again is slow. A heap that keeps them
# must disable its caches of small blocks, which would pin the gaps between tensors and triple its size.
_MALLOC_TUNABLES = ("mmap_max=0", f"trim_threshold={2**32}", "tcache_count=0", "mxfast=0", "hugetlb=1")
MALLOC_VARIABLES = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{tunable}" for tunable in _MALLOC_TUNABLES)}
# oneDNN and torch each cache a kernel of 0.5 MB or more for every matrix shape, and few shapes recur.
_KERNEL_CACHE_VARIABLES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "512", "LRU_CACHE_CAPACITY": "512"}
_START_TIMEOUT_SECONDS = 3600  # includes downloading the model
_PLACEMENT_WARNING_SECONDS = 10
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


class ActorFailureError(Exception):
    """A worker, a rank or a node died, raised an unexpected exception or timed out. A restart may fix it."""


def plan_placement(pool: PoolConfig, pool_count: int = 1) -> Placement:
    """The placement of one of `pool_count` equal pools on this cluster, at its maximum size if it autoscales."""
    nodes = get_max_node_resources(pool_count * (pool.workers + pool.ranks)) or get_node_resources()
    return compute_placement(pool, nodes, pool_count)


class ActorGroup:
    def __init__(self, config: RunConfig, placement: Placement, log_message: Callable[[str], None]) -> None:
        self._placement, self._timeout, self._log_message = placement, config.pool.timeout, log_message
        self._rank_order_lock = threading.Lock()
        self._placement_group = placement_group(placement.bundles, strategy="PACK")
        self.workers = [self._create_actor(RolloutWorker, slot) for slot in placement.workers]
        self.ranks = [self._create_actor(LearnerRank, slot) for slot in placement.ranks]
        try:
            self._wait_for_placement_group()
            self._start_actors(config)
        except BaseException:
            self.shutdown()
            raise

    def _create_actor(self, actor_class: type, slot: Slot) -> Any:
        variables = {"OMP_NUM_THREADS": str(self._placement.thread_count), "DS_ACCELERATOR": self._placement.device}
        # The bundle reserves the CPUs, which a worker and a rank may share.
        return ray.remote(actor_class).options(
            num_cpus=0,
            num_gpus=slot.num_gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, slot.bundle_index),
            runtime_env={"env_vars": variables | MALLOC_VARIABLES | _KERNEL_CACHE_VARIABLES | QUIET_VARIABLES},
        ).remote()  # fmt: skip

    def _wait_for_placement_group(self) -> None:
        if self._placement_group.wait(_PLACEMENT_WARNING_SECONDS):
            return
        is_busy = can_schedule(self._placement.bundles, get_node_resources())
        cause = "other jobs hold them" if is_busy else "the cluster has to add nodes"
        self._log_message(f"Waiting for {self._placement}: {cause}.")
        if not self._placement_group.wait(self._timeout):
            raise ExecutionError(f"The cluster did not provide {self._placement} in pool.timeout={self._timeout:g} s.")

    def _start_actors(self, config: RunConfig) -> None:
        device, thread_count = self._placement.device, self._placement.thread_count
        node_ids = ray.util.placement_group_table(self._placement_group)["bundles_to_node_id"]
        is_single_node = len({node_ids[slot.bundle_index] for slot in self._placement.ranks}) == 1
        # Only the first result of each call is used. Every actor is called so that all import their libraries at once.
        address, *_ = [rank.get_rendezvous_address.remote(is_single_node) for rank in self.ranks]
        backends = [worker.resolve_backend.remote(config, device) for worker in self.workers]
        backend = self.get_results(backends, _START_TIMEOUT_SECONDS)[0]
        self.config = config.with_backend(backend)
        if device == "cuda" and config.pool.engine == "auto" and backend.engine == "embedded":
            self._log_message(
                "Sampling with the embedded engine, which is slow on a GPU. vLLM needs the package's extra `vllm` "
                "and, with an adapter, dtype=bfloat16."
            )
        calls = self.call_all_ranks(
            lambda index, rank: rank.start.remote(self.config, device, thread_count, index, address)
        )
        if device == "cuda" and not config.pool.is_disaggregated:
            # vLLM counts memory that other processes allocate during its start as its own.
            self.get_results(calls, _START_TIMEOUT_SECONDS)
        calls += [worker.start.remote(self.config, device, thread_count) for worker in self.workers]
        self.versions: dict[str, str] = self.get_results(calls, _START_TIMEOUT_SECONDS)[0]

    def shutdown(self) -> None:
        for actor in self.workers + self.ranks:
            ray.kill(actor)
        remove_placement_group(self._placement_group)

    def get_results(self, references: Sequence[Any], timeout: float | None = None) -> list[Any]:
        """The results in order. A failure is raised as soon as it occurs, since the other ranks then block forever."""
        pending = list(references)
        while pending:
            ready, pending = self._wait_for_any(pending, timeout or self._timeout)
            _get_result(ready)
        return [_get_result(reference) for reference in references]

    def _wait_for_any(self, references: list[Any], timeout: float) -> tuple[Any, list[Any]]:
        ready, pending = ray.wait(references, timeout=timeout)
        if not ready:
            limit = f"pool.timeout={timeout:g}" if timeout == self._timeout else f"{timeout:g}"
            raise ActorFailureError(f"No actor call completed within {limit} s ({len(pending)} calls pending).")
        return ready[0], pending

    def call_all_ranks(self, call: Callable[[int, Any], Any]) -> list[Any]:
        """Submit `call(index, rank)` for every rank with no other run's call in between, so that all see one order."""
        with self._rank_order_lock:
            return [call(index, rank) for index, rank in enumerate(self.ranks)]

    def generate(
        self, config: RunConfig, requests: list[RolloutRequest], weights: Any, version: int
    ) -> Iterator[Group]:
        """Distribute `requests` among the workers now. The groups stream back in the order of `requests`."""
        shards = [requests[index :: len(self.workers)] for index in range(len(self.workers))]
        streams = [
            worker.generate.remote(config, shard, weights, version)
            for worker, shard in zip(self.workers, shards, strict=True)
            if shard
        ]
        return self._merge_streams(streams, [request.group_index for request in requests])

    def _merge_streams(self, streams: list[Any], group_indices: list[int]) -> Iterator[Group]:
        received: dict[int, Group] = {}
        for index in group_indices:
            while index not in received:
                stream, _ = self._wait_for_any(streams, self._timeout)
                if (reference := next(stream, None)) is None:
                    streams.remove(stream)
                else:
                    group = _get_result(reference)
                    received[group.index] = group
            yield received.pop(index)


def unwrap_ray_error(error: BaseException) -> BaseException:
    """The exception that an actor raised."""
    return unwrap_ray_error(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else error


def _get_result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        cause = unwrap_ray_error(error)
        is_storage_error = isinstance(cause, OSError) and cause.errno in _STORAGE_ERRNOS
        if is_storage_error or isinstance(cause, InvalidInputError | ExecutionError):  # a retry cannot fix these
            raise cause from None
        raise ActorFailureError(redact_text(str(error))) from None
    except ray.exceptions.RayError as error:
        raise ActorFailureError(f"A worker, rank or node died ({type(error).__name__}).") from None
