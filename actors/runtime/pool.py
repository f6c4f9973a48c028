"""Supervision of a pool's actors: they start on demand, and are replaced together after any failure."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from actors.runtime.actor_group import ActorFailureError, ActorGroup, plan_placement
from silent_exit.config.run import RunConfig


class PoolRestartedError(ActorFailureError):
    """The actors were shut down after a failure that another run met first."""


class Pool:
    """It is thread-safe: each live run uses it from a thread of its own."""

    def __init__(self, config: RunConfig, log_message: Callable[[str], None], pool_count: int = 1) -> None:
        """Raises `InvalidInputError` if the cluster cannot hold `pool_count` such pools."""
        self._config, self._log_message = config, log_message
        self.placement = plan_placement(config.pool, pool_count)
        self._actors: ActorGroup | None = None
        self._lock = threading.Lock()

    def get_actors(self) -> ActorGroup:
        """The running actors, which are started if there are none."""
        with self._lock:
            if self._actors is None:
                self._actors = ActorGroup(self._config, self.placement, self._log_message)
                self._config = self._actors.config  # a restart keeps the backend that `auto` selected
            return self._actors

    def is_running(self, actors: ActorGroup) -> bool:
        return actors is self._actors

    def shutdown(self) -> None:
        if self._actors:
            self._shutdown_actors(self._actors)

    @contextlib.contextmanager
    def shutdown_on_failure(self, actors: ActorGroup) -> Iterator[None]:
        """The ranks are one process group, so a failure of any actor inside the block shuts down all of them."""
        try:
            if not self.is_running(actors):
                raise ActorFailureError
            yield
        except ActorFailureError:
            if self._shutdown_actors(actors):
                raise
            raise PoolRestartedError from None

    def _shutdown_actors(self, actors: ActorGroup) -> bool:
        """Returns False if they had been shut down already."""
        with self._lock:
            if not self.is_running(actors):
                return False
            self._actors = None
            actors.shutdown()
            return True
