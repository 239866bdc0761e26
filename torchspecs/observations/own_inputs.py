"""Which observations with bookkeeping's names a network gets. Stored weights may lack them."""

from torchrl.envs import EnvBase

from torchspecs.envs.own_names import own_names
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.action_spec import mask_info


def own_inputs(env: EnvBase, group: Group) -> tuple[str, ...]:
    """`own_names`, as a masked env has them on record."""
    form = mask_info(env).native.get(group.name)
    return form.own_names if form else own_names(env, group)
