"""Separation of a model's reasoning from its answer."""

REASONING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
}


def strip_reasoning(message: str) -> str:
    """`message` without its reasoning blocks. A message that has none is returned unchanged."""
    for start_tag, end_tag in REASONING_TAGS.items():
        first_part, *blocks = message.split(start_tag)
        if end_tag in first_part:  # the prompt opened this block
            first_part = first_part.partition(end_tag)[2].lstrip()
        # A block that is not closed runs to the end.
        message = first_part + "".join(block.partition(end_tag)[2].lstrip() for block in blocks)
    return message
