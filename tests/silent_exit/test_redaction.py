import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr

from silent_exit.redaction import REDACTED, redact_settings, redact_text


@pytest.mark.parametrize(
    "env",
    [
        {"api_key": "hunter2"},
        {"judgeApiKey": "hunter2"},
        {"db_password": "hunter2"},
        {"token": "hunter2hunter2"},
        {"judge": "sk-hunter2hunter2"},
        {"judge": SecretStr("hunter2")},
        {"headers": {"Authorization": "Basic hunter2"}},
        {"urls": ["https://user:hunter2@judge.example/v1", "https://judge.example/v1?model=a&key=hunter2"]},
    ],
)
def test_credentials_are_removed_from_settings(env):
    assert "hunter2" not in str(redact_settings(env)) and REDACTED in str(redact_settings(env))


def test_ordinary_settings_are_kept():
    env = {"answer_key": "solution", "stop_token": "<|im_end|>", "max_tokens": 5, "secret_word": "lantern"}
    env |= {"path": "data/task-sk-learning-set.jsonl", "url": "https://judge.example/v1?model=a", "api_key": ""}
    assert redact_settings(env) == env


def test_known_credentials_are_removed_from_any_text(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "from-variable")
    text = "401 for /v1?key=abc with from-variable and from-setting"
    assert (
        redact_text(text, {"password": "from-setting"}) == f"401 for /v1?key={REDACTED} with {REDACTED} and {REDACTED}"
    )


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from(["://", "u:p", "@", "?key=", "&", "sk-", "abcd1234", " ", "Bearer "])).map("".join))
def test_redacting_a_stored_setting_again_changes_nothing(value):
    assert redact_settings(redact_settings(value)) == redact_settings(value)
