"""Trained weights in the format sent to rollout workers, and PEFT's adapter files. No torch."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from learner.adapter_validation import PEFT_PREFIX, validate_adapter
from silent_exit.config.run import WARM_START_ADAPTER, LoraConfig
from silent_exit.errors import InvalidInputError
from silent_exit.records.checkpoints import find_latest_weights
from silent_exit.records.run import is_run
from silent_exit.records.storage import Location

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WARM_START_DIRECTORY = Path(__file__).with_name("warm_start_adapter")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Weights:
    """Named tensors in one flat array, which Ray transfers without a copy. bfloat16 is stored as int16."""

    shapes: Shapes
    values: np.ndarray
    lora: LoraConfig | None
    """None for a model's full weights."""

    def arrays(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = np.split(self.values, ends[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}


def build_adapter_shapes(layer_sizes: Mapping[str, tuple[int, int]], rank: int) -> Shapes:
    """`layer_sizes` maps each module name to its (in_features, out_features)."""
    shapes: Shapes = {}
    for name, (in_features, out_features) in layer_sizes.items():
        shapes[f"{PEFT_PREFIX}{name}.lora_A.weight"] = (rank, in_features)
        shapes[f"{PEFT_PREFIX}{name}.lora_B.weight"] = (out_features, rank)
    return shapes


def check_adapter_shapes(actual: Shapes, expected: Shapes) -> None:
    """An adapter may omit layers, but each of its tensors must fit the model."""
    for name, shape in actual.items():
        if shape != expected.get(name):
            expectation = f"expects {expected[name]}" if name in expected else "has no such LoRA target"
            raise InvalidInputError(
                f"Adapter tensor {name} has shape {shape}, but the model {expectation}. "
                "The adapter is for another model, or adapts the output head."
            )


def write_tensors(file: Location, arrays: dict[str, np.ndarray]) -> None:
    from safetensors.numpy import save

    file.write_bytes(save(arrays, {"format": "pt"}))


def write_adapter(directory: Location, weights: Weights, model: str) -> None:
    """Write an adapter directory that PEFT and vLLM can load."""
    assert weights.lora is not None
    target_modules = sorted({name.split(".")[-3] for name in weights.shapes})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": weights.lora.rank,
        "lora_alpha": weights.lora.alpha,
        "target_modules": target_modules,
        "bias": "none",
    }
    write_tensors(directory / ADAPTER_WEIGHTS, weights.arrays())
    (directory / ADAPTER_CONFIG).write_bytes(json.dumps(config, indent=2).encode() + b"\n")


def resolve_adapter_directory(setting: str) -> Location:
    """Resolve the `adapter` setting: the bundled warm start, a run's latest weights, or an adapter directory."""
    directory = Location.of(WARM_START_DIRECTORY if setting == WARM_START_ADAPTER else setting)
    directory = find_latest_weights(directory) if is_run(directory) else directory
    if (directory / ADAPTER_CONFIG).is_file() and (directory / ADAPTER_WEIGHTS).is_file():
        return directory
    raise InvalidInputError(
        f"{directory} holds no adapter. Pass a run directory, or one with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}."
    )


def read_adapter(directory: Location) -> Weights:
    try:
        config = json.loads((directory / ADAPTER_CONFIG).read_bytes())
        lora = LoraConfig(rank=config["r"], alpha=config["lora_alpha"])
        tensors = dict(sorted(safetensors.deserialize((directory / ADAPTER_WEIGHTS).read_bytes())))
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InvalidInputError(f"The adapter in {directory} is corrupt, or is not LoRA: {error}") from None
    try:
        validate_adapter(config, tensors)
    except (ValueError, TypeError, re.PatternError) as error:
        raise InvalidInputError(
            f"The adapter in {directory} is not supported: {error}. Only plain LoRA is. "
            "Merge the adapter into its base model with PEFT's merge_and_unload, and pass the result as --model."
        ) from None
    shapes = {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}
    return Weights(
        shapes,
        np.concatenate([_decode_as_float32(tensor["data"], tensor["dtype"]) for tensor in tensors.values()]),
        lora,
    )


def _decode_as_float32(data: bytes, dtype: str) -> np.ndarray:
    if dtype == "BF16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, f"float{dtype[1:]}").astype(np.float32)
