"""The data that a policy, a `MaskHook` or a public network is pickled as, and its way back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn

import torchspecs
from torchspecs._compat.module_state import children, rebind_hooks
from torchspecs._pickling import dumps_without, loads_with
from torchspecs.errors import RunError
from torchspecs.masks.rules import Rule, is_network
from torchspecs.missions.renumbering import Renumbering
from torchspecs.networks.shaped.base import ShapedNet, shaped_net
from torchspecs.observations.layer import UnderOldNames
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import UsersCritic
from torchspecs.spec.batch import Key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.records import from_pickle_record, pickle_record
from torchspecs.spec.spec import Spec
from torchspecs.storage.contents import Contents, contents_of, put_contents, stored_tensors
from torchspecs.storage.migrations.weights import scale_to_huge_bounds
from torchspecs.storage.network_shapes import NetworkShape, network_shape
from torchspecs.storage.whole import BUILT, SAVED, Built, public_class
from torchspecs.torchrl.policies.base import PolicyBase, actor_of, actors_of
from torchspecs.training.models import add_critic, default_net
from torchspecs.training.network_config import NetworkConfig
from torchspecs.training.options import Options

# The first two releases pickled their objects as they were: see `migrations.pickles`.
VERSION = 3
RulesByGroup = Mapping[str, Sequence[Rule]]


class SavedCritic(TypedDict):
    """The arguments of `add_critic`, and what has been learned since."""

    options: Mapping[str, object]
    own: UsersCritic
    contents: Contents
    is_stale: bool


class SavedActor(TypedDict):
    """One group's part of a policy. `net` is the user's, or else the shape of a default one."""

    net: nn.Module | NetworkShape
    normalizes: bool
    scales_to_huge_bounds: bool
    critic: SavedCritic | None


class SavedPolicy(TypedDict):
    """What only a policy has. A view from `for_group` has one of its env's groups in `actors`."""

    actors: Mapping[str, SavedActor]
    validate_args: bool
    renumbering: Mapping[str, Any] | None


class Saved(TypedDict):
    """All that builds a module again.

    Attributes:
        arguments: A network's further arguments, or a `SavedPolicy`.
        in_keys: Those of a tensordict module, to which the user may have added.
        out_keys: Those that `select_out_keys` has left, if it was called.
    """

    spec: Spec
    hooks: RulesByGroup
    arguments: Any
    contents: Contents
    in_keys: list[Key]
    out_keys: list[Key] | None


def saved_state(module: nn.Module) -> dict[str, object]:
    """The attributes that the user has set, and under `SAVED` our own data."""
    built: Built = vars(module)[BUILT]
    hooks = hooks_of(module)
    arguments: Any = dict(built.arguments)
    given = users_modules(module, built.names)
    if isinstance(module, PolicyBase):
        arguments = _saved_policy(module)
        given += users_nets(arguments)
    record = {
        "version": VERSION,
        "spec": pickle_record(built.spec),
        "rules": _packed({"hooks": hooks, "dependent": built.spec.masking.dependent}),
        "arguments": arguments,
        "contents": contents_of(module, given),
        "in_keys": list(module.in_keys) if isinstance(module, TensorDictModuleBase) else [],
        "out_keys": _selected_out_keys(module),
    }
    attributes = module.__getstate__().items()
    users = {name: value for name, value in attributes if built.is_users(name, value)}
    return users | {SAVED: record}


def restore_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """The inverse of `saved_state`, on a blank object."""
    attributes = dict(state)
    record = attributes.pop(SAVED)
    if record["version"] > VERSION:
        raise RunError(
            f"this {public_class(module).__name__} was saved in format {record['version']}, newer"
            f" than the {VERSION} that this torchspecs reads. Upgrade torchspecs."
        )
    rules = _unpacked(*record["rules"])
    spec = from_pickle_record(record["spec"])
    spec = replace(spec, masking=replace(spec.masking, dependent=rules["dependent"]))
    rebuild(module, record | {"spec": spec, "hooks": rules["hooks"]}, attributes)


def rebuild(module: nn.Module, saved: Saved, attributes: Mapping[str, object]) -> None:
    """Run our constructor on a blank `module`, then give it its weights and `attributes`."""
    spec = _on_a_present_device(saved["spec"], saved["contents"])
    kind = public_class(module)
    vars(module).update(attributes)  # A subclass's methods may read them in the constructor.
    # Initialising weights that are then replaced must not advance the caller's generator.
    with torch.random.fork_rng(devices=[]):
        if isinstance(module, PolicyBase):
            _build_policy(module, spec, saved)
        else:
            if kind is torchspecs.MaskHook:
                kind.__init__(module, spec, saved["hooks"])
            else:
                vars(module).update(vars(new_network(kind, spec, saved["arguments"])))
            put_contents(module, saved["contents"])
    vars(module).update(attributes)
    if isinstance(module, TensorDictModuleBase):
        module.in_keys = list(dict.fromkeys([*module.in_keys, *saved["in_keys"]]))
        if saved["out_keys"] is not None:
            module.out_keys = saved["out_keys"]


def hooks_of(module: nn.Module) -> RulesByGroup:
    """The mask hooks of a policy or a `MaskHook`."""
    holder = dict(children(module)).get("_narrowing")
    return {} if holder is None else vars(holder)["hooks"]


def users_modules(module: nn.Module, ours: frozenset[str]) -> list[nn.Module]:
    """The submodules that are not named in `ours`, and the hooks that are modules."""
    parts = dict(children(module))
    found = [part for name, part in parts.items() if name not in ours]
    if "_narrowing" in parts:
        found += parts["_narrowing"].get_submodule("learned").children()
    return found


def users_nets(policy: SavedPolicy) -> list[nn.Module]:
    """The nets that are kept whole."""
    nets = (actor["net"] for actor in policy["actors"].values())
    return [net for net in nets if isinstance(net, nn.Module)]


def _selected_out_keys(module: nn.Module) -> list[Key] | None:
    if isinstance(module, TensorDictModuleBase) and module.out_keys != module.out_keys_source:
        return list(module.out_keys)
    return None


def _on_a_present_device(spec: Spec, contents: Contents) -> Spec:
    """`map_location` moves a pickle's tensors, and not the device that its spec names."""
    if spec.device is None or spec.device.type == "cpu":
        return spec
    is_used = any(tensor.device == spec.device for tensor in stored_tensors(contents))
    return spec if is_used else spec.to(torch.device("cpu"))


def new_network(kind: type[Any], spec: Spec, arguments: Mapping[str, Any]) -> nn.Module:
    """One of the public networks, with fresh weights."""
    if not issubclass(kind, ShapedNet):
        return kind(spec, **arguments)
    group = spec.groups[arguments["group"]]
    layout, hidden = arguments["layout"], arguments["hidden"]
    return shaped_net(kind, spec, group, layout, hidden, acts=arguments["acts"])


def _saved_policy(policy: PolicyBase) -> SavedPolicy:
    actors = {}
    for actor in actors_of(policy):
        critic = None
        if actor.critic is not None:
            critic = saved_critic(actor.critic, *actor.critic.built_from)
        actors[actor.group.name] = saved_actor(actor.net, actor.group.scales_to_huge_bounds, critic)
    renumbering = policy.env_missions
    return SavedPolicy(
        actors=actors,
        validate_args=actors_of(policy)[0].validate,
        renumbering=None if renumbering is None else renumbering.record(),
    )


def saved_actor(
    group_net: nn.Module, scales_to_huge_bounds: bool, critic: SavedCritic | None
) -> SavedActor:
    """From the module that holds a group's `net` and its `normalizer`."""
    parts = dict(children(group_net))
    return SavedActor(
        net=network_shape(parts["net"]) or parts["net"],
        normalizes="normalizer" in parts,
        scales_to_huge_bounds=scales_to_huge_bounds,
        critic=critic,
    )


def saved_critic(critic: nn.Module, options: Mapping[str, object], own: UsersCritic) -> SavedCritic:
    """`own` is the user's critic inside it, or a list of those."""
    given = [own] if isinstance(own, nn.Module) else list(own or ())
    return SavedCritic(
        options=options,
        own=own,
        contents=contents_of(critic, given),
        is_stale=getattr(critic, "is_stale", False),
    )


def _build_policy(policy: PolicyBase, spec: Spec, saved: Saved) -> None:
    arguments: SavedPolicy = saved["arguments"]
    actors = arguments["actors"]
    kind = public_class(policy)
    algorithm = "dqn" if kind is torchspecs.MaskedQPolicy else "ppo"
    nets = {
        name: _net(spec, group, actors[name]["net"], algorithm) if name in actors else _no_net()
        for name, group in spec.groups.items()
    }
    validate_args = arguments["validate_args"]
    kind.__init__(policy, spec, nets, mask_hook=saved["hooks"], validate_args=validate_args)
    if len(actors) < len(spec.groups):
        view = policy.for_group(next(iter(actors)))
        policy.__dict__.update(vars(view))
        rebind_hooks(policy)
    if arguments["renumbering"] is not None:
        policy.env_missions = Renumbering(**arguments["renumbering"])
    for name, stored in actors.items():
        net = actor_of(policy, name).net
        net.normalize(stored["normalizes"])
        if stored["scales_to_huge_bounds"]:
            scale_to_huge_bounds(net)
    put_contents(policy, saved["contents"])
    for name, stored in actors.items():
        if critic := stored["critic"]:
            _build_critic(actor_of(policy, name), critic)


def _build_critic(actor: Actor, saved: SavedCritic) -> None:
    add_critic(actor, saved["own"], Options().replace(**saved["options"]))
    assert actor.critic is not None
    put_contents(actor.critic, saved["contents"])
    actor.critic.is_stale = saved["is_stale"]


def _net(spec: Spec, group: Group, stored: nn.Module | NetworkShape, algorithm: str) -> nn.Module:
    if isinstance(stored, nn.Module):
        return stored
    # Older weights have no inputs for an observation that is named like bookkeeping.
    read = {as_path(key)[len(group.prefix) :][:1] for key in stored["in_keys"]}
    own_names = [name for name in spec.form(group).own_names if (name,) in read]
    options = Options().replace(algorithm=algorithm, **stored["options"])
    network = NetworkConfig(stored["kind"], stored["layout"])
    return default_net(spec.with_own_names({group.name: own_names}), group, options, network)


def _no_net() -> nn.Module:
    """For a group that a view does not act for."""
    return TensorDictModule(nn.Identity(), in_keys=[], out_keys=[])


def _packed(rules: Mapping[str, RulesByGroup]) -> tuple[bytes, list[nn.Module]]:
    """Rules as bytes, in which lambdas pickle too, and the modules that they use.

    Those are left to the outer pickle, and so stay one object with the policy's own.
    """
    records = {
        role: {name: [_rule_record(rule) for rule in own] for name, own in by_group.items()}
        for role, by_group in rules.items()
    }
    return dumps_without(records, is_network)


def _unpacked(data: bytes, modules: list[nn.Module]) -> dict[str, RulesByGroup]:
    return {
        role: {name: [_rule(record) for record in own] for name, own in by_group.items()}
        for role, by_group in loads_with(data, modules).items()
    }


def _rule_record(rule: Rule) -> dict[str, Any]:
    kind = type(rule)
    if not kind.__module__.startswith("torchspecs."):
        return {"object": rule}
    if isinstance(rule.fn, UnderOldNames):
        inner = _rule_record(rule.fn.rule)
        return {"kind": kind.__name__, "renamed": inner, "new_names": dict(rule.fn.new_names)}
    return {"kind": kind.__name__, "function": rule.fn}


def _rule(record: Mapping[str, Any]) -> Rule:
    if "object" in record:
        return record["object"]
    kind = Rule if record["kind"] == "Rule" else getattr(torchspecs, record["kind"])
    if "renamed" in record:
        return kind(UnderOldNames(_rule(record["renamed"]), record["new_names"]))
    return kind(record["function"])
