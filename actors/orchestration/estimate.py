"""A step's duration for `study --plan`: as passed, as recorded, or estimated from its FLOP count."""

import functools
import statistics
import time

import numpy as np

from learner.model.architecture import read_model_config
from learner.model.files import get_model_directory
from silent_exit.config import loading
from silent_exit.config.run import RunConfig
from silent_exit.config.study import Study
from silent_exit.environment.contract import Environment
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location
from silent_exit.records.study import is_study, read_study

_CHARACTERS_PER_TOKEN = 3
_TOKENS_PER_EPISODE = 100
# Two forward passes (sampler, learner) and one backward pass, each 2 FLOPs per parameter and token.
_FLOPS_PER_PARAMETER_AND_TOKEN = 6
# A step's FLOP rate relative to NumPy's float32 matmul, on the CPU of docs/speed.md.
_EFFICIENCY = {"float32": 1.0, "bfloat16": 2.0}
_GPU_FLOPS = 5e13  # assumed: no GPU has been measured
_OVERHEAD_SECONDS = 0.2
# A `text_config` omits the values that equal its class's defaults. Gemma 3's omits this one.
_DEFAULT_VOCAB_SIZE = 262_208


@functools.cache
def _measure_matmul_flops() -> float:
    matrix = np.ones((1024, 1024), np.float32)
    timestamps = [time.perf_counter()]
    for _ in range(8):
        matrix @ matrix
        timestamps.append(time.perf_counter())
    return 2 * 1024**3 / float(np.diff(timestamps).min())


def _estimate_parameter_count(model: str) -> int:
    model_config = read_model_config(get_model_directory(model, weights=False))

    def get_size(*keys: str) -> int:
        """The first key that is set, or 0. A list holds one size for each layer."""
        return int(np.mean(next((model_config[key] for key in keys if model_config.get(key)), 0)))

    hidden_size = get_size("hidden_size", "n_embd", "d_model")
    layer_count = get_size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if not (hidden_size and layer_count):
        raise InvalidInputError(
            f"Cannot estimate the step time: the config.json of model={model} has no hidden_size or no "
            "num_hidden_layers."
        )
    intermediate_size = get_size("intermediate_size") or 3 * hidden_size
    vocab_size = get_size("vocab_size") or _DEFAULT_VOCAB_SIZE
    return layer_count * hidden_size * 3 * (hidden_size + intermediate_size) + hidden_size * vocab_size


def estimate_step_seconds(config: RunConfig, has_gpu: bool, pool_count: int) -> float:
    """The estimate for one of `pool_count` pools. Pools divide a CPU's cores, but each has its own GPUs."""
    parameter_count = _estimate_parameter_count(config.model)
    with Environment(config.env) as env:
        prompt_token_count = len(env.reset(0)) / _CHARACTERS_PER_TOKEN
    token_count = config.groups * (
        prompt_token_count + config.group_size * min(_TOKENS_PER_EPISODE, config.sampling.max_tokens)
    )
    dtype: str = config.dtype
    if dtype == "auto":
        dtype = "bfloat16" if np._core._multiarray_umath.__cpu_features__.get("AVX512BF16") else "float32"  # type: ignore[attr-defined]
    flops = _GPU_FLOPS if has_gpu else _measure_matmul_flops() * _EFFICIENCY[dtype] / pool_count
    return float(
        _OVERHEAD_SECONDS + _FLOPS_PER_PARAMETER_AND_TOKEN * parameter_count * token_count / flops / config.pool.ranks
    )


def get_step_seconds(
    study: Study, requested_seconds: float | None, study_directory: Location | None, pool_count: int
) -> tuple[float, str]:
    """The duration, and a sentence that names its source."""
    if requested_seconds is not None:
        if not 0 < requested_seconds < 1e6:
            raise InvalidInputError(f"--step-seconds must be above 0 and below 1,000,000, not {requested_seconds:g}.")
        return requested_seconds, "The time of a step is the value of --step-seconds."
    if study_directory and is_study(study_directory):
        records = [
            metrics for entry in read_study(study_directory).runs if entry.run for metrics in entry.run.metrics_history
        ]
        # A step's `seconds` includes waiting for the other live run, and its phases do not.
        durations = [sum(value for key, value in metrics.items() if key.startswith("seconds/")) for metrics in records]
        if any(durations):
            source = f"The time of a step is the mean of the {len(durations)} in {study_directory}."
            return statistics.fmean(durations), source
    try:
        seconds = statistics.fmean(
            estimate_step_seconds(arm.config, loading.has_gpu(), pool_count) for arm in study.arms
        )
    except InvalidInputError as error:
        raise InvalidInputError(f"{error} To plan without the model, pass --step-seconds.") from None
    return seconds, "The time of a step is estimated for this machine, and may be off by half. --step-seconds sets it."
