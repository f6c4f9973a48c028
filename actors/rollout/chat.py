"""A model's chat format, in token ids. Sampled tokens are never rendered or tokenised again."""

import datetime
import json
import re
from pathlib import Path

from transformers import AutoTokenizer

from actors.rollout.control_tokens import ControlTokenEscaper
from learner.model.files import get_context_length, get_max_positions, get_model_directory
from silent_exit.environment.reasoning import REASONING_TAGS
from silent_exit.episodes import to_chat_messages
from silent_exit.errors import InvalidInputError

# Some templates print the current date, which would change the prompt from one day to the next.
_FIXED_DATE = datetime.datetime(2024, 7, 26)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MESSAGE_PLACEHOLDER = "SAMPLEDxMESSAGE"


class ChatRenderer:
    def __init__(self, model: str) -> None:
        model_directory = get_model_directory(model, weights=False)
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model_directory)
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"Cannot load the tokenizer of {model}: {str(error).splitlines()[0]}") from None
        if not self._tokenizer.chat_template:
            raise InvalidInputError(f"model={model} has no chat template. Use an instruction-tuned model.")
        template = self._tokenizer.get_chat_template()
        self._template = _STRFTIME_CALL.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)
        self._escaper = ControlTokenEscaper(self._tokenizer, self._template)

        self.context_length = get_context_length(model_directory)
        self.context_is_model_limit = self.context_length == get_max_positions(model_directory)
        """False where `context_length` is a lower limit of ours."""
        prompt = self._render(["Hello."])
        tag_offsets = [prompt.rindex(tag) for tag in REASONING_TAGS if prompt.rstrip().endswith(tag)]
        self.reasoning_prefix = prompt[tag_offsets[0] :] if tag_offsets else ""
        """The start tag of a reasoning block, where the template opens one for the model."""

        end_of_turn = self.encode(self._render_turn_suffix("Hello."))[0]
        stop_tokens = [self._tokenizer.eos_token_id, *_read_default_eos_tokens(model_directory)]
        if end_of_turn in self._tokenizer.added_tokens_decoder:
            stop_tokens.append(end_of_turn)
        self.stop_tokens = frozenset(token for token in stop_tokens if token is not None)
        self.end_token: int = end_of_turn if end_of_turn in self.stop_tokens else min(self.stop_tokens)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        """A sampled message's text, without its stop token."""
        body = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return str(self._tokenizer.decode(body, clean_up_tokenization_spaces=False))

    def encode_prompt(self, prompt: str) -> list[int]:
        """A conversation up to the start of the model's first message."""
        return self._escaper.encode(self._render([self._escaper.escape(prompt)]))

    def encode_turn_suffix(self, last_token: int, reply: str) -> list[int]:
        """The tokens between a sampled message, which ended on `last_token`, and the model's next message."""
        tokens = self._escaper.encode(self._render_turn_suffix(self._escaper.escape(reply)))
        return tokens[1:] if tokens[0] == last_token else tokens

    def _render_turn_suffix(self, reply: str) -> str:
        return self._render(["Hello.", _MESSAGE_PLACEHOLDER, reply]).partition(_MESSAGE_PLACEHOLDER)[2]

    def _render(self, texts: list[str]) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                to_chat_messages(texts), tokenize=False, add_generation_prompt=True, chat_template=self._template
            )
        )


def _read_default_eos_tokens(model_directory: str) -> list[int | None]:
    """The only part of a model's generation defaults that is used."""
    file = Path(model_directory, "generation_config.json")
    tokens = json.loads(file.read_bytes()).get("eos_token_id") if file.is_file() else None
    return tokens if isinstance(tokens, list) else [tokens]
