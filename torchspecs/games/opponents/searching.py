"""Players that search: OpenSpiel's own, and a policy that guides its MCTS."""

from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.games import Games
from torchspecs.errors import SetupError
from torchspecs.games.opponents.base import MoveByMove
from torchspecs.games.search.costs import require_few_playouts, require_shallow
from torchspecs.games.search.trees import (
    Guide,
    checked_simulations,
    mcts_move,
    minimax_moves,
    require_searchable,
    seeded_by_torch,
)
from torchspecs.policy.base import PolicyBase, actors_by_group
from torchspecs.policy.inference.positions import guide_of
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.action_spec import mask_info

_MOST_REMEMBERED = 10_000


class _Searcher(MoveByMove):
    games: Games

    def __init__(self, env: EnvBase, name: str, who: str, fix: str) -> None:
        super().__init__(env, name)
        self._players = sum(group.agent_shape[0] for group in self.groups.values())
        require_searchable(self.games, self._players, who, fix)
        if (info := mask_info(env)).source_text and not info.has_own_mask:
            raise SetupError(
                f"{who} cannot search this game: only a rule says which moves are legal, and a"
                ' search plays ahead without it. Have the env give an "action_mask".'
            )
        self._random = seeded_by_torch()
        self._who = who
        self._is_affordable = False

    def choose(self, state: Batch, group: Group, env: int, place: int) -> tuple[Any, Any]:
        allowed = np.flatnonzero(state[group.mask_key].numpy()[env, place]).tolist()
        position = self.games.position(env)
        if not self._is_affordable:
            self._check_cost(position)
            self._is_affordable = True
        return (), self._search(position, allowed)

    def _check_cost(self, position: Any) -> None:
        """Raise if a search from the first position that it meets would not answer."""

    def _search(self, position: Any, allowed: list[int]) -> int:
        raise NotImplementedError


_OTHERS = 'Otherwise play against "random", "pool", a run or a function.'


class Minimax(_Searcher):
    """Breaks ties at random."""

    def __init__(self, env: EnvBase, name: str, plies: int) -> None:
        super().__init__(env, name, f"the opponent {name}", _OTHERS)
        self._plies, self._known = plies, dict[Any, list[int]]()

    def _check_cost(self, position: Any) -> None:
        require_shallow(position, self._plies, self._who)

    def _search(self, position: Any, allowed: list[int]) -> int:
        # Openings come up again and again, and take the longest to search.
        key = self.games.identity(position), tuple(allowed)
        if (best := self._known.get(key)) is None:
            best = minimax_moves(position, allowed, self._plies)
            if key[0] is not None and len(self._known) < _MOST_REMEMBERED:
                self._known[key] = best
        return int(self._random.choice(best))


class Mcts(_Searcher):
    """Plays each leaf out at random."""

    def __init__(self, env: EnvBase, name: str, simulations: int) -> None:
        super().__init__(env, name, f"the opponent {name}", _OTHERS)
        self._simulations = simulations

    def _check_cost(self, position: Any) -> None:
        require_few_playouts(position, self._simulations, self._who)

    def _search(self, position: Any, allowed: list[int]) -> int:
        return mcts_move(position, allowed, self._simulations, self._random)


class GuidedSearch(_Searcher):
    """A trained policy gives the search its priors, and the critic its values."""

    def __init__(self, env: EnvBase, policy: Any, simulations: Any) -> None:
        super().__init__(env, "search", "the policy", "Leave `simulations` out.")
        self._simulations = checked_simulations(simulations)
        if not isinstance(policy, PolicyBase):
            raise SetupError(
                "only a policy from ts.train or ts.load guides a search. Leave `simulations` out."
            )
        actors = actors_by_group(policy)
        self._guide: Guide = guide_of(actors, self.games, self._players)

    def _search(self, position: Any, allowed: list[int]) -> int:
        return mcts_move(position, allowed, self._simulations, self._random, self._guide)
