"""`torchspecs play`: one game between a person and a policy."""

import re
import shutil
import textwrap
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs._text import printable
from torchspecs.algorithms.returns.advantage import agent_rewards
from torchspecs.cli import printing
from torchspecs.cli.moves import Menu
from torchspecs.envs.codecs import Arrays
from torchspecs.envs.games import Games
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.games.contest import Contest
from torchspecs.games.opponents.base import MoveByMove
from torchspecs.games.opponents.choice import require_game
from torchspecs.games.opponents.seats import Seats, seated
from torchspecs.games.outcomes import outcome
from torchspecs.spec.groups import Group
from torchspecs.torchrl.policies.base import Policy

_QUIT = ("q", "quit", "exit")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ENDINGS = {1: "You win.", 0: "It is a draw.", -1: "You lose."}


class Person(MoveByMove):
    """Is asked for each move until the answer is a legal one."""

    games: Games

    def __init__(self, env: EnvBase, seat: str) -> None:
        super().__init__(env, "at the keyboard")
        for group in self.groups.values():
            if len(group.branches) != 1 or group.spec.continuous_size:
                raise SetupError(
                    f"a person chooses one move from a list, and {group} has the actions"
                    f" {group.spec}. Give the env one Discrete action, or use `torchspecs eval`."
                )
        self.agents = [agent for name in self.groups for agent in self.group_map[name]]
        names = [str(agent).lower() for agent in self.agents]
        numbers = list(map(str, range(len(names))))
        if (word := seat.strip().lower()) not in (*names, *numbers):
            known = [*map(str, self.agents), *numbers]
            raise UnknownNameError(unknown_name("seat", seat, known))
        self.seat = (names if word in names else numbers).index(word)

    def show_board(self) -> None:
        if board := self.games.board(0, self.agents[self.seat]):
            printing.say_lines(f"\n{_COLOURS.sub('', board).rstrip()}".expandtabs())

    def choose(self, state: Arrays, group: Group, env: int, place: int) -> tuple[Any, Any]:
        legal = np.flatnonzero(state[group.mask_key][env, place]).tolist()
        menu = Menu(
            {move: self.games.move_name(env, self.agents[self.seat], move) for move in legal}
        )
        self.show_board()
        _list(menu.entries())
        while (typed := input("Your move: ")).strip().lower() not in _QUIT:
            if isinstance(answer := menu.read(typed), int):
                return (), answer
            if typed.strip():
                printing.say(answer)
            _list(menu.entries())
        raise EOFError


def _list(moves: list[str]) -> None:
    # A line may break between moves, and not inside one.
    text = ", ".join(printable(move).replace(" ", "\0") for move in moves)
    width = shutil.get_terminal_size().columns
    lines = textwrap.wrap(
        f"Legal moves: {text}", width, break_long_words=False, break_on_hyphens=False
    )
    print("\n".join(lines).replace("\0", " "))


def play_game(env: EnvBase, player: Policy, contest: Contest, seat: str) -> None:
    """Play to the end, or until the person quits. The policy has all the other seats."""
    require_game(env, "`play`")
    person = Person(env, seat)
    act = seated(contest.player(env, player), Seats(person, guest=person.seat), lambda: 0)
    printing.say(f"You are {person.agents[person.seat]}. Type a move, or q to quit.")
    mode = ExplorationType.DETERMINISTIC if contest.greedy else ExplorationType.RANDOM
    td, returns = env.reset(), np.zeros(len(person.agents))
    try:
        while not td.get("done").any():
            with torch.no_grad(), set_exploration_type(mode):
                td = act(td)
            _announce(person, td)
            following = env.step(td).get("next")
            paid = [agent_rewards(group, following).flatten() for group in person.groups.values()]
            td, returns = env.step_mdp(td), returns + torch.cat(paid).numpy(force=True)
    except (EOFError, KeyboardInterrupt):
        print("\nThe game was left unfinished.")
        return
    person.show_board()
    scores = ", ".join(
        f"{agent} {total:g}" for agent, total in zip(person.agents, returns, strict=True)
    )
    result = outcome(returns[person.seat], returns.tolist())
    # Equal returns other than 0 may be a draw, or a team's score.
    ending = _ENDINGS[result] if result or not returns.any() else "The game is over."
    printing.say(f"{ending} Returns: {scores}.")


def _announce(person: Person, td: TensorDictBase) -> None:
    for name, group in person.groups.items():
        moves = group.read_actions(td).discrete.flatten().tolist()
        active = td.get(group.active_key).flatten().tolist()
        for agent, move, acts in zip(person.group_map[name], moves, active, strict=True):
            if acts and agent == person.agents[person.seat]:
                printing.say(f"You play {person.games.move_name(0, agent, move)}.")
            elif acts and person.games.shows_moves:
                printing.say(f"{agent} plays {person.games.move_name(0, agent, move)}.")
            elif acts:
                printing.say(f"{agent} moves.")
