import numpy as np
import pytest

from silent_exit.metrics.advantage import compute_advantages


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("offset", [0, 0.7])
def test_float32_rounding_gives_no_advantage(scale, offset):
    a, b, total, shift = (np.float32(value * scale) for value in (0.1, 0.6, 0.7, offset))
    rewards = [float(a + b - shift)] + [float(total - shift)] * 3
    assert compute_advantages(rewards, normalise=True) == [0] * 4


@pytest.mark.parametrize("rewards", [[0, 1e-5], [1, 1.00001], [1000, 1000.01]])
def test_a_small_real_difference_gives_an_advantage(rewards):
    assert compute_advantages(rewards, normalise=True) == pytest.approx([-1, 1])
