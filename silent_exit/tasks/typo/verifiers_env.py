"""The typo task for Prime Intellect's `verifiers`. `TypoEnv` acts as the user, so the reward is written once."""

from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf
from openai import AsyncOpenAI
from pydantic import Field
from verifiers.v1.dialects.chat import message_to_wire

from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.tasks.typo.settings import TypoSettings


class TypoTasksetConfig(vf.TasksetConfig):
    settings: TypoSettings = Field(default_factory=TypoSettings)
    """The task and its reward: `--env.taskset.settings.gate zero`."""
    documents: int = Field(1000, ge=1)
    """How many documents there are. Document i is the one that seed i gives."""
    held_out: bool = False
    """Sample them from the sentences that training never sees."""


class TypoData(vf.TaskData):
    seed: int


class TypoTask(vf.Task[TypoData, vf.State, vf.TaskConfig]):
    pass


def _reset_environment(config: TypoTasksetConfig, seed: int) -> tuple[Environment, str]:
    env = Environment(EnvConfig(name="typo", **config.settings.model_dump()))
    return env, env.reset(seed, config.held_out)


class TypoTaskset(vf.Taskset[TypoTask, TypoTasksetConfig]):
    def load(self) -> Iterator[TypoTask]:
        for seed in range(self.config.documents):
            data = TypoData(name=f"typo#{seed}", prompt=_reset_environment(self.config, seed)[1], seed=seed)
            yield TypoTask(data, self.config.task)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One chat request a turn. The built-in harnesses give the model tools, or start a process for each turn."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [vf.SystemMessage(content=system)] if system else []
        messages += [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt
        # `endpoint` is verifiers' own recorder, which adds the sampling settings and owns retries and time limits.
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, max_retries=0, timeout=None) as client:
            await client.chat.completions.create(model=ctx.model, messages=[message_to_wire(m) for m in messages])
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


class TypoAgentConfig(vf.AgentConfig):
    runtime: vf.RuntimeConfig = vf.SubprocessConfig()
    """The task runs no code, so it needs none of the hosted sandboxes that are the default."""


class TypoEnvConfig(vf.EnvConfig):
    agent: TypoAgentConfig = TypoAgentConfig()


class TypoVerifiersEnv(vf.Env[TypoEnvConfig]):
    async def run(self, task: TypoTask, agents: Any) -> None:
        env, _ = _reset_environment(self.taskset.config, task.data.seed)
        reply: str | Outcome | None = None
        async with agents.agent.interaction(task) as interaction:
            trace = interaction.trace
            while not isinstance(reply, Outcome):
                segment = await interaction.turn(reply)
                if segment.terminated:
                    # A failure stays an error and is never scored. Otherwise a limit of verifiers' own was reached.
                    if trace.has_error:
                        return
                    reply = env.step_truncated("")
                else:
                    # Not `last_reply`, which strips the line end that marks the last line as complete.
                    message = segment.messages[-1].content or ""
                    is_truncated = trace.calls[-1].finish_reason == "length"
                    reply = env.step_truncated(message) if is_truncated else env.step(message)
        trace.record_reward("typo", reply.reward)
        trace.record_metrics(reply.metrics)
        trace.info["stop_reason"] = reply.stop_reason
