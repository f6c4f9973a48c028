"""What a model's config.json says about whether the prefix tree can compute it. No torch.

The tree computes causal softmax attention, and assumes that every other layer treats each token independently. These
checks run before any weights load. `learner.model.architecture_probe` then verifies the assumption on the loaded model.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from silent_exit.errors import InvalidInputError

ModelConfig = Mapping[str, Any]

_LAYER_TYPE_KEYS = ("layer_types", "layers_block_type", "block_types")
_SUPPORTED_LAYER_TYPES = ("full_attention", "sliding_attention", "attention", "mlp", "moe")
_LAYER_TYPE_DESCRIPTIONS = {"conv": "convolutional", "mamba": "recurrent", "hybrid": "hybrid recurrent"}
_SUPPORTED_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "su", "llama3", "proportional", "mrope")
# For each key, the feature that it controls and the values, besides null, that leave attention plain.
_FEATURE_KEYS: dict[str, tuple[str, tuple[object, ...]]] = {
    "attn_logit_softcapping": ("attention logit soft-capping", ()),
    "alibi": ("ALiBi position biases", (False,)),
    "attention_chunk_size": ("chunked attention", ()),
    "attn_temperature_tuning": ("attention temperature tuning by sequence index", (False,)),
    "use_bidirectional_attention": ("bidirectional attention", (False, "vision")),
    "is_causal": ("bidirectional attention", (True,)),
    "state_size": ("recurrent state-space layers", ()),
}
# Features that a model type always has, and that no key of its config states.
_IMPLICIT_FEATURES = {"gpt_oss": "attention sinks", "bloom": "ALiBi position biases", "mpt": "ALiBi position biases"}


@dataclass(frozen=True)
class LengthLimit:
    """The longest sequence for which the tree equals the model, and the config entry that sets it."""

    token_count: int
    reason: str

    def check(self, length: int) -> None:
        if length > self.token_count:
            raise InvalidInputError(
                f"The model has {self.reason}, so the prefix tree cannot compute a sequence of {length} tokens. "
                "Shorten the prompts, or lower sampling.max_tokens or sampling.max_turns."
            )


def read_model_config(model_directory: str) -> ModelConfig:
    """The language model's section of config.json: `text_config` in a multimodal checkpoint."""
    path = Path(model_directory, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidInputError(f"{path} must hold a JSON object, not a {type(config).__name__}.")
    return config.get("text_config") or config


def check_architecture(model_directory: str) -> None:
    """Raise `InvalidInputError` if config.json shows a feature that the prefix tree does not compute."""
    check_model_config(read_model_config(model_directory))


def check_model_config(config: ModelConfig) -> None:
    if features := list(dict.fromkeys(_find_unsupported_features(config))):
        reject_architecture(config, " and ".join(features))


def reject_architecture(config: ModelConfig, feature: str) -> NoReturn:
    raise InvalidInputError(
        f"The model (model_type={config.get('model_type')}) has {feature}, which the prefix tree does not compute. "
        "Use a model with plain causal attention in every layer, such as Llama, Mistral, Qwen2 or Qwen3."
    )


def _find_unsupported_features(config: ModelConfig) -> Iterator[str]:
    if feature := _IMPLICIT_FEATURES.get(config.get("model_type", "")):
        yield feature
    for key in _LAYER_TYPE_KEYS:
        for layer_type in config.get(key) or ():
            if layer_type not in _SUPPORTED_LAYER_TYPES:
                description = _LAYER_TYPE_DESCRIPTIONS.get(layer_type, str(layer_type).replace("_", " "))
                yield f"{description} layers ({layer_type!r} in {key})"
    for key, (feature, plain_values) in _FEATURE_KEYS.items():
        if config.get(key) is not None and config[key] not in plain_values:
            yield f"{feature} ({key}={config[key]})"
    for rope_type, _ in get_rope_parameters(config):
        if rope_type not in _SUPPORTED_ROPE_TYPES:
            yield f"an unknown position encoding (rope_type={rope_type})"


def get_rope_parameters(config: ModelConfig) -> list[tuple[str, Mapping[str, Any]]]:
    """The RoPE type and parameters of each layer type."""
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    sections = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    return [(section.get("rope_type") or section.get("type") or "default", section) for section in sections]


def get_length_limit(config: ModelConfig) -> LengthLimit | None:
    """None if the tree is exact at every length."""
    limits = []
    window = config.get("sliding_window")
    if window and config.get("use_sliding_window", True):
        limits.append(LengthLimit(window, f"a sliding window (sliding_window={window})"))
    # Past these lengths transformers changes the frequencies of every token in the forward pass, so one long sequence
    # would change the others in its tree, and cached keys would be stale.
    for rope_type, parameters in get_rope_parameters(config):
        if rope_type in ("longrope", "su", "dynamic"):
            key = "max_position_embeddings" if rope_type == "dynamic" else "original_max_position_embeddings"
            if length := config.get(key) or parameters.get(key):
                limits.append(LengthLimit(length, f"RoPE frequencies that change with length ({key}={length})"))
    return min(limits, key=lambda limit: limit.token_count, default=None)
