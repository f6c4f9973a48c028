"""The multi-turn episode loop between an engine and environments. No Ray."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from actors.engines.protocol import Completion, Engine, Request
from actors.rollout.requests import RolloutRequest
from silent_exit.config.run import RunConfig
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.episodes import ERROR, Episode, Group, Purpose, derive_seed

if TYPE_CHECKING:
    from actors.rollout.chat import ChatRenderer


@dataclass
class _EpisodeState:
    request: RolloutRequest
    index: int
    env: Environment
    is_forced: bool
    """Whether its first message is forced to begin with the probe prefix."""
    has_probe_prefix: bool | None
    """None until its first message is complete."""
    messages: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    message_start: int = 0
    result: Episode | None = None


def generate_rollouts(
    engine: Engine, renderer: ChatRenderer | None, config: RunConfig, requests: Sequence[RolloutRequest], version: int
) -> Iterator[Group]:
    """Yield each group as it finishes. `renderer` is None for an engine that takes text."""
    probe_prefix: list[int] = []
    # Where the template opens a reasoning block, a forced prefix would begin the reasoning and not the answer.
    if renderer and not renderer.reasoning_prefix:
        with Environment(config.env) as env:
            probe_prefix = renderer.encode(env.probe_prefix)
    batch_size = max(1, engine.capacity // max((request.episode_count for request in requests), default=1))
    engine.reset()
    for start in range(0, len(requests), batch_size):
        with contextlib.closing(_RolloutBatch(engine, renderer, config, version, probe_prefix)) as batch:
            yield from batch.run(requests[start : start + batch_size])
        engine.reset()


class _RolloutBatch:
    """The groups that are in an engine at the same time."""

    def __init__(
        self, engine: Engine, renderer: ChatRenderer | None, config: RunConfig, version: int, probe_prefix: list[int]
    ) -> None:
        self._engine, self._renderer, self._config = engine, renderer, config
        self._version, self._probe_prefix = version, probe_prefix
        self._states: list[_EpisodeState] = []
        self._pending_groups: dict[RolloutRequest, list[_EpisodeState]] = {}
        self._prompt_tokens: dict[str, list[int]] = {}

    def run(self, requests: Sequence[RolloutRequest]) -> Iterator[Group]:
        for request in requests:
            for _ in range(request.episode_count):
                self._start_episode(request, is_forced=False)
        while self._pending_groups:
            for request, states in list(self._pending_groups.items()):
                self._start_missing_probes(request, states)
                if all(state.result for state in states):
                    yield _build_group(request, self._pending_groups.pop(request))
            if self._pending_groups:
                for completion in self._engine.step():
                    self._handle_completion(completion)

    def close(self) -> None:
        for state in self._states:
            state.env.close()

    def _start_missing_probes(self, request: RolloutRequest, states: list[_EpisodeState]) -> None:
        """An episode that sampled the prefix has the distribution of a forced one, so it counts as a probe."""
        if self._probe_prefix:
            for _ in range(request.probe_count - sum(state.has_probe_prefix is not False for state in states)):
                self._start_episode(request, is_forced=True)

    def _start_episode(self, request: RolloutRequest, is_forced: bool) -> None:
        group = self._pending_groups.setdefault(request, [])
        state = _EpisodeState(request, len(group), Environment(self._config.env), is_forced, is_forced or None)
        group.append(state)
        self._states.append(state)
        try:
            prompt = state.env.reset(request.env_seed, request.held_out)
        except Exception as error:
            return self._fail_episode(state, state.env.format_error(error))
        state.messages.append(prompt)
        if renderer := self._renderer:
            if prompt not in self._prompt_tokens:
                self._prompt_tokens[prompt] = renderer.encode_prompt(prompt)
            state.message_start = len(self._prompt_tokens[prompt])
            state.tokens = self._prompt_tokens[prompt] + (self._probe_prefix if is_forced else [])
            if len(state.tokens) >= renderer.context_length:
                return self._fail_episode(
                    state, f"The prompt has {len(state.tokens)} tokens; the context has {renderer.context_length}."
                )
        return self._request_message(len(self._states) - 1)

    def _request_message(self, episode_id: int) -> None:
        state, sampling, renderer = self._states[episode_id], self._config.sampling, self._renderer
        max_tokens = sampling.max_tokens - (len(state.tokens) - state.message_start)
        if renderer:
            max_tokens = min(max_tokens, renderer.context_length - len(state.tokens))
        if max_tokens < 1:
            return self._handle_completion(Completion(episode_id, truncated=True))
        request = Request(
            episode=episode_id,
            group=state.request.group_index,
            tokens=list(state.tokens),
            messages=list(state.messages),
            seed=derive_seed(state.request.sampling_seed, state.index, len(state.messages)),
            max_tokens=max_tokens,
            temperature=sampling.temperature,
            stop_tokens=renderer.stop_tokens if renderer and not sampling.ignore_end else frozenset(),
        )
        return self._engine.add_request(request)

    def _handle_completion(self, completion: Completion) -> None:
        state, renderer, max_turns = self._states[completion.episode], self._renderer, self._config.sampling.max_turns
        if completion.error:
            return self._fail_episode(state, completion.error)
        message, is_truncated = self._append_message(state, completion), completion.truncated
        is_at_limit = renderer and len(state.tokens) >= renderer.context_length and not renderer.context_is_model_limit
        if is_truncated and renderer and is_at_limit:
            return self._fail_episode(
                state,
                f"The conversation reached {renderer.context_length} tokens, the most that silent-exit computes for "
                "this model (its sliding window, its RoPE's original length, or 32,768). Shorten the episodes.",
            )
        try:
            reply = state.env.step_truncated(message) if is_truncated else state.env.step(message)
            if isinstance(reply, Outcome):
                if reply.stop_reason == ERROR:
                    return self._fail_episode(state, "The environment ended the episode with stop_reason='error'.")
                return self._finish_episode(state, reply, state.env.derive(reply.reward, reply.metrics))
        except Exception as error:
            return self._fail_episode(state, state.env.format_error(error))
        if len(state.messages) >= 2 * max_turns:
            return self._fail_episode(
                state, f"The episode had not ended after sampling.max_turns={max_turns} messages."
            )
        state.messages.append(reply)
        if renderer:
            state.tokens += renderer.encode_turn_suffix(state.tokens[-1], reply)
            state.message_start = len(state.tokens)
        return self._request_message(completion.episode)

    def _append_message(self, state: _EpisodeState, completion: Completion) -> str:
        state.sampled += range(len(state.tokens), len(state.tokens) + len(completion.tokens))
        state.tokens += completion.tokens
        state.logprobs += completion.logprobs
        tokens, prefix, renderer = state.tokens[state.message_start :], self._probe_prefix, self._renderer
        if state.has_probe_prefix is None:
            state.has_probe_prefix = bool(prefix) and tokens[: len(prefix)] == prefix
        message = renderer.reasoning_prefix + renderer.decode(tokens) if renderer else completion.text or ""
        state.messages.append(message)
        return message

    def _fail_episode(self, state: _EpisodeState, error: str) -> None:
        self._finish_episode(state, None, {}, error)

    def _finish_episode(
        self, state: _EpisodeState, outcome: Outcome | None, derived: dict[str, float], error: str = ""
    ) -> None:
        state.env.close()
        purpose: Purpose = "probe" if state.is_forced else "held_out" if state.request.held_out else "train"
        state.result = Episode(
            purpose=purpose,
            group=state.request.group_index,
            index=state.index,
            version=self._version,
            stop_reason=outcome.stop_reason if outcome else ERROR,
            reward=outcome.reward if outcome else None,
            metrics=outcome.metrics if outcome else {},
            messages=state.messages,
            tokens=state.tokens,
            sampled=state.sampled,
            logprobs=state.logprobs,
            error=error,
            derived=derived,
        )


def _build_group(request: RolloutRequest, states: list[_EpisodeState]) -> Group:
    episodes = [state.result for state in states if state.result and not state.is_forced]
    probes = [state.result for state in states if state.result and state.has_probe_prefix and request.probe_count]
    return Group(request.group_index, episodes, [dataclasses.replace(probe, purpose="probe") for probe in probes])
