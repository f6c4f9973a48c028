"""Escaping of users' and models' text for a terminal or a figure."""


def escape_control_characters(text: str, keep: str = "") -> str:
    """`text` with every control character escaped, except those in `keep`."""
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)
