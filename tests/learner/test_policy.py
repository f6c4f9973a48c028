import pytest
import torch

from learner import softmax
from learner.kernels import attention, packed_gemm
from learner.loss import compute_grpo_loss
from learner.model.module_replacement import get_lora_target_sizes
from learner.model.policy import to_tensor
from learner.weights import build_adapter_shapes
from silent_exit.config.run import OptimizationConfig
from silent_exit.errors import InvalidInputError
from tests import models


def assert_matches_padded_batch(architecture, temperature, directory, device="cpu"):
    model, samples = models.build_random_model(architecture), models.build_branching_samples()
    policy = models.build_policy(model, device)
    weights = models.build_random_adapter(policy)
    reference = models.load_with_peft(model, weights, directory)
    expected = compute_grpo_loss(
        models.compute_padded_logprobs(reference, samples, temperature),
        *models.get_token_targets(samples),
        OptimizationConfig(),
    )
    expected.backward()

    values = to_tensor(weights.values).requires_grad_()
    policy.set_adapter(values.to(device), weights.lora)
    actual = compute_grpo_loss(
        policy.compute_logprobs(samples, temperature).cpu(), *models.get_token_targets(samples), OptimizationConfig()
    )
    actual.backward()

    gradient = models.get_peft_gradient(reference, weights.shapes)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    assert gradient.norm() > 1
    assert (values.grad - gradient).norm() < 1e-4 * gradient.norm()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_tree_loss_and_gradients_match_a_padded_batch(architecture, temperature, tmp_path):
    assert_matches_padded_batch(architecture, temperature, tmp_path)


def test_kernels_with_torch_matmul_match_a_padded_batch(monkeypatch, tmp_path):
    monkeypatch.setattr(packed_gemm, "CPU_FEATURES", set())
    assert_matches_padded_batch("qwen2", 1.0, tmp_path)


def test_gpu_code_path_with_small_logit_chunks_matches_a_padded_batch(monkeypatch, tmp_path):
    monkeypatch.setattr(attention, "is_supported", lambda *_: False)
    monkeypatch.setattr(packed_gemm, "is_supported", lambda _: False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(softmax, "_uses_kernels", lambda _: False)
    monkeypatch.setitem(softmax._CHUNK_ELEMENTS, "cpu", 7 * models.VOCAB_SIZE)
    assert_matches_padded_batch("llama", 0.7, tmp_path)


def test_full_finetune_gradients_match_a_padded_batch():
    model, samples = models.build_random_model(), models.build_branching_samples()
    policy = models.build_policy(model, frozen=False)
    compute_grpo_loss(
        policy.compute_logprobs(samples), *models.get_token_targets(samples), OptimizationConfig()
    ).backward()
    compute_grpo_loss(
        models.compute_padded_logprobs(model, samples), *models.get_token_targets(samples), OptimizationConfig()
    ).backward()
    for actual, expected in zip(policy.model.parameters(), model.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() < 1e-4 * expected.grad.norm()


def test_bfloat16_gradients_align_with_float32():
    samples, gradients = models.build_branching_samples(), []
    for dtype in (torch.float32, torch.bfloat16):
        model = models.build_random_model(dtype=dtype)
        model.load_state_dict(models.build_random_model().state_dict())
        policy = models.build_policy(model)
        values = to_tensor(models.build_random_adapter(policy).values).requires_grad_()
        policy.set_adapter(values, models.LORA)
        (policy.compute_logprobs(samples) * models.get_token_targets(samples)[1]).sum().backward()
        gradients.append(values.grad)
    assert gradients[1].dtype == torch.float32
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@torch.no_grad()
def test_swapping_adapters_leaves_a_bfloat16_base_with_a_tied_head_unchanged():
    policy = models.build_policy(models.build_random_model(dtype=torch.bfloat16))
    samples = models.build_branching_samples()
    before = policy.compute_logprobs(samples)
    for seed in range(100):
        policy.load_weights(models.build_random_adapter(policy, seed=seed))
    assert not torch.equal(policy.compute_logprobs(samples), before)
    policy.load_weights(None)
    assert torch.equal(policy.compute_logprobs(samples), before)


def test_an_adapter_of_another_model_is_rejected():
    adapter = models.build_random_adapter(models.build_policy(models.build_random_model("gpt2")))
    with pytest.raises(InvalidInputError, match="another model"):
        models.build_policy(models.build_random_model()).load_weights(adapter)


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_adapter_shapes_from_the_config_match_those_of_the_loaded_model(architecture, tmp_path):
    model = models.build_random_model(architecture)
    model.config.save_pretrained(tmp_path)
    expected = models.build_policy(model).get_adapter_shapes(4)
    assert build_adapter_shapes(get_lora_target_sizes(str(tmp_path)), 4) == expected


def compute_logprob_gain(learner, sampler, samples):
    weights = learner.initialize_adapter(models.LORA, 0)
    values = to_tensor(weights.values).requires_grad_()
    learner.set_adapter(values, models.LORA)
    before = learner.compute_logprobs(samples).sum()
    before.backward()
    weights.values[:] += 1e-4 * values.grad.sign().numpy()  # Adam's first step
    sampler.load_weights(weights)
    with torch.no_grad():
        return (sampler.compute_logprobs(samples).sum() - before).item()


def test_one_small_update_moves_a_bfloat16_sampler_as_far_as_a_float32_one():
    # Any weight change alters the rounding errors, which changes one batch's gain by about a third.
    batches, gains = [models.build_branching_samples(seed, group_count=16, prompt_length=4) for seed in range(40)], []
    for dtype in (torch.float32, torch.bfloat16):
        model = models.build_random_model(dtype=dtype)
        model.load_state_dict(models.build_random_model().state_dict())
        learner, sampler = models.build_policy(model), models.build_policy(model, is_trainable=False)
        gains.append(sum(compute_logprob_gain(learner, sampler, samples) for samples in batches) / len(batches))
    assert gains[0] > 1
    assert gains[1] == pytest.approx(gains[0], rel=0.15)
