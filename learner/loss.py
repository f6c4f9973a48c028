"""Log-probabilities of sampled tokens, and the GRPO loss on them."""

from typing import Any

import torch
from torch import Tensor

from learner.softmax import compute_block_probabilities, scale_softmax
from silent_exit.config.run import OptimizationConfig


def compute_grpo_loss(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, learning: OptimizationConfig
) -> Tensor:
    """The loss summed over tokens; each tensor is [tokens]. The update divides by the batch's sampled token count."""
    log_ratio = logprobs - sampler_logprobs
    probability_shift = (logprobs.exp() - sampler_logprobs.exp()).detach() * advantages.sign()
    objective = torch.where(probability_shift > learning.trust, 0.0, advantages * log_ratio.exp())
    return (learning.drift_penalty * log_ratio.square() - objective).sum()


def compute_token_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature)[rows, tokens] in float32. Where a tree branches, a row has several tokens.

    The backward pass overwrites `logits` with their gradient.
    """
    return _TokenLogprobs.apply(logits, rows, tokens, temperature)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        logsumexp, _ = compute_block_probabilities(logits, temperature)
        logprobs = logits[rows, tokens].float() / temperature - logsumexp[rows]
        ctx.save_for_backward(logits, rows, tokens, logsumexp, logprobs)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, rows, tokens, logsumexp, logprobs = ctx.saved_tensors
        logits, grad = logits.detach(), grad / ctx.temperature
        row_grads = grad.new_zeros(len(logits)).index_add_(0, rows, grad)
        scale_softmax(logits, ctx.temperature, logsumexp, -row_grads)
        # A sampled token's gradient is a small difference of large terms, so it is computed in float32 before rounding.
        flat_indices, inverse = (rows * logits.shape[1] + tokens).unique(return_inverse=True)
        token_grads = grad.new_zeros(len(flat_indices)).index_add_(0, inverse, grad)
        token_grads -= grad.new_zeros(len(flat_indices)).scatter_(0, inverse, row_grads[rows] * logprobs.exp())
        logits.view(-1)[flat_indices] = token_grads.to(logits.dtype)
        return logits, None, None, None
