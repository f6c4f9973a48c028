import pytest

from learner.logprob_gap import check_logprob_gap
from silent_exit.config.loading import resolve_config
from silent_exit.errors import ExecutionError


@pytest.mark.parametrize(
    ("settings", "token_count", "rounding_gap", "excessive_gap"),
    [
        ({"dtype": "float32"}, 1000, 1e-3, 0.05),
        ({"dtype": "bfloat16"}, 1000, 0.1, 0.3),
        ({"dtype": "bfloat16"}, 2, 0.4, 1.0),
        ({"dtype": "bfloat16", "sampling.temperature": 0.2}, 1000, 0.5, 1.5),
    ],
)
def test_only_a_gap_far_beyond_rounding_stops_a_run(settings, token_count, rounding_gap, excessive_gap):
    config = resolve_config(settings)
    check_logprob_gap(config, rounding_gap, token_count)
    with pytest.raises(ExecutionError, match=f"logprob_gap={excessive_gap:g} over {token_count} tokens"):
        check_logprob_gap(config, excessive_gap, token_count)
