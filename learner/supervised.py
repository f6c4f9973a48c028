"""Supervised training of an adapter."""

import dataclasses
from collections.abc import Callable, Iterable

import torch

from learner.batch import TrainingSample, pack_micro_batches
from learner.model.policy import Policy, to_array, to_tensor
from learner.weights import Weights

_WARMUP_STEPS = 10
_MICRO_BATCH_TOKENS = 1200


def train_supervised(
    policy: Policy,
    adapter: Weights,
    batches: Iterable[list[TrainingSample]],
    step_count: int,
    learning_rate: float,
    on_step: Callable[[int, float], None],
) -> Weights:
    """One update for each of `step_count` batches. The learning rate warms up, and decays to 0 in the second half.

    `on_step` gets the number of completed steps and the last one's mean loss.
    """
    assert adapter.lora is not None
    values = torch.nn.Parameter(to_tensor(adapter.values).to(policy.device))
    optimizer = torch.optim.AdamW([values], weight_decay=0.01, fused=True)
    for step, samples in enumerate(batches):
        token_count, mean_loss = sum(len(sample.sampled) for sample in samples), 0.0
        for micro_batch in pack_micro_batches([samples], _MICRO_BATCH_TOKENS):
            policy.set_adapter(values, adapter.lora)
            loss = -policy.compute_logprobs(micro_batch).sum() / token_count
            loss.backward()
            mean_loss += loss.item()
        torch.nn.utils.clip_grad_norm_([values], 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate * min(
            (step + 1) / _WARMUP_STEPS, 1, 2 * (1 - step / step_count)
        )
        optimizer.step()
        optimizer.zero_grad()
        on_step(step + 1, mean_loss)
    return dataclasses.replace(adapter, values=to_array(values))
