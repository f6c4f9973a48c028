"""Compares the CUDA path with the reference computations on the CPU. Skipped without a GPU."""

import pytest
import torch

from actors.engines.embedded import EmbeddedEngine
from learner.model.policy import to_tensor
from silent_exit.records.run import Run
from silent_exit.records.storage import Location
from tests import commands, models
from tests.actors.engines.test_embedded import assert_matches_sequential_sampling
from tests.learner.test_policy import assert_matches_padded_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_tree_loss_and_gradients_match_a_padded_batch(architecture, temperature, tmp_path):
    assert_matches_padded_batch(architecture, temperature, tmp_path, "cuda")


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_bfloat16_gradients_align_with_cpu_float32(architecture):
    samples, float32_model, gradients = models.build_branching_samples(), models.build_random_model(architecture), []
    bfloat16_model = models.build_random_model(architecture, torch.bfloat16)
    bfloat16_model.load_state_dict(float32_model.state_dict())
    for policy in (models.build_policy(float32_model), models.build_policy(bfloat16_model, "cuda")):
        values = to_tensor(models.build_random_adapter(policy).values).requires_grad_()
        policy.set_adapter(values.to(policy.device), models.LORA)
        (policy.compute_logprobs(samples).cpu() * models.get_token_targets(samples)[1]).sum().backward()
        gradients.append(values.grad)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_sampling_matches_sequential_sampling(architecture):
    model = models.build_random_model(architecture)
    assert_matches_sequential_sampling(EmbeddedEngine(models.build_policy(model, "cuda", is_trainable=False)), model)


@pytest.mark.parametrize("flags", [(), ("--pool.zero", 2), ("--full_finetune",)], ids=["adapter", "zero-2", "full"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_resumes_and_learns_with_sampler_and_learner_in_agreement(dtype, flags, tmp_path):
    argv = ("train", "smoke", "--out", tmp_path, "--dtype", dtype, "--pool.engine", "embedded", *flags)
    for steps in (12, 24):
        commands.run_command(*argv, "--steps", steps, CUDA_VISIBLE_DEVICES=commands.GPUS)
    run = Run.read(Location.of(tmp_path))
    rewards = [line["reward"] for line in run.metrics_history]
    assert run.manifest.versions["device"] == torch.cuda.get_device_name()
    assert max(line["logprob_gap"] for line in run.metrics_history) < (1e-3 if dtype == "float32" else 0.05)
    assert len(rewards) == 24 and sum(rewards[-8:]) > sum(rewards[:8])
