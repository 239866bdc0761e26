"""Target networks: delayed copies of the weights that a loss bootstraps from."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from torchspecs._compat.torch import lerp_all
from torchspecs._compat.torch_modules import using_weights
from torchspecs._devices import device_of
from torchspecs.errors import SetupError
from torchspecs.policy.actor import Actor
from torchspecs.spec.tensordicts import as_batch


class Targets:
    """Holds a second set of weights for some modules, which follows theirs by `tau` per step.

    Buffers are not delayed. A normaliser's statistics are not learned, and a blend of two sets of
    them is the statistics of nothing.
    """

    def __init__(self, modules: Iterable[nn.Module], tau: float) -> None:
        self._tau = tau
        self._by_module: dict[nn.Module, TensorDictBase] = {}
        self._online: list[Tensor] = []
        self._targets: list[Tensor] = []
        for module in modules:
            online = TensorDict.from_module(module)
            targets = online.apply(_copy_if_learned, filter_empty=False)
            self._by_module[module] = targets
            for key, target in targets.items(True, True):
                self._online.append(online[key])
                self._targets.append(target.data)

    def require_same_weights(self) -> None:
        """Raise if a module no longer has a weight under the name that its target has."""
        for module, targets in self._by_module.items():
            names = set(TensorDict.from_module(module).keys(True, True))
            if not names.issuperset(targets.keys(True, True)):
                raise SetupError(
                    "the callback renamed a weight, as pruning does, so the target network no"
                    " longer fits. Prune or reparametrise the net before `train`."
                )

    @contextmanager
    def using(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """A context in which these modules run on their target weights."""
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(using_weights(module, self._by_module[module]))
            yield

    @torch.no_grad()
    def step(self) -> None:
        if self._targets:
            lerp_all(self._targets, self._online, self._tau)

    def state_dict(self) -> list[Tensor]:
        return list(self._targets)

    def load_state_dict(self, state: list[Tensor]) -> None:
        for target, stored in zip(self._targets, state, strict=True):
            target.copy_(stored)


def _copy_if_learned(tensor: Tensor) -> nn.Parameter | None:
    if not isinstance(tensor, nn.Parameter):
        return None
    return nn.Parameter(tensor.detach().clone(), requires_grad=False)


def materialise(actor: Actor, module: nn.Module, *arguments: Tensor | None) -> None:
    """Give lazy layers their shapes, without which they cannot be copied.

    `module` takes a state, and then `arguments`.
    """
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        spec = actor.spec
        with torch.no_grad():
            example = as_batch(spec.observation_spec.zero(spec.example_batch))
            module(example.to(device_of(module)), *arguments)
