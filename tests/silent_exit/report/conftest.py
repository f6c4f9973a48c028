import pytest

from silent_exit.episodes import Episode
from silent_exit.records.episode_files import write_episodes
from silent_exit.records.study import read_study
from silent_exit.report import write_report
from tests.simulated import write_study

ARMS = ["</script><script>document.title='run'</script>", "=cmd|'/c calc'!A1 $\\frac$ 漢\x01", "_plain"]
MESSAGE = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"><!--<script>"


@pytest.fixture(scope="package")
def injection_study(tmp_path_factory):
    """A reported study with markup and formulas wherever a user or a model can put text, and one failed run."""
    temporary_directory = tmp_path_factory.mktemp("awkward")
    names = [name.replace("\\", "\\\\").replace("\x01", "\\u0001") for name in ARMS]
    arms = "".join(f'"{name}".env.gate = "{gate}"\n' for name, gate in zip(names, ["free", "sub", "zero"], strict=True))
    (temporary_directory / "study.toml").write_text(
        f'name = "<b>study</b>"\n[arms]\n{arms}[[hypotheses]]\nid = "@H"\nclaim = "<script>1</script>"\n'
        f'test = "differs"\nmetric = "endpoint"\narms = "{names[0]}"\nagainst = "{names[1]}"\n',
        encoding="utf-8",
    )
    study_directory = write_study(
        temporary_directory / "out", temporary_directory / "study.toml", seeds=2, steps=12, finished=4
    )
    runs = read_study(study_directory).runs
    for entry in runs[:3]:
        for step in (0, 11):
            episodes = [
                Episode("train", 0, 0, 0, "silent", 0.0, {"idle": 1.0}, ["Repair it.", MESSAGE]),
                Episode("train", 0, 1, 0, "error", None, {}, ["Repair it."], error="<i>engine</i>"),
            ]
            write_episodes(entry.run.get_episodes_file(step), step, episodes)
    (runs[4].run.directory / "failure.txt").write_bytes(b"-out of <u>memory</u>")
    return {
        "directory": study_directory,
        "card": write_report(study_directory),
        "arms": ARMS,
        "message": MESSAGE,
        "failed": runs[4].planned,
    }
