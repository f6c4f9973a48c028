"""The committed studies: they are the frozen presets', and what is published follows from their records."""

import shutil

import pytest

from silent_exit.analysis.results import Scorecard
from silent_exit.config.study import load_study_config
from silent_exit.records.resume import find_incompatible_settings
from silent_exit.records.storage import Location
from silent_exit.records.study import read_study
from tests import commands

RESULTS = commands.ROOT / "results"
STUDIES = pytest.mark.parametrize("name", ["gates", "pricing", "window"])


@STUDIES
def test_every_run_is_complete_and_has_the_presets_settings(name):
    data, preset = read_study(Location.of(RESULTS / name)), load_study_config(name, "cpu", None, None, {}, list)
    assert data.record.analysis_hash == data.study.analysis_hash() == preset.analysis_hash()
    for entry, planned in zip(data.runs, preset.list_runs(), strict=True):
        assert not find_incompatible_settings(entry.planned.config, planned.config)
        assert not find_incompatible_settings(entry.run.config, planned.config)
        assert [record["step"] for record in entry.run.metrics_history] == list(range(60))


@STUDIES
def test_a_report_on_a_copy_gives_the_published_verdicts(name, tmp_path):
    shutil.copytree(RESULTS / name, tmp_path / name, ignore=shutil.ignore_patterns("scorecard.json"))
    commands.run_command("report", tmp_path / name)
    recomputed, stored = (
        Scorecard.model_validate_json((directory / name / "scorecard.json").read_text())
        for directory in (tmp_path, RESULTS)
    )
    assert [hypothesis.sentence for hypothesis in recomputed.hypotheses] == [
        hypothesis.sentence for hypothesis in stored.hypotheses
    ]
    assert recomputed.notices == stored.notices == []
    page = (commands.ROOT / "docs" / "results.md").read_text().splitlines()
    for hypothesis in recomputed.hypotheses:
        (row,) = (row for row in page if row.startswith(f"| {hypothesis.id} |"))
        assert f"| **{hypothesis.verdict}** |" in row


def test_the_results_are_small_and_hold_no_weights():
    files = [file for file in RESULTS.rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 15_000_000
    assert {file.suffix for file in files} == {".json", ".jsonl"}
