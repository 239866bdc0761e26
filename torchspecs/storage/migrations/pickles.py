"""Builds today's policy, `MaskHook` or network from the state that the first two releases pickled.

The private names here are those of the stored objects, and not today's.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrl.data import Composite, Unbounded

import torchspecs
from torchspecs._compat.module_state import children
from torchspecs.errors import TorchSpecsError
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.observations.selection import Selection, is_under
from torchspecs.spec.actions import parts_of
from torchspecs.spec.batch import Key
from torchspecs.spec.groups import Group
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.spec import LostLimit, Masking, Preprocessing, Spec
from torchspecs.spec.write_spaces import torchrl_spec
from torchspecs.storage.contents import contents_of
from torchspecs.storage.migrations.old_names import Holder, fields_of
from torchspecs.storage.migrations.runs import was_smac
from torchspecs.storage.pickles import (
    Saved,
    SavedCritic,
    SavedPolicy,
    hooks_of,
    new_network,
    rebuild,
    saved_actor,
    saved_critic,
    users_modules,
    users_nets,
)
from torchspecs.storage.whole import BUILT, SavedWhole, public_class
from torchspecs.torchrl.masking.action_spec import plain_spec
from torchspecs.torchrl.policies.base import PolicyBase
from torchspecs.torchrl.spec import unbatched

# The attributes that were ours. Any other is a subclass's, or the user's.
_OF_A_TENSORDICT_MODULE = frozenset(
    [
        *vars(nn.Module()),
        "forward",
        "in_keys",
        "_in_keys",
        "_out_keys",
        "_out_keys_apparent",
        "_narrowing",
    ]
)
_OF_A_POLICY = _OF_A_TENSORDICT_MODULE | {"_nets", "_actors"}
_OF_A_FIRST_POLICY = _OF_A_POLICY | {"_env", "_groups", "_dependent", "_unmasked", "_validate"}
_OF_A_HOOK = _OF_A_TENSORDICT_MODULE | {"_observed", "_history", "_groups"}
_NATIVE_FIELDS = (
    "agents parts starts source form layout set_aside rules joint_rule complete is_named"
)
_SELECTION_FIELDS = "images vectors decoded origins stacks"
_PREPROCESSING_FIELDS = "running observations actions unordered"


def restore_old_state(module: nn.Module, state: dict[str, Any]) -> None:
    """Fill a blank `SavedWhole`."""
    if isinstance(module, PolicyBase):
        old = _held(state)
        ours = _OF_A_POLICY if "_actors" in state else _OF_A_FIRST_POLICY
        rebuild(module, _saved_policy(old, ours), _users_attributes(old, ours))
    elif isinstance(module, torchspecs.MaskHook):
        old = _held(state)
        saved = _saved(old, _spec_of_a_hook(old), {}, users_modules(old, _OF_A_HOOK))
        rebuild(module, saved, _users_attributes(old, _OF_A_HOOK))
    else:  # A network had no spec. It stays as it is, unless a policy around it supplies one.
        added_since = {"_stacked": ()} if isinstance(module, torchspecs.GridNet) else {}
        nn.Module.__setstate__(module, added_since | state)


def _held(state: dict[str, Any]) -> Any:
    holder = object.__new__(Holder)
    holder.__setstate__(state)
    return holder


def _users_attributes(old: nn.Module, ours: frozenset[str]) -> dict[str, object]:
    return {name: value for name, value in vars(old).items() if name not in ours}


def _saved(old: Any, spec: Spec, arguments: object, given: list[nn.Module]) -> Saved:
    out_keys = vars(old).get("_out_keys_apparent")
    return Saved(
        spec=spec,
        hooks=hooks_of(old),
        arguments=arguments,
        contents=contents_of(old, given),
        in_keys=_in_keys(old),
        out_keys=None if out_keys == vars(old).get("_out_keys") else out_keys,
    )


def _in_keys(old: nn.Module) -> list[Key]:
    """Its attribute's name depends on the version of tensordict."""
    return vars(old).get("in_keys") or vars(old).get("_in_keys", [])


def _saved_policy(old: Any, ours: frozenset[str]) -> Saved:
    is_first_release = "_actors" not in vars(old)
    actors = {} if is_first_release else old._actors
    spec = _spec_of_a_policy(old)
    for part in old._nets.modules():
        if type(part).__name__ == "RecurrentNetwork" and "_in_keys" in vars(part):
            vars(part)["in_keys"] = part._in_keys  # It was a tensordict module.
    saved_actors = {}
    for net in old._nets:
        name = net.group.name
        critic = actors[name].critic if actors else None
        saved_actors[name] = saved_actor(
            net,
            getattr(net.group, "scales_to_huge_bounds", True),
            None if critic is None else _saved_critic(critic, old._trained_on, spec),
        )
    arguments = SavedPolicy(
        actors=saved_actors,
        validate_args=old._validate if is_first_release else next(iter(actors.values())).validate,
        renumbering=None,
    )
    given = users_modules(old, ours) + users_nets(arguments)
    _rebuild_networks(given, spec)
    return _saved(old, spec, arguments, given)


def _spec_of_a_policy(old: Any) -> Spec:
    if "_actors" in vars(old):
        env = next(iter(old._actors.values())).env
        dependent = {name: actor.dependent for name, actor in old._actors.items()}
        unmasked = {name for name, actor in old._actors.items() if actor.unmasked}
    else:
        env, dependent, unmasked = old._env, old._dependent, old._unmasked
    hooks = hooks_of(old)
    rules = {name: [r for r in own if r not in hooks[name]] for name, own in dependent.items()}
    lost = getattr(env, "lost_limits", {})
    masking = Masking(
        is_wrapped=True,
        source=getattr(old, "_trained_on", {}).get("mask_source"),
        unmasked=frozenset(unmasked),
        idle=getattr(old._narrowing, "idle", False),
        dependent=rules,
        dependent_names={name: [rule.name for rule in own] for name, own in rules.items()},
        lost={name: [LostLimit(*fields_of(one)) for one in own] for name, own in lost.items()},
    )
    return replace(_spec(vars(env)), masking=masking)


def _spec(env: Mapping[str, Any]) -> Spec:
    """From the state of an `EnvSpecs`, which was a TorchRL env."""
    inputs, outputs = env["_input_spec"], env["_output_spec"]
    observations = outputs["full_observation_spec"]
    axes = observations.ndim
    selection = vars(observations).get("extra") or vars(observations).get("notes") or ()
    forms = env.get("native", {})
    batch_dims = env.get("hook_batch_dims")
    return Spec(
        observation_spec=unbatched(observations, axes),
        state_spec=unbatched(inputs["full_state_spec"], axes),
        action_spec=unbatched(plain_spec(inputs["full_action_spec"]), axes),
        reward_spec=unbatched(outputs["full_reward_spec"], axes),
        done_spec=unbatched(outputs["full_done_spec"], axes),
        device=env.get("_device"),
        native={name: _native_form(name, form) for name, form in forms.items()},
        selection=Selection(**_named(_SELECTION_FIELDS, selection)),
        mission_names=env.get("mission_names", {}),
        preprocessing=Preprocessing(**_named(_PREPROCESSING_FIELDS, env.get("preprocessing", ()))),
        # The specs of a policy from `load` left out the batch that it was trained on.
        hook_batch_dims=(axes or int(bool(forms))) if batch_dims is None else batch_dims,
        knows_wrappers=batch_dims is not None,
    )


def _native_form(group: str, old: Holder) -> NativeForm:
    form = NativeForm(**_named(_NATIVE_FIELDS, old))
    return form._replace(pays_the_dead=was_smac(group, form.source))


def _named(names: str, old: tuple[Any, ...] | Holder) -> dict[str, Any]:
    """An old named tuple's fields. An older one has fewer."""
    return dict(zip(names.split(), fields_of(old), strict=False))


def _spec_of_a_hook(old: Any) -> Spec:
    """A `MaskHook` kept its groups and the observations' keys, but not their shapes."""
    observations, actions = Composite(), Composite()
    groups = [
        Group(one.prefix, one.agent_shape, one.spec, one.action_keys)
        for one in old._narrowing.groups.values()
    ]
    for group in groups:
        for key, part in zip(group.action_keys, parts_of(group.spec), strict=True):
            group.add_spec(actions, key, torchrl_spec(part))
    in_keys = _in_keys(old)
    for key in in_keys:
        leaf = Unbounded((1,) if key in vars(old).get("_observed", in_keys) else (-1,))
        owner = next((one for one in groups if one.prefix and is_under(key, one.prefix)), None)
        if owner is None:
            observations[key] = leaf
        else:
            owner.add_spec(observations, key, leaf)
    masking = Masking(is_wrapped=True, idle=getattr(old._narrowing, "idle", False))
    return Spec(observations, Composite(), actions, Composite(), Composite(), masking=masking)


def _saved_critic(critic: Any, trained_on: Mapping[str, Any], spec: Spec) -> SavedCritic:
    """Only the second release kept critics. It did not record `central_critic` or `normalize`."""
    parts = {type(part).__name__: part for part in critic.modules()}
    options = {name: trained_on["options"][name] for name in ("algorithm", "hidden")}
    own: Any = None
    if "critic" in trained_on["needs"]:
        nets = [part for part in critic.modules() if type(part).__name__ == "GroupNet"]
        if not nets:
            own = parts["_Value"].trunk
        else:
            own = [net.net for net in nets] if "SoftValue" in parts else nets[0].net
            options["normalize"] = "normalizer" in dict(children(nets[0]))
        _rebuild_networks(own if isinstance(own, list) else [own], spec)
    elif wide := parts.get("_WideCritic"):
        options["central_critic"] = True if wide.state is not None else wide._pooled and "agents"
    elif (shaped := parts.get("ShapedCritic")) and shaped.team is not None:
        options["central_critic"] = True if shaped._state_keys else "agents"
    options["central_critic"] = options.get("central_critic") or False
    return saved_critic(critic, options, own)


def _rebuild_networks(modules: Iterable[nn.Module], spec: Spec) -> None:
    """Rebuild, in place, those of our public networks in `modules` that were built for `spec`."""
    for part in [part for module in modules for part in module.modules()]:
        is_network = isinstance(part, SavedWhole) and BUILT not in vars(part)
        if is_network and (found := _arguments_of(part, spec)):
            arguments, ours = found
            old = _held(dict(vars(part)))
            vars(part).clear()
            saved = _saved(old, spec, arguments, users_modules(old, ours))
            rebuild(part, saved, _users_attributes(old, ours))


def _arguments_of(old: Any, spec: Spec) -> tuple[dict[str, object], frozenset[str]] | None:
    """What builds a network like `old` for one of the groups, and the attributes that it has."""
    kind = public_class(old)
    arguments: dict[str, object] = {}
    if isinstance(old, ShapedNet):
        arguments = {"layout": old.layout, "hidden": old.hidden, "acts": True}
    elif kind is torchspecs.ObservationDecoder:
        arguments = {"in_features": old._in_features}
    for name in spec.groups:
        with suppress(TorchSpecsError, LookupError), torch.random.fork_rng(devices=[]):
            new = new_network(kind, spec, {**arguments, "group": name})
            if _signature(new) == _signature(old):
                return {**arguments, "group": name}, vars(new)[BUILT].names
    return None


def _signature(net: nn.Module) -> object:
    shapes = {name: weight.shape for name, weight in net.state_dict().items()}
    return [getattr(net, name, None) for name in ("in_keys", "out_keys", "out_features")], shapes
