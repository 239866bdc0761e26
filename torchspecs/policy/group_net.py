"""Runs a group's network, in whichever form the user gave it. Each form has a small class."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import TensorSpec, Unbounded
from torchrl.modules import recurrent_mode

from torchspecs._compat.torch_modules import first_weight
from torchspecs.errors import RunError, SetupError
from torchspecs.kernels.layers import run_layers
from torchspecs.masks.constraints import Constraints, where_rows, write_constraints
from torchspecs.networks.encoder import ObservationEncoder
from torchspecs.networks.inputs import VectorFeatures, image_inputs, image_refusal, input_specs
from torchspecs.networks.mlp import DefaultNetwork, output_size
from torchspecs.networks.modes import batch_norms, eval_mode
from torchspecs.networks.normalization import Normalizer, readings_of
from torchspecs.networks.per_agent import PerAgentModule, PerAgentNetwork
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.base import RAW, ShapedNet, counted_rows, require_inputs
from torchspecs.policy.net_writes import (
    check_out_keys,
    dropped_entry,
    entries,
    first_rewritten,
    narrowed_by_net,
    offered_constraints,
    reserved_keys,
    usable_limit_keys,
)
from torchspecs.policy.teams import teammate_readings
from torchspecs.spec.batch import Batch, Key, as_path, next_key
from torchspecs.spec.groups import Group, pick_group
from torchspecs.spec.spec import Spec
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.storage.migrations.weights import advice_on_inputs, follow_old_weights

Nets = nn.Module | Mapping[Any, nn.Module] | None
OnRows = Callable[[Sequence[Tensor], Tensor | None], Tensor]
OUR_NETWORKS = DefaultNetwork, PerAgentNetwork, ShapedNet, RecurrentNetwork, PerAgentModule


def by_group(spec: Spec, modules: Nets) -> dict[str, Any]:
    """`{group: module}`, from that or from one module for all."""
    if isinstance(modules, Mapping | nn.ModuleDict):
        return {pick_group(spec.groups, name).name: module for name, module in modules.items()}
    return dict.fromkeys(spec.groups, modules)


def group_nets(spec: Spec, net: Nets, output: str) -> list["GroupNet"]:
    """A policy's nets, one per group."""
    groups = spec.groups
    serves_several = isinstance(net, Mapping | nn.ModuleDict | TensorDictModuleBase | None)
    if len(groups) > 1 and not serves_several:
        raise SetupError(
            f"this env has several groups, {list(groups)}. Give one net per group: {{group: net}}."
        )
    given = by_group(spec, net)
    nets = [group_net(spec, copy(group), given.get(name), output) for name, group in groups.items()]
    for one in nets:
        served = [other.group for other in nets if other.net is one.net]
        one.reserved_keys = reserved_keys(groups.values(), served)
        check_out_keys(one.net, one.group, served, one.reserved_keys)
    return nets


def group_net(spec: Spec, group: Group, net: nn.Module | None, output: str) -> "GroupNet":
    """What runs `net`, by default an MLP. A tensordict module writes `output` beside the action."""
    if net is None:
        net = DefaultNetwork(spec, group, output_size(group))
    if not isinstance(net, nn.Module):
        raise SetupError(f"net is a {type(net).__name__}; expected a torch.nn.Module.")
    one = net.copies[0] if isinstance(net, PerAgentNetwork | PerAgentModule) else net
    form: type[GroupNet] = PlainNet
    if isinstance(net, TensorDictModuleBase):
        form = TensorDictNet
    elif isinstance(one, RecurrentNetwork):
        form = RecurrentNet
    elif isinstance(one, ShapedNet):
        form = ShapedGroupNet
    elif isinstance(one, DefaultNetwork):
        form = KeyedNet
    elif _encoders(net):
        form = EncoderNet
    return form(spec, group, net, output)


def with_memories(spec: Spec, nets: Sequence["GroupNet"]) -> Spec:
    """`spec` with the memories of our recurrent nets, which critics and export take as inputs."""
    recurrent = [net for net in nets if isinstance(net, RecurrentNet)]
    if not recurrent:
        return spec
    observed = spec.observation_spec.clone()
    carried = spec.state_spec.clone()
    for net in recurrent:
        for key in net.net.state_keys:
            net.group.add_spec(observed, key, Unbounded((1, net.net.size)))
            net.group.add_spec(carried, key, Unbounded((1, net.net.size)))
    return replace(spec, observation_spec=observed, state_spec=carried)


class GroupNet(nn.Module):
    """A network of any form, behind one call.

    Attributes:
        in_keys: The entries that it reads.
        extra_keys: Those that it writes beside its output and its constraints, such as a memory.
        declared_constraints: The group's constraints that its out_keys list.
        reserved_keys: The entries that a policy's net must not write.
        normalizer: Standardises the net's inputs, and a critic's.
        readings: The observations that a normaliser would standardise.
        per_agent: Whether each agent has weights of its own.
        is_built_in: Whether none of the user's code runs in the net.
        reads_constraints: Whether the output may depend on the group's constraints.
        reads_mask: Whether it is a tensordict module that is shown the mask, as its in_keys ask.
        hides_mask: Whether a `ShapedNet` is kept from seeing the mask.
        scores_rows: Whether `on_rows` works: the net is a `ShapedNet`, and its agents share it.
    """

    takes_tensordict = False

    def __init__(self, spec: Spec, group: Group, net: nn.Module, output: str) -> None:
        super().__init__()
        self.group = group
        self.output_key = group.key(output)
        self.net: Any = net
        self.normalizer: Normalizer | None = None
        self.in_keys = self._read_keys(spec)
        self.extra_keys = self._written_keys(spec)
        out_keys = getattr(net, "out_keys", ())
        self.declared_constraints = [key for key in usable_limit_keys(group) if key in out_keys]
        self.reserved_keys: Sequence[Key] = ()
        self.per_agent = isinstance(net, PerAgentNetwork | PerAgentModule)
        self.is_built_in = self.per_agent or isinstance(net, DefaultNetwork | RecurrentNetwork)
        self.reads_mask = self.takes_tensordict and group.mask_key in self.in_keys
        self._holds_shaped = _first_shaped(net) is not None
        reads_one = any(key in self.in_keys for key in group.limit_keys)
        self.reads_constraints = self._holds_shaped or reads_one
        self.hides_mask = False
        self.scores_rows = isinstance(net, ShapedNet)
        self.readings = self._find_readings(spec)
        self._output_size = output_size(group)
        self._device = spec.device
        follow_old_weights(self, spec, group_net)
        self.register_load_state_dict_pre_hook(_follow_normalization)
        self.register_load_state_dict_pre_hook(_refuse_another_network)

    def _read_keys(self, spec: Spec) -> list[Key]:
        return list(self.net.in_keys)

    def _written_keys(self, spec: Spec) -> list[Key]:
        return []

    def _takes_integers_as_amounts(self) -> bool:
        """False if the net may look them up, so that they must not be standardised."""
        return True

    def _find_readings(self, spec: Spec) -> dict[Key, TensorSpec]:
        group = self.group
        integers = self._takes_integers_as_amounts()
        readings = readings_of(spec, group, self.in_keys, integers=integers)
        if shaped := _first_shaped(self.net):
            require_inputs(shaped, spec, group)
            readings |= {key: spec.observation(key, group) for key in shaped.flag_planes}
        return readings | teammate_readings(spec, group)  # For a central critic or a mixer.

    @property
    def shaped(self) -> ShapedNet | None:
        """The net, or its first agent's, if it is a `CandidateNet` or a `GridNet`."""
        return None

    def normalize(self, on: bool) -> None:
        """Give the net a normaliser, if it has none and reads measurements; or take it away."""
        if not on:
            del self.normalizer  # An empty slot would swallow unexpected keys of a state dict.
            self.normalizer = None
        elif self.normalizer is None and self.readings:
            device = next((weight.device for weight in self.parameters()), self._device)
            shaped = _first_shaped(self.net)
            shared_axes = shaped.shared_axes if shaped else None
            self.normalizer = Normalizer(self.readings, self.group, shared_axes).to(device)

    @torch.no_grad()
    def update_statistics(self, batch: Batch) -> None:
        """Add a batch to the normaliser, if there is one."""
        if self.normalizer is not None:
            shaped = _first_shaped(self.net)
            self.normalizer.update(batch, counted_rows(shaped, batch) if shaped else {})

    def in_eval_mode(self) -> AbstractContextManager[None]:
        """A context in which the output depends neither on chance nor on the rest of the batch."""
        return nullcontext() if self.is_built_in else eval_mode(self.net)

    def running_statistics(self) -> list[Tensor]:
        """The buffers of the net's BatchNorm layers."""
        layers = [] if self.is_built_in else batch_norms(self.net)
        return [buffer for layer in layers for buffer in layer.buffers()]

    def forward(self, state: Batch, mask: Tensor | None) -> tuple[Tensor, Constraints | None]:
        """`run` under this mask, and the other constraints that `state` holds."""
        return self.run(state, self._with_stored(state, mask))

    def _with_stored(self, state: Batch, mask: Tensor | None) -> Constraints:
        group = self.group
        return Constraints(
            mask, state.get(group.joint_key, None), state.get(group.bounds_key, None)
        )

    def run(self, state: Batch, constraints: Constraints) -> tuple[Tensor, Constraints | None]:
        """The `[*batch, n_agents, output_size]` output, and `constraints` as the net narrows them.

        Those are None for a net that cannot write any. The `extra_keys` are written into `state`.
        """
        return self._checked(state, self.unchecked(state, constraints.mask)), None

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> object:
        """Whatever the net gives."""
        raise NotImplementedError

    def on_rows(self, inputs: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        """The output for some agents alone, from one `[rows, ...]` tensor per key of `in_keys`."""
        raise NotImplementedError

    def scores_of_the_active(
        self, state: Batch, mask: Tensor | None, on_rows: OnRows | None = None
    ) -> Tensor:
        """The output, with 0 for the other agents. In a game of turns, those are most rows.

        `on_rows` stands in for the method of that name.
        """
        raise NotImplementedError

    def _inputs(self, state: Batch, keys: Sequence[Key]) -> list[Tensor]:
        try:
            return [state[key] for key in keys]
        except KeyError:
            missing = next(key for key in keys if state.get(key, None) is None)
            raise SetupError(
                f"the tensordict has no {missing!r}. Pass the root tensordict, from the env that"
                " the policy was built for."
            ) from None

    def _standardised(self, keys: Sequence[Key], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        normalizer = self.normalizer
        return inputs if normalizer is None else normalizer.each(keys, inputs)

    def _checked(self, state: Batch, output: object) -> Tensor:
        group = self.group
        expected = (*state.batch_size, *group.agent_shape, self._output_size)
        if isinstance(output, Tensor) and output.shape == expected:
            return output
        found = type(output).__name__
        if isinstance(output, Tensor):
            found = f"shape {list(output.shape)}"
        layout = f"{group.spec.mask_size} for the discrete choices"
        if size := group.spec.continuous_size:
            layout += f", then {size} locations and {size} spreads for the continuous dimensions"
        owner = f" of group {group.name!r}" if group.name else ""
        raise SetupError(
            f"the net{owner} gave {found}; expected shape {list(expected)}: {layout}. To write a"
            " mask too, make it a tensordict module."
        )


class KeyedNet(GroupNet):
    """Our MLP, which takes one tensor per key."""

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> Tensor:
        keys = self.in_keys
        return self.net(*self._standardised(keys, self._inputs(state, keys)))


class ShapedGroupNet(GroupNet):
    """A `CandidateNet` or a `GridNet`, which also gets the mask and the raw observations."""

    @property
    def shaped(self) -> ShapedNet:
        return self.net.copies[0] if self.per_agent else self.net

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> Tensor:
        # Never the state's mask: hooks have narrowed it in a stored step, but not in acting.
        return self.on_rows(self._inputs(state, self.in_keys), mask)

    def on_rows(self, inputs: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        raw = None if self.normalizer is None else inputs
        shown = None if self.hides_mask else mask
        return self.net(*self._standardised(self.in_keys, inputs), mask=shown, _raw=raw)

    def scores_of_the_active(
        self, state: Batch, mask: Tensor | None, on_rows: OnRows | None = None
    ) -> Tensor:
        on_rows = on_rows or self.on_rows
        active = state.get(self.group.active_key)
        leading = self.group.leading_shape(state)
        if active is None or not (leading and active.is_cpu) or active.all() or not active.any():
            return self._checked(state, on_rows(self._inputs(state, self.in_keys), mask))
        rows = active.reshape(leading).nonzero(as_tuple=True)
        inputs = [value[rows] for value in self._inputs(state, self.in_keys)]
        scores = on_rows(inputs, None if mask is None else mask[rows])
        output = scores.new_zeros(*leading, scores.shape[-1])
        output[rows] = scores
        return self._checked(state, output)


class RecurrentNet(GroupNet):
    """Our recurrent network. A state without a memory has an empty one.

    In TorchRL's recurrent mode, the last batch axis is time. The net then starts again from the
    stored memory wherever "is_init" is set; without that entry, wherever the stored memory is not
    the one that the step before has left.
    """

    def _read_keys(self, spec: Spec) -> list[Key]:
        return [*self.net.in_keys, *self.net.state_keys]

    def _written_keys(self, spec: Spec) -> list[Key]:
        return [next_key(key) for key in self.net.state_keys]

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> Tensor:
        net = self.net
        leading = self.group.leading_shape(state)
        inputs = self._standardised(net.in_keys, self._inputs(state, net.in_keys))
        is_sequence = bool(recurrent_mode() and state.batch_size)
        for key in net.state_keys:
            if state.get(key, None) is None:
                state[key] = next(net.parameters()).new_zeros(*leading, 1, net.size)
            elif not is_sequence and state.get("is_init", None) is not None:
                state[key] = _cleared(state[key], self._by_agent(state, state["is_init"]))
        memory = [state[key] for key in net.state_keys]
        starts = self._starts(state) if is_sequence else None
        ended = self._ended(state)
        if ended is not None:
            memory = [_cleared(part, ended) for part in memory]
            starts = None if starts is None else starts | ended
        active = state.get(self.group.active_key, None)
        active = None if active is None else active.reshape(leading)
        output, memory = net(inputs, memory, active, starts, len(state.batch_size) - 1)
        for key, part in zip(self.extra_keys, memory, strict=False):
            state[key] = part
        return output

    def _by_agent(self, state: Batch, flag: Tensor) -> Tensor:
        """An env's flag as `[*batch, n_agents]`."""
        shape = (*state.batch_size, *(1,) * len(self.group.agent_shape))
        return flag.reshape(shape).expand(self.group.leading_shape(state))

    def _starts(self, steps: Batch) -> Tensor:
        """Where a sequence starts, as `[*batch, n_agents]`."""
        if steps.get("is_init", None) is not None:
            return self._by_agent(steps, steps["is_init"])
        stored = steps[self.net.state_keys[0]]
        written = steps.get(self.extra_keys[0], None)
        if written is None:  # Steps in no known order each start from their own.
            return stored.new_ones(stored.shape[:-2], dtype=torch.bool)
        return (stored != written.roll(1, len(steps.batch_size) - 1)).flatten(-2).any(-1)

    def _ended(self, state: Batch) -> Tensor | None:
        """The agents whose own episode has ended. The env's last state keeps its memory."""
        group = self.group
        own = state.get(group.key("done"), None) if group.prefix else None
        if own is None:
            return None
        leading = group.leading_shape(state)
        is_by_agent = own.shape[: len(leading)] == leading
        own = own.reshape(leading) if is_by_agent else self._by_agent(state, own)
        over = state.get("done", None)
        return own if over is None else own & ~self._by_agent(state, over)


class PlainNet(GroupNet):
    """A user's module of one tensor: a lone observation as it is, or all as one vector."""

    def _read_keys(self, spec: Spec) -> list[Key]:
        inputs = input_specs(spec, self.group)
        self._images = image_inputs(spec, self.group)
        self._advice = advice_on_inputs(spec, self.group)
        self.features = VectorFeatures(inputs) if len(inputs) > 1 else None
        self._check_images_fit()
        return list(inputs)

    def _check_images_fit(self) -> None:
        if not self._images:
            return
        if self.features is not None:
            reason = "a plain module with several inputs takes only vectors"
            raise image_refusal(self._images, reason)
        first = self.net
        while isinstance(first, nn.Sequential) and len(first):
            first = first[0]
        if isinstance(first, nn.Linear):
            reason = "a net that starts with a Linear layer takes only vectors"
            raise image_refusal(self._images, reason)

    def _takes_integers_as_amounts(self) -> bool:
        return self.features is not None

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> object:
        net = self.net
        inputs = self._standardised(self.in_keys, self._inputs(state, self.in_keys))
        value = inputs[0] if self.features is None else self.features(*inputs)
        weight = first_weight(net)
        dtype = value.dtype if weight is None else weight.dtype
        castable = value.dtype.is_floating_point and dtype.is_floating_point
        if castable and value.dtype != dtype:
            value = value.to(dtype)
        try:
            return run_layers(net, value)
        except RuntimeError as error:
            if self._images:
                reason = f"the net, which gets it as {value.dtype}, failed on it: {error}"
                raise image_refusal(self._images, reason) from error
            advice = "" if castable else " An integer observation needs an nn.Embedding."
            raise SetupError(
                f"the net failed on {self.in_keys}, which it gets as {value.dtype} of shape"
                f" {list(value.shape)}: {error}.{advice} Leave `net` out for one that fits."
                f"{self._advice}"
            ) from error


class EncoderNet(GroupNet):
    """A user's module around one of our encoders. It gets a tensordict, but only to read from."""

    def _read_keys(self, spec: Spec) -> list[Key]:
        return list(dict.fromkeys(key for part in _encoders(self.net) for key in part.in_keys))

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> object:
        group = self.group
        raw = self._inputs(state, self.in_keys)
        seen = state.copy() if self.normalizer is None else self.normalizer(state)
        if self._holds_shaped:
            # Never the state's mask: hooks have narrowed it in a stored step, but not in acting.
            seen.pop(group.mask_key, None)
            if mask is not None and not self.hides_mask:
                seen[group.mask_key] = mask
            for key, value in zip(self.in_keys, raw, strict=True):
                seen[(RAW, *as_path(key))] = value
        td = as_tensordict(seen)
        before = entries(td, [*self.reserved_keys, *usable_limit_keys(group)])
        for key in usable_limit_keys(group):
            if isinstance(before[key], Tensor):  # A copy, so that a write in place shows too.
                td.set(key, seen[key].clone())
        output = self.net(td)
        rewritten = first_rewritten(before, td) if self.reserved_keys else None
        if rewritten is not None and rewritten in self.reserved_keys:
            raise dropped_entry(rewritten, group)
        if rewritten is not None:
            raise SetupError(
                f"the net writes {rewritten!r}, and of a plain module only the result is read. Make"
                f" it a TensorDictModuleBase with out_keys = {[self.output_key, rewritten]}, or"
                " compute that entry in `mask_hook`."
            )
        return output


class TensorDictNet(GroupNet):
    """A user's tensordict module. The constraints that it writes narrow those that it is shown."""

    takes_tensordict = True

    def _written_keys(self, spec: Spec) -> list[Key]:
        constraints = {key for group in spec.groups.values() for key in group.limit_keys}
        # A net that works in place must get the same observations when a step is replayed.
        observed = set(spec.observation_spec.keys(True)).difference(spec.state_spec.keys(True))
        kept = {*constraints, *observed.intersection(self.in_keys), "_"}
        return [key for key in self.net.out_keys if key not in kept]

    def _takes_integers_as_amounts(self) -> bool:
        return bool(_encoders(self.net))

    def run(self, state: Batch, constraints: Constraints) -> tuple[Tensor, Constraints]:
        offered = offered_constraints(self.group, state, constraints, self.declared_constraints)
        output, result = self._call(state, offered)
        narrowed = narrowed_by_net(self.group, result, offered)
        return self._checked(state, output), narrowed

    def unchecked(self, state: Batch, mask: Tensor | None = None) -> object:
        stored = self._with_stored(state, None)
        offered = offered_constraints(self.group, state, stored, self.declared_constraints)
        return self._call(state, offered)[0]

    def _call(self, state: Batch, offered: Constraints) -> tuple[object, TensorDictBase]:
        """The output, and the tensordict that the net has left."""
        seen = state.copy() if self.normalizer is None else self.normalizer(state)
        for key in self.group.limit_keys:
            seen.pop(key, None)
        # Copies, since the net may write a constraint in place.
        write_constraints(self.group, seen, offered.cloned())
        td = as_tensordict(seen)
        before = entries(td, self.reserved_keys)
        result = self.net(td)
        result = td if result is None else result
        output = result.get(self.output_key, None)
        if output is None:
            raise SetupError(
                f"the net did not write {self.output_key!r}; its out_keys are {self.net.out_keys}."
                " Write that entry, beside the action."
            )
        rewritten = first_rewritten(before, result)
        if rewritten is not None:
            raise dropped_entry(rewritten, self.group)
        extras = result.select(*self.extra_keys, strict=False)
        state.update(as_batch(extras))
        return output, result


def _cleared(memory: Tensor, rows: Tensor) -> Tensor:
    return where_rows(rows, torch.zeros_like(memory), memory)


def _encoders(net: nn.Module) -> list[ObservationEncoder | ShapedNet]:
    return [part for part in net.modules() if isinstance(part, ObservationEncoder | ShapedNet)]


def _first_shaped(net: nn.Module) -> ShapedNet | None:
    return next((part for part in net.modules() if isinstance(part, ShapedNet)), None)


def _refuse_another_network(
    net: GroupNet, weights: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    for layer, name in (("mix", "CandidateNet"), ("dense", "GridNet")):
        if isinstance(net.net, DefaultNetwork) and f"{prefix}net.{layer}.weight" in weights:
            raise RunError(
                f"these are the weights of a {name}, and this policy has an MLP. Open the run with"
                f' ts.load, pass ts.{name}(env) as `net`, or train with network="mlp".'
            )


def _follow_normalization(
    net: GroupNet, weights: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Weights work only with the statistics that they were trained with, or with none."""
    own = [key.removeprefix(prefix) for key in weights if key.startswith(prefix)]
    if not own:
        return
    net.normalize(any(key.startswith("normalizer.") for key in own))
    if net.normalizer is None:
        return
    # A global state grows with the env. Only critics read it, and those no longer fit then.
    for number, key in enumerate(net.normalizer.keys):
        name = f"{prefix}normalizer.entries.{number}."
        fresh = net.normalizer.entries[number].state_dict(prefix=name)
        stored = weights.get(f"{name}shift")
        fits = stored is not None and stored.shape == fresh[f"{name}shift"].shape
        if key not in net.in_keys and not fits:
            weights.update(fresh)
