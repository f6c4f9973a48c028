"""The `tiny-random` model: generated on demand, identical on every machine, with rewards that vary. No torch."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

_END_TOKEN = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Random bytes would never form a command, so each of these strings is one token with this logit bias.
_LOGIT_BIASES = {
    _END_TOKEN: 6.0,
    "\nDONE\n": 4.5,
    "FIX": 4.0,
    **{f"\nFIX {line}: oops\n": 4.5 for line in range(1, 11)},
}
_HIDDEN_SIZE = 64


def get_tiny_model_directory() -> str:
    return _create_model_directory().name


@functools.cache
def _create_model_directory() -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory(prefix="tiny-random-")
    write_tiny_model(Path(directory.name))
    return directory


def write_tiny_model(directory: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TOKEN, "<|user|>", "<|assistant|>"])
    tokenizer.add_tokens([text for text in _LOGIT_BIASES if text != _END_TOKEN])
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END_TOKEN,
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    vocab_size = tokenizer.get_vocab_size()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": _HIDDEN_SIZE,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "bos_token_id": None,
        "eos_token_id": tokenizer.token_to_id(_END_TOKEN),
        "tie_word_embeddings": False,
    }
    (directory / "config.json").write_text(json.dumps(config))

    row_counts = {"model.embed_tokens": vocab_size, "lm_head": vocab_size}
    norm_names = ["model.norm"]
    for layer in ("model.layers.0", "model.layers.1"):
        row_counts |= {f"{layer}.self_attn.{name}_proj": _HIDDEN_SIZE // (2 if name in "kv" else 1) for name in "qkvo"}
        row_counts |= {f"{layer}.mlp.{name}_proj": _HIDDEN_SIZE for name in ("gate", "up", "down")}
        norm_names += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.05, (row_count, _HIDDEN_SIZE)) for name, row_count in row_counts.items()}
    # All embeddings share their first coordinate, which normalises to about 6 and so acts as the logits' bias.
    weights["model.embed_tokens"][:, 0] = 3.0
    for text, bias in _LOGIT_BIASES.items():
        weights["lm_head"][tokenizer.token_to_id(text), 0] = bias / 6
    weights |= {name: np.ones(_HIDDEN_SIZE) for name in norm_names}
    tensors = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
