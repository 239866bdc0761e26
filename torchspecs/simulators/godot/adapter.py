"""A Godot game with the Godot RL Agents plugin, as a TorchRL env."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.infos import InfoReader
from torchspecs.errors import SetupError, SimulatorError
from torchspecs.simulators.godot.connection import GodotLink, Message, each_agent
from torchspecs.simulators.godot.key_order import ActionOrder
from torchspecs.simulators.godot.resets import Resetter
from torchspecs.simulators.godot.spaces import agent_count, groups_of_game
from torchspecs.torchrl.envs.adapter_env import AdapterEnv

_EDITOR_PORT = 11008
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_log = logging.getLogger(__name__)

Word = str | os.PathLike[str]


class GodotEnv(AdapterEnv):
    """Listens for a game that uses the Godot RL Agents plugin, and steps it.

    Each of the game's agents is one env of the batch, with its observations under their own names
    and its actions under `("action", name)`. Where agents have several policy names, there is no
    batch and each name is a group. The observation `"action_mask"` is the game's mask, 1 for
    allowed: a dictionary by action name, or one array over the discrete actions in the order of
    their declaration. `with_mask` enforces it.

    Args:
        game: The exported game's executable, or a whole command as a list. Without one, the env
            waits for you to press Play in the editor.
        port: Where to listen: by default a free port for `game`, and 11008 for the editor.
        host: The address to listen on. The protocol has no authentication.
        timeout: Seconds to wait for the game to connect, and then for each of its replies.
        seed: Seeds `game` as it starts. The protocol cannot seed it later.
        show_window: Let `game` render, which camera observations need.
        action_order: For a game that sorts JSON keys, as Godot 3 does: the names in
            `get_action_space()`, as declared. With several policy names, one list for each.

    Raises:
        SimulatorError: The game does not connect, hangs, quits or breaks the protocol.
    """

    def __init__(
        self,
        game: Word | Sequence[Word] | None = None,
        *,
        port: int | None = None,
        host: str = "127.0.0.1",
        timeout: float = 60.0,
        seed: int = 0,
        show_window: bool = False,
        action_order: ActionOrder | None = None,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise SetupError(f"timeout is {timeout!r}; expected a number of seconds above 0.")
        command = _command(game, seed, show_window)
        if port is None:
            port = 0 if command else _EDITOR_PORT
        if not command:
            _log.warning("Waiting for a Godot game on %s:%s. Press Play in the editor.", host, port)
        link = GodotLink(command, host, port, timeout)
        try:
            super().__init__(Godot(link, action_order))
        except BaseException:
            link.close()
            raise
        self._link = link

    def call(self, method: str) -> list[object]:
        """Call a method without arguments on every AIController, and return what each returns."""
        return self._link.call(method)


class Godot(Adapter):
    """Steps the game of a `GodotEnv`. A game takes its seed once, as it starts."""

    no_partial_reset = (
        "the Godot protocol resets all or none. End episodes in the game, by setting `done`, and"
        " not with a step limit in Python."
    )
    no_partial_step = "a Godot game moves all of them. Roll out with break_when_any_done=False."
    mask_source = 'obs["action_mask"]'

    def __init__(self, link: GodotLink, action_order: ActionOrder | None) -> None:
        self._link = link
        info = link.greet()
        self._count = agent_count(info)
        self._resetter = Resetter(link)
        # Only an observation shows whether the game sends a mask.
        first = each_agent(self._resetter.reset(), "obs", self._count, dict)
        self._groups = groups_of_game(info, first, action_order)
        self.unordered = tuple(name for name, group in self._groups.items() if not group.is_ordered)
        self.batched = "" in self._groups
        self.never_ends = not self.batched
        super().__init__([], self._groups, started=True)

    def _observe(self, reply: Message) -> None:
        sent = each_agent(reply, "obs", self._count, dict)
        for group in self._groups.values():
            group.update(sent)

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        self._observe(self._resetter.reset())

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        chosen: dict[int, Message] = {}
        for name, group in self._groups.items():
            chosen |= group.by_agent(actions[name])
        message = {"type": "action", "action": [chosen[agent] for agent in range(self._count)]}
        reply = self._link.ask(message, "step")
        rewards = each_agent(reply, "reward", self._count, int | float)
        if not all(abs(reward) <= _LARGEST_REWARD for reward in rewards):
            raise SimulatorError(
                f"the game sent the rewards {rewards!r:.80}; expected finite numbers. Check"
                " get_reward() for a division by zero."
            )
        each_agent(reply, "done", self._count, int | float)
        reply = self._resetter.checked(reply, [group.agents for group in self._groups.values()])
        rewards = reply["reward"]
        ended = reply["done"]
        self._observe(reply)
        for group in self._groups.values():
            group.pay(group.rows, [float(rewards[agent]) for agent in group.agents])
            group.finish(group.rows, np.take(ended, group.agents), [0] * len(group.rows))
        if self.infos and any(ended):
            self._read_infos(self.infos, reply.get("info"), ended)
        # The game restarts a finished agent itself: it sent the new observation with "done".
        self.restarted = set(np.flatnonzero(self.root.arrays["terminated"]).tolist())

    def _read_infos(self, reader: InfoReader, infos: object, ended: list[bool]) -> None:
        if not isinstance(infos, list) or len(infos) != self._count:  # Older plugins send none.
            return
        for name, group in self._groups.items():
            for index, agent in enumerate(group.agents):
                if ended[agent] and self.batched:
                    reader.ended(index, infos[agent])
                elif ended[agent]:
                    reader.ended(0, infos[agent], (name, index))

    def close(self) -> None:
        self._link.close()


def _command(game: Word | Sequence[Word] | None, seed: int, show_window: bool) -> list[str]:
    if game is None:
        return []
    words: list[Any] = list(game) if isinstance(game, list | tuple) else [game]
    if not words or not all(isinstance(word, str | os.PathLike) for word in words):
        raise SetupError(
            f"game is {game!r:.60}; expected the path of an executable, or a command as a list of"
            " strings. A port goes by name: GodotEnv(port=11008)."
        )
    program, *arguments = map(os.fspath, words)
    program = os.path.expanduser(program)
    # A bare file name would be looked for on PATH alone.
    program = os.path.abspath(program) if os.path.isfile(program) else program
    hidden = [] if show_window else ["--headless", "--disable-render-loop"]
    return [program, *arguments, *hidden, f"--env_seed={seed}"]
