"""Supervised training of a starting adapter on an environment's demonstrations, in this process."""

import dataclasses
import functools
from collections.abc import Callable

from actors.rollout.chat import ChatRenderer
from learner.batch import TrainingSample
from learner.model.files import get_model_directory
from learner.model.policy import Policy, resolve_device, select_dtype
from learner.supervised import train_supervised
from learner.weights import Weights
from silent_exit.config.warm_start import Phase, WarmStartConfig
from silent_exit.episodes import derive_seed

_LOG_INTERVAL_STEPS = 10


def encode_demonstration(renderer: ChatRenderer, messages: list[str]) -> TrainingSample:
    """`messages` alternate between the environment and the model, from the prompt on."""
    tokens, sampled = renderer.encode_prompt(messages[0]), list[int]()
    for index, text in enumerate(messages[1:], 1):
        if index % 2:
            message_tokens = [*renderer.encode(text), renderer.end_token]
            sampled += range(len(tokens), len(tokens) + len(message_tokens))
            tokens += message_tokens
        else:
            tokens += renderer.encode_turn_suffix(tokens[-1], text)
    return TrainingSample(tokens, sampled, [], 1.0)


def train_adapter(config: WarmStartConfig, log_message: Callable[[str], None]) -> Weights:
    """Returns the adapter in float16, which halves its size on disk."""
    device = resolve_device()
    dtype = select_dtype(device) if config.dtype == "auto" else config.dtype
    policy = Policy.load(get_model_directory(config.model), dtype, device, is_trainable=True)
    renderer = ChatRenderer(config.model)

    def build_batch(phase: Phase, step: int) -> list[TrainingSample]:
        seeds = [derive_seed("warm start", config.seed, phase.name, step, index) for index in range(config.batch)]
        return [encode_demonstration(renderer, config.demonstrate(phase, seed)) for seed in seeds]

    def log_step(phase: Phase, step: int, loss: float) -> None:
        if step % _LOG_INTERVAL_STEPS == 0 or step == phase.step_count:
            log_message(f"{phase.name}: step {step} of {phase.step_count}, loss {loss:.3f}")

    weights = policy.initialize_adapter(config.lora, config.seed)
    for phase in config.list_phases():
        batches = (build_batch(phase, step) for step in range(phase.step_count))
        weights = train_supervised(
            policy, weights, batches, phase.step_count, phase.learning_rate, functools.partial(log_step, phase)
        )
    return dataclasses.replace(weights, values=weights.values.astype("float16"))
