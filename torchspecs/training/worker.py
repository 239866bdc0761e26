"""One share of a run's envs, with the policy that acts in them."""

from contextlib import ExitStack
from typing import NamedTuple

from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs._devices import HOST, device_of
from torchspecs.envs.base import Layered
from torchspecs.envs.collect import collect
from torchspecs.envs.infos import Ending
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.transfer import acting_on
from torchspecs.games.opponents.config import OpponentConfig
from torchspecs.games.opponents.pool import Weights
from torchspecs.games.seats import Seats
from torchspecs.spec.batch import Batch
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import PolicyBase, act_of
from torchspecs.training.curriculum import MissionWeights, set_mission_weights


class Collected(NamedTuple):
    """An `[envs, time]` batch on the CPU, and what the simulators said of the episodes it ends."""

    batch: Batch
    endings: list[Ending]


class Worker:
    """Collects consecutive batches: in the learner's process, in another, or on Ray.

    Args:
        env: It stays open.
        opponent: With None, the policy plays every seat.
        steps: Per env and batch.
        first_env: The number of envs that the workers before it have.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: PolicyBase,
        opponent: OpponentConfig | None,
        steps: int,
        first_env: int = 0,
    ) -> None:
        self.policy = policy
        self._env = env
        self._steps = steps
        self._pool = opponent.pool if opponent else None
        self._layered = env_of(env)
        if opponent is not None:
            seats = Seats(opponent.build(env), first_seat=first_env)
            self._layered = Layered(self._layered, seats)
        self._state: Batch | None = None
        self._endings: list[Ending] = []
        self._reading = ExitStack()
        self._reading.enter_context(simulation_of(env).reading_infos(self._endings.append))

    def restart(self) -> None:
        """Begin new episodes, with the mission weights as they are now. Call this first."""
        self._state = self._layered.reset()
        self._endings.clear()

    def collect(self, pool_weights: list[Weights] | None) -> Collected:
        """The next batch, against the pool's players with these weights if there is a pool."""
        if self._pool is not None and pool_weights is not None:
            self._pool.load_players(pool_weights)
        with set_exploration_type(ExplorationType.RANDOM):
            act = acting_on(device_of(self.policy), act_of(self.policy), self._env.device)
            batch, self._state = collect(self._layered, act, self._steps, self._state)
        endings = self._endings.copy()
        self._endings.clear()
        return Collected(batch.to(HOST), endings)

    def set_mission_weights(self, weights: MissionWeights | None) -> dict[str, float]:
        """For the episodes that begin from now on. Returns them as plain data."""
        return set_mission_weights(self._env, weights)

    def close(self) -> None:
        """Stop reading the simulators' infos."""
        self._reading.close()
