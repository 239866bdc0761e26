"""Runs an env for `check`, and looks at every mask that passes."""

from collections import deque
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchspecs.diagnostics.history import REFRESH_MASK, MaskHistory
from torchspecs.diagnostics.inner_masks import current_inner_masks
from torchspecs.diagnostics.policy_checks import CheckedActions, first_extra
from torchspecs.diagnostics.report import Findings
from torchspecs.diagnostics.spec_checks import check_form, is_mask_name, specified_keys, stray_keys
from torchspecs.masks.constraints import (
    Constraints,
    inactive_rows,
    read_constraints,
    resolve_empty_rows,
)
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.policies.base import Policy

# A simulator may take turns between a few buffers.
_MASKS_WATCHED_PER_GROUP = 12
_STEP = "env.step()"
_MASKED_STEP = "env.step(), given an action that its mask allows,"


class Trial:
    """Runs one env and policy. No action that a mask forbids reaches the env.

    Attributes:
        steps: How many have been taken.
        stage: What is running, for the message if it raises.
        wider_than_inner: The groups whose mask allowed what a layer inside the env forbade.
    """

    def __init__(
        self, env: EnvBase, policy: Policy | None, groups: Sequence[Group], found: Findings
    ) -> None:
        self.groups = groups
        self.steps = 0
        self.stage = "env.reset()"
        self.histories = {g: MaskHistory(g, env.batch_size.numel()) for g in groups if g.branches}
        self.wider_than_inner: set[Group] = set()
        self._env = env
        self._policy = policy
        self._found = found
        self.specified = specified_keys(env)
        # TorchRL carries what a policy wrote into the next state, so the state cannot tell.
        self._from_env = set(self.specified)
        masks = {group.mask_key for group in groups}
        self._observed = [
            key
            for key, spec in env.observation_spec.items(True)
            if not (isinstance(spec, Composite) or key in masks or is_mask_name(key))
        ]
        # Whether a real mask has so far been as narrow as each stray one; None before any state.
        strays = stray_keys(env, groups, env.observation_spec)
        self._strays: dict[NestedKey, bool | None] = dict.fromkeys(strays)
        most = _MASKS_WATCHED_PER_GROUP * len(groups)
        self._watched: deque[tuple[str, NestedKey, Tensor, Tensor]] = deque(maxlen=most)

    def run(self, steps: int) -> None:
        """Reset the env, and take this many steps."""
        self.stage = "env.reset()"
        td = self._env.reset()
        fresh = [True] * self._env.batch_size.numel()
        self._inspect_output(td, "reset")
        for _ in range(steps):
            self.stage = "Reading the mask"
            state = as_batch(td)
            constraints = {group: self._constraints(group, state, fresh) for group in self.groups}
            self._compare_strays(state, constraints)
            self.stage = "env.rand_action()" if self._policy is None else "The policy"
            actions = CheckedActions(self._env, td, constraints, self._found)
            acted, acted_under = actions.act(self._policy)
            self._watch("policy", acted)
            for group, mask in acted_under.items():
                self.histories[group].note_decisions(mask[~inactive_rows(group, state)])
            self.stage = _MASKED_STEP if self.is_masked else _STEP
            stepped, td = self._env.step_and_maybe_reset(acted.clone())
            self.steps += 1
            self._inspect_output(stepped.get("next"), "step")
            fresh = self._finished(stepped.get("next"))

    @property
    def is_stepping(self) -> bool:
        """Whether the stage is the env's step."""
        return self.stage in (_STEP, _MASKED_STEP)

    @property
    def is_masked(self) -> bool:
        """Whether the env has a mask or a rule of any kind."""
        info = mask_info(self._env)
        if info.mask_keys:
            return info.source_text is not None
        return any(key in self._from_env for group in self.groups for key in group.limit_keys)

    def unread_masks(self) -> list[NestedKey]:
        """The masks that sit beside no action, less those that merely repeat a real one."""
        return [key for key, repeated in self._strays.items() if not repeated]

    def _finished(self, td: TensorDictBase) -> list[bool]:
        keys = ["done"] if "done" in td.keys() else self._env.done_keys
        flags = [td.get(key).reshape(self._env.batch_size.numel(), -1) for key in keys]
        return torch.cat(flags, 1).any(1).tolist()

    def _inspect_output(self, td: TensorDictBase, call: str) -> None:
        """Compare the output of `reset` or `step` with the specs and with earlier outputs."""
        self._watch("env", td)
        for key in stray_keys(self._env, self.groups, td):
            self._strays.setdefault(key)
        for group, history in self.histories.items():
            key = group.mask_key
            mask = td.get(key, None)
            if mask is None:
                history.has_gaps = True
                if key in self.specified:
                    self._note_absent(key, call)
                continue
            if key not in self._from_env:
                self._from_env.add(key)
                self._found.fault(
                    "no-spec",
                    key,
                    f"The env writes the mask {key!r} and has no spec for it, so batched envs and"
                    " BenchMARL lose it.",
                    "Compute it in a rule, which brings its spec: env = ts.with_mask(env, rule)",
                )
            if check_form(self._env, group, mask, "The mask", self._found) and call == "step":
                history.note_next(mask.bool())

    def _note_absent(self, key: NestedKey, call: str) -> None:
        code, effect = {
            "reset": ("missing-mask", "the first action of each episode is unmasked"),
            "step": ("stale-mask", "every step is left with a stale one"),
        }[call]
        problem = f"The env has a spec for {key!r}, and its {call}() writes none, so {effect}."
        self._found.fault(code, key, problem, REFRESH_MASK)

    def _watch(self, owner: str, td: TensorDictBase) -> None:
        """Report masks seen earlier that have changed since, and remember those in `td`."""
        for whose, key, tensor, before in self._watched:
            if not tensor.equal(before):
                wrapper = "env = ts.with_mask(env)" if whose == "env" else "ts.MaskHook(env, fn)"
                self._found.fault(
                    "aliased-mask",
                    key,
                    f"The {whose}'s {key!r} is aliased: one buffer is refilled in place, so the"
                    " steps stored earlier change with it.",
                    f"Write mask.clone() into the tensordict, or use {wrapper}, which copies it.",
                )
        for group in self.groups:
            for key in group.limit_keys:
                tensor = td.get(key, None)
                if isinstance(tensor, Tensor) and not tensor.isnan().any():
                    self._watched.append((owner, key, tensor, tensor.clone()))

    def _constraints(self, group: Group, state: Batch, fresh: list[bool]) -> Constraints:
        """A copy of what the env allows in `state`; a mask of the wrong shape counts as none."""
        keys = self._from_env.intersection(group.limit_keys)
        has_mask = group.branches and group.mask_key in keys
        mask = state.get(group.mask_key) if has_mask else None
        if mask is None or not check_form(self._env, group, mask, "The mask", self._found):
            keys.discard(group.mask_key)
        constraints = read_constraints(group, state, keys).cloned()
        if constraints.mask is not None:
            observed = (state.get(key) for key in self._observed)
            tensors = [value for value in observed if isinstance(value, Tensor)]
            self.histories[group].has_gaps |= len(tensors) < len(self._observed)
            self.histories[group].note_state(constraints.mask, tensors, fresh)
            self._compare_inner(group, state, constraints.mask)
        return resolve_empty_rows(group, state, constraints)

    def _compare_inner(self, group: Group, state: Batch, mask: Tensor) -> None:
        for inner in current_inner_masks(self._env, group):
            extra = first_extra(group, state, mask, inner) if inner.shape == mask.shape else None
            if extra:
                self.wider_than_inner.add(group)
                self._found.fault(
                    "stale-mask",
                    ("inner", group.mask_key),
                    f"The mask {group.mask_key!r} is stale or overwritten: on step {self.steps} it"
                    f" allows {extra}, which the env inside forbids.",
                    "Remove the transform that writes it, and narrow the env's own mask instead:"
                    " env = ts.with_mask(env, rule)",
                )

    def _compare_strays(self, state: Batch, constraints: dict[Group, Constraints]) -> None:
        """A second copy of a mask, as in "info", does no harm while a real one is as narrow."""
        for key, repeated in self._strays.items():
            stray = state.get(key)
            if repeated is False or not isinstance(stray, Tensor):
                self._strays[key] = False
                continue
            self._strays[key] = any(
                not first_extra(group, state, mask, stray.bool())
                for group, (mask, _, _) in constraints.items()
                if mask is not None and mask.shape == stray.shape
            )
