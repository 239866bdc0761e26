"""Tells which groups have a `Dict` action whose keys Gymnasium may have sorted."""

from gymnasium import Space
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SpecError
from torchspecs.masks.discovery.order import may_be_sorted
from torchspecs.spec.groups import Group, groups_of
from torchspecs.spec.read_spaces import read_parts
from torchspecs.torchrl.masking.action_spec import mask_info


def groups_for_rules(env: EnvBase, mask_form: str | None = None) -> dict[str, Group]:
    """`groups_of`, with `needs_names` set. A `mask_form` can confirm the sorted order."""
    groups = groups_of(env)
    info = mask_info(env)
    if (mask_form or info.search[1]) in ("allowed", "joint"):
        return groups
    for name, group in groups.items():
        if may_be_sorted(group.parts, None):
            known = info.needs_names.get(name)
            group.needs_names = _sorts_keys(env, group) if known is None else known
    return groups


def _sorts_keys(env: EnvBase, group: Group) -> bool:
    simulation = simulation_of(env)
    if simulation.workers:
        with simulation.workers.sample() as worker:
            return _sorts_keys(worker, group)
    simulator = simulation.simulator
    if isinstance(simulator, EnvBase):
        return False
    space = getattr(simulator, "single_action_space", None)
    if space is None:
        space = getattr(simulator, "action_space", None)
    agents = (simulation.group_map or {}).get(group.name)
    if callable(space) and agents:
        space = space(agents[0])
    if not isinstance(space, Space):
        return False
    try:  # The group's own parts will not do, since a tensordict gives a Tuple's parts names.
        return may_be_sorted(list(read_parts(space)), space)
    except SpecError:
        return False
