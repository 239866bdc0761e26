"""SMAX's reset and step, compiled for a batch of battles."""

from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID, uuid4
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from torchspecs.simulators.smax.internals import rebuilt, units_alive

# So that a copy of an env does not compile again.
_IN_THIS_PROCESS: WeakValueDictionary[UUID, "Battles"] = WeakValueDictionary()


class Battle(NamedTuple):
    """A battle's random key and JaxMARL state, and what follows from that state."""

    key: Any
    state: Any
    observation: Any
    world_state: Any
    mask: Any
    alive: Any
    reward: Any
    done: Any


class Battles:
    """Holds no state, so envs share it. JAX compiles each function once per batch size.

    Both functions take a batch, and bools that choose some of it. The rest stays as it is.
    """

    def __init__(self, simulator: Any) -> None:
        self.simulator, self._id = simulator, uuid4()
        _IN_THIS_PROCESS[self._id] = self
        self.reset, self.step = jax.jit(jax.vmap(self._reset)), jax.jit(jax.vmap(self._step))
        self._shapes = jax.eval_shape(self._first, jnp.zeros(2, jnp.uint32))

    def blank(self, size: int) -> Battle:
        """A batch of zeros, as NumPy arrays."""
        zeros: Battle = jax.tree.map(lambda a: np.zeros((size, *a.shape), a.dtype), self._shapes)
        return zeros

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self._id, type(self.simulator), vars(self.simulator))

    def _battle(self, key: Any, state: Any, seen: Any, reward: Any, done: Any) -> Battle:
        allies, masks = self.simulator.agents, self.simulator.get_avail_actions(state)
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

    def _first(self, key: Any) -> Battle:
        key, used = jax.random.split(key)
        seen, state = self.simulator.reset(used)
        return self._battle(key, state, seen, jnp.zeros(len(self.simulator.agents)), False)

    def _reset(self, old: Battle, chosen: Any) -> Battle:
        return _either(chosen, self._first(old.key), old)

    def _step(self, old: Battle, chosen: Any, actions: Any) -> Battle:
        allies, (key, used) = self.simulator.agents, jax.random.split(old.key)
        # Not `step`, which replaces a battle's last state with the first of the next.
        seen, state, rewards, dones, _ = self.simulator.step_env(
            used, old.state, dict(zip(allies, actions, strict=True))
        )
        reward = jnp.stack([rewards[ally] for ally in allies])
        return _either(chosen, self._battle(key, state, seen, reward, dones["__all__"]), old)


def _either(chosen: Any, new: Battle, old: Battle) -> Battle:
    # The old dtypes stay, or the next call would compile again.
    picked: Battle = jax.tree.map(lambda a, b: jnp.where(chosen, a, b).astype(b.dtype), new, old)
    return picked


@lru_cache(maxsize=8)
def battles_of(simulator: Any) -> Battles:
    """The compiled functions of a simulator."""
    return Battles(simulator)


def _loaded(original: UUID, kind: type, attributes: dict[str, Any]) -> Battles:
    return _IN_THIS_PROCESS.get(original) or Battles(rebuilt(kind, attributes))
