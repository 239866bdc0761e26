"""What BenchMARL cannot do, refused with the reason."""

from collections.abc import Mapping

from benchmarl.algorithms.common import AlgorithmConfig
from torchrl.envs import EnvBase

from torchspecs.envs.preprocessing import find_preprocessing
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Bounds, Dependent, Rule
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.envs.wrapped import transforms_in
from torchspecs.torchrl.masking.transform import MaskTransform


def checked_for_benchmarl(env: EnvBase) -> EnvBase:
    """Return a masked env, or raise if BenchMARL cannot act in it.

    It takes one integer action per agent, or one continuous vector.
    """
    groups = groups_of(env).values()
    for group in groups:
        part = group.parts[0]
        if len(group.parts) > 1 or len(group.branches) > 1:
            kind = "hybrid" if group.spec.continuous_size else "multi-discrete"
            raise SetupError(
                f"{group} has a {kind} action, {group.spec}, and BenchMARL takes one discrete or"
                " one continuous action per agent. Merge the branches into one Discrete action, or"
                " train with ts.train."
            )
        if group.prefix and group.branches and (part.shape or "one_hot" in part.form):
            raise SetupError(
                f"the action of {group} is one-hot or has an axis of its own, and BenchMARL takes"
                " one integer per agent. Create the env with `categorical_actions=True`."
            )
    if not any(group.branches for group in groups):
        raise SetupError(
            "this task has continuous actions only, so there is nothing to mask. Create it with"
            " discrete actions, or use BenchMARL's own Experiment."
        )
    for transform in transforms_in(env, MaskTransform):
        check_functions(transform.rules)
    return env


def check_algorithm(config: AlgorithmConfig) -> None:
    """Raise for an algorithm that has no discrete actions."""
    if not config.supports_discrete_actions():
        raise SetupError(
            f"{type(config).__name__} takes continuous actions only, which have no mask. Use IQL,"
            " VDN, QMIX, IPPO, MAPPO, ISAC or MASAC."
        )


def check_statistics(env: EnvBase) -> None:
    """Raise for running statistics, of which training and evaluation would each have their own."""
    running = find_preprocessing(env).running
    if running:
        name = running[0]
        raise SetupError(
            f"the task's {name} keeps running statistics, which BenchMARL neither shares with its"
            " evaluation env nor stores, so the policy would be judged on other inputs than it"
            " learned from. Use fixed ones: ObservationNorm(loc, scale, in_keys,"
            " standard_normal=True)."
        )


def check_functions(by_group: Mapping[str, list[Rule]]) -> None:
    """Raise for a rule or hook whose result BenchMARL's samplers would ignore."""
    for rules in by_group.values():
        for rule in rules:
            if isinstance(rule, Bounds | Dependent):
                raise SetupError(
                    f"BenchMARL's samplers read nothing but a plain mask, so they would ignore"
                    f" {type(rule).__name__}({rule.name}). Pass a function that returns a mask, or"
                    " train with ts.train."
                )
