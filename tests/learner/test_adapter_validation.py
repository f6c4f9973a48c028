"""Adapters saved by PEFT give PEFT's log-probabilities, or are rejected."""

import json

import peft
import pytest
import safetensors.torch
import torch

from learner.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location
from tests import models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_peft_adapter(directory, save_embedding_layers="auto", **options):
    defaults = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}
    model = peft.get_peft_model(models.build_random_model("qwen2"), peft.LoraConfig(**defaults | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory, save_embedding_layers=save_embedding_layers)


def load_policy(directory):
    policy = models.build_policy(models.build_random_model("qwen2"), is_trainable=False)
    policy.load_weights(read_adapter(Location(str(directory))))
    return policy


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"task_type": None, "lora_dropout": 0.1},
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.1\.mlp\.(up|gate)_proj"},
        {"exclude_modules": ["layers.0.self_attn.q_proj"]},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"layers_to_transform": 0},
        *({"init_lora_weights": method} for method in (False, "gaussian", "orthogonal", "eva")),
    ],
    ids=str,
)
@torch.no_grad()
def test_plain_lora_gives_pefts_logprobs(options, tmp_path):
    save_peft_adapter(tmp_path, **options)
    samples, base = models.build_branching_samples(), models.build_random_model("qwen2")
    unadapted = models.compute_padded_logprobs(base, samples)
    expected = models.compute_padded_logprobs(peft.PeftModel.from_pretrained(base, tmp_path).eval(), samples)
    assert (expected - unadapted).abs().mean() > 0.01
    assert (load_policy(tmp_path).compute_logprobs(samples) - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"use_dora": True}, "use_dora"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alora_invocation_tokens": [3, 4]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "lm_head"], "save_embedding_layers": False}, "lm_head"),
    ],
    ids=str,
)
def test_any_other_variant_is_rejected_by_name(options, reason, tmp_path):
    save_peft_adapter(tmp_path, **options)
    with pytest.raises(InvalidInputError) as raised:
        load_policy(tmp_path)
    assert reason in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"future_option": 0.5}, "future_option=0.5"),
        ({"peft_type": "ADALORA"}, "peft_type='ADALORA'"),
        ({"r": 8}, "r=8"),
        ({"target_modules": ["q_proj"]}, "down_proj, which"),
        ({"layers_to_transform": [0]}, r"layers\.1\.mlp"),
    ],
)
def test_a_config_that_is_unknown_or_contradicts_the_tensors_is_rejected(changes, reason, tmp_path):
    save_peft_adapter(tmp_path)
    path = tmp_path / ADAPTER_CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InvalidInputError, match=reason):
        read_adapter(Location(str(tmp_path)))


def test_a_missing_factor_is_rejected(tmp_path):
    save_peft_adapter(tmp_path)
    tensors = safetensors.torch.load((tmp_path / ADAPTER_WEIGHTS).read_bytes())
    del tensors[min(tensors)]
    safetensors.torch.save_file(tensors, tmp_path / ADAPTER_WEIGHTS)
    with pytest.raises(InvalidInputError, match="lora_A.weight is missing"):
        read_adapter(Location(str(tmp_path)))
