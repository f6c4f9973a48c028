"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable

_MIN_SIMILARITY = 0.6
_MAX_LISTED_NAMES = 10


class InvalidInputError(ValueError):
    """A setting, file or argument is invalid. The message names the cause and the fix. Commands exit with 2."""


class ExecutionError(RuntimeError):
    """The work failed although its input was valid. Commands exit with 1."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """A sentence that suggests the valid names most similar to `name`, or lists them if none is similar."""
    similarity = {
        candidate: difflib.SequenceMatcher(None, name.lower(), candidate.lower()).ratio()
        for candidate in sorted(set(valid_names))
    }
    highest = max(similarity.values(), default=0.0)
    if highest >= _MIN_SIMILARITY:
        best_matches = [candidate for candidate in similarity if similarity[candidate] == highest]
        return f"Did you mean {' or '.join(best_matches[:3])}?"
    if len(similarity) > _MAX_LISTED_NAMES:
        nearest = sorted(similarity, key=lambda candidate: -similarity[candidate])[:_MAX_LISTED_NAMES]
        return f"The nearest of {len(similarity)} are: {', '.join(nearest)}."
    return f"Choose from: {', '.join(similarity)}." if similarity else "There are none."
