import pytest
import torch

from learner.softmax import compute_block_probabilities, scale_softmax


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [48, 1536, 1031, 1030])
@pytest.mark.parametrize("temperature", [0.05, 1])
def test_logsumexp_block_probabilities_and_softmax_match_float64(dtype, vocab_size, temperature):
    logits = (8 * torch.randn(5, vocab_size, generator=torch.Generator().manual_seed(0))).to(dtype)
    logits[:, 0] = -torch.inf
    scaled, factors = logits.double() / temperature, torch.linspace(-2, 2, 5)
    logsumexp, block_probabilities = compute_block_probabilities(logits, temperature)
    assert torch.allclose(logsumexp.double(), scaled.logsumexp(-1), rtol=1e-6)
    assert torch.allclose(
        block_probabilities.double(), scaled.softmax(-1).view(*block_probabilities.shape, -1).sum(-1), atol=1e-5
    )
    scale_softmax(logits, temperature, logsumexp, factors)
    tolerance = 2e-4 if dtype == torch.float32 else 0.01
    assert torch.allclose(logits.double(), scaled.softmax(-1) * factors[:, None], rtol=tolerance, atol=1e-9)
