"""Write a model with random weights in the shape of a preset's, for timing where the real one is unavailable."""

import argparse

import torch
import transformers

from learner.model.files import get_model_directory
from learner.model.policy import resolve_device

_SHARED_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,
}
SHAPES = {
    "Llama-3.2-1B": _SHARED_SIZES | {"num_hidden_layers": 16, "num_key_value_heads": 8, "vocab_size": 128_256},
    "SmolLM2-1.7B": _SHARED_SIZES | {"num_hidden_layers": 24, "num_key_value_heads": 32, "vocab_size": 49_152},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--shape", default="Llama-3.2-1B", choices=SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model to take it from")
    args = parser.parse_args()
    config = transformers.LlamaConfig(**SHAPES[args.shape], tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(resolve_device()):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.out)
    transformers.AutoTokenizer.from_pretrained(get_model_directory(args.tokenizer, weights=False)).save_pretrained(
        args.out
    )


if __name__ == "__main__":
    main()
