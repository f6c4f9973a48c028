"""The id `silent-exit-typo`: `verifiers` finds a taskset only as a top-level package."""

from silent_exit.tasks.typo.verifiers_env import ChatHarness, TypoTaskset, TypoVerifiersEnv

__all__ = ["ChatHarness", "TypoTaskset", "TypoVerifiersEnv"]
