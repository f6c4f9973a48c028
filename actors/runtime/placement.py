"""The placement of a pool's workers and ranks, and whether a cluster has the resources for it. No Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

from silent_exit.config.run import PoolConfig
from silent_exit.errors import InvalidInputError

Resources = dict[str, float]
_MAX_THREADS = {"cpu": 32, "cuda": 4}


@dataclass(frozen=True)
class Slot:
    bundle_index: int
    num_gpus: float


@dataclass(frozen=True)
class Placement:
    device: str
    thread_count: int
    bundles: list[Resources]
    workers: list[Slot]
    ranks: list[Slot]

    @property
    def shares_cpu_cores(self) -> bool:
        """If so, sampling and learning alternate: two thread pools that spin on the same cores are far slower."""
        return self.device == "cpu" and self.workers[0].bundle_index == self.ranks[0].bundle_index

    def __str__(self) -> str:
        sizes = [_format_resources(bundle) for bundle in self.bundles]
        return " and ".join(f"{sizes.count(size)} x ({size})" for size in dict.fromkeys(sizes))


def _format_resources(resources: Resources) -> str:
    return ", ".join(f"{resources[name]:g} {name}" for name in ("CPU", "GPU") if resources.get(name)) or "nothing"


def can_schedule(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """First fit, with the bundles that need the most GPUs first."""
    available = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.get("GPU", 0)):
        candidates = (node for node in available if all(node.get(name, 0) >= bundle[name] for name in bundle))
        if (node := next(candidates, None)) is None:
            return False
        for name, amount in bundle.items():
            node[name] -= amount
    return True


def _build_placement(pool: PoolConfig, device: str, thread_count: int) -> Placement:
    gpu = float(device == "cuda")
    if pool.is_disaggregated:
        workers = [Slot(index, gpu * pool.tensor_parallel) for index in range(pool.workers)]
        ranks = [Slot(pool.workers + index, gpu) for index in range(pool.ranks)]
        gpu_counts = [slot.num_gpus for slot in workers + ranks]
    else:
        workers, ranks = ([Slot(index, gpu / 2) for index in range(count)] for count in (pool.workers, pool.ranks))
        gpu_counts = [gpu] * max(pool.workers, pool.ranks)
    bundles = [{"CPU": float(thread_count), **({"GPU": count} if count else {})} for count in gpu_counts]
    return Placement(device, thread_count, bundles, workers, ranks)


def compute_placement(pool: PoolConfig, nodes: Sequence[Resources], pool_count: int = 1) -> Placement:
    """The placement of one of `pool_count` equal pools, with the most threads that fit unless pool.threads is set."""
    device: str = pool.device
    if device == "auto":
        device = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    for thread_count in [pool.threads] if pool.threads else range(_MAX_THREADS[device], 0, -1):
        placement = _build_placement(pool, device, thread_count)
        if can_schedule(placement.bundles * pool_count, nodes):
            return placement
    totals = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    required = {name: pool_count * sum(bundle.get(name, 0) for bundle in placement.bundles) for name in totals}
    missing = {name: required[name] - totals[name] for name in totals if required[name] > totals[name]}
    cause = f"It lacks {_format_resources(missing)}" if missing else "The bundles do not fit on its nodes"
    subject, pools_flag = ("The pool", "") if pool_count == 1 else (f"Each of {pool_count} pools", "--pools, ")
    raise InvalidInputError(
        f"{subject} needs {placement}, and the cluster has {_format_resources(totals)} on {len(nodes)} node(s). "
        f"{cause}. Add nodes, or lower {pools_flag}pool.workers, pool.ranks, pool.threads or pool.tensor_parallel, or "
        "use pool.placement=shared."
    )
