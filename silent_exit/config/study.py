"""A study: arms × seeds, and the hypotheses that they are to decide."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator

from silent_exit.base_config import BaseConfig, format_validation_error
from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Hypothesis, Part, Precondition
from silent_exit.config.loading import flatten_settings, list_presets, load_run_layers, read_toml, resolve_config
from silent_exit.config.run import RunConfig
from silent_exit.config.study_checks import check_hypotheses, check_metrics
from silent_exit.errors import InvalidInputError, suggest_name

MAX_SEEDS, MAX_ARMS, MAX_RUNS = 1000, 200, 10_000
_MAX_SLUG_LENGTH = 40


class Arm(BaseConfig):
    name: str
    config: RunConfig
    """The settings of its run with seed 0."""
    seeds: int | None = Field(None, ge=1)
    """Its maximum number of seeds, if that is lower than the study's."""


@dataclass(frozen=True)
class PlannedRun:
    name: str
    """Its directory under runs/."""
    arm: str
    seed: int
    config: RunConfig


class Study(BaseConfig):
    """A study with every setting resolved."""

    name: str
    seeds: int = Field(ge=1, le=MAX_SEEDS)
    arms: tuple[Arm, ...] = Field(min_length=1)
    hypotheses: tuple[Hypothesis, ...] = ()
    definitions: Definitions = Field(default_factory=lambda: Definitions.validate_config({}))

    @field_validator("definitions")
    @classmethod
    def _add_env_measures(cls, definitions: Definitions, info: ValidationInfo) -> Definitions:
        hooks = (arm.config.load_hooks() for arm in info.data.get("arms", ()))
        return definitions.with_env_measures(
            {name: measure for hook in hooks for name, measure in hook.measures.items()}
        )

    @property
    def steps(self) -> int:
        """The length of the longest run."""
        return max(arm.config.steps for arm in self.arms)

    @property
    def configs(self) -> dict[str, RunConfig]:
        return {arm.name: arm.config for arm in self.arms}

    def get_seed_count(self, name: str) -> int:
        return next(min(self.seeds, arm.seeds or self.seeds) for arm in self.arms if arm.name == name)

    def list_runs(self) -> list[PlannedRun]:
        """Seed 0 of every arm, then seed 1, so that an interrupted study is balanced."""
        slugs = _build_slugs([arm.name for arm in self.arms])
        return [
            PlannedRun(f"{slug}-seed{seed}", arm.name, seed, arm.config.model_copy(update={"seed": seed}))
            for seed in range(self.seeds)
            for arm, slug in zip(self.arms, slugs, strict=True)
            if seed < (arm.seeds or self.seeds)
        ]

    def analysis_hash(self) -> str:
        """SHA-256 of the hypotheses and definitions."""
        analysis = self.model_dump(mode="json", include={"hypotheses", "definitions"})
        return hashlib.sha256(json.dumps(analysis, sort_keys=True).encode()).hexdigest()


def _build_slugs(names: list[str]) -> list[str]:
    """Directory names that are distinct on a case-insensitive file system."""
    slugs = [re.sub(r"[^a-z0-9_.]+", "-", name.lower())[:_MAX_SLUG_LENGTH].strip("-.") or "arm" for name in names]
    return [
        slug if slugs.count(slug) == 1 else f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        for name, slug in zip(names, slugs, strict=True)
    ]


class _StudyFile(BaseConfig):
    name: str = ""
    base: str = ""
    seeds: int = Field(8, ge=1, le=MAX_SEEDS)
    steps: int | None = None
    settings: dict[str, Any] = {}
    arms: dict[str, dict[str, Any]] = {}
    hypotheses: list[dict[str, Any]] = Field([], max_length=100)
    definitions: Definitions = Field(default_factory=lambda: Definitions.validate_config({}))


def load_study_config(
    source: str,
    base: str | None,
    seeds: int | None,
    steps: int | None,
    flags: Mapping[str, Any],
    default_base: Callable[[], list[dict[str, Any]]],
    defaults: Mapping[str, Any] | None = None,
) -> Study:
    """A preset or file, overridden by the other arguments. `default_base` is called only if neither names a base."""
    section = read_toml(source, "studies")
    if misplaced_keys := [key for key in section if key in RunConfig.model_fields and key not in ("steps", "seed")]:
        raise InvalidInputError(
            f"{source}: {misplaced_keys[0]} is a setting of a run. Move it under [settings], or into an arm."
        )
    file = _StudyFile.validate_config(section | _drop_unset(seeds=seeds))
    if not 1 <= len(file.arms) <= MAX_ARMS:
        raise InvalidInputError(
            f"{source} has {len(file.arms)} arms. Define from 1 to {MAX_ARMS}, each as [arms.NAME]."
        )
    hypotheses = tuple(_build_hypothesis(values, number) for number, values in enumerate(file.hypotheses, 1))
    base_source = base or (file.base and _resolve_base(source, file.base))
    overrides = _flatten_run_settings({**flags, **_drop_unset(steps=steps)}, "the command")
    shared_layers = [_drop_unset(steps=file.steps), _flatten_run_settings(file.settings, "[settings]"), overrides]
    layers = [dict(defaults or {}), *(load_run_layers(base_source) if base_source else default_base()), *shared_layers]
    study = Study(
        name=file.name or Path(source).stem,
        seeds=file.seeds,
        arms=tuple(_build_arm(name, settings, layers, overrides) for name, settings in file.arms.items()),
        hypotheses=hypotheses,
        definitions=file.definitions,
    )
    _check_arms(study)
    check_hypotheses(study.hypotheses, study.definitions, study.configs)
    check_metrics(study.hypotheses, study.definitions, study.configs)
    return study


def _drop_unset(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _resolve_base(source: str, base: str) -> str:
    """A file's base is a preset, or a path relative to that file's directory."""
    return (
        base
        if base.lower() in list_presets("runs")
        else str(Path(source).expanduser().parent / Path(base).expanduser())
    )


def _flatten_run_settings(section: Mapping[str, Any], origin: str) -> dict[str, Any]:
    settings = flatten_settings(section)
    if any(key.lower() == "seed" for key in settings):
        raise InvalidInputError(
            f"A study numbers its seeds from 0, so {origin} cannot set seed. Set their number with `seeds`."
        )
    return settings


def _build_arm(name: str, section: dict[str, Any], layers: list[dict[str, Any]], overrides: dict[str, Any]) -> Arm:
    settings = _flatten_run_settings(section, f"the arm {name!r}")
    seeds = settings.pop("seeds", None)
    if not name.strip():
        raise InvalidInputError("An arm's name is empty. Name it, as in [arms.baseline].")
    if conflicts := sorted({key.lower() for key in settings} & {key.lower() for key in overrides}):
        raise InvalidInputError(
            f"--{conflicts[0]} would apply to every arm, but the arm {name!r} sets it. Change it in the file."
        )
    try:
        return Arm.validate_config(
            {"name": name, "config": resolve_config(*layers, settings, {"seed": 0}), "seeds": seeds}
        )
    except InvalidInputError as error:
        if _is_shared_error(layers, str(error)):
            raise
        # TOML reads [arms.0.1] as the table 1 inside the arm 0.
        hint = " Put an arm's name in quotes if it has a dot." if any(key[:1].isdigit() for key in settings) else ""
        raise InvalidInputError(f"In the arm {name!r}: {error}{hint}") from None


def _is_shared_error(layers: list[dict[str, Any]], message: str) -> bool:
    """Whether the same error occurs without the arm's own settings."""
    try:
        resolve_config(*layers)
    except InvalidInputError as error:
        return str(error) == message
    return False


def _check_arms(study: Study) -> None:
    for index, arm in enumerate(study.arms):
        for earlier in study.arms[:index]:
            if earlier.config == arm.config:
                raise InvalidInputError(
                    f"The arms {earlier.name!r} and {arm.name!r} have the same settings. Change or drop one."
                )
    if (runs := sum(study.get_seed_count(arm.name) for arm in study.arms)) > MAX_RUNS:
        raise InvalidInputError(
            f"The study has {runs:,} runs, and the maximum is {MAX_RUNS:,}. Use fewer arms or seeds."
        )


def _build_hypothesis(values: dict[str, Any], number: int) -> Hypothesis:
    values = {"id": f"H{number}", **values}
    try:
        return Hypothesis.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        *path, key = details["loc"] or ("",)
        if details["type"] == "extra_forbidden":
            model: type[BaseModel] = Precondition if "precondition" in path else Part if path else Hypothesis
            cause = f"Unknown key {key}. {suggest_name(str(key), model.model_fields)}"
        else:
            cause = re.sub(r"parts\.\d+\.", "", format_validation_error(error, Hypothesis).splitlines()[0])
        raise InvalidInputError(f"In the hypothesis {values['id']}: {cause}") from None
