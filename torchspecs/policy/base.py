"""The tensordict module over the actors of an env's groups."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar, cast

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, ExplorationType, exploration_type

from torchspecs._compat.torch_modules import is_unaltered, shallow_copy
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.history import History, history_keys
from torchspecs.masks.rules import Dependent, Rule, Rules
from torchspecs.missions.renumbering import EnvMissions, taking_trained_numbers
from torchspecs.networks.inputs import check_input_shapes
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import GroupNet, Nets, group_nets
from torchspecs.policy.hook import MaskHook, MaskHooks
from torchspecs.policy.inference.agents import act, value
from torchspecs.policy.inference.memory import Memory
from torchspecs.policy.inference.player import Chooser
from torchspecs.policy.inference.positions import from_state, searched
from torchspecs.policy.inference.rows import Given
from torchspecs.simulators.openspiel.view import is_state
from torchspecs.spec.groups import Group, pick_group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.internals.core import silence_init_tracker_warning
from torchspecs.torchrl.masking.action_spec import mask_info

Policy = TypeVar("Policy", bound="PolicyBase")


class PolicyBase(TensorDictModuleBase):
    """Holds one `Actor` per group. It keeps the env's specs, never the env."""

    # From `load`, for an env that numbers its missions otherwise than the run did.
    env_missions: EnvMissions | None = None

    def __init__(
        self, spec: Spec, net: Nets, mask_hook: Rules, output: str, *, validate: bool
    ) -> None:
        super().__init__()
        # Stored weights are named after these two attributes.
        self._narrowing = MaskHooks(spec, mask_hook)
        self._nets = nn.ModuleList(group_nets(spec, net, output))
        masking = spec.masking
        dependent = {
            name: [
                *masking.dependent.get(name, []),
                *(h for h in hooks if isinstance(h, Dependent)),
            ]
            for name, hooks in self._narrowing.hooks.items()
        }
        self._make_actors(spec, dependent, masking.unmasked, validate)
        self.register_load_state_dict_pre_hook(_note_other_weights)
        for actor in self._actors.values():
            if actor.net.takes_tensordict and not actor.net.is_built_in:  # It may write a mask.
                actor.group.needs_names = actor.group.name in masking.sorted_actions
        for actor in self._actors.values():
            # A hook or the net may read the mask under its new name. The env finds out if not.
            may_have_it = actor.has_own_constraints and masking.is_wrapped
            needs_mask = actor.group.branches and not (actor.unmasked or may_have_it)
            if needs_mask and actor.group.name in masking.removed:
                raise SetupError(masking.removed[actor.group.name])

    def _make_actors(
        self,
        spec: Spec,
        dependent: Mapping[str, list[Rule]],
        unmasked: frozenset[str],
        validate: bool,
    ) -> None:
        narrowing, actors = self._narrowing, []
        history = History(narrowing.groups.values(), spec.tensor_keys)
        for net in cast(Iterable[GroupNet], self._nets):
            group = net.group
            group.needs_names = narrowing.groups[group.name].needs_names
            self._note_stale_limits(net)
            rules, is_unmasked = dependent[group.name], group.name in unmasked
            flags = is_unmasked, validate, narrowing.idle
            actors.append(Actor(group, spec, net, narrowing, history, rules, *flags))
            # A replay buffer keeps the mask of the draw, which gives the earlier choices away.
            learns_values = net.output_key == group.key("action_value")
            net.hides_mask = learns_values and actors[-1].has_dependent_branches
        self._set_actors(actors)

    def _note_stale_limits(self, net: GroupNet) -> None:
        """What the net writes and the env does not refresh is left over in the next step."""
        narrowing = self._narrowing
        if written := net.declared_constraints:
            if net.group.joint_key in written:  # It cuts each branch's mask too.
                written.append(net.group.mask_key)
            narrowing.stale_keys.update(set(written) - set(narrowing.env_keys))

    def _set_actors(self, actors: Iterable[Actor]) -> None:
        self._actors = {actor.group.name: actor for actor in actors}
        reads: list[NestedKey] = []
        writes: list[NestedKey] = []
        for actor in self._actors.values():
            group, net = actor.group, actor.net
            reads += [*net.in_keys, *(k for k in actor.limit_keys if k in actor.narrowing.env_keys)]
            if actor.hooks or actor.dependent:
                # These may read any observation, and TorchRL passes on only declared keys.
                reads += actor.spec.observation_spec.keys(True, True)
            writes += [*group.action_keys, *actor.limit_keys, *net.extra_keys]
            writes += self._written_keys(group)
            writes += (key for limit in actor.recorded_keys for key in history_keys(limit))
        self.in_keys, self.out_keys = list(dict.fromkeys(reads)), list(dict.fromkeys(writes))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release saved these fields in place of the actors.
        old = [state.pop(name, None) for name in ("_env", "_dependent", "_unmasked", "_validate")]
        super().__setstate__(state)
        if "_actors" not in state:
            self._make_actors(*old)
        for actor in self._actors.values():
            # Saved by a release that did not read a net's bounds and joint mask.
            if not set(actor.net.declared_constraints) <= set(actor.recorded_keys):
                self._note_stale_limits(actor.net)
                actor.find_limits()
                self._set_actors(self._actors.values())

    def _written_keys(self, group: Group) -> list[NestedKey]:
        """The entries that `forward` writes for a group, beside its actions and limits."""
        raise NotImplementedError

    def _choose(
        self, actor: Actor, td: TensorDictBase, scores: Tensor, constraints: Constraints
    ) -> Any:
        """Write a group's action into `td`, and return the mask that it was chosen under."""
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Choose an action for every group."""
        if not isinstance(tensordict, TensorDictBase):
            raise SetupError(
                f"a policy takes the env's root tensordict, which holds the mask; got a"
                f" {type(tensordict).__name__}. Call it as policy(env.reset())."
            )
        if self.env_missions is not None:
            return self.env_missions.play(self._act_for_all, tensordict)
        return self._act_for_all(tensordict)

    def _act_for_all(self, tensordict: TensorDictBase) -> TensorDictBase:
        for actor in self._actors.values():
            try:
                self._act(actor, tensordict)
            except RuntimeError:
                check_input_shapes(actor.spec, actor.net.in_keys, tensordict)
                raise
        return tensordict

    def _act(self, actor: Actor, td: TensorDictBase) -> None:
        actor.act(td, self._choose)

    def act(
        self,
        observation: Any,
        mask: Any = None,
        *,
        greedy: bool = True,
        group: NestedKey | None = None,
        agent: int | str | None = None,
        memory: Memory | None = None,
        mask_form: str | None = None,
        bounds: Any = None,
        mission: Any = None,
        state: Any = None,
        simulations: int | None = None,
    ) -> Any:
        """The action for an observation as the simulator gives it, in the form that it takes.

        Args:
            observation: One agent's, a batch of those, or `{agent: observation}`. In an
                OpenSpiel game, the `pyspiel.State` does for both this and the mask.
            mask: In the form that the env gave it in training. It is needed if the env had a mask
                that is not in the observation, or a rule. False allows every action.
            greedy: False draws the action, as in training.
            group: Whose observation it is, if there are several groups.
            agent: The agent's name or its place in the group, if agents act differently.
            memory: From `memory()`, for a recurrent policy or a frame stack. It is advanced.
            mask_form: As for `with_mask`, for a mask in another form than in training.
            bounds: `(low, high)` for continuous actions, if the env had a `Bounds` rule.
            mission: The name or the number of the agent's mission, if the env had missions.
            state: The global state, or a dict of the entries outside the group, if they are read.
            simulations: For a `pyspiel.State`, guide a tree search of this size.

        Returns:
            An int for a `Discrete` space; else an array, or a dict or tuple of those. A batch gives
            arrays with its axes in front, and `{agent: observation}` gives `{agent: action}`.
        """
        given = Given(observation, mask, mask_form, bounds, mission, state, memory)
        if is_state(observation):
            given, agent = from_state(self._actors, given, agent)
        if simulations is not None:
            return searched(self._actors, observation, given.mask, simulations)
        return act(self._chooser(), self._actors, given, group, agent, greedy=greedy)

    def value(
        self,
        observation: Any,
        mask: Any = None,
        *,
        group: NestedKey | None = None,
        agent: int | str | None = None,
        memory: Memory | None = None,
        mask_form: str | None = None,
        mission: Any = None,
        state: Any = None,
    ) -> Any:
        """The trained critic's estimate of the discounted return, in the units of the rewards.

        It takes what `act` takes, and gives a float, an array for a batch, or `{agent: value}`.
        Only what the critic reads is needed. `memory` is not advanced, so call this before `act`.
        """
        given = Given(observation, mask, mask_form, None, mission, state, memory)
        if is_state(observation):
            given, agent = from_state(self._actors, given, agent)
        return value(self._actors, given, group, agent)

    def memory(self) -> Memory:
        """An empty memory for `act`, which keeps recurrent states and past frames in it."""
        return Memory()

    def _chooser(self) -> Chooser:
        kind = type(self)
        methods = kind.forward, kind._act, kind._choose
        is_ours = all(method.__module__.startswith("torchspecs.") for method in methods)
        if is_ours and is_unaltered(self):
            return Chooser(self._act, True, hasattr(kind, "get_dist"))
        # `act` takes a mission's name or its trained number.
        policy = taking_trained_numbers(self)
        return Chooser(lambda actor, td: with_actor(policy, actor)(td), False, False)

    def for_group(self, group: NestedKey | None) -> Self:
        """This policy for one group alone, with the same parameters: what TorchRL's losses take."""
        actor = actor_of(self, group)
        return self if len(self._actors) == 1 else with_actor(self, actor)


def _note_other_weights(
    policy: PolicyBase, weights: Mapping[str, Any], prefix: str, *_: Any
) -> None:
    """The critics are outside the state dict, so they stay those of the old weights."""
    critics = [actor.critic for actor in actors_of(policy) if actor.critic is not None]
    if critics and any(
        is_lazy(old) or not old.equal(weights.get(name, old).to(old))
        for name, old in policy.state_dict(prefix=prefix).items()
        if isinstance(old, Tensor)
    ):
        for critic in critics:
            critic.is_stale = True


def is_greedy() -> bool:
    """Whether TorchRL's exploration type is a deterministic one."""
    return exploration_type() not in (None, ExplorationType.RANDOM)


def actor_of(policy: PolicyBase, group: NestedKey | None = None) -> Actor:
    """The actor of a group; with None, of the only one."""
    groups = {name: actor.group for name, actor in policy._actors.items()}
    return policy._actors[pick_group(groups, group).name]


def actors_of(policy: PolicyBase) -> list[Actor]:
    """Every group's actor, in the order in which they act."""
    return list(policy._actors.values())


def actors_by_group(policy: PolicyBase) -> dict[str, Actor]:
    """`actors_of`, by the name of each group."""
    return dict(policy._actors)


def with_actor(policy: Policy, actor: Actor) -> Policy:
    """A view of `policy` that runs `actor` alone, on the same parameters."""
    view = shallow_copy(policy)
    view._nets = nn.ModuleList([actor.net])
    view._set_actors([actor])
    return view


silence_init_tracker_warning((PolicyBase, MaskHook))


def hooked_groups(policy: Any) -> set[str]:
    """The groups that `policy` masks by itself, if it is one of ours."""
    actors = actors_of(policy) if isinstance(policy, PolicyBase) else []
    return {actor.group.name for actor in actors if actor.has_own_constraints}


def mask_source(env: EnvBase, policy: Any) -> str | None:
    """The env's `mask_source`, and "hook" if the policy masks too."""
    texts = mask_info(env).source_text, "hook" if hooked_groups(policy) else None
    return " and ".join(filter(None, texts)) or None
