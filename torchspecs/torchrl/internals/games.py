"""Uses of the internals of TorchRL's `ChessEnv` and `OpenSpielWrapper`, to mend their faults."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Categorical


def fit_legal_moves_spec(chess: Any) -> None:
    """Give "legal_moves" the length that it has: TorchRL declares 218 entries, and writes 219."""
    if not chess.include_legal_moves:
        return
    shape = chess._legal_moves_to_index(board=chess.board, pad=True).shape
    for name in ("full_observation_spec", "full_state_spec"):
        spec = getattr(chess, name).clone()
        if (old := spec["legal_moves"]).shape != shape:
            low, high = old.space.low.min(), old.space.high.max()
            spec["legal_moves"] = Bounded(low, high, shape, old.device, old.dtype)
            setattr(chess, name, spec)


def mend_open_spiel(wrapper: Any) -> None:
    """Make the wrapper say who acts and what each player may do, in the shapes of its specs."""
    if "_make_td_out" in vars(wrapper):
        return
    wrapper._make_td_out = partial(_state_of, wrapper)
    wrapper._set_seed = partial(_seed, wrapper)
    if wrapper.parallel:
        wrapper._update_action_mask = partial(_mask_every_player, wrapper)
        wrapper._update_action_mask()
    observations = wrapper.observation_spec.clone()
    for group, agents in wrapper.group_map.items():
        observations[group, "active"] = Categorical(2, (len(agents),), wrapper.device, torch.bool)
    wrapper.observation_spec = observations


def _seed(wrapper: Any, seed: int | None) -> None:
    with suppress(NotImplementedError):  # From releases that have only games without chance.
        type(wrapper)._set_seed(wrapper, seed)


def _state_of(wrapper: Any, exclude_reward: bool = False) -> TensorDictBase:
    td = type(wrapper)._make_td_out(wrapper, exclude_reward=exclude_reward)
    player = wrapper.current_player()
    for group, agents in wrapper.group_map.items():
        if not exclude_reward:  # TorchRL leaves out the last axis, which fails in a batched env.
            td.set((group, "reward"), td.get((group, "reward")).reshape(-1, 1))
        numbers = [wrapper.agent_names_to_indices_map[agent] for agent in agents]
        active = [wrapper.parallel or number == player for number in numbers]
        td.set((group, "active"), torch.tensor(active, device=wrapper.device))
    return td


def _mask_every_player(wrapper: Any) -> None:
    """Where all players move at once, TorchRL allows each of them only action 0."""
    state = wrapper._env
    for group, agents in wrapper.group_map.items():
        mask = torch.zeros(len(agents), state.num_distinct_actions(), dtype=torch.bool)
        for row, agent in zip(mask, agents, strict=True):
            # OpenSpiel expects action 0 from a player who has no move.
            row[state.legal_actions(wrapper.agent_names_to_indices_map[agent]) or 0] = True
        wrapper.full_action_spec[group, "action"].update_mask(mask.to(wrapper.device))
