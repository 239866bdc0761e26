"""Runs a group's network, in whichever form the user gave it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchspecs.errors import RunError, SetupError
from torchspecs.kernels.dense import DenseNet
from torchspecs.masks.constraints import Constraints, write_constraints
from torchspecs.networks.encoder import ObservationEncoder
from torchspecs.networks.inputs import VectorFeatures, image_inputs, image_refusal, input_specs
from torchspecs.networks.mlp import DefaultNetwork, output_size
from torchspecs.networks.modes import batch_norms, eval_mode
from torchspecs.networks.normalization import Normalizer, readings_of
from torchspecs.networks.per_agent import PerAgentModule, PerAgentNetwork
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.base import RAW, ShapedNet, counted_rows, require_inputs
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.policy.fewer_inputs import advice_on_inputs, become, has_other_shapes, rebuilt
from torchspecs.policy.huge_bounds import mark_huge_bounds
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
from torchspecs.spec.groups import Group, pick_group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.spec import tensor_spec_of

Nets = nn.Module | Mapping[Any, nn.Module] | None
# Our networks: those that take one tensor per key, and all of them.
_BY_KEY = DefaultNetwork, PerAgentNetwork, ShapedNet
OUR_NETWORKS = *_BY_KEY, RecurrentNetwork, PerAgentModule
# Those that no user subclasses. They write no limit, and have no dropout.
_BUILT_IN = DefaultNetwork, PerAgentNetwork, RecurrentNetwork, PerAgentModule


def by_group(spec: Spec, modules: Nets) -> dict[str, Any]:
    """`{group: module}`, from that or from one module for all."""
    spec = tensor_spec_of(spec)  # TRANSITION
    groups = spec.groups
    if isinstance(modules, Mapping | nn.ModuleDict):
        return {pick_group(groups, name).name: module for name, module in modules.items()}
    return dict.fromkeys(groups, modules)


def group_nets(spec: Spec, net: Nets, output: str) -> list["GroupNet"]:
    """One `GroupNet` per group. A tensordict module writes `output` beside the action."""
    groups = spec.groups
    if len(groups) > 1 and not isinstance(
        net, Mapping | nn.ModuleDict | TensorDictModuleBase | None
    ):
        raise SetupError(
            f"this env has several groups, {list(groups)}. Give one net per group: {{group: net}}."
        )
    given = by_group(spec, net)
    nets = [GroupNet(spec, copy(group), given.get(name), output) for name, group in groups.items()]
    for one in nets:
        served = [other.group for other in nets if other.net is one.net]
        one.reserved_keys = reserved_keys(groups.values(), served)
        check_out_keys(one.net, one.group, served, one.reserved_keys)
    return nets


class GroupNet(nn.Module):
    """A plain module, a tensordict module or the default network, behind one call.

    Attributes:
        normalizer: Standardises the net's inputs, and a critic's.
        hides_mask: Whether a `ShapedNet` is kept from seeing the mask.
        reserved_keys: The entries that a policy's net must not write.
        advice_on_inputs: For a net or weights that do not fit the env's observations.
    """

    hides_mask = _holds_shaped = False
    reserved_keys: Sequence[NestedKey] = ()
    advice_on_inputs = ""

    def __init__(self, spec: Spec, group: Group, net: Any, output: str) -> None:
        super().__init__()
        if net is not None and not isinstance(net, nn.Module):
            raise SetupError(f"net is a {type(net).__name__}; expected a torch.nn.Module.")
        self.group, self.output_key = group, group.key(output)
        self.net: Any = DefaultNetwork(spec, group, output_size(group)) if net is None else net
        self.features: VectorFeatures | None = None
        self.normalizer: Normalizer | None = None
        self.takes_tensordict = isinstance(self.net, TensorDictModuleBase)
        self.extra_keys: list[NestedKey] = []
        self._images: dict[NestedKey, ImageLayout] = {}
        readers = ObservationEncoder | ShapedNet
        encoders = [part for part in self.net.modules() if isinstance(part, readers)]
        self._has_encoder = bool(encoders)
        self._holds_shaped = any(isinstance(part, ShapedNet) for part in encoders)
        if self.takes_tensordict or isinstance(self.net, _BY_KEY):
            self.in_keys = list(cast(Any, self.net).in_keys)
        elif encoders:
            self.in_keys = list(dict.fromkeys(key for part in encoders for key in part.in_keys))
        else:
            inputs, self._images = input_specs(spec, group), image_inputs(spec, group)
            _check_images_fit(self.net, self._images, len(inputs))
            self.in_keys = list(inputs)
            self.features = VectorFeatures(inputs) if len(inputs) > 1 else None
        if self.takes_tensordict:
            constraints = {key for other in spec.groups.values() for key in other.limit_keys}
            # A net that works in place must get the same observations when a step is replayed.
            observed = {*spec.observation_spec.keys(True)} - {*spec.state_spec.keys(True)}
            kept = {*constraints, *observed.intersection(self.in_keys), "_"}
            self.extra_keys = [key for key in cast(Any, self.net).out_keys if key not in kept]
        casts = self._has_encoder or self.features is not None or isinstance(self.net, OUR_NETWORKS)
        self._readings = readings_of(spec, group, self.in_keys, integers=casts)
        if part := _first_shaped(self.net):
            require_inputs(part, spec, group)
            self._readings |= {key: spec.observation(key, group) for key in part.flag_planes}
        self._readings |= teammate_readings(spec, group)  # For a central critic or a mixer.
        self._device = spec.device
        if names := spec.form(group).own_names:
            self.advice_on_inputs = advice_on_inputs(names)
            narrower = spec.with_own_names({})
            self.register_load_state_dict_pre_hook(partial(_follow_inputs, narrower))
        self.register_load_state_dict_pre_hook(_follow_normalization)
        self.register_load_state_dict_pre_hook(_refuse_another_network)
        mark_huge_bounds(self, group, spec.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "normalizer"):  # As in the first release's pickles.
            self.normalizer = None

    def normalize(self, on: bool) -> None:
        """Give the net a normaliser, if it has none and reads measurements; or take it away."""
        if not on:
            del self.normalizer  # An empty slot would swallow unexpected keys of a state dict.
            self.normalizer = None
        elif self.normalizer is None and self._readings:
            device = next((weight.device for weight in self.parameters()), self._device)
            shared = part.shared_axes if (part := _first_shaped(self.net)) else None
            self.normalizer = Normalizer(self._readings, self.group, shared).to(device)

    @torch.no_grad()
    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add a batch to the normaliser, if there is one."""
        if self.normalizer is not None:
            part = _first_shaped(self.net)
            self.normalizer.update(batch, counted_rows(part, batch) if part else {})

    @property
    def shaped(self) -> ShapedNet | None:
        """The net, or its first agent's, if it is a `CandidateNet` or a `GridNet`."""
        net = self.net.copies[0] if isinstance(self.net, PerAgentNetwork) else self.net
        return net if isinstance(net, ShapedNet) else None

    @property
    def per_agent(self) -> bool:
        """Whether each agent has weights of its own."""
        return isinstance(self.net, PerAgentNetwork | PerAgentModule)

    @property
    def is_built_in(self) -> bool:
        """Whether none of the user's code runs in the net."""
        return isinstance(self.net, _BUILT_IN)

    @property
    def declared_constraints(self) -> list[NestedKey]:
        """The group's limits that the net's out_keys list."""
        out_keys = getattr(self.net, "out_keys", ())
        return [key for key in usable_limit_keys(self.group) if key in out_keys]

    @property
    def reads_constraints(self) -> bool:
        """Whether the net's output may depend on the group's limits."""
        return self._holds_shaped or any(key in self.in_keys for key in self.group.limit_keys)

    @property
    def reads_mask(self) -> bool:
        """Whether the net is a tensordict module that is shown the mask, as its in_keys ask."""
        return self.takes_tensordict and self.group.mask_key in self.in_keys

    def in_eval_mode(self) -> AbstractContextManager[None]:
        """A context in which the output depends neither on chance nor on the rest of the batch."""
        return nullcontext() if self.is_built_in else eval_mode(self.net)

    def running_statistics(self) -> list[Tensor]:
        """The buffers of the net's BatchNorm layers."""
        layers = [] if self.is_built_in else batch_norms(self.net)
        return [buffer for layer in layers for buffer in layer.buffers()]

    def on_arrays(self, spec: Spec) -> DenseNet | None:
        """The net as one that takes an array per key of `in_keys`, if it is an MLP."""
        dense = self._dense(spec)
        return dense and dense.normalizing(self.normalizer, self.in_keys)

    def _dense(self, spec: Spec) -> DenseNet | None:
        if type(self.net) is DefaultNetwork:
            dense = DenseNet.of(self.net.encoder, self.net.head, self.net, self)
            return dense if dense and dense.sizes[1] == output_size(self.group) else None
        if self.takes_tensordict or self._has_encoder or self._images or self.per_agent:
            return None
        features = self.features
        if features is None:  # The net gets its one input as it is.
            leaf = spec.observation(self.in_keys[0], self.group)
            if leaf.ndim != 1 or not leaf.dtype.is_floating_point:
                return None
            features = VectorFeatures({self.in_keys[0]: leaf})
        dense = DenseNet.of(features, self.net, self)
        return dense if dense and dense.sizes == (features.size, output_size(self.group)) else None

    def forward(self, td: TensorDictBase, mask: Tensor | None) -> tuple[Tensor, Constraints | None]:
        """`run` under this mask, and the other limits that `td` holds."""
        if not self.takes_tensordict:
            return self._checked(td, self.unchecked(td, mask)), None
        return self.run(td, self._with_stored(td, mask))

    def run(
        self, td: TensorDictBase, constraints: Constraints
    ) -> tuple[Tensor, Constraints | None]:
        """The `[*batch, n_agents, output_size]` output, and `constraints` as the net narrows them.

        Those are None for a net that cannot write any. A tensordict module's other outputs, such as
        a recurrent state, are written into `td`.
        """
        if not self.takes_tensordict:
            return self.forward(td, constraints.mask)
        output, narrowed = self._run_module(td, constraints)
        return self._checked(td, output), narrowed

    def _with_stored(self, td: TensorDictBase, mask: Tensor | None) -> Constraints:
        return Constraints(
            mask, td.get(self.group.joint_key, None), td.get(self.group.bounds_key, None)
        )

    def unchecked(self, td: TensorDictBase, mask: Tensor | None = None) -> Any:
        """The net's output, of whatever shape."""
        if self.takes_tensordict:
            return self._call_module(td, self._offered(td, self._with_stored(td, None)))[0]
        seen = self.normalizer(td) if self.normalizer else td
        if not self._holds_shaped:
            return self._run_plain(seen)
        # Never the tensordict's mask: hooks have narrowed it in a stored step, but not in acting.
        mask = None if self.hides_mask else mask
        if self.shaped:
            raw = self._inputs(td) if self.normalizer else None
            return self.net(*self._inputs(seen), mask=mask, _raw=raw)
        seen = seen.exclude(self.group.mask_key).copy().set(RAW, td.select(*self.in_keys))
        return self._run_plain(seen if mask is None else seen.set(self.group.mask_key, mask))

    @property
    def scores_rows(self) -> bool:
        """Whether `on_rows` works: the net is a `ShapedNet`, and its agents share it."""
        return isinstance(self.net, ShapedNet)

    def on_rows(self, inputs: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        """The output for some agents alone, from one `[rows, ...]` tensor per key of `in_keys`."""
        seen = self.normalizer.each(self.in_keys, inputs) if self.normalizer else inputs
        return self.net(*seen, mask=None if self.hides_mask else mask, _raw=inputs)

    def _offered(self, td: TensorDictBase, constraints: Constraints) -> Constraints:
        return offered_constraints(self.group, td, constraints, self.declared_constraints)

    def _run_module(
        self, td: TensorDictBase, constraints: Constraints
    ) -> tuple[Any, Constraints | None]:
        if self.is_built_in:
            return self._call_module(td, Constraints())[0], None
        offered = self._offered(td, constraints)
        before = entries(td, self.reserved_keys)
        output, result = self._call_module(td, offered)
        if (key := first_rewritten(before, result)) is not None:
            raise dropped_entry(key, self.group)
        return output, narrowed_by_net(self.group, result, offered)

    def _call_module(self, td: TensorDictBase, offered: Constraints) -> tuple[Any, TensorDictBase]:
        """The output, and all that the net has left in its own copy of `td`."""
        scratch = self.normalizer(td) if self.normalizer else td.copy()
        for key, limit in zip(self.group.limit_keys, offered, strict=True):
            if limit is None and scratch.get(key, None) is not None:
                scratch.del_(key)
        # Copies, since the net may write a limit in place.
        write_constraints(self.group, scratch, offered.cloned())
        result = self.net(scratch)
        result = scratch if result is None else result
        output = result.get(self.output_key, None)
        if output is None:
            raise SetupError(
                f"the net did not write {self.output_key!r}; its out_keys are {self.net.out_keys}."
                " Write that entry, beside the action."
            )
        td.update(result.select(*self.extra_keys, strict=False))
        return output, result

    def _call_with_encoder(self, td: TensorDictBase) -> Any:
        """A plain module that holds an encoder gets the tensordict, but only to read from."""
        group = self.group
        before = entries(td, [*self.reserved_keys, *usable_limit_keys(group)])
        scratch = td.copy()
        for key in usable_limit_keys(group):
            if isinstance(limit := before[key], Tensor):
                scratch.set(key, limit.clone())
        output = self.net(scratch)
        key = first_rewritten(before, scratch) if self.reserved_keys else None
        if key in self.reserved_keys:
            raise dropped_entry(key, group)
        if key is not None:
            raise SetupError(
                f"the net writes {key!r}, and of a plain module only the result is read. Make it a"
                f" TensorDictModuleBase with out_keys = {[self.output_key, key]}, or compute that"
                " entry in `mask_hook`."
            )
        return output

    def _inputs(self, td: TensorDictBase) -> list[Tensor]:
        inputs = [td.get(key, None) for key in self.in_keys]
        for key, value in zip(self.in_keys, inputs, strict=True):
            if value is None:
                raise SetupError(
                    f"the tensordict has no {key!r}. Pass the root tensordict, from the env that"
                    " the policy was built for."
                )
        return inputs

    def _run_plain(self, td: TensorDictBase) -> Any:
        inputs = self._inputs(td)
        if isinstance(self.net, _BY_KEY):
            return self.net(*inputs)
        if self._has_encoder:
            return self._call_with_encoder(td)
        value = inputs[0] if self.features is None else self.features(*inputs)
        weight = next(self.net.parameters(), value)
        castable = value.is_floating_point() and weight.is_floating_point()
        value = value.to(weight.dtype) if castable else value
        try:
            return self.net(value)
        except RuntimeError as error:
            if not self._images:
                advice = "" if castable else " An integer observation needs an nn.Embedding."
                raise SetupError(
                    f"the net failed on {self.in_keys}, which it gets as {value.dtype} of shape"
                    f" {list(value.shape)}: {error}.{advice} Leave `net` out for one that fits."
                    f"{self.advice_on_inputs}"
                ) from error
            reason = f"the net, which gets it as {value.dtype}, failed on it: {error}"
            raise image_refusal(self._images, reason) from error

    def _checked(self, td: TensorDictBase, output: Any) -> Tensor:
        group = self.group
        expected = (*group.leading_shape(td), output_size(group))
        if isinstance(output, Tensor) and output.shape == expected:
            return output
        found = (
            f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        layout = f"{group.spec.mask_size} for the discrete choices"
        if size := group.spec.continuous_size:
            layout += f", then {size} locations and {size} spreads for the continuous dimensions"
        owner = f" of group {group.name!r}" if group.name else ""
        raise SetupError(
            f"the net{owner} gave {found}; expected shape {list(expected)}: {layout}. To write a"
            " mask too, make it a tensordict module."
        )


def _first_shaped(net: nn.Module) -> ShapedNet | None:
    return next((part for part in net.modules() if isinstance(part, ShapedNet)), None)


def _refuse_another_network(
    net: GroupNet, weights: Mapping[str, Any], prefix: str, *_: Any
) -> None:
    for layer, name in (("mix", "CandidateNet"), ("dense", "GridNet")):
        if isinstance(net.net, DefaultNetwork) and f"{prefix}net.{layer}.weight" in weights:
            raise RunError(
                f"these are the weights of a {name}, and this policy has an MLP. Open the run with"
                f' ts.load, pass ts.{name}(env) as `net`, or train with network="mlp".'
            )


def _follow_inputs(
    narrower: Spec, net: GroupNet, weights: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    """Weights may come from a net that took an observation such as "step_count" for bookkeeping."""
    prefix = f"{prefix}net."
    if not has_other_shapes(net.net, weights, prefix):
        return
    with torch.random.fork_rng(devices=[]):
        narrow = rebuilt(net.net, narrower, net.group)
    if narrow is None or has_other_shapes(narrow, weights, prefix):
        raise RunError(f"these weights do not fit the net.{net.advice_on_inputs}")
    other = GroupNet(narrower, net.group, narrow, "logits")
    become(net.net, narrow)
    net.in_keys = other.in_keys
    net._readings = other._readings
    net.normalize(False)


def _follow_normalization(net: GroupNet, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights work only with the statistics that they were trained with, or with none."""
    own = [key.removeprefix(prefix) for key in weights if key.startswith(prefix)]
    if own:
        net.normalize(any(key.startswith("normalizer.") for key in own))
    # A global state grows with the env. Only critics read it, and those no longer fit then.
    for at, key in enumerate(net.normalizer.keys if net.normalizer else ()):
        name = f"{prefix}normalizer.entries.{at}."
        fresh = cast(Any, net.normalizer).of(key).state_dict(prefix=name)
        stored = weights.get(f"{name}shift")
        fits = stored is not None and stored.shape == fresh[f"{name}shift"].shape
        if own and key not in net.in_keys and not fits:
            weights.update(fresh)


def _check_images_fit(net: nn.Module, images: Mapping[NestedKey, ImageLayout], keys: int) -> None:
    """A plain module takes one tensor: a lone image as it is, or all inputs as one vector."""
    if images and keys > 1:
        raise image_refusal(images, "a plain module with several inputs takes only vectors")
    while isinstance(net, nn.Sequential) and len(net):
        net = next(iter(net))
    if images and isinstance(net, nn.Linear):
        raise image_refusal(images, "a net that starts with a Linear layer takes only vectors")
