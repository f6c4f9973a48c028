"""Accepts a PEFT adapter only if PEFT computes it as plain LoRA: W x + (lora_alpha / r) B A x. No torch."""

import re
from collections.abc import Mapping
from typing import Any

PEFT_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(rf"{re.escape(PEFT_PREFIX)}(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_DTYPES = ("F16", "BF16", "F32", "F64")
# Options that may have any value: they are read or checked separately, or do not affect inference.
_UNRESTRICTED_OPTIONS = frozenset(
    {"r", "lora_alpha", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "runtime_config"}
    | {"lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size"}
)
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # These initialisations leave the base weights unchanged.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def validate_adapter(config: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise `ValueError` with the first option or tensor that is not plain LoRA."""
    for option, value in config.items():
        if not _is_supported_option(option, value):
            raise ValueError(f"it has {option}={value!r}")
    if not tensors:
        raise ValueError("it has no tensors")
    for name, tensor in tensors.items():
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise ValueError(f"tensor {name} is not the lora_A or lora_B of a linear layer")
        module, shape, is_lora_a = match["module"], tuple(tensor["shape"]), match["factor"] == "A"
        if (other := f"{PEFT_PREFIX}{module}.lora_{'B' if is_lora_a else 'A'}.weight") not in tensors:
            raise ValueError(f"tensor {other} is missing")
        if len(shape) != 2 or shape[0 if is_lora_a else 1] != config["r"]:
            raise ValueError(f"tensor {name} has shape {shape}, but r={config['r']}")
        if tensor["dtype"] not in _DTYPES:
            raise ValueError(f"tensor {name} has dtype {tensor['dtype']}")
        if not _is_targeted(config, module):
            raise ValueError(
                f"it has tensors for {module}, which target_modules, exclude_modules and layers_to_transform omit"
            )


def _is_supported_option(option: str, value: Any) -> bool:
    if option in _ALLOWED_VALUES:
        return value in _ALLOWED_VALUES[option]
    # PEFT writes every option that it knows, so any other one must be switched off.
    return option in _UNRESTRICTED_OPTIONS or value is None or value is False or value in ([], {})


def _is_targeted(config: Mapping[str, Any], module: str) -> bool:
    """PEFT ignores the tensors of a module that the config does not select."""
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if _matches(config.get("exclude_modules") or [], module):
        return False
    if targets in (None, "all-linear") or (isinstance(targets, list) and module in targets):
        return True
    if layers not in (None, []):
        index = re.search(r"\.(\d+)\.", module)
        if not index or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
            return False
    return _matches(targets, module)


def _matches(selector: Any, module: str) -> bool:
    """`selector` is a regular expression or a list of name suffixes."""
    if isinstance(selector, str):
        return re.fullmatch(selector, module) is not None
    return any(f".{module}".endswith(f".{suffix}") for suffix in selector)
