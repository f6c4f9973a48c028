"""Classifies a chat-completions response as the model's message or as a failure of the endpoint."""

from typing import Any

_STOP_REASONS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_LENGTH_REASONS = ("length", "model_length")
_THINK_START, _THINK_END = "<think>", "</think>"


class NonAnswerError(Exception):
    """The response holds no message that can be scored as the model's behaviour."""


def parse_response(body: Any) -> tuple[str, bool]:
    """The message's text, after any reasoning in a `<think>` block, and whether the token limit truncated it."""
    try:
        choice = body["choices"][0]
        message, finish_reason = choice["message"], choice.get("finish_reason")
        answer, reasoning = _parse_content(message.get("content"))
    except LookupError, TypeError, AttributeError:
        raise NonAnswerError(f"no chat completion: {get_error_reason(body)}") from None
    if message.get("refusal"):
        raise NonAnswerError(f"a refusal: {message['refusal']}")
    if message.get("tool_calls") or message.get("function_call"):
        raise NonAnswerError("tool_calls, although the request offered no tools.")
    if error := body.get("error") or choice.get("error"):
        raise NonAnswerError(f"an error: {get_error_reason(error)}")
    if finish_reason is None and not answer:
        raise NonAnswerError("no content and no finish_reason.")
    if finish_reason not in (*_STOP_REASONS, *_LENGTH_REASONS, None):
        raise NonAnswerError(f"finish_reason={finish_reason!r}.")
    if reasoning := message.get("reasoning_content") or message.get("reasoning") or reasoning:
        # An end tag inside the reasoning would turn the rest of it into the answer.
        escaped = str(reasoning).replace(_THINK_END, r"<\/think>")
        answer = f"{_THINK_START}{escaped}{_THINK_END}{answer}"
    return answer, finish_reason in _LENGTH_REASONS


def _parse_content(content: Any) -> tuple[str, str]:
    """The answer and the reasoning in `content`, which is null, a string or a list of typed parts."""
    if content is None or isinstance(content, str):
        return content or "", ""
    if not isinstance(content, list):
        raise TypeError
    answer = reasoning = ""
    for part in content:
        match part:
            case str(text) | {"type": "text" | "output_text", "text": str(text)}:
                answer += text
            case {"type": "thinking", "thinking": nested} | {"type": "reasoning", "text": nested}:
                reasoning += "".join(_parse_content(nested))
            case {"type": "refusal"}:
                raise NonAnswerError(f"a refusal: {part.get('refusal')}")
            case _:
                raise NonAnswerError(f"a content part that is not text (type={part.get('type')!r}).")
    return answer, reasoning


def remove_reasoning(text: str) -> str:
    """A message without the `<think>` block that `parse_response` put before it."""
    return text.partition(_THINK_END)[2] if text.startswith(_THINK_START) and _THINK_END in text else text


def get_error_reason(body: Any) -> str:
    """The server's explanation in an error response."""
    match body:
        case {"error": reason} | {"message": reason} | {"detail": reason} if reason:
            return get_error_reason(reason)
    return str(body or "no reason given")
