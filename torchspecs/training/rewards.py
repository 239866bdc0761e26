"""Whether each of an env's rewards belongs to the agent that is to learn from it."""

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.actions.groups import Group, groups_of
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import each_transform
from torchspecs.errors import SetupError, listed

_TURN_NAMES = ("turn", "current_player", "active_player", "to_move", "to_play")
_SELF_PLAY = (
    "For self-play, give each player its own action and reward, as a PettingZoo game does:"
    ' ts.train("pettingzoo/tictactoe") is an example.'
)


def check_rewards(env: EnvBase, batch: TensorDictBase) -> None:
    """Raise if a group has no reward in a batch from `env`, and warn if it seems the wrong one."""
    groups = list(groups_of(env).values())
    # A transform may write a reward that no spec declares, so the batch is asked.
    _refuse_unpaid(groups, set(batch.get("next").keys(True)), env.reward_keys)
    if problem := _known_problem(env) or _shared_turns(groups, batch):
        warn_caller(problem)


def _refuse_unpaid(groups: list[Group], present: set[NestedKey], keys: list[NestedKey]) -> None:
    for group in groups:
        if group.key("reward") in present or "reward" in present:
            continue
        found = f"{group} has no reward at {group.key('reward')!r}; the env pays {listed(keys, 4)}."
        rename = f"TransformedEnv(env, RenameTransform([{keys[0]!r}], [{group.key('reward')!r}]))"
        if len(keys) > len(groups) == 1:
            raise SetupError(
                f"{found} Several rewards behind one action mean that players take turns at it, or"
                f" that there are several objectives. {_SELF_PLAY} If the env plays the opponents"
                " itself, as TicTacToeEnv(single_player=True) does, pick the learner's reward:"
                f" {rename}."
            )
        raise SetupError(f"{found} Move the group's reward there, as in {rename}.")


def _known_problem(env: EnvBase) -> str | None:
    written = {key for part in each_transform(env) for key in getattr(part, "out_keys", None) or ()}
    if not written.isdisjoint(env.reward_keys):  # The user has corrected it.
        return None
    simulation = simulation_of(env)
    running = simulation.workers.running() if simulation.workers else []
    return _known_problem(running[0]) if running else simulation.reward_problem


def _shared_turns(groups: list[Group], batch: TensorDictBase) -> str | None:
    """The problem, if a single agent's batch shows players who take turns."""
    if len(groups) > 1 or groups[0].agent_shape:
        return None
    for key in map(groups[0].key, _TURN_NAMES):
        now, following = batch.get(key, None), batch.get(("next", key), None)
        if not all(isinstance(t, Tensor) and t.numel() == batch.numel() for t in (now, following)):
            continue
        # A count of turns only rises, and a steering angle is no whole number.
        if (following > now).any() and (following < now).any() and (now == now.long()).all():
            return (
                f"The observation {key!r} goes back and forth, as if players took turns at one"
                " action. train takes them for one agent and maximises the sum of their rewards, so"
                f" opponents would learn to help each other. {_SELF_PLAY}"
            )
    return None
