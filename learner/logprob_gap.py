"""The check that the sampler and the learner compute the same model. No torch."""

import math

from silent_exit.config.run import RunConfig
from silent_exit.errors import ExecutionError

# Rounding gives a mean gap of about 1e-5 in float32. In bfloat16 it gives about 0.02, and 0.1 on one short episode.
_MAX_MEAN_GAP = {"float32": 0.02, "bfloat16": 0.2}


def get_max_logprob_gap(config: RunConfig, token_count: int) -> float:
    """A mean over few tokens is noisier, and a temperature below 1 multiplies the logits' rounding error."""
    limit = _MAX_MEAN_GAP["float32" if config.dtype == "float32" else "bfloat16"]
    return limit * (1 + 4 / math.sqrt(token_count)) / min(config.sampling.temperature, 1)


def check_logprob_gap(config: RunConfig, mean_gap: float, token_count: int) -> None:
    """For tokens that were sampled from the learner's current weights."""
    if mean_gap > (limit := get_max_logprob_gap(config, token_count)):
        raise ExecutionError(
            f"The sampler and the learner disagree: logprob_gap={mean_gap:.3g} over {token_count} tokens, and rounding "
            f"in dtype={config.dtype} explains at most {limit:.3g}. The update was not applied. "
            f"pool.engine={config.pool.engine} and the learner do not compute model={config.model} identically: "
            "use another engine or model, or --dtype float32."
        )
