"""Whether each of an env's rewards belongs to the agent that is to learn from it."""

from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import Simulation
from torchspecs.errors import SetupError, listed
from torchspecs.spec.batch import Batch, Key, next_key
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.wrapped import each_transform

_TURN_NAMES = ("turn", "current_player", "active_player", "to_move", "to_play", "whose_turn")
_MOST_PLAYERS = 6
_SELF_PLAY = (
    "For self-play, give each player its own action and reward, as a PettingZoo game does:"
    ' ts.train("pettingzoo/tictactoe") is an example.'
)


def check_rewards(env: EnvBase, batch: Batch) -> None:
    """Raise if a group has no reward in a batch from `env`, or one that is not its own."""
    groups = list(groups_of(env).values())
    # A transform may write a reward that no spec declares, so the batch is asked.
    _refuse_unpaid(groups, set(batch.following()), env.reward_keys)
    refuse_false_returns(env)
    simulation = _uncorrected(env)
    if simulation and simulation.turn_problem:
        raise SetupError(simulation.turn_problem)
    _check_turns(groups, batch)


def refuse_false_returns(env: EnvBase) -> None:
    """Raise if the env's rewards are known not to add up to the game's return."""
    simulation = _uncorrected(env)
    if simulation and simulation.reward_problem:
        raise SetupError(simulation.reward_problem)


def _refuse_unpaid(groups: list[Group], present: set[Key], keys: list[Key]) -> None:
    for group in groups:
        if group.key("reward") in present or "reward" in present:
            continue
        if not keys:
            raise SetupError(
                f"{group} has no reward, since the env's `reward_spec` is empty. Set it, as in"
                ' `self.reward_spec = Unbounded((1,))`, and write "reward" in `_step`.'
            )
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


def _uncorrected(env: EnvBase) -> Simulation | None:
    """The simulation that pays the rewards; None if a transform of the user's rewrites them."""
    for transform in each_transform(env):
        # TorchRL's own only scale, clip or move them.
        is_users = not type(transform).__module__.startswith("torchrl.")
        if is_users and set(getattr(transform, "out_keys", None) or ()) & set(env.reward_keys):
            return None
    simulation = simulation_of(env)
    if simulation.workers is None:
        return simulation
    running = simulation.workers.running()
    if running:
        return _uncorrected(running[0])
    # Asking builds one more env, so only those are asked that may be TorchRL's games.
    if set(_TURN_NAMES).isdisjoint(env.observation_spec.keys()):
        return None
    with simulation.workers.sample() as worker:
        return _uncorrected(worker)


def _check_turns(groups: list[Group], batch: Batch) -> None:
    """Raise if a single agent's batch shows players who take turns, and warn if it may."""
    if len(groups) > 1 or groups[0].agent_shape:
        return
    for name in _TURN_NAMES:
        key = groups[0].key(name)
        steps = _whole_steps(batch, key)
        if steps is None:
            continue
        now, following = steps
        # A count of turns only rises, or only falls.
        if not ((following > now).any() and (following < now).any()):
            continue
        rename = f"TransformedEnv(ts.with_mask(env), RenameTransform([{key!r}], ['phase']))"
        problem = (
            f"observation {key!r} goes back and forth, as if players took turns at one action."
            " train takes them for one agent and maximises the sum of their rewards, so opponents"
            f" would learn to help each other. {_SELF_PLAY} If one agent makes every move, or the"
            f" players are a team, give that observation another name: {rename}."
        )
        # A "turn" may also be a direction or the hour of a clock. The other names cannot.
        names_the_player = name != "turn" or bool((following != now).all())
        if names_the_player and len(now.unique()) <= _MOST_PLAYERS:
            raise SetupError(f"the {problem}")
        warn_caller(f"The {problem}")


def _whole_steps(batch: Batch, key: Key) -> tuple[Tensor, Tensor] | None:
    """A whole number before and after each step that ends no episode; None for another entry."""
    now = batch.get(key)
    following = batch.get(next_key(key))
    if not isinstance(now, Tensor) or not isinstance(following, Tensor):
        return None
    if not now.numel() == following.numel() == batch.numel() or (now != now.long()).any():
        return None
    done = batch.get(("next", "done"))
    goes_on = slice(None) if done is None else ~done.reshape(batch.numel(), -1).any(-1)
    return now.flatten()[goes_on], following.flatten()[goes_on]
