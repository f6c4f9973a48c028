import json

import pytest

from actors.orchestration.estimate import estimate_step_seconds
from silent_exit.config.loading import resolve_config
from silent_exit.errors import InvalidInputError

SIZES = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}


def estimate_for_config(directory, model_config):
    (directory / "config.json").write_text(json.dumps(model_config))
    return estimate_step_seconds(resolve_config({"model": str(directory)}), True, 1)


def test_a_multimodal_model_is_estimated_from_its_text_config(tmp_path):
    expected = estimate_for_config(tmp_path, SIZES | {"vocab_size": 262_208})
    assert estimate_for_config(tmp_path, {"text_config": SIZES}) == expected
    assert estimate_for_config(tmp_path, {"text_config": SIZES | {"vocab_size": 100}}) < expected


def test_a_config_without_sizes_is_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="no hidden_size"):
        estimate_for_config(tmp_path, {"text_config": {}})
