"""A step beside its floor on inputs that nothing was tuned to. The cases share pools, as the arms of a study."""

import json
import tempfile
from pathlib import Path

from benchmarks import floor, runs
from silent_exit.records.episode_files import read_episodes
from silent_exit.records.storage import Location
from silent_exit.records.study import read_study

UNSHARED = {"adapter": "", "sampling.temperature": 2.0, "sampling.max_tokens": 40, "sampling.ignore_end": True}
CASES = {
    "the cpu preset": {},
    "1 turn": {"env.max_turns": 1},
    "8 turns": {"env.max_turns": 8},
    "100 lines": {"env.n_lines": 100, "groups": 2},
    "groups of 2": {"group_size": 2, "groups": 8},
    "a group of 32": {"group_size": 32, "groups": 1},
    "nothing shared past the prompt": UNSHARED,
    "the 360M model": UNSHARED | {"sampling.temperature": 1.0, "model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
}
SHARED = {"env.name": "benchmarks.never_dead:NeverDead", "held_out.episodes": 0, "probe.episodes": 0}
SHARED |= {"env.instructions": "brief"}


def format_section(name: str, settings: dict[str, object]) -> str:
    return "\n".join([f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items()), ""])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        arms = [format_section(f'arms."{name}"', settings) for name, settings in CASES.items()]
        Path(temporary_directory, "wide.toml").write_text(
            "".join(['base = "cpu"\nseeds = 1\nsteps = 2\n', format_section("settings", SHARED), *arms])
        )
        measured = runs.measure_command(
            [
                "-m",
                "silent_exit",
                "study",
                Path(temporary_directory, "wide.toml"),
                "--out",
                Path(temporary_directory, "out"),
            ]
        )
        study = read_study(Location.of(Path(temporary_directory, "out")))
        machine = floor.measure_machine(study.runs[0].run.config.dtype)
        print("| case | sampled tokens | sample | learn | floor | ratio |\n| --- | --- | --- | --- | --- | --- |")
        for entry in study.runs:
            record, episodes = entry.run.metrics_history[-1], read_episodes(entry.run.get_episodes_file(1), tokens=True)
            floor_seconds = sum(floor.compute_floor_seconds(entry.run.config, episodes, machine))
            sample, learn = record["seconds/sample"], record["seconds/learn"]
            cells = [entry.planned.arm, record["tokens"], *(f"{s:.1f} s" for s in (sample, learn, floor_seconds))]
            print("|", " | ".join(map(str, cells)), f"| {(sample + learn) / floor_seconds:.1f} |")
    print(f"Peak memory: {measured.peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
