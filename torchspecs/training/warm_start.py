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
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.networks.shaped.choice import SHAPED
from torchspecs.policy.group_net import GroupNet, Nets
from torchspecs.spec.records import as_record
from torchspecs.storage.fit import check_fit, record_hooks, turns_off_task_rule
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import require_code
from torchspecs.storage.network_shapes import network_shape
from torchspecs.storage.weights import critic_weights, load_critics_that_fit, load_weights
from torchspecs.torchrl.policies.base import PolicyBase, actors_of
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy
from torchspecs.training.config import OF_THE_LAYERS
from torchspecs.training.network_config import common_kind, network_records, networks_of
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

    @classmethod
    def of(cls, init: object, net: Nets, mask_hook: Rules) -> "WarmStart":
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
        networks = networks_of(init)
        options["network"] = common_kind(networks)
        spec = actors[0].spec
        content = {
            "task": None,
            "specs": as_record(spec),
            "needs": ["dependent"] if any(spec.masking.dependent.values()) else [],
            "hooks": record_hooks({actor.group.name: actor.hooks for actor in actors}),
            "options": trained_with,
            "networks": network_records(networks),
            "policy": init.state_dict(),
            "critics": critic_weights(init),
        }
        return cls(content, options, net)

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
    found = [_shape_of(net.net) for net in nets]
    if not found[0] or any(each != found[0] for each in found):
        return {"normalize": normalizes}
    return {**found[0], "normalize": None if normalizes else False}


def _shape_of(net: nn.Module) -> dict[str, Any]:
    """The options that build one of our networks; empty for the user's."""
    if isinstance(net, ShapedNet) and type(net) in SHAPED.values():
        return {"share_params": True, "recurrent": None, "hidden": net.hidden}
    shape = network_shape(net)
    return shape["options"] if shape else {}
