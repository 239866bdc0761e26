"""Players that search: OpenSpiel's own, and a policy that guides its MCTS."""

from abc import abstractmethod
from collections.abc import Hashable

import torch
from torchrl.envs import EnvBase

from torchspecs.envs.games import Games
from torchspecs.errors import SetupError
from torchspecs.games.opponents.base import Move, MoveByMove
from torchspecs.games.search.costs import require_few_playouts, require_shallow
from torchspecs.games.search.trees import (
    Position,
    checked_simulations,
    mcts_move,
    minimax_moves,
    require_searchable,
    seeded_by_torch,
)
from torchspecs.policy.inference.positions import guide_of
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.policies.base import PolicyBase, inference_of

_MAX_CACHED_POSITIONS = 10_000
_OTHER_OPPONENTS = 'Otherwise play against "random", "pool", a run or a function.'


class _Searcher(MoveByMove):
    """`who` and `fix` are for the message if the game cannot be searched."""

    games: Games

    def __init__(self, env: EnvBase, name: str, who: str, fix: str) -> None:
        super().__init__(env, name)
        self._players = sum(group.agent_shape[0] for group in self.groups.values())
        require_searchable(self.games, self._players, who, fix)
        masking = mask_info(env)
        if masking.source_text and not masking.has_own_mask:
            raise SetupError(
                f"{who} cannot search this game: only a rule says which moves are legal, and a"
                ' search plays ahead without it. Have the env give an "action_mask".'
            )
        self._who = who
        self._is_affordable = False

    def choose(self, state: Batch, group: Group, env: int, agent: int) -> Move:
        allowed = state[group.mask_key][env, agent].nonzero().flatten().tolist()
        position = self.games.position(env)
        if not self._is_affordable:
            self._check_cost(position)
            self._is_affordable = True
        return Move([self._search(position, allowed)])

    def _check_cost(self, position: Position) -> None:
        """Raise if a search from the first position that it meets would not answer."""

    @abstractmethod
    def _search(self, position: Position, allowed: list[int]) -> int:
        """One of the `allowed` moves. Any chance in it comes from torch's generator."""


class Minimax(_Searcher):
    """Breaks ties at random."""

    def __init__(self, env: EnvBase, name: str, plies: int) -> None:
        super().__init__(env, name, f"the opponent {name}", _OTHER_OPPONENTS)
        self._plies = plies
        self._best_moves: dict[Hashable, list[int]] = {}

    def _check_cost(self, position: Position) -> None:
        require_shallow(position, self._plies, self._who)

    def _search(self, position: Position, allowed: list[int]) -> int:
        # Openings come up again and again, and take the longest to search.
        identity = self.games.identity(position)
        key = identity, tuple(allowed)
        best = self._best_moves.get(key)
        if best is None:
            best = minimax_moves(position, allowed, self._plies)
            if identity is not None and len(self._best_moves) < _MAX_CACHED_POSITIONS:
                self._best_moves[key] = best
        return best[int(torch.randint(len(best), (), device="cpu"))]


class Mcts(_Searcher):
    """Plays each leaf out at random."""

    def __init__(self, env: EnvBase, name: str, simulations: int) -> None:
        super().__init__(env, name, f"the opponent {name}", _OTHER_OPPONENTS)
        self._simulations = simulations

    def _check_cost(self, position: Position) -> None:
        require_few_playouts(position, self._simulations, self._who)

    def _search(self, position: Position, allowed: list[int]) -> int:
        return mcts_move(position, allowed, self._simulations, seeded_by_torch())


class GuidedSearch(_Searcher):
    """A trained policy gives the search its priors, and the critic its values."""

    def __init__(self, env: EnvBase, policy: object, simulations: object) -> None:
        super().__init__(env, "search", "the policy", "Leave `simulations` out.")
        self._simulations = checked_simulations(simulations)
        if not isinstance(policy, PolicyBase):
            raise SetupError(
                "only a policy from ts.train or ts.load guides a search. Leave `simulations` out."
            )
        self._guide = guide_of(inference_of(policy), self.games, self._players)

    def _search(self, position: Position, allowed: list[int]) -> int:
        return mcts_move(position, allowed, self._simulations, seeded_by_torch(), self._guide)
