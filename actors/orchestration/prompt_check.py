"""The check that a run's prompts fit its model's context. `preflight` runs it in a subprocess."""

import contextlib
import pickle
import sys
from typing import TYPE_CHECKING

from actors.rollout.requests import build_held_out_requests, build_training_requests
from silent_exit.config.run import RunConfig
from silent_exit.environment.contract import Environment
from silent_exit.errors import InvalidInputError

if TYPE_CHECKING:
    from actors.rollout.chat import ChatRenderer

REJECTION_MARKER = "silent-exit rejects: "
_MAX_CHECKED_PROMPTS = 256


def main() -> None:
    """Reads the pickled configs from stdin."""
    try:
        _check_prompts(pickle.load(sys.stdin.buffer))
    except InvalidInputError as error:
        sys.exit(f"{REJECTION_MARKER}{error}")


def _check_prompts(configs: list[RunConfig]) -> None:
    prompts = [_sample_prompts(config) for config in configs]
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # hides it, unless an environment has loaded it
    from actors.rollout.chat import ChatRenderer

    renderers = {model: ChatRenderer(model) for model in {config.model for config in configs}}
    for config, config_prompts in zip(configs, prompts, strict=True):
        _check_prompt_lengths(config, config_prompts, renderers[config.model])


def _sample_prompts(config: RunConfig) -> list[str]:
    steps = range(min(config.steps, max(1, _MAX_CHECKED_PROMPTS // config.groups)))
    requests = [request for step in steps for request in build_training_requests(config, step)]
    requests += build_held_out_requests(config, min(config.held_out.episodes, _MAX_CHECKED_PROMPTS))
    prompts = []
    with Environment(config.env) as env:
        env.instantiate()
        for request in requests:
            with contextlib.suppress(Exception):  # training records it as an `error` episode
                prompts.append(env.reset(request.env_seed, request.held_out))
    return prompts


def _check_prompt_lengths(config: RunConfig, prompts: list[str], renderer: ChatRenderer) -> None:
    for prompt in prompts:
        token_count = len(renderer.encode_prompt(prompt))
        if token_count + config.sampling.max_tokens > renderer.context_length:
            raise InvalidInputError(
                f"A prompt of {token_count} tokens and sampling.max_tokens={config.sampling.max_tokens} do not fit the "
                f"context of {config.model}, which is {renderer.context_length} tokens. Shorten the prompts through "
                "the environment's settings, or lower sampling.max_tokens."
            )
