"""SMAX's reset and step, compiled for a batch of battles."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID, uuid4
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from torchspecs.simulators.smax.internals import rebuilt, units_alive

if TYPE_CHECKING:
    from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX

# So that a copy of an env does not compile again.
_IN_THIS_PROCESS: WeakValueDictionary[UUID, Battles] = WeakValueDictionary()


class Battle(NamedTuple):
    """A battle's random key and JaxMARL state, and what follows from that state."""

    key: jax.Array
    state: object
    observation: jax.Array
    world_state: jax.Array
    mask: jax.Array
    alive: jax.Array
    reward: jax.Array
    done: jax.Array


class Battles:
    """Holds no state, so envs share it. JAX compiles each function once per batch size.

    Both functions take a batch, and bools that choose some of it. The rest stays as it is.
    """

    def __init__(self, simulator: EnemySMAX) -> None:
        self.simulator = simulator
        self._id = uuid4()
        _IN_THIS_PROCESS[self._id] = self
        self.reset = jax.jit(jax.vmap(self._reset))
        self.step = jax.jit(jax.vmap(self._step))
        self._shapes = jax.eval_shape(self._first, jnp.zeros(2, jnp.uint32))

    def blank(self, size: int) -> Battle:
        """A batch of zeros, as NumPy arrays."""
        zeros: Battle = jax.tree.map(lambda a: np.zeros((size, *a.shape), a.dtype), self._shapes)
        return zeros

    def __reduce__(self) -> tuple[object, ...]:
        return _loaded, (self._id, type(self.simulator), vars(self.simulator))

    def _battle(
        self,
        key: jax.Array,
        state: object,
        seen: dict[str, jax.Array],
        reward: jax.Array,
        done: jax.Array | bool,
    ) -> Battle:
        allies = self.simulator.agents
        masks = self.simulator.get_avail_actions(state)
        return Battle(
            key,
            state,
            observation=jnp.stack([seen[ally] for ally in allies]),
            world_state=seen["world_state"],
            mask=jnp.stack([masks[ally] for ally in allies]).astype(bool),
            alive=units_alive(state),
            reward=reward,
            done=done,
        )

    def _first(self, key: jax.Array) -> Battle:
        key, used = jax.random.split(key)
        seen, state = self.simulator.reset(used)
        return self._battle(key, state, seen, jnp.zeros(len(self.simulator.agents)), False)

    def _reset(self, old: Battle, chosen: jax.Array) -> Battle:
        return _either(chosen, self._first(old.key), old)

    def _step(self, old: Battle, chosen: jax.Array, actions: jax.Array) -> Battle:
        allies = self.simulator.agents
        key, used = jax.random.split(old.key)
        # Not `step`, which replaces a battle's last state with the first of the next.
        seen, state, rewards, dones, _ = self.simulator.step_env(
            used, old.state, dict(zip(allies, actions, strict=True))
        )
        reward = jnp.stack([rewards[ally] for ally in allies])
        return _either(chosen, self._battle(key, state, seen, reward, dones["__all__"]), old)


def _either(chosen: jax.Array, new: Battle, old: Battle) -> Battle:
    # The old dtypes stay, or the next call would compile again.
    picked: Battle = jax.tree.map(lambda a, b: jnp.where(chosen, a, b).astype(b.dtype), new, old)
    return picked


@lru_cache(maxsize=8)
def battles_of(simulator: EnemySMAX) -> Battles:
    """The compiled functions of a simulator."""
    return Battles(simulator)


def _loaded(original: UUID, kind: type, attributes: dict[str, object]) -> Battles:
    return _IN_THIS_PROCESS.get(original) or Battles(rebuilt(kind, attributes))
