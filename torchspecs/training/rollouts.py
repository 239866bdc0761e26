"""A tensordict policy as what `collect` calls."""  # TRANSITION

from collections.abc import Callable

from tensordict import TensorDictBase

from torchspecs.envs.collect import Act
from torchspecs.spec.tensordicts import as_batch, as_tensordict

Policy = Callable[[TensorDictBase], TensorDictBase]


def act_of(policy: Policy) -> Act:
    """It acts in the exploration type of the moment."""
    return lambda state: as_batch(policy(as_tensordict(state)))
