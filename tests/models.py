"""Tiny models, and the reference computations that the fast paths are compared with."""

import copy
import random

import numpy as np
import peft
import torch
import transformers

from learner.batch import TrainingSample
from learner.model.policy import Policy
from learner.weights import write_adapter
from silent_exit.config.run import LoraConfig
from silent_exit.records.storage import Location

VOCAB_SIZE = 48
LORA = LoraConfig(rank=4, alpha=8)
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
_GQA_SIZES = {**_SIZES, "intermediate_size": 80, "num_key_value_heads": 2, "head_dim": 32}
ARCHITECTURES = {
    "llama": lambda: transformers.LlamaConfig(**_GQA_SIZES, tie_word_embeddings=True),
    "qwen2": lambda: transformers.Qwen2Config(**_GQA_SIZES),
    # These are not fused, and the last has sizes that no kernel supports.
    "qwen3": lambda: transformers.Qwen3Config(**_GQA_SIZES),
    "gpt2": lambda: transformers.GPT2Config(**_SIZES | {"num_attention_heads": 2}),
    "unaligned": lambda: transformers.MistralConfig(
        **_GQA_SIZES | {"hidden_size": 24, "intermediate_size": 40, "head_dim": 6}
    ),
}


def build_random_model(architecture="llama", dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(ARCHITECTURES[architecture](), dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.1)
    return model


def build_random_adapter(policy, lora=LORA, seed=0, std=0.1):
    weights = policy.initialize_adapter(lora, seed)
    weights.values[:] = np.random.default_rng(seed).normal(0, std, len(weights.values))
    return weights


def load_with_peft(model, weights, directory):
    """The model with the adapter as plain PEFT loads it from disk."""
    write_adapter(Location(str(directory)), weights, "tiny")
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), directory, is_trainable=True).eval()


def build_policy(model, device="cpu", **options):
    return Policy(copy.deepcopy(model).to(device), **{"is_trainable": True, **options})


def build_branching_samples(seed=0, group_count=2, group_size=4, prompt_length=70):
    """Groups of one- and two-turn episodes that share a system prompt, a prompt, and some sampled tokens."""
    rng = random.Random(seed)

    def sample_tokens(length, vocab_size=VOCAB_SIZE):
        return [rng.randrange(vocab_size) for _ in range(length)]

    system, samples = sample_tokens(5), []
    for _ in range(group_count):
        prompt = system + sample_tokens(prompt_length)
        for _ in range(group_size):
            tokens, sampled = list(prompt), []
            for _ in range(rng.randint(1, 2)):
                message = sample_tokens(2, vocab_size=2) + sample_tokens(rng.randint(0, 20))
                sampled += range(len(tokens), len(tokens) + len(message))
                tokens += message + [3, 4, 5]
            samples.append(TrainingSample(tokens, sampled, [rng.uniform(-5, -2) for _ in sampled], rng.uniform(-1, 1)))
    return [*samples, samples[0]]


def compute_padded_logprobs(model, samples, temperature=1.0):
    """Each sampled token's log-probability, from an ordinary right-padded batch."""
    max_length = max(len(sample.tokens) for sample in samples)
    ids = torch.tensor([sample.tokens + [0] * (max_length - len(sample.tokens)) for sample in samples])
    mask = torch.arange(max_length) < torch.tensor([len(sample.tokens) for sample in samples])[:, None]
    logprobs = (model(input_ids=ids, attention_mask=mask.long()).logits.float() / temperature).log_softmax(-1)
    return torch.stack(
        [
            logprobs[row, index - 1, sample.tokens[index]]
            for row, sample in enumerate(samples)
            for index in sample.sampled
        ]
    )


def get_token_targets(samples):
    """The sampler's log-probabilities and the advantages."""
    return (
        torch.tensor([logprob for sample in samples for logprob in sample.logprobs]),
        torch.tensor([sample.advantage for sample in samples for _ in sample.sampled]),
    )


def get_peft_gradient(model, shapes):
    parameters = {name.replace(".default", ""): parameter for name, parameter in model.named_parameters()}
    return torch.cat([parameters[name].grad.flatten() for name in shapes])
