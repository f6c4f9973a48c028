"""Encoding of a rendered conversation in which only the chat template can produce control tokens."""

import functools
import re
import uuid
from typing import Any

import tokenizers

_MARKUP = re.compile(r"<[^\s]+>|\[[^\s]+\]")


class ControlTokenEscaper:
    """Pass each message through `escape`, render the template, and pass the result to `encode`."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        # Some models do not mark their role and tool tags as special.
        self._tokens = {
            token_id: token
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (_MARKUP.fullmatch(token.content) and token.content in template)
        }
        self._ids = {token.content: token_id for token_id, token in self._tokens.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._nonce = uuid.uuid4().hex

    def escape(self, text: str) -> str:
        return self._pattern.sub(lambda match: f"{self._nonce}t{self._ids[match[0]]};", text)

    def encode(self, rendered: str) -> list[int]:
        if self._nonce not in rendered:
            return list(self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
        # One call on the whole text keeps the tokenizer's handling of whitespace at the boundaries of messages.
        aliased = self._pattern.sub(lambda match: self._get_alias(self._ids[match[0]]), rendered)
        text = re.sub(rf"{self._nonce}t(\d+);", lambda match: self._tokens[int(match[1])].content, aliased)
        tokenizer, original_ids = self._alias_tokenizer
        token_ids = tokenizer.encode(text, add_special_tokens=False).ids
        return [original_ids.get(token_id, token_id) for token_id in token_ids]

    def _get_alias(self, token_id: int) -> str:
        return f"{self._nonce}c{token_id};"

    @functools.cached_property
    def _alias_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """A tokenizer that recognises a control token only under its alias, and the original id of each alias."""
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        tokenizer.add_special_tokens(list(self._ids))
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    self._get_alias(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token_id, token in self._tokens.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._get_alias(token_id)): token_id for token_id in self._tokens}
