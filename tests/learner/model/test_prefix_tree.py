import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from learner.batch import TrainingSample, pack_micro_batches
from learner.model.attention_tiles import build_tiles
from learner.model.prefix_tree import PrefixTree

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=150), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None)
@given(SEQUENCES)
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = PrefixTree()
    for sequence in sequences:
        assert [tree.tokens[node] for node in tree.add(sequence)] == sequence
    assert len(tree) == len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)})


@settings(derandomize=True, deadline=None)
@given(SEQUENCES, SEQUENCES)
def test_each_new_node_attends_only_to_its_ancestors(cached, new):
    tree = PrefixTree()
    for sequence in cached[1:]:
        tree.add(sequence)
    start = len(tree)
    paths = [tree.add([*sequence, 9]) for sequence in new]
    tiles = build_tiles(paths, start)
    for path in paths:
        for depth, node in enumerate(path):
            if node >= start:
                tile_index, row = np.unravel_index(tiles.output_indices[node - start], tiles.queries.shape)
                assert tiles.queries[tile_index, row] == node - start
                assert tree.depths[node] == depth
                assert tiles.keys[tile_index][tiles.mask[tile_index, row]].tolist() == path[: depth + 1]
    assert tiles.mask.any(-1).all()


def test_mask_size_grows_with_path_length_and_not_quadratically_with_tree_size():
    tree = PrefixTree()
    paths = [tree.add([0] * 100 + [branch] * 100) for branch in range(1, 65)]
    assert build_tiles(paths).mask.size < 2 * len(tree) * 200 < len(tree) ** 2 / 10


@settings(derandomize=True, deadline=None)
@given(SEQUENCES, st.integers(1, 300))
def test_micro_batches_keep_every_sample_in_order_and_within_the_budget(sequences, budget):
    samples = [TrainingSample([*sequence, 0], [len(sequence)], [0.0], 1.0) for sequence in sequences]
    batches = list(pack_micro_batches([samples[:5], samples[5:]], budget))
    assert [sample for batch in batches for sample in batch] == samples
    for batch in batches:
        tree = PrefixTree()
        for sample in batch:
            tree.add(sample.context)
        assert len(tree) <= max(budget, 1.5 * len(batch[0].tokens))


def test_a_prompt_longer_than_the_budget_is_not_recomputed_for_each_reply():
    group = [TrainingSample([0] * 1000 + [reply] * 50, list(range(1000, 1050)), [], 1.0) for reply in range(1, 9)]
    assert list(pack_micro_batches([group], 900)) == [group]
