"""A policy in the positions of a game: OpenSpiel's states in `act`, and the guide of a search."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from torchspecs.envs.games import Games
from torchspecs.errors import NoLegalActionError, SetupError
from torchspecs.games.search.trees import (
    Guide,
    Position,
    checked_simulations,
    mcts_move,
    require_searchable,
    seeded_by_torch,
)
from torchspecs.policy.inference.calls import Inference, seat_of
from torchspecs.policy.inference.replay import Arguments, replay_of
from torchspecs.policy.inference.row_wise import NeedsGroupError
from torchspecs.simulators.openspiel.games import SpielGames, player_name
from torchspecs.simulators.openspiel.view import View, is_state

_WITHOUT = "Leave `simulations` out."
Answer = TypeVar("Answer")


def from_state(
    policy: Inference, given: Arguments, agent: Hashable
) -> tuple[Arguments, str | None]:
    """For an OpenSpiel state, what its player sees and may do; and that player."""
    state: Position = given.observation
    if state.is_terminal() or state.is_chance_node():
        why = "the game is over" if state.is_terminal() else "chance moves next"
        raise SetupError(f"nobody acts in this state: {why}. Pass a state in which a player does.")
    player = state.current_player()
    if agent is not None:
        player = seat_of(policy.actors, agent)[1] or 0
    elif player < 0:
        raise SetupError("the players move at once in this state. Say who acts, as in agent=0.")
    view = View(state.get_game())
    mask = view.mask(state, player)
    if not mask.any():
        raise SetupError(f"player {player} has no move in this state. Leave `agent` out.")
    name = player_name(player) if view.players > 1 else None
    actor, _ = seat_of(policy.actors, name)
    observation = view.observation(state, player)
    # The state knows nothing of the env's rules, so the reader asks for their result.
    if given.mask is not False and (given.mask is not None or actor.native.rules):
        limits = replay_of(actor).limits.masks(observation, given.mask, given.mask_form, ())
        mask &= limits[actor.group.mask_key].numpy().reshape(mask.shape)
    return given._replace(observation=observation, mask=mask, mask_form="allowed"), name


def guide_of(policy: Inference, games: Games, players: int) -> Guide:
    """The policy and its critic as a guide, or an error if they cannot be one.

    It serves until either of them changes.
    """
    require_searchable(games, players, "the policy", _WITHOUT)
    for actor in policy.actors.values():
        if actor.memory_keys:
            raise SetupError(f"a recurrent policy cannot guide a search. {_WITHOUT}")
        if actor.critic is None or actor.critic.is_stale:
            raise SetupError(
                "a search needs the policy's trained critic, which a policy from ts.train or"
                f" ts.load has; pass `critic=` to ts.load if it was your own. Or: {_WITHOUT}"
            )

    chances = partial(_ask, cache(policy.chances_of))
    return Guide(games, chances, partial(_ask, cache(policy.value_of)))


def _ask(
    question_to: Callable[[str], Callable[[Arguments], Answer]],
    agent: Hashable,
    observation: object,
    mask: np.ndarray,
) -> Answer:
    try:
        return question_to(str(agent))(Arguments(observation, mask, "allowed"))
    except NeedsGroupError as error:
        raise SetupError(
            "this policy cannot guide a search, which asks one player at a time:"
            f" {error.reason} {_WITHOUT}"
        ) from error
    except SetupError as error:
        raise SetupError(
            "this policy cannot guide a search, which shows it one player's observation alone:"
            f" no central critic's inputs, past frames or mission. {_WITHOUT}"
        ) from error


def searched(policy: Inference, state: Position, mask: Any, simulations: object) -> int:
    """The move that a guided search finds in an OpenSpiel state."""
    count = checked_simulations(simulations)
    if not is_state(state):
        raise SetupError(
            "a search plays ahead, which an observation cannot do. Pass the game's pyspiel.State in"
            " its place. For a PettingZoo game, ts.evaluate and `torchspecs play` can search."
        )
    if not mask.any():
        raise NoLegalActionError("`mask` forbids every legal move of this state. Allow one.")
    guide = guide_of(policy, SpielGames(state.get_game()), state.num_players())
    return mcts_move(state, np.flatnonzero(mask).tolist(), count, seeded_by_torch(), guide)
