"""What rl4co's envs assume of their caller, and what their entries mean."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from tensordict import TensorDictBase

from torchspecs.torchrl.internals.core import unchecked_tensordict

if TYPE_CHECKING:
    from rl4co.envs import RL4COEnvBase

# The entries of rl4co's tensordict, each `[instances, ...]`.
State = dict[str, np.ndarray]

# The entries that hold the number of an action.
INDICES = {"current_node", "first_node", "last_node", "current_job", "current_depot"}
_BOOKKEEPING = {"action", "action_mask", "reward", "done", "terminated", "truncated"}
# These grow with the square of the problem's size, and follow from other entries.
_DERIVED = {"ops_adj", "adjacency", "orig_distances"}
# Their episodes vary in length, and their steps look at the whole batch only to ask whether this
# is its first step. Any other env may rely on all of a batch having taken equally many steps.
_MIXING = {"cvrp", "cvrpmvc", "cvrptw", "mdcpdp", "mtsp", "mtvrp", "op", "pctsp", "sdvrp"}
_MIXING |= {"spctsp", "svrp", "ffsp", "fjsp", "jssp"}


def mixes_step_counts(env: RL4COEnvBase) -> bool:
    """Whether one batch may hold instances at different steps, once all are past their first."""
    return type(env).__module__.startswith("rl4co.") and env.name in _MIXING


def unobserved(env: RL4COEnvBase) -> set[str]:
    """The entries that are no observation. A stochastic prize is known only once collected."""
    secret = {"real_prize"} if getattr(env, "stochastic", False) else set()
    return _BOOKKEEPING | _DERIVED | secret | {"stochastic_prize"}


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Seed the global generators, which rl4co draws from and reseeds, for this block alone."""
    python = random.getstate()
    numpy = np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class _TorchStateAtLoading:
    def __reduce__(self) -> tuple[object, ...]:
        return torch.get_rng_state, ()


class HoldsEnv:
    """Unpickling an rl4co env overwrites torch's random state. Its holder puts that back."""

    def __getstate__(self) -> tuple[object, dict[str, object]]:
        return _TorchStateAtLoading(), vars(self)

    def __setstate__(self, state: tuple[torch.Tensor, dict[str, object]]) -> None:
        torch.set_rng_state(state[0])
        vars(self).update(state[1])


def start(env: RL4COEnvBase, count: int) -> State:
    """The first states of `count` new instances; fewer if a generator's files run out."""
    instances = env.generator(batch_size=[count])
    return _state(env.reset(instances))


def step(env: RL4COEnvBase, state: State, actions: np.ndarray) -> State:
    """The next state. It may change `state` and `actions` in place."""
    return _state(env.step(_tensordict({**state, "action": actions}))["next"])


def final_reward(env: RL4COEnvBase, state: State, actions: np.ndarray) -> np.ndarray:
    """The reward of finished instances, which took these `[instances, steps]` actions."""
    if env.name == "ffsp" and np.isinf(state["reward"]).any():
        # It works out its reward only in a step that finds the whole batch done.
        state = step(env, state, state["action_mask"].argmax(-1))
    reward = env.get_reward(_tensordict(state), torch.from_numpy(actions))
    return np.reshape(reward.numpy(force=True), len(actions))


def _tensordict(state: State) -> TensorDictBase:
    tensors = {key: torch.from_numpy(array) for key, array in state.items()}
    return unchecked_tensordict(tensors, tensors["done"].shape[:1])


def _state(td: TensorDictBase) -> State:
    state = {key: value.numpy(force=True) for key, value in td.items() if key != "action"}
    # These two come as [n] or [n, 1], and in MCP as [n, n].
    state["done"] = state["done"].reshape(len(td), -1)[:, :1]
    if "reward" in state:
        state["reward"] = state["reward"].reshape(len(td), -1)[:, 0].astype(np.float32)
    return state
