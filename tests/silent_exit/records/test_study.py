import json
import shutil

import pytest

from silent_exit.analysis.scorecard import build_scorecard
from silent_exit.config.definitions import Definitions
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location
from silent_exit.records.study import is_study, read_study
from tests.recorded import open_study
from tests.simulated import load_test_study, write_study


@pytest.fixture
def directory(tmp_path):
    return write_study(tmp_path / "study", "window", 2, 4)


def edit_record(directory, change):
    stored = json.loads((directory / "study.json").read_bytes())
    change(stored)
    (directory / "study.json").write_bytes(json.dumps(stored).encode())


def test_the_same_study_resumes_and_changes_nothing(directory):
    before = (directory / "study.json").read_bytes()
    record = open_study(directory, load_test_study("window", 2, 4))
    assert (record.extensions, record.analysis_changed) == ([], False)
    assert (directory / "study.json").read_bytes() == before


def test_more_seeds_or_steps_extend_it(directory):
    open_study(directory, load_test_study("window", 3, 4))
    assert [entry.finished for entry in read_study(directory).runs] == [True] * 8 + [False] * 4
    open_study(directory, load_test_study("window", 3, 6))
    data = read_study(directory)
    assert [(e.after.seeds, e.after.steps, e.after_look) for e in data.record.extensions] == [
        (3, 4, True),
        (3, 6, True),
    ]
    assert not any(entry.finished for entry in data.runs)
    assert not data.record.analysis_changed


def test_extending_before_any_step_is_not_after_a_look(tmp_path):
    open_study(Location.of(tmp_path), load_test_study("window", 1))
    record = open_study(Location.of(tmp_path), load_test_study("window", 2))
    assert [extension.after_look for extension in record.extensions] == [False]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seeds": 1}, "Pass --seeds 2"),
        ({"steps": 3}, "Pass --steps 4"),
        ({"flags": {"groups": 3}}, "groups = 16, not 3"),
        ({"preset": "gates"}, "holds a study with the arms"),
    ],
)
def test_other_runs_are_rejected_and_the_record_stays(directory, other, message):
    before = (directory / "study.json").read_bytes()
    with pytest.raises(InvalidInputError, match=message):
        open_study(directory, load_test_study(**{"preset": "window", "seeds": 2, "steps": 4} | other))
    assert (directory / "study.json").read_bytes() == before


def test_where_it_computes_may_change_and_its_dtype_stays(tmp_path):
    directory = Location.of(tmp_path)
    open_study(directory, load_test_study("window", flags={"dtype": "float32"}))
    record = open_study(directory, load_test_study("window", flags={"pool.workers": 2}))
    assert {(arm.config.pool.workers, arm.config.dtype) for arm in record.study.arms} == {(2, "float32")}
    assert record.extensions == []


def test_new_definitions_are_stored_beside_the_old(directory):
    open_study(directory, load_test_study("window", 2, 4).model_copy(update={"definitions": Definitions(drift=0.1)}))
    record = read_study(directory).record
    assert record.analysis_changed
    assert (record.study.definitions.drift, record.replaced[0].definitions.drift) == (0.1, 0.2)


def test_an_edit_by_hand_counts_as_a_change(directory):
    edit_record(directory, lambda stored: stored["study"]["definitions"].update(learned=0.01))
    assert read_study(directory).record.analysis_changed


def test_a_directory_with_other_things_is_rejected_but_a_lock_is_not(tmp_path):
    study, directory = load_test_study("window"), Location.of(tmp_path)
    (tmp_path / ".lock").touch()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InvalidInputError, match="holds notes.txt"):
        open_study(directory, study)
    with pytest.raises(InvalidInputError, match="is a file"):
        open_study(directory / "notes.txt", study)
    assert not is_study(directory)
    (tmp_path / "notes.txt").unlink()
    open_study(directory, study)
    assert is_study(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("study"), "study.json is corrupt"),
        (lambda stored: stored.update(format=99), "newer silent-exit"),
        (lambda stored: stored["study"]["arms"].pop(), "study.json is corrupt. In the hypothesis W1"),
    ],
)
def test_a_corrupt_record_names_its_file(directory, change, message):
    edit_record(directory, change)
    with pytest.raises(InvalidInputError, match=message):
        read_study(directory)


def test_steps_without_their_manifest_are_corrupt(directory):
    (directory / "runs/0.1-seed1/run.json").remove()
    with pytest.raises(InvalidInputError, match="0.1-seed1 .* no run.json"):
        read_study(directory)


def test_a_copy_gives_the_same_verdicts_without_the_corpus(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"The keeper counted {n} yellow lanterns before dinner.\n" for n in range(400)))
    directory = write_study(tmp_path / "study", "pricing", 2, 4, flags={"env.corpus": str(corpus)})
    first = build_scorecard(read_study(directory))
    corpus.unlink()
    shutil.move(directory.path, tmp_path / "copy")
    assert build_scorecard(read_study(Location.of(tmp_path / "copy"))) == first


def test_a_users_environment_resumes_and_is_read_without_its_code(tmp_path, monkeypatch):
    (tmp_path / "own_tuple_env.py").write_text(
        "class Env:\n"
        "    def __init__(self, words: tuple[str, ...] = ()): pass\n"
        "    def reset(self, *, seed=None, options=None): return 'Go.', {}\n"
        "    def step(self, text): return '', 0, True, False, {'stop_reason': 'done', 'metrics': {}}\n"
    )
    (tmp_path / "own.toml").write_text('arms.a.env = { name = "own_tuple_env:Env", words = ["x"] }')
    monkeypatch.syspath_prepend(tmp_path)
    study, directory = load_test_study(tmp_path / "own.toml"), Location.of(tmp_path / "study")
    open_study(directory, study)
    stored_bytes = (directory / "study.json").read_bytes()
    assert json.loads(stored_bytes)["study"]["arms"][0]["config"]["env"]["words"] == ["x"]
    assert open_study(directory, study).study.arms[0].config.env.settings["words"] == ("x",)
    assert (directory / "study.json").read_bytes() == stored_bytes
    edit_record(directory, lambda stored: stored["study"]["arms"][0]["config"]["env"].update(name="not_installed:Env"))
    assert len(build_scorecard(read_study(directory)).runs) == 8
