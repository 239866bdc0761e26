"""A Godot game with the Godot RL Agents plugin, as a TorchRL env."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs.envs.godot.connection import GodotLink, each_agent, field
from torchspecs.envs.godot.spaces import Team, agent_count, teams_of
from torchspecs.envs.group_specs import done_flags, done_spec
from torchspecs.errors import SetupError, SimulatorError

_EDITOR_PORT = 11008
_log = logging.getLogger(__name__)

Word = str | os.PathLike[str]


class GodotEnv(EnvBase):
    """Listens for a game that uses the Godot RL Agents plugin, and steps it.

    Each of the game's agents is one env of the batch, with its observations under their own names
    and its actions under `("action", name)`. Where agents have several policy names, there is no
    batch and each name is a group. The observation `"action_mask"` is the game's mask: 1 for
    allowed, over the discrete actions in the order of their declaration. `with_mask` enforces it.

    Args:
        game: The exported game's executable, or a whole command as a list. Without one, the env
            waits for you to press Play in the editor.
        port: Where to listen: by default a free port for `game`, and 11008 for the editor.
        host: The address to listen on. The protocol has no authentication.
        timeout: Seconds to wait for the game to connect, and then for each of its replies.
        seed: Seeds `game` as it starts. The protocol cannot seed it later.
        show_window: Let `game` render, which camera observations need.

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
            self._describe(link)
        except BaseException:
            link.close()
            raise

    def _describe(self, link: GodotLink) -> None:
        info = link.greet()
        count = agent_count(info)
        # Only an observation shows whether the game sends a mask.
        first = each_agent(link.ask({"type": "reset"}, "reset"), "obs", count, dict)
        teams = teams_of(info, first)
        super().__init__(device="cpu", batch_size=(count,) if len(teams) == 1 else ())
        self._link, self._teams, self._count = link, teams, count
        self._finished = torch.zeros(count, 1, dtype=torch.bool)
        # Read before the specs are built, so that a declared size is one that really arrives.
        self._latest = {team: team.read(first) for team in teams.values()}
        observations = self._spec(Team.observation_spec)
        for name, team in () if self.batch_size else teams.items():
            shape = torch.Size([len(team.agents)])
            observations[name, "active"] = Categorical(2, shape, dtype=torch.bool)
        self.observation_spec = observations
        self.full_action_spec = self._spec(Team.action_spec)
        reward = Composite(reward=Unbounded(torch.Size([1])))
        self.full_reward_spec = self._spec(lambda team: reward.expand(len(team.agents)).clone())
        flags = self._spec(lambda team: done_spec(len(team.agents)))
        self.full_done_spec = flags if self.batch_size else flags.update(done_spec())
        self.is_closed = False

    def _spec(self, of_team: Callable[[Team], Composite]) -> Composite:
        by_name = {name: of_team(team) for name, team in self._teams.items()}
        return by_name.popitem()[1] if self.batch_size else Composite(by_name)

    def _observe(self, reply: dict[str, Any]) -> None:
        sent = each_agent(reply, "obs", self._count, dict)
        self._latest = {team: team.read(sent) for team in self._teams.values()}

    def _tensordict(self, ended: torch.Tensor, reward: torch.Tensor | None) -> TensorDictBase:
        by_name = {}
        for name, team in self._teams.items():
            entries = {key: value.clone() for key, value in self._latest[team].items()}
            entries |= done_flags(ended[team.agents])
            if reward is not None:
                entries["reward"] = reward[team.agents]
            by_name[name] = TensorDict(entries, [len(team.agents)], device=self.device)
        if self.batch_size:
            return by_name.popitem()[1]
        for group in by_name.values():
            # No reset follows a group's "done": the agent acts on the state that came with it.
            group["active"] = torch.ones(group.shape, dtype=torch.bool)
        never = torch.zeros(1, dtype=torch.bool)
        return TensorDict(by_name | done_flags(never), [], device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        marks = None if tensordict is None else tensordict.get("_reset", None)
        # The game restarts a finished agent itself: it sent the new observation with "done".
        if marks is None or (marks.reshape(-1, 1) & ~self._finished).any():
            if marks is not None and not marks.all():
                raise SetupError(
                    "some agents are to be reset in the middle of their episodes, but the Godot"
                    " protocol resets all or none. End episodes in the game, by setting `done`,"
                    " and not with a step limit in Python."
                )
            self._observe(self._link.ask({"type": "reset"}, "reset"))
            self._finished = torch.zeros_like(self._finished)
        else:
            self._finished = self._finished & ~marks.reshape(-1, 1)
        return self._tensordict(torch.zeros_like(self._finished), None)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        marks = tensordict.get("_step", None)
        if marks is not None and not marks.all():
            raise SetupError(
                "some agents are to sit this step out, but a Godot game moves all of them. Roll out"
                " with break_when_any_done=False, and not with break_when_all_done."
            )
        actions: dict[int, Any] = {}
        for name, team in self._teams.items():
            actions |= team.actions(tensordict if self.batch_size else tensordict.get(name))
        message = {"type": "action", "action": [actions[agent] for agent in range(self._count)]}
        reply = self._link.ask(message, "step")
        rewards = each_agent(reply, "reward", self._count, int | float)
        if not all(abs(reward) <= torch.finfo(torch.float32).max for reward in rewards):
            raise SimulatorError(
                f"the game sent the rewards {rewards!r:.80}; expected finite numbers. Check"
                " get_reward() for a division by zero."
            )
        ended = each_agent(reply, "done", self._count, int | float)
        self._observe(reply)
        self._finished = torch.tensor([[bool(flag)] for flag in ended])
        return self._tensordict(self._finished, torch.tensor([[float(r)] for r in rewards]))

    def _set_seed(self, seed: int | None) -> None:
        """A game takes its seed once, as it starts."""

    def call(self, method: str) -> list[Any]:
        """Call a method without arguments on every AIController, and return what each returns."""
        reply = self._link.ask({"type": "call", "method": method}, "call")
        return field(reply, "returns")

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Tell the game to quit."""
        self._link.close()
        self.is_closed = True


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
