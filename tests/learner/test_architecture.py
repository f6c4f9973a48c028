"""Each architecture is either computed as transformers computes it, or rejected with its feature's name."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from actors.engines.embedded import EmbeddedEngine
from learner.model.architecture import check_architecture
from learner.model.architecture_probe import probe_architecture
from learner.model.policy import Policy
from silent_exit.errors import InvalidInputError
from tests import models
from tests.actors.engines.test_embedded import assert_matches_sequential_sampling

SIZES = {"vocab_size": models.VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
SUPPORTED = {
    "gemma2": {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 512},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 512},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "olmo2": {},
    "gpt_neox": {},
}
UNSUPPORTED = {
    "qwen3_5_text": ({"layer_types": ["linear_attention", "full_attention"]}, "linear.attention"),
    "gpt_oss": ({"num_local_experts": 4}, "attention sinks"),
    "gemma2": ({}, "soft-capping"),
    "gemma3_text": ({"use_bidirectional_attention": True}, "bidirectional"),
    "mamba": ({}, "recurrent"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "convolutional"),
    "llama4_text": ({"num_local_experts": 2, "intermediate_size_mlp": 40, "attention_chunk_size": 512}, "chunked"),
    "llama": ({"is_causal": False}, "bidirectional"),
    "bloom": ({}, "ALiBi|own code"),
}
DTYPES = [torch.float32, torch.bfloat16]


def build_model(model_type, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("model_type", SUPPORTED)
@torch.no_grad()
def test_a_supported_model_matches_transformers_on_long_sequences(model_type, dtype, frozen, tmp_path):
    model = build_model(model_type, dtype, initializer_range=0.2, **SUPPORTED[model_type])
    model.config.save_pretrained(tmp_path)
    check_architecture(str(tmp_path))
    samples = models.build_branching_samples(prompt_length=300, group_size=2)
    actual = models.build_policy(model, frozen=frozen).compute_logprobs(samples)
    gap = (actual - models.compute_padded_logprobs(model.float(), samples)).abs().mean()
    assert gap < (1e-5 if dtype == torch.float32 else 0.06)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("model_type", UNSUPPORTED)
def test_an_unsupported_model_is_rejected_with_its_feature(model_type, dtype, frozen):
    options, feature = UNSUPPORTED[model_type]
    with pytest.raises(InvalidInputError, match=feature):
        Policy(build_model(model_type, dtype, **options), is_trainable=True, frozen=frozen)


@pytest.mark.parametrize("model_type", UNSUPPORTED)
def test_config_json_alone_reveals_the_feature(model_type, tmp_path):
    options, feature = UNSUPPORTED[model_type]
    text_config = transformers.AutoConfig.for_model(model_type, **SIZES | options).to_dict()
    for config in (text_config, {"model_type": "multimodal", "text_config": text_config}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(InvalidInputError, match=feature):
            check_architecture(str(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "options", "feature"),
    [
        *((model_type, *case) for model_type, case in UNSUPPORTED.items()),
        ("doge", {}, "custom mask"),
        ("roberta", {"is_decoder": True}, "count from 0"),
        ("pegasus", {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 8}, "ignores position_ids"),
    ],
)
def test_the_probe_finds_the_feature_without_reading_config_keys(model_type, options, feature):
    model = build_model(model_type, torch.bfloat16, **options)
    config = {"sliding_window": getattr(model.config, "sliding_window", None)}
    with pytest.raises(InvalidInputError, match=feature):
        probe_architecture(model, config)


def test_a_multimodal_model_whose_mask_depends_on_the_input_is_accepted():
    text_config = SIZES | {"global_head_dim": 8, "use_bidirectional_attention": "vision"}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text_config)
    model, samples = transformers.AutoModelForCausalLM.from_config(config).eval(), models.build_branching_samples()
    assert torch.allclose(
        models.build_policy(model).compute_logprobs(samples), models.compute_padded_logprobs(model, samples), atol=1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "reason"), [("mistral", "sliding_window=512"), ("phi3", "original_max_position_embeddings=512")]
)
def test_a_sequence_longer_than_the_tree_computes_exactly_is_rejected(model_type, reason):
    policy = Policy(build_model(model_type, **SUPPORTED[model_type]), is_trainable=False)
    with pytest.raises(InvalidInputError, match=reason):
        policy.compute_logprobs(models.build_branching_samples(prompt_length=520, group_size=1))


def test_a_layer_that_calls_attention_twice_keeps_two_caches():
    model = build_model("diffllama", initializer_range=0.2)
    assert_matches_sequential_sampling(EmbeddedEngine(models.build_policy(model, is_trainable=False)), model)


def test_the_config_check_does_not_import_torch():
    script = "import sys, learner.model.architecture; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
