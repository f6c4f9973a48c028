import pytest

from actors.runtime.placement import Slot, compute_placement
from silent_exit.config.run import PoolConfig
from silent_exit.errors import InvalidInputError

LAPTOP, HEAD = [{"CPU": 8}], {"memory": 1}


def build_gpu_node(count):
    return {"CPU": 32, "GPU": count}


def test_on_a_laptop_worker_and_rank_share_every_core_or_split_them():
    assert compute_placement(PoolConfig(), LAPTOP).bundles == [{"CPU": 8}]
    assert compute_placement(PoolConfig(placement="apart"), LAPTOP).bundles == [{"CPU": 4}] * 2


def test_engine_and_learner_share_one_gpu():
    placement = compute_placement(PoolConfig(), [HEAD, build_gpu_node(1)])
    assert (placement.device, placement.workers, placement.ranks) == ("cuda", [Slot(0, 0.5)], [Slot(0, 0.5)])


def test_a_tensor_parallel_worker_has_its_gpus_on_one_node_and_the_ranks_their_own():
    pool = PoolConfig(tensor_parallel=4, ranks=2)
    assert [
        bundle["GPU"]
        for bundle in compute_placement(pool, [build_gpu_node(4), build_gpu_node(1), build_gpu_node(1)]).bundles
    ] == [4, 1, 1]
    with pytest.raises(InvalidInputError, match="do not fit on its nodes"):
        compute_placement(pool, [build_gpu_node(2)] * 3)


@pytest.mark.parametrize(
    ("pool", "nodes", "missing"),
    [
        (PoolConfig(device="cuda"), LAPTOP, "lacks 1 GPU"),
        (PoolConfig(placement="apart", ranks=3), [build_gpu_node(2)], "lacks 2 GPU"),
        (PoolConfig(threads=6, workers=2), LAPTOP, "lacks 4 CPU"),
    ],
)
def test_too_few_resources_are_named(pool, nodes, missing):
    with pytest.raises(InvalidInputError, match=missing):
        compute_placement(pool, nodes)


def test_pools_divide_the_cores_and_each_needs_its_own_gpu():
    assert compute_placement(PoolConfig(), LAPTOP, pool_count=3).bundles == [{"CPU": 2}]
    assert compute_placement(PoolConfig(), [build_gpu_node(4)], pool_count=4).bundles[0]["GPU"] == 1
    with pytest.raises(InvalidInputError, match="Each of 5 pools needs .* It lacks 1 GPU.*--pools"):
        compute_placement(PoolConfig(), [build_gpu_node(4)], pool_count=5)
