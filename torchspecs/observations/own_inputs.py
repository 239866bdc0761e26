"""Which observations with bookkeeping's names a network gets. Stored weights may lack them."""

from collections.abc import Mapping

from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from torchspecs.envs.own_names import own_names
from torchspecs.spec.groups import Group
from torchspecs.torchrl.envs.wrapped import wrap
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec, MaskInfo, mask_info


def own_inputs(env: EnvBase, group: Group) -> tuple[str, ...]:
    """`own_names`, as a masked env or a policy's specs have them on record."""
    if hasattr(type(env), "native"):
        form = env.native.get(group.name)
        return form.own_names if form else ()
    form = mask_info(env).native.get(group.name)
    return form.own_names if form else own_names(env, group)


def with_own_inputs(env: EnvBase, names: Mapping[str, tuple[str, ...]]) -> EnvBase:
    """A masked env whose networks get only these of such observations, by group."""
    info = mask_info(env)
    forms = {
        group: form._replace(own_names=tuple(names.get(group, ())))
        for group, form in info.native.items()
    }
    if all(form.own_names == info.native[group].own_names for group, form in forms.items()):
        return env
    return wrap(env, OtherMaskInfo(info._replace(native=forms)))


class OtherMaskInfo(Transform):
    """Replaces what the action spec records of the env's masks and forms."""

    def __init__(self, info: MaskInfo) -> None:
        super().__init__()
        self._info = info

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return MaskedActionSpec.of(action_spec, self._info)
