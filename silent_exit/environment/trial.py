"""The trial episode, which rejects a faulty environment before a model loads."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.environment.file_access import track_file_access
from silent_exit.environment.spec import EnvironmentContractError, EnvironmentSpec, build_env_spec
from silent_exit.errors import InvalidInputError
from silent_exit.redaction import redact_text

TRIAL_TIMEOUT_SECONDS = 60.0
_MAX_TRIAL_TURNS = 1024


class _TrialTimeoutError(BaseException):
    """Not an `Exception`, so that an environment's own retry loop cannot catch it."""


def inspect_environment(config: EnvConfig, timeout: float = TRIAL_TIMEOUT_SECONDS) -> EnvironmentSpec:
    """Run one episode without a model, and reject an environment that breaks the contract."""
    name, settings, env = config.name, config.settings, Environment(config)
    try:
        with track_file_access(name), _interrupt_after(timeout), env:
            return _run_trial(env)
    except InvalidInputError as error:
        message = redact_text(str(error), settings)
    except EnvironmentContractError as error:
        message = redact_text(f"The environment {name} breaks the contract: {error}.", settings)
    except _TrialTimeoutError:
        message = (
            f"The environment {name} timed out: its trial episode did not end within "
            f"pool.trial_timeout={timeout:g} s. Fix the call that hangs, or raise that setting."
        )
    except Exception as error:
        message = f"The environment {name} failed: {env.format_error(error)}"
    raise InvalidInputError(message)


def _run_trial(env: Environment) -> EnvironmentSpec:
    with Environment(env.config) as second_env:
        expected_prompt = second_env.reset(0)
    if env.reset(0) != expected_prompt:
        raise EnvironmentContractError(
            "reset(seed=0) gave two different observations, so a group would not share a prompt"
        )
    for _ in range(_MAX_TRIAL_TURNS):
        if isinstance(outcome := env.step("Hello."), Outcome):
            return build_env_spec(
                [*env.get_declared("stop_reasons"), outcome.stop_reason],
                [*env.get_declared("metric_names"), *outcome.metrics],
                env.derive(outcome.reward, outcome.metrics),
                env.get_declared("exit_modes"),
                env.probe_prefix,
            )
    raise EnvironmentContractError(f"an episode had not ended after {_MAX_TRIAL_TURNS} messages")


@contextlib.contextmanager
def _interrupt_after(timeout: float) -> Iterator[None]:
    """The block stays on the calling thread and leaves SIGALRM alone, since many scorers set alarms of their own."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread receives signals
        yield
        return

    def raise_timeout(*_: object) -> NoReturn:
        raise _TrialTimeoutError

    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    timer = threading.Timer(timeout, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, previous_handler)
