"""A batch of OpenSpiel games. Chance moves are made inside `reset` and `step`."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from torchspecs._extras import require
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import IllegalActionError, SimulatorError, SpecError, listed
from torchspecs.simulators.openspiel.games import SpielGames, player_name
from torchspecs.simulators.openspiel.view import View

if TYPE_CHECKING:
    import pyspiel

_SEED_PARAMETERS = ("rng_seed", "seed")
_MOST_DEALS = 1000


class Match:
    """One env's `game`, and the `state` that it is in.

    Attributes:
        legal: The legal moves of each player who acts next.
    """

    def __init__(self, game: pyspiel.Game) -> None:
        self.game = game
        self.state = game.new_initial_state()
        self.legal: dict[int, list[int]] = {}
        self._paid: list[float] = []
        self._random = random.Random()
        self._seed(random.SystemRandom().getrandbits(31))

    def _seed(self, seed: int) -> None:
        self._random.seed(seed)
        kind = self.game.get_type()
        # Such a game draws for itself, and by default every copy of it draws the same.
        if kind.chance_mode.name == "SAMPLED_STOCHASTIC":
            for name in set(_SEED_PARAMETERS) & set(kind.parameter_specification):
                parameters = {**self.game.get_parameters(), name: seed % 2**31}
                self.game = require("pyspiel", "openspiel").load_game(kind.short_name, parameters)

    def begin(self, seed: int | None) -> None:
        """Start a game. A deal that ends it before anyone has moved is made again."""
        if seed is not None:
            self._seed(seed)
        self._paid = [0.0] * self.game.num_players()
        for _ in range(_MOST_DEALS):
            self.state = self.game.new_initial_state()
            self._advance()
            if self.legal:
                return
        raise SimulatorError(f"{self.game} ends before any player moves. Check its parameters.")

    def play(self, moves: Sequence[int]) -> list[float]:
        """Make the moves of those who act, from one per player. Returns each player's reward."""
        state = self.state
        for player, legal in self.legal.items():
            if moves[player] not in legal:  # OpenSpiel would play some of these, or crash.
                raise IllegalActionError(
                    f"player {player} of {self.game} took action {moves[player]}; allowed:"
                    f" {listed(legal, 20)}. OpenSpiel has no rule for an illegal move, so keep the"
                    " mask, and sample with ts.MaskedPolicy or env.rand_action()."
                )
        if state.is_simultaneous_node():
            # OpenSpiel expects action 0 from a player who has no move.
            state.apply_actions([move * (at in self.legal) for at, move in enumerate(moves)])
        else:
            state.apply_action(moves[state.current_player()])
        self._advance()
        # Not `rewards()`, which forgets what was paid before a chance move.
        before = self._paid
        self._paid = state.returns()
        return [new - old for new, old in zip(self._paid, before, strict=True)]

    def _advance(self) -> None:
        state = self.state
        while state.is_chance_node():
            outcomes, chances = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(self._random.choices(outcomes, chances)[0])
        player = state.current_player()
        if player >= 0:
            self.legal = {player: state.legal_actions()}
        else:
            players = () if state.is_terminal() else range(state.num_players())
            moves = {player: state.legal_actions(player) for player in players}
            self.legal = {player: legal for player, legal in moves.items() if legal}

    def render(self) -> str:
        """The whole state as text, hidden cards included."""
        return str(self.state)


class OpenSpielBatch(Adapter):
    """Several players are the group "player". One who waits keeps the last observation."""

    mask_source = "legal_actions()"

    def __init__(self, games: Sequence[pyspiel.Game]) -> None:
        game = games[0]
        self.view = View(game)
        players = game.num_players()
        if self.view.actions < 1:
            raise SpecError(f"OpenSpiel's {game} does not number its moves. Choose another game.")
        self._name, shape = (
            ("player", (len(games), players)) if players > 1 else ("", (len(games),))
        )
        actions = spaces.Discrete(self.view.actions)
        self._group = AgentGroup(shape, self.view.space(), actions, independent=players > 1)
        super().__init__(list(map(Match, games)), {self._name: self._group})
        if players > 1:
            self.group_map = {self._name: list(map(player_name, range(players)))}
            self.turn_based = game.get_type().dynamics.name == "SEQUENTIAL"

    @property
    def is_contest(self) -> bool:
        return self._group.size > 1

    def games(self) -> SpielGames | None:
        return SpielGames(self.simulator.game, self.simulators) if self.is_contest else None

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        for env, seed in zip(envs, seeds, strict=True):
            self.simulators[env].begin(seed)
        self._show(envs)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        group = self._group
        matches = self.simulators
        # A finished env stays as it ended, so that the others of a batch can play on.
        envs = [env for env in envs if matches[env].legal]
        if not envs:
            return
        moves = group.actions.each(actions[self._name])
        size = group.size
        rewards = [matches[env].play(moves[env * size : (env + 1) * size]) for env in envs]
        group.pay(group.rows_of(envs), rewards)
        self._show(envs)

    def _show(self, envs: list[int]) -> None:
        """Store who acts in these envs, what they see and what they may do."""
        group = self._group
        size = self._group.size
        rows = group.rows_of(envs)
        over = [not self.simulators[env].legal for env in envs]
        seen = []
        tensors = []
        active = np.zeros(len(rows), bool)
        masks = np.ones((len(rows), group.mask_size), bool)
        for at, env in enumerate(envs):
            match = self.simulators[env]
            for player, legal in match.legal.items():
                row = at * size + player
                active[row] = True
                masks[row] = False
                masks[row].put(legal, True)
                seen.append(env * size + player)
                tensors.append(getattr(match.state, self.view.method)(player))
        if seen:
            shaped = np.array(tensors, np.float32).reshape(len(seen), *self.view.shape)
            group.write(seen, {"observation": shaped})
        group.write(rows, {"action_mask": masks})
        self.root.finish(envs, over, [False] * len(envs))
        if size > 1:
            group.write(rows, {"active": active, "seat": np.array(rows) % size})
            group.finish(rows, np.repeat(over, size), np.zeros(len(rows)))

    def render_problem(self) -> str | None:
        return "OpenSpiel draws its games only as text. Watch one with `torchspecs play`."
