"""`torchspecs play`: one game between a person and a policy."""

import re
import shutil
import textwrap

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._text import printable
from torchspecs.algorithms.returns.advantage import agent_rewards
from torchspecs.cli import printing
from torchspecs.cli.moves import Menu
from torchspecs.envs.base import Layer, Layered
from torchspecs.envs.collect import collect, done_envs
from torchspecs.envs.games import Games
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.evaluation.evaluator import Evaluator
from torchspecs.games.opponents.base import Move, MoveByMove
from torchspecs.games.opponents.config import require_game
from torchspecs.games.outcomes import outcome
from torchspecs.games.seats import Seats
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.torchrl.envs.engine import env_of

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
        word = seat.strip().lower()
        if word not in (*names, *numbers):
            known = [*map(str, self.agents), *numbers]
            raise UnknownNameError(unknown_name("seat", seat, known))
        self.seat = (names if word in names else numbers).index(word)

    def show_board(self) -> None:
        board = self.games.board(0, self.agents[self.seat])
        if board:
            printing.say_lines(f"\n{_COLOURS.sub('', board).rstrip()}".expandtabs())

    def choose(self, state: Batch, group: Group, env: int, agent: int) -> Move:
        legal = state[group.mask_key][env, agent].nonzero().flatten().tolist()
        menu = Menu(
            {move: self.games.move_name(env, self.agents[self.seat], move) for move in legal}
        )
        self.show_board()
        _list(menu.entries())
        while True:
            typed = input("Your move: ")
            if typed.strip().lower() in _QUIT:
                raise EOFError
            answer = menu.read(typed)
            if isinstance(answer, int):
                return Move([answer])
            if typed.strip():
                printing.say(answer)
            _list(menu.entries())


def _list(moves: list[str]) -> None:
    # A line may break between moves, and not inside one.
    text = ", ".join(printable(move).replace(" ", "\0") for move in moves)
    width = shutil.get_terminal_size().columns
    lines = textwrap.wrap(
        f"Legal moves: {text}", width, break_long_words=False, break_on_hyphens=False
    )
    print("\n".join(lines).replace("\0", " "))


def play_game(evaluator: Evaluator, seat: str) -> None:
    """Play to the end, or until the person quits. The policy has all the other seats."""
    require_game(evaluator.env, "`play`")
    person = Person(evaluator.env, seat)
    announcer = _Announcer(person)
    announced = Layered(env_of(evaluator.env, shows_endings=True), announcer)
    env = Layered(announced, Seats(person, opponent_seat=person.seat))
    printing.say(f"You are {person.agents[person.seat]}. Type a move, or q to quit.")
    state = None
    try:
        with evaluator.exploration():
            act = evaluator.act()
            while not announcer.is_over:
                _, state = collect(env, act, 1, state)
    except (EOFError, KeyboardInterrupt):
        print("\nThe game was left unfinished.")


class _Announcer(Layer):
    """Tells the person of each move, and of the result."""

    def __init__(self, person: Person) -> None:
        self.is_over = False
        self._person = person
        self._returns = torch.zeros(len(person.agents), dtype=torch.float64)

    def before_step(self, actions: Batch) -> Batch:
        person = self._person
        for name, group in person.groups.items():
            moves = group.read_actions(actions).discrete.flatten().tolist()
            active = actions[group.active_key].flatten().tolist()
            for agent, move, acts in zip(person.group_map[name], moves, active, strict=True):
                if acts and agent == person.agents[person.seat]:
                    printing.say(f"You play {person.games.move_name(0, agent, move)}.")
                elif acts and person.games.shows_moves:
                    printing.say(f"{agent} plays {person.games.move_name(0, agent, move)}.")
                elif acts:
                    printing.say(f"{agent} moves.")
        return actions

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        paid = [agent_rewards(group, state).flatten() for group in self._person.groups.values()]
        self._returns += torch.cat(paid).cpu()
        if done_envs(state) is not None:
            self.is_over = True
            self._announce_result()
        return state

    def _announce_result(self) -> None:
        person = self._person
        person.show_board()
        returns = self._returns.tolist()
        scores = [f"{agent} {total:g}" for agent, total in zip(person.agents, returns, strict=True)]
        result = outcome(returns[person.seat], returns)
        # Equal returns other than 0 may be a draw, or a team's score.
        ending = _ENDINGS[result] if result or not any(returns) else "The game is over."
        printing.say(f"{ending} Returns: {', '.join(scores)}.")
