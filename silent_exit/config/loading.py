"""From presets, TOML files and dotted overrides to validated settings."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from silent_exit.config.run import RunConfig
from silent_exit.environment.loading import get_hooks_path, validate_env_config
from silent_exit.environment.registry import BUILT_IN_ENVIRONMENTS, DEFAULT_ENVIRONMENT
from silent_exit.errors import InvalidInputError, suggest_name
from silent_exit.redaction import REDACTED

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the presets inside the package, and a checkout holds them beside it.
PRESET_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAX_FILE_BYTES = 1_000_000

PresetKind = Literal["runs", "studies"]


def list_presets(kind: PresetKind) -> list[str]:
    return sorted(path.stem for path in (PRESET_DIRECTORY / kind).glob("*.toml"))


def read_toml(source: str, kind: PresetKind) -> dict[str, Any]:
    """The contents of a preset, or else of a file."""
    is_preset = source.lower() in list_presets(kind)
    path = PRESET_DIRECTORY / kind / f"{source.lower()}.toml" if is_preset else Path(source).expanduser()
    if not path.is_file():
        raise InvalidInputError(f"{source} is neither a preset nor a file. {suggest_name(source, list_presets(kind))}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInputError(f"{source} is over {MAX_FILE_BYTES:,} bytes, too large for a settings file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{source} is not valid TOML: {error}.") from None


def load_run_layers(source: str) -> list[dict[str, Any]]:
    """A run preset or file as layers for `resolve_config`. A file may name a preset to modify: base = "cpu"."""
    settings, presets = read_toml(source, "runs"), list_presets("runs")
    base = settings.pop("base", None)
    if base is not None and str(base).lower() not in presets:
        raise InvalidInputError(f"{source}: base = {base!r} is not a preset. {suggest_name(str(base), presets)}")
    return [settings] if base is None else [read_toml(base, "runs"), settings]


def has_gpu() -> bool:
    """Whether this machine has an NVIDIA GPU, without the seconds that importing torch takes."""
    has_driver = os.path.exists("/dev/nvidiactl") or os.path.exists("/usr/lib/wsl/lib/nvidia-smi")
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def load_default_layers() -> list[dict[str, Any]]:
    """With a GPU, the `gpu` preset on a model that is not gated. Otherwise the `cpu` preset."""
    if has_gpu():
        return [read_toml("gpu", "runs"), {"model": RunConfig.model_fields["model"].default}]
    return [read_toml("cpu", "runs")]


def flatten_settings(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"lora": {"rank": 8}} as {"lora.rank": 8}."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nest_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for dotted_key, value in flat.items():
        *parents, leaf = dotted_key.split(".")
        section = root
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                break
        if not isinstance(section, dict) or isinstance(section.get(leaf), dict):
            raise InvalidInputError(f"{dotted_key} mixes a section of settings with a single value. Write section.key.")
        section[leaf] = value
    return root


def resolve_config(*layers: Mapping[str, Any]) -> RunConfig:
    """Validate layers of nested or dotted settings, of which the later override the earlier, and fill in defaults."""
    flat: dict[str, Any] = {"env.name": DEFAULT_ENVIRONMENT}
    for layer in layers:
        values = {
            _normalize_key(key): os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in flatten_settings(layer).items()
        }
        if (env_name := str(values.get("env.name")).strip().lower()) in BUILT_IN_ENVIRONMENTS:
            values["env.name"] = env_name
        # One environment's settings do not apply to another, nor one model's adapter to another model.
        if values.get("env.name", flat["env.name"]) != flat["env.name"]:
            flat = {key: value for key, value in flat.items() if not key.startswith("env.") and key != "hooks"}
        if values.get("model", flat.get("model")) != flat.get("model"):
            flat.pop("adapter", None)
        flat |= values
    settings = nest_settings(flat)
    env = validate_env_config(settings["env"])
    settings |= {"env": env, "hooks": settings.get("hooks") or get_hooks_path(env)}
    return RunConfig.validate_config(settings, other_keys=[f"env.{key}" for key in env.settings])


def resolve_stored_config(stored: RunConfig, *layers: Mapping[str, Any]) -> RunConfig:
    """A stored run's settings, overridden by `layers`. Credentials are not stored, so they must be passed again."""
    settings = flatten_settings(stored.model_dump() | {"env": {"name": stored.env.name, **stored.env.settings}})
    redacted_keys = [key for key, value in settings.items() if REDACTED in str(value)]
    config = resolve_config({key: value for key, value in settings.items() if key not in redacted_keys}, *layers)
    passed_keys = {_normalize_key(key) for layer in layers for key in flatten_settings(layer)}
    resolved = flatten_settings(config.model_dump())
    for key in redacted_keys if config.env.name == stored.env.name else []:
        if key not in passed_keys and REDACTED not in str(resolved.get(key)):
            raise InvalidInputError(f"{key} holds a credential, so it was not stored with the run. Pass --{key} again.")
    return config


def _normalize_key(key: str) -> str:
    """Our own keys are in lower case. Those of a user's environment keep their case."""
    section, _, rest = key.strip().partition(".")
    if section.lower() != "env" or rest.lower() in ("", "name"):
        return key.strip().replace("-", "_").lower()
    # The keys below an environment's setting belong to its value, and are data.
    setting, dot, value_key = rest.partition(".")
    return f"env.{setting.replace('-', '_')}{dot}{value_key}"


def diff_configs(first: RunConfig, second: RunConfig) -> dict[str, tuple[Any, Any]]:
    """The dotted settings in which two runs differ, with both values."""
    # Compared as JSON stores them: an environment's tuple or path is read back as a list or a string.
    left, right = (flatten_settings(config.model_dump(mode="json")) for config in (first, second))
    return {key: (left.get(key), right.get(key)) for key in left | right if left.get(key) != right.get(key)}
