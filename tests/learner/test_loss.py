import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from learner.loss import compute_grpo_loss
from silent_exit.config.run import OptimizationConfig

PROBABILITY = st.floats(0.01, 1.0)


@settings(derandomize=True, deadline=None)
@given(PROBABILITY, PROBABILITY, st.floats(-2, 2))
def test_the_loss_matches_its_formula_for_one_token(probability, sampler_probability, advantage):
    shift = probability - sampler_probability if advantage > 0 else sampler_probability - probability
    expected = (0 if shift > 0.2 else -advantage * probability / sampler_probability) + 0.001 * math.log(
        probability / sampler_probability
    ) ** 2
    arguments = (
        torch.tensor([value], dtype=torch.float64)
        for value in (math.log(probability), math.log(sampler_probability), advantage)
    )
    if abs(shift - 0.2) > 1e-9:
        assert compute_grpo_loss(*arguments, OptimizationConfig()).item() == pytest.approx(expected, abs=1e-9)


def test_on_policy_the_gradient_is_minus_the_advantage():
    logprobs = torch.tensor([-0.5, -2.0], requires_grad=True)
    compute_grpo_loss(logprobs, logprobs.detach(), torch.tensor([0.3, -0.7]), OptimizationConfig()).backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.3, 0.7])
