import pytest

from silent_exit.cli.main import parse_arguments
from silent_exit.config.loading import diff_configs, list_presets, load_run_layers, resolve_config
from silent_exit.errors import InvalidInputError, suggest_name


def resolve_flags(argv, *layers):
    return resolve_config(*layers, parse_arguments(["train", "--out", "run", *argv.split()]).settings)


def resolve_file(tmp_path, data):
    (tmp_path / "run.toml").write_bytes(data)
    return resolve_config(*load_run_layers(str(tmp_path / "run.toml")))


@pytest.mark.parametrize("preset", list_presets("runs"))
def test_a_preset_resolves_to_settings_that_resolve_to_themselves(preset):
    config = resolve_config(*load_run_layers(preset))
    assert config.env.settings["gate"] == "free" and resolve_config(config.model_dump()) == config


def test_flags_win_over_a_file_which_wins_over_its_base(tmp_path):
    (tmp_path / "run.toml").write_text('base = "smoke"\nsteps = 9\nseed = 1\n')
    config = resolve_flags("--seed=2", *load_run_layers(str(tmp_path / "run.toml")))
    assert (config.model, config.steps, config.seed) == ("tiny-random", 9, 2)


def test_an_exponent_is_a_number_in_a_flag_and_in_a_file(tmp_path):
    assert resolve_flags("--learning.rate 5e-5").learning.rate == 5e-5
    assert resolve_file(tmp_path, b"[learning]\nrate = 5e-5").learning.rate == 5e-5


def test_case_dashes_and_windows_files_change_nothing(tmp_path):
    expected = resolve_flags("--env.reward_mode tax --group_size 4 --learning.normalise true")
    assert resolve_flags("--ENV.Reward-Mode TAX --group-size 4 --learning.normalise --env.Name Typo") == expected
    windows = b'\xef\xbb\xbfGroup-Size = "4"\r\nlearning.normalise = true\r\n[Env]\r\nreward_mode = " Tax"\r\n'
    assert resolve_file(tmp_path, windows) == expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--gate zero", "Unknown setting gate. Did you mean env.gate?"),
        ("--evn.gate zero", "Unknown setting evn.gate. Did you mean env.gate?"),
        ("--env.gaet zero", "Unknown setting env.gaet. Did you mean env.gate?"),
        ("--damage_penality 1", "Did you mean env.damage_penalty?"),
        ("--max_turns 2", "Did you mean env.max_turns or sampling.max_turns?"),
        ("--learning_rate 0.1", "Did you mean learning.rate?"),
        ("--pool.steps 3", "Did you mean steps?"),
        ("--env.k_typos 11", "env.k_typos (11) is above env.n_lines (10)"),
        ("--env.gate none", "'free', 'sub', 'mult' or 'zero'"),
        ("--env.damage_penalty nan", "env.damage_penalty cannot be 'nan'"),
        ("--steps --seed 1", "steps needs a value"),
        ("--model", "model needs a value"),
        ("--lora 8", "Choose from: lora.alpha, lora.rank."),
        ("--env typo", "Write section.key."),
    ],
)
def test_an_invalid_setting_is_named_with_its_fix(argv, message):
    with pytest.raises(InvalidInputError) as raised:
        resolve_flags(argv)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"steps: 3", "not valid TOML.*line 1"),
        ("steps = 3".encode("utf-16"), "not UTF-8"),
        (b'base = "cpus"', "cpu\\?"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_cause(tmp_path, data, cause):
    with pytest.raises(InvalidInputError, match=cause):
        resolve_file(tmp_path, data)


def test_another_model_or_environment_drops_what_belonged_to_the_last():
    assert resolve_flags("--model other", *load_run_layers("cpu")).adapter == ""
    config = resolve_flags("--env.name examples.hangman:Hangman", {"env": {"gate": "zero"}})
    assert config.env.model_dump() == {"name": "examples.hangman:Hangman", "lives": 5, "miss_penalty": 0.1}


def test_an_extra_argument_is_rejected_and_a_settings_value_is_not_taken_for_the_preset(capsys):
    args = parse_arguments(["train", "--steps", "1", "cpu", "--full_finetune", "--out", "run"])
    assert (args.preset, args.out, args.settings) == ("cpu", "run", {"steps": "1", "full_finetune": True})
    with pytest.raises(SystemExit):
        parse_arguments(["train", "cpu", "--out", "run", "--steps", "1", "2"])
    assert "unrecognized arguments: 2" in capsys.readouterr().err


def test_differences_are_dotted():
    assert diff_configs(resolve_flags(""), resolve_flags("--env.gate sub")) == {"env.gate": ("free", "sub")}


def test_suggest_name_offers_the_best_name_or_a_short_list():
    assert suggest_name("exit_silnt", ["exit_silent", "exit_length", "exit_done"]) == "Did you mean exit_silent?"
    assert suggest_name("kl", ["KL", "loss"]) == "Did you mean KL?"
    assert suggest_name("?", [f"metric_{number}" for number in range(100)]).count("metric_") == 10
