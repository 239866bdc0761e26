"""What `_compat` assumes of TorchRL and torch. A failure here means that they changed."""

import inspect

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import Categorical, Composite
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, Transform
from torchrl.modules import RandomPolicy
from torchrl.objectives import LossModule

from tests.toys import Ring
from torchspecs._compat import torch_modules
from torchspecs._compat.torch import is_eager
from torchspecs.torchrl.internals.core import (
    ExtendedComposite,
    is_patched,
    set_value_estimator,
    tensordict_being_filled,
)


class Spy(ExtendedComposite):
    def rand(self, shape=None):
        self.extra.append(tensordict_being_filled())
        return super().rand(shape)


def test_a_spec_finds_the_tensordict_that_torchrl_is_filling():
    env, seen = GymWrapper(Ring(None)), []
    env.full_action_spec = Spy.of(env.full_action_spec.clone(), seen)
    td = env.reset()
    seen.clear()
    env.rand_action(td)
    RandomPolicy(env.full_action_spec)(td)
    env.full_action_spec.rand()
    assert [each is td for each in seen] == [True, True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec.clone(),
        lambda spec: spec.expand(2, 1),
        lambda spec: spec.squeeze(0),
        lambda spec: spec.to("cpu"),
        lambda spec: torch.stack([Composite(inner=spec, shape=(1,))] * 2)["inner"],
    ],
)
def test_torchrls_copies_of_a_spec_keep_its_extra_field(change):
    spec = ExtendedComposite.of(Composite(action=Categorical(2, (1,)), shape=(1,)), "kept")
    assert change(spec).extra == "kept"


def test_a_step_drops_next_and_carries_other_entries():
    env = GymWrapper(Ring(None))
    td = env.rand_action(env.reset()).set("note", torch.ones(1))
    td["next"] = td.empty()
    assert set(env.step_mdp(env.step(td)).keys()) & {"next", "note"} == {"note"}


@pytest.mark.slow
def test_parallel_envs_still_fail_on_an_entry_of_next_that_has_no_spec():
    env = ParallelEnv(1, lambda: GymWrapper(Ring(None)))
    td = env.rand_action(env.reset())
    try:
        with pytest.raises(KeyError):
            env.step_and_maybe_reset(td.set(("next", "note"), torch.ones(1)))
    finally:
        env.close(raise_if_closed=False)


def test_transforms_have_no_reset_hook_that_we_do_not_know():
    known = {"_reset", "_reset_env_preprocess", "_reset_on_native_autoreset"}
    assert {name for name in vars(Transform) if name.startswith("_reset")} <= known


def test_a_loss_returns_the_estimator_that_it_was_given():
    loss, estimator = LossModule(), nn.Identity()
    set_value_estimator(loss, estimator)
    assert loss.value_estimator is estimator


@pytest.mark.filterwarnings("ignore")
def test_values_are_readable_only_in_plain_eager_mode():
    seen = []

    def look(x):
        seen.append(is_eager())
        return x + 1

    x = torch.ones(2)
    look(x)
    torch.vmap(look)(x)
    torch.jit.trace(look, x, check_trace=False)
    with forward_ad.dual_level():
        look(x)
    with TorchDispatchMode():
        seen.append(is_eager())
    assert seen == [True, False, False, False, False]


def test_a_shallow_copy_shares_weights_and_not_its_list_of_submodules():
    module = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
    view = torch_modules.shallow_copy(module)
    view["b"] = nn.Identity()
    assert view["a"] is module["a"]
    assert isinstance(module["b"], nn.Linear)


def test_a_view_leads_to_the_tensor_that_it_looks_into():
    whole = torch.zeros(3)
    assert torch_modules.storage_owner(whole[1:][1:]) is whole
    assert torch_modules.storage_owner(whole) is whole


def test_the_exporters_log_can_be_turned_off():
    torch._C._jit_set_onnx_log_enabled(True)
    torch_modules.silence_onnx_log()
    assert not torch._C._jit_is_onnx_log_enabled()


def test_an_env_whose_step_was_replaced_or_compiled_is_recognised():
    env = GymWrapper(Ring(None))
    assert not is_patched(env)
    if "_compiled_step_and_maybe_reset" in inspect.getsource(EnvBase):
        env.compile()
    else:
        env.step = env.step
    assert is_patched(env)
