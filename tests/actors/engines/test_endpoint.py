import socket

import pytest

from actors.engines import endpoint
from actors.engines.endpoint import EndpointEngine
from actors.engines.protocol import Request
from silent_exit.errors import InvalidInputError
from tests.actors.engines.scripted_endpoint import Response, build_completion, build_error, serve_endpoint

KEY = "key-0123456789abcdef"
TOOL_CALLS = [{"id": "1", "type": "function", "function": {"name": "fix", "arguments": "{}"}}]


def complete(engine, messages=("Hello.",)):
    engine.add_request(Request(0, 0, [], list(messages), 0, 17, 1.0, frozenset()))
    (completion,) = engine.step()
    return completion


def complete_with_response(response):
    with serve_endpoint(lambda _: response) as (url, _):
        return complete(EndpointEngine(url, "model", ""))


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (build_completion(None, "content_filter"), "content_filter"),
        (build_completion("FIX 1", "abort"), "abort"),
        (build_completion("", "overloaded"), "overloaded"),
        (build_completion(None, refusal="I cannot help."), "I cannot help."),
        (build_completion([{"type": "refusal", "refusal": "No."}]), "refusal: No."),
        (build_completion([{"type": "image_url"}]), "image_url"),
        (build_completion(None, "tool_calls", tool_calls=TOOL_CALLS), "tool_calls"),
        (build_completion("", tool_calls=TOOL_CALLS), "tool_calls"),
        (build_completion(None, None), "no content"),
        (build_completion(7), "no chat completion"),
        (Response({"choices": []}), "no chat completion"),
        (Response({"error": {"message": "Upstream is down."}}), "Upstream is down."),
        (Response(b"<html>Sign in</html>"), "Sign in"),
        (build_error(400, "The context is too long."), "400: The context is too long."),
        (build_error(500, "Out of memory."), "500: Out of memory."),
    ],
)
def test_a_non_answer_is_an_error_that_gives_the_reason(response, reason):
    assert reason in complete_with_response(response).error


@pytest.mark.parametrize(
    ("response", "text", "truncated"),
    [
        (build_completion(""), "", False),
        (build_completion(None, refusal=None, tool_calls=[]), "", False),
        (build_completion("FIX", "length"), "FIX", True),
        (build_completion([{"type": "text", "text": "DO"}, {"type": "text", "text": "NE"}]), "DONE", False),
        (build_completion("DONE", reasoning_content="Hm."), "<think>Hm.</think>DONE", False),
        (build_completion("DONE", reasoning="a</think>b"), r"<think>a<\/think>b</think>DONE", False),
        (build_completion(None, "length", reasoning="Hm"), "<think>Hm</think>", True),
        (build_completion(None, "length"), "", True),
        (build_completion([{"type": "thinking", "thinking": "Hm."}, "DONE"]), "<think>Hm.</think>DONE", False),
    ],
)
def test_an_answer_is_returned_after_its_reasoning(response, text, truncated):
    completion = complete_with_response(response)
    assert (completion.text, completion.truncated, completion.error) == (text, truncated, "")


def test_earlier_reasoning_is_not_sent_back_as_content():
    with serve_endpoint(lambda _: build_completion("")) as (url, requests):
        complete(EndpointEngine(url, "model", ""), ["Hello.", "<think>Hm.</think>FIX", "Next."])
    assert [message["content"] for message in requests[0].body["messages"]] == ["Hello.", "FIX", "Next."]


def get_limits(requests):
    return [{name: value for name, value in request.body.items() if name.startswith("max_")} for request in requests]


def test_a_server_that_rejects_max_tokens_is_limited_by_max_completion_tokens():
    def respond(request):
        if "max_tokens" in request.body:
            return build_error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return build_completion("DONE")

    with serve_endpoint(respond) as (url, requests):
        engine = EndpointEngine(url, "model", "")
        assert [complete(engine).text for _ in range(2)] == ["DONE"] * 2
    assert get_limits(requests) == [{"max_tokens": 17}] + [{"max_completion_tokens": 17}] * 2


def test_a_server_that_knows_only_max_tokens_stays_limited_after_rejecting_its_value():
    responses = iter([build_error(400, "max_tokens is too large for this prompt."), build_completion("DONE")])
    with serve_endpoint(lambda _: next(responses)) as (url, requests):
        engine = EndpointEngine(url, "model", "")
        assert "too large" in complete(engine).error and complete(engine).text == "DONE"
    assert get_limits(requests) == [{"max_tokens": 17}] * 2


def test_server_errors_and_rate_limits_are_retried_with_a_fractional_retry_after():
    responses = iter([build_error(500, "Oops."), build_error(429, "Slow down.", "0.05"), build_completion("DONE")])
    with serve_endpoint(lambda _: next(responses)) as (url, requests):
        assert complete(EndpointEngine(url, "model", "")).text == "DONE"
    assert len(requests) == 3


@pytest.mark.parametrize("key_variable", ["", "NAMED_KEY"])
def test_only_the_named_credential_is_sent(key_variable, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login ambient password ambient\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("NAMED_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Api-Key: ambient\nAuthorization: Bearer ambient")
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    with serve_endpoint(lambda _: build_completion("")) as (url, requests):
        complete(EndpointEngine(url.replace("//", "//user:ambient@"), "model", key_variable))
    assert requests[0].headers.get_all("Authorization") == ([f"Bearer {KEY}"] if key_variable else None)
    assert "ambient" not in str(requests[0].headers)


@pytest.mark.parametrize("status", [200, 400, 401])
def test_secrets_that_the_server_echoes_are_redacted(status, monkeypatch):
    def respond(request):
        echo = f"Rejected {request.headers['Authorization']} at {request.path}"
        return build_completion(echo) if status == 200 else build_error(status, echo)

    monkeypatch.setenv("NAMED_KEY", KEY)
    with serve_endpoint(respond) as (url, requests):
        try:
            output = repr(complete(EndpointEngine(f"{url}?key=query%2Fsecret-0123", "model", "NAMED_KEY")))
        except InvalidInputError as error:
            output = str(error)
    assert requests[0].path == "/v1/chat/completions?key=query%2Fsecret-0123"
    assert "Rejected Bearer <redacted> at /v1/chat/completions?key=<redacted>" in output


def test_an_unreachable_endpoint_is_invalid_input_and_its_url_is_not_quoted(monkeypatch):
    monkeypatch.setattr(endpoint, "_MAX_RETRIES", 0)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # not listening, so connections are refused
        url = f"http://user:secret@127.0.0.1:{bound_socket.getsockname()[1]}/v1?key=secret"
        with pytest.raises(InvalidInputError, match="Nothing answers") as raised:
            complete(EndpointEngine(url, "model", ""))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "key_variable"),
    [("127.0.0.1/v1?key=secret", ""), ("http://127.0.0.1:secret/v1", ""), ("http://127.0.0.1/v1", "sk-secret")],
)
def test_an_invalid_url_or_key_variable_is_rejected_without_quoting_it(url, key_variable):
    with pytest.raises(InvalidInputError) as raised:
        EndpointEngine(url, "model", key_variable)
    assert "secret" not in str(raised.value)
