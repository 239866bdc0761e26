"""`init`: the run or the policy that a new run starts from."""

import copy
import os
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.errors import RunError, SetupError
from torchspecs.evaluation.policy_env import remembered
from torchspecs.masks.rules import Rules
from torchspecs.networks.inputs import CategoryLayer
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.networks.shaped.choice import SHAPED
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.policy.group_net import OUR_NETWORKS, GroupNet, Nets
from torchspecs.policy.q_policy import MaskedQPolicy
from torchspecs.spec.records import as_record
from torchspecs.storage.fit import check_fit, turns_off_task_rule
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import require_code
from torchspecs.storage.lost_limits import record_hooks
from torchspecs.storage.weights import load_critics_that_fit, load_weights
from torchspecs.training.choosing import OF_THE_LAYERS
from torchspecs.training.designs import (
    Designs,
    common_kind,
    design_records,
    designs_of,
    stored_designs,
)
from torchspecs.training.options import SELECTION, Options

# The options that decide which weights there are.
_SHAPING = ("algorithm", "network", "normalize", *OF_THE_LAYERS)


@dataclass(frozen=True)
class WarmStart:
    """Weights, as a checkpoint holds them; the options that they imply; and the net to train.

    Attributes:
        origin: What the new run records: the path of the old one, or True for a policy.
    """

    content: dict[str, Any]
    options: dict[str, Any]
    net: Nets
    origin: str | bool = True

    @property
    def designs(self) -> Designs:
        return stored_designs(self.content)

    @classmethod
    def of(cls, init: Any, net: Nets, mask_hook: Rules) -> "WarmStart":
        """A policy is left as it is: its own net, if it has one, is copied."""
        if isinstance(init, str | os.PathLike):
            content = RunFolder(init).read()
            require_code(content, net=net, mask_hook=mask_hook)
            options = {name: content["options"].get(name) for name in _SHAPING + SELECTION}
            return cls(content, options, net, str(init))
        if not isinstance(init, PolicyBase):
            raise SetupError(
                f"init is a {type(init).__name__}; expected a run folder, a ts.MaskedPolicy or a"
                " ts.MaskedQPolicy. Of a result, pass its `policy`. A bare network is a `net`."
            )
        actors = actors_of(init)
        if mask_hook is None and any(actor.hooks for actor in actors):
            raise SetupError("the policy in `init` has a hook. Pass that too, as `mask_hook`.")
        trained_with = remembered(init)["options"]
        options = {name: trained_with.get(name) for name in SELECTION}
        options |= _options_of([actor.net for actor in actors])
        by_class = "dqn" if isinstance(init, MaskedQPolicy) else "ppo"
        options["algorithm"] = trained_with.get("algorithm", by_class)
        if net is None and "hidden" not in options:
            net = copy.deepcopy({actor.group.name: actor.net.net for actor in actors})
        content = {"task": None, "specs": as_record(actors[0].spec)}
        has_dependent_rule = any(set(actor.dependent) - set(actor.hooks) for actor in actors)
        content["needs"] = ["dependent"] if has_dependent_rule else []
        content["hooks"] = record_hooks({actor.group.name: actor.hooks for actor in actors})
        content["options"] = trained_with
        options["network"] = common_kind(designs_of(init))
        content["networks"] = design_records(designs_of(init))
        critics = [actor.critic and actor.critic.state_dict() for actor in actors]
        return cls({**content, "policy": init.state_dict(), "critics": critics}, options, net)

    def require_algorithm(self, name: str) -> None:
        """Raise if this algorithm reads the net's outputs as something else."""
        own = ALGORITHMS[self.options["algorithm"]].output
        if ALGORITHMS[name].output != own:
            fitting = [other for other, kind in ALGORITHMS.items() if kind.output == own]
            raise SetupError(
                f"the net in `init` gives {own!r}, and {name} learns {ALGORITHMS[name].output!r}."
                f" Choose one of {fitting} as the algorithm."
            )

    def load_into(
        self, policy: PolicyBase, env: EnvBase, mask_hook: Rules, options: Options
    ) -> None:
        """Copy the weights and the statistics. A critic with other layers starts untrained."""
        is_off = turns_off_task_rule(self.content["options"], options)
        try:
            check_fit(self.content, env, mask_hook, rows_may_differ=True, without_task_rule=is_off)
            load_weights(policy, self.content["policy"])
        except RunError as error:
            raise RunError(f"cannot start from `init`: {error}") from error.__cause__
        load_critics_that_fit(policy, self.content["critics"])


def _options_of(nets: list[GroupNet]) -> dict[str, Any]:
    """The options that build these nets again; if none do, only `normalize`."""
    normalizes = any(net.normalizer is not None for net in nets)
    found = [
        _shape_of(net) if type(net.net) in (*OUR_NETWORKS, *SHAPED.values()) else {} for net in nets
    ]
    if not found[0] or any(each != found[0] for each in found):
        return {"normalize": normalizes}
    return {**found[0], "normalize": None if normalizes else False}


def _shape_of(owner: GroupNet) -> dict[str, Any]:
    net = owner.net.copies[0] if owner.per_agent else owner.net
    options = {"share_params": not owner.per_agent, "recurrent": None}
    if isinstance(net, ShapedNet):
        return {**options, "hidden": net.hidden}
    layers = [*net.body, net.head[0]] if isinstance(net, RecurrentNetwork) else [*net.head]
    hidden = [layer.out_features for layer in layers if isinstance(layer, nn.Linear)][:-1]
    if isinstance(net, RecurrentNetwork):
        cell = "lstm" if len(net.state_keys) == 2 else "gru"
        return {**options, "hidden": (*hidden, net.size), "recurrent": cell}
    first = [net.encoder.weight.shape[1]] if isinstance(net.encoder, CategoryLayer) else []
    return {**options, "hidden": (*first, *hidden)}
