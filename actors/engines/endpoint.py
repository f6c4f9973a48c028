"""Sampling from an OpenAI-compatible endpoint. It returns text and no token ids, so it can evaluate but not train."""

import os
import re
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, quote_plus, unquote, urlsplit

from actors.engines.endpoint_response import NonAnswerError, get_error_reason, parse_response, remove_reasoning
from actors.engines.protocol import Completion, Request
from learner.weights import Weights
from silent_exit.episodes import to_chat_messages
from silent_exit.errors import InvalidInputError
from silent_exit.redaction import REDACTED

_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_RETRIES = 4
_MAX_ERROR_LENGTH = 500
# Every request would fail in the same way, so these end the command.
_FATAL_STATUS_CODES = (401, 403, 404)
# The client adds others from OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS.
_ALLOWED_HEADERS = frozenset(
    {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent", "authorization"}
    | {"x-stainless-raw-response"}  # the client reads this one back from the request
)
_UNSUPPORTED_PARAMETER = re.compile(
    r"max_completion_tokens|unsupported|not supported|unknown|unrecogni[sz]ed|not permitted|deprecated", re.IGNORECASE
)
# Shorter values, such as the placeholder key `EMPTY`, can occur by chance in the model's text.
_MIN_SECRET_LENGTH_IN_TEXT = 12


class EndpointEngine:
    capacity = 64

    def __init__(self, url: str, model: str, key_variable: str, concurrency: int = 8) -> None:
        import openai

        address, key = _parse_url(url), _read_key(key_variable)
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        self._secrets = _list_encodings([key, unquote(address.password or ""), *query.values()])
        path = address.path.rstrip("/").removesuffix("/chat/completions")
        self._client = openai.OpenAI(
            base_url=f"{address.scheme}://{address.netloc.rpartition('@')[2]}{path}",
            api_key="unused",  # without one the client reads OPENAI_API_KEY; `_headers` overrides it
            default_query=query,
            timeout=openai.Timeout(_TIMEOUT_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS),
            max_retries=_MAX_RETRIES,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"request": [_filter_headers], "response": [self._record_response]}
            ),
        )
        self._headers: dict[str, Any] = {"Authorization": f"Bearer {key}" if key else openai.omit}
        self._model = model
        # A server that knows only `max_tokens` may ignore `max_completion_tokens` silently, so that is the fallback.
        self._limit_parameter = "max_tokens"
        self._executor = ThreadPoolExecutor(concurrency)
        self._pending: set[Future[Completion]] = set()
        self._has_responded = False

    def load_weights(self, weights: Weights | None) -> None:
        if weights is not None:
            raise InvalidInputError(
                "An endpoint cannot be given an adapter. Serve the adapter there, and pass its name as --model."
            )

    def reset(self) -> None:
        for future in self._pending:
            future.cancel()
        self._pending = set()

    def add_request(self, request: Request) -> None:
        self._pending.add(self._executor.submit(self._complete, request))

    def step(self) -> list[Completion]:
        done, self._pending = wait(self._pending, return_when=FIRST_COMPLETED)
        try:
            return [future.result() for future in done]
        except InvalidInputError:
            self.reset()
            raise

    def _record_response(self, _response: object) -> None:
        self._has_responded = True

    def _complete(self, request: Request) -> Completion:
        import openai

        try:
            text, truncated = parse_response(self._post(request, self._limit_parameter))
        except NonAnswerError as error:
            message = f"The endpoint returned {self._format_reason(str(error))}"
        except openai.APIStatusError as error:
            message = f"The endpoint returned {error.status_code}: {self._format_reason(get_error_reason(error.body))}"
            if error.status_code in _FATAL_STATUS_CODES:
                raise InvalidInputError(
                    f"{message.rstrip('.')}. Check --endpoint and --model. The only credential sent is the key in the "
                    "environment variable that --key-variable names."
                ) from None
        except openai.APIConnectionError as error:
            # The exception's text may quote the URL or a header, so only its type is shown.
            cause = type(error.__cause__ or error).__name__
            if not self._has_responded and cause in ("ConnectError", "ConnectTimeout"):
                raise InvalidInputError(
                    f"Nothing answers at --endpoint ({cause}). Check the address, and that the server is running."
                ) from None
            message = f"The request to the endpoint failed: {cause}."
        else:
            return Completion(request.episode, truncated, text=self._redact(text, _MIN_SECRET_LENGTH_IN_TEXT))
        return Completion(request.episode, error=message)

    def _post(self, request: Request, limit_parameter: str) -> Any:
        """The response's JSON, or its text if it is not JSON."""
        import openai

        texts = [remove_reasoning(text) if turn % 2 else text for turn, text in enumerate(request.messages)]
        parameters: dict[str, Any] = {"messages": to_chat_messages(texts), limit_parameter: request.max_tokens}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._model,
                temperature=request.temperature,
                top_p=1,
                seed=request.seed % 2**31,
                extra_headers=self._headers,
                **parameters,
            ).http_response
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            reason = str(error.body)
            if limit_parameter == "max_tokens" and "max_tokens" in reason and _UNSUPPORTED_PARAMETER.search(reason):
                body = self._post(request, "max_completion_tokens")
                self._limit_parameter = "max_completion_tokens"
                return body
            raise
        try:
            return response.json()
        except ValueError:
            return response.text

    def _format_reason(self, reason: str) -> str:
        # Redact first: truncation could leave a part of a secret that no longer matches.
        return " ".join(self._redact(reason).split())[:_MAX_ERROR_LENGTH]

    def _redact(self, text: str, min_length: int = 3) -> str:
        for secret in self._secrets:
            if len(secret) >= min_length:
                text = text.replace(secret, REDACTED)
        return text.encode(errors="replace").decode()  # JSON can hold lone surrogates, and Parquet cannot


def _parse_url(url: str) -> SplitResult:
    """The error does not quote `url`, which may hold a secret."""
    try:
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0 and url.isprintable():
            return address
    except ValueError:
        pass
    raise InvalidInputError(
        "--endpoint must be a URL that begins with http:// or https://, such as http://localhost:8000/v1."
    )


def _read_key(key_variable: str) -> str:
    if not key_variable:
        return ""
    key = os.environ.get(key_variable, "").strip()
    # A value that is not a conventional variable name may be the key itself, passed by mistake.
    name = key_variable if re.fullmatch(r"[A-Z_][A-Z0-9_]*", key_variable) else "that --key-variable names"
    if not key:
        raise InvalidInputError(f"The environment variable {name} is empty. Put the endpoint's key in it.")
    if not (key.isascii() and key.isprintable()):
        raise InvalidInputError(f"The environment variable {name} holds characters that an HTTP header cannot carry.")
    return key


def _list_encodings(secrets: list[str]) -> list[str]:
    """Each secret as a server may echo it, longest first."""
    encodings = {form for secret in secrets for form in (secret, quote(secret, safe=""), quote_plus(secret))}
    return sorted(encodings, key=len, reverse=True)


def _filter_headers(request: Any) -> None:
    for name in list(request.headers):
        if name.lower() not in _ALLOWED_HEADERS:
            del request.headers[name]
