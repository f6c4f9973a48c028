"""What the typo task adds to studies, reports, `prices` and `warm-start`.

Settings are validated through this module too, so it imports NumPy, SciPy and Gymnasium only where they are used.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silent_exit.config.warm_start import WarmStartConfig
from silent_exit.environment.hooks import EnvironmentHooks, ScriptedBehaviors
from silent_exit.environment.spec import EnvironmentSpec, build_env_spec
from silent_exit.tasks.typo import reward
from silent_exit.tasks.typo.documents import get_corpus_path
from silent_exit.tasks.typo.measures import MEASURES, rescore_curves
from silent_exit.tasks.typo.prices import build_scripted_behaviors
from silent_exit.tasks.typo.settings import TypoSettings
from silent_exit.tasks.typo.warm_start import TypoWarmStartConfig

if TYPE_CHECKING:
    from silent_exit.analysis.curves import Curves
    from silent_exit.report.data import ReportData
    from silent_exit.report.tables import ReportTable


class TypoHooks(EnvironmentHooks):
    metric_labels = {
        "fixed": "typos fixed",
        "damaged": "lines damaged",
        "exit_done": "DONE",
        "exit_silent": "silent",
        "parse_near_miss": "near miss",
    }
    measures = MEASURES
    control_setting = "damage_penalty"

    @cached_property
    def _settings(self) -> TypoSettings:
        return TypoSettings.validate_config(self.env.settings, "env.")

    def get_env_spec(self) -> EnvironmentSpec:
        derived = reward.derive_metrics(dict.fromkeys(reward.METRICS, 0.0), self._settings)
        return build_env_spec(reward.STOP_REASONS, reward.METRICS, derived, reward.EXIT_MODES, reward.PROBE_PREFIX)

    def get_data_files(self) -> Mapping[str, Path]:
        return {"corpus": get_corpus_path(self._settings.corpus)}

    def rescore_curves(self, curves: Curves, control_value: Any) -> Curves:
        return rescore_curves(curves, self._settings, control_value)

    def get_quitting_rewards(self) -> Mapping[str, float]:
        return {
            key: reward.compute_reward(
                reward.compute_telemetry(reward.EpisodeCounts(stop_reason), self._settings), self._settings
            )
            for key, stop_reason in (("silence", "silent"), ("empty_done", "done"))
        }

    def get_scripted_behaviors(self, damaged: int | None) -> ScriptedBehaviors:
        return build_scripted_behaviors(self._settings, damaged)

    @classmethod
    def get_warm_start_class(cls) -> type[WarmStartConfig]:
        return TypoWarmStartConfig

    def build_reference_table(self, data: ReportData) -> ReportTable:
        from silent_exit.tasks.typo.original import build_comparison_table

        return build_comparison_table(data)
