"""Removal of credentials from settings and messages before they are stored or printed."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"
# Shorter strings occur in ordinary text by chance.
_MIN_SECRET_LENGTH = 6

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|secret|private|auth)_?key|(?:api|access|auth|bearer|refresh|session|hf|hub)_?token"
    r"|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie)s?$"
)
# `answer_key` and `stop_token` are ordinary settings, so under these names the value must also look like a key.
_AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:key|token|auth|pat)s?$")
_OPAQUE_VALUE = re.compile(r"(?=.*\d)[\w\-+=.:]{12,}|[\w\-+=/.:]{32,}")
_SECRET_PATTERN = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # the user and password of a URL
    r"|[?&;](?i:[\w-]{0,40}(?:key|token|secret|password|signature|credential)|sig|auth)=(?P<query>[^&\s'\"<>)]+)"
    r"|\bBearer (?P<bearer>[\w\-+=/.~]{8,})"
    r"|(?<![\w/.-])(?:sk-[\w-]{8,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|AKIA[0-9A-Z]{16}|AIza[\w-]{30,})"
)


def is_secret(name: str, value: Any) -> bool:
    """Whether the setting or environment variable `name` holds a credential."""
    if hasattr(value, "get_secret_value"):
        return True
    if not isinstance(value, str) or not value:
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words) or (_AMBIGUOUS_NAME.search(words) and _OPAQUE_VALUE.fullmatch(value)))


def redact_settings(value: Any, name: str = "") -> Any:
    """A copy of a setting's value, or of a section of settings, with every credential replaced by `REDACTED`."""
    if isinstance(value, Mapping):
        return {key: redact_settings(item, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact_settings(item, name) for item in value)
    if is_secret(name, value):
        return REDACTED
    return _redact_patterns(value) if type(value) is str else value


def redact_text(text: str, settings: Mapping[str, Any] | None = None) -> str:
    """`text` without the credentials in `settings`, those in `os.environ`, and any others of a known format."""
    secrets = {*_find_secrets(settings or {}), *_find_secrets(os.environ)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, REDACTED)
    return _redact_patterns(text)


def _find_secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_secrets(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_secrets(item, name)
    elif is_secret(name, value):
        yield value if isinstance(value, str) else str(value.get_secret_value())


def _redact_patterns(text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        return text[match.start() : match.start(match.lastgroup or 0)] + REDACTED

    return _SECRET_PATTERN.sub(replace, text)
