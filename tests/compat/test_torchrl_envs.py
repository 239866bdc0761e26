"""The internals of TorchRL's env classes that we lean on."""

import inspect
import pkgutil
from functools import partial

import pytest
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, PettingZooWrapper, SerialEnv

from tests.envs.zoo_toys import TurnRunners
from tests.toys import Ring
from torchspecs.envs.registry import SIMULATORS
from torchspecs.torchrl.internals import envs as compat


@pytest.mark.parametrize("name", [n for n in SIMULATORS if n.startswith(("torchrl", "gymnasium"))])
def test_each_class_of_the_registry_is_defined_where_it_says(name):
    cls = pkgutil.resolve_name(name)
    assert f"{cls.__module__}.{cls.__name__}" == name


def test_a_wrapper_gives_up_its_simulator_and_its_info():
    own, other = Ring(), Ring()
    wrapper = GymWrapper(own)
    assert compat.wrapped_simulator(wrapper) is own
    assert compat.reset_info(wrapper)["action_mask"].tolist() == [1, 1, 0, 0]
    other.position = 3
    with compat.simulator_replaced(wrapper, other):
        wrapper.reset()
    assert other.position == 0
    assert compat.wrapped_simulator(wrapper) is own


def ring(length):
    return GymWrapper(Ring(length=length))


def test_the_workers_of_a_serial_env_are_in_reach_once_they_run():
    batch = SerialEnv(2, ring, create_env_kwargs=[{"length": 2}, {"length": 3}])
    workers = compat.Workers(batch)
    assert workers.running() == []
    with workers.sample() as worker:
        assert worker.length == 2
    batch.reset()
    assert [worker.length for worker in workers.running()] == [2, 3]


def test_a_rebuilt_batch_keeps_its_settings():
    batch = ParallelEnv(2, partial(ring, 2), use_buffers=False, mp_start_method="spawn")
    rebuilt = compat.Workers(batch).rebuilt(lambda env: env)
    assert (type(rebuilt), rebuilt._use_buffers) == (ParallelEnv, False)
    assert rebuilt._mp_start_method == "spawn"


def test_the_pettingzoo_wrapper_has_what_we_override_and_replace():
    for name in ("_update_action_mask", "_step_aec"):
        theirs, ours = (vars(cls)[name] for cls in (PettingZooWrapper, compat.WithActiveAgents))
        assert len(inspect.signature(theirs).parameters) == len(inspect.signature(ours).parameters)
        assert f"self.{name}(" in inspect.getsource(PettingZooWrapper)
    held = vars(PettingZooWrapper(TurnRunners(), use_mask=True))
    assert {"_env", "_cache", "_input_spec", "_output_spec"} <= held.keys()
    env = PettingZooWrapper(TurnRunners(), use_mask=True)
    assert set(env.cached_reset_output_zero.keys()) <= set(env.cached_step_output_zero.keys())


def test_we_know_every_keyword_that_the_metaclass_takes():
    source = inspect.getsource(type(EnvBase).__call__)
    popped = {piece.split('"')[0] for piece in source.split('kwargs.pop("')[1:]}
    assert {"auto_reset"} <= popped <= compat.constructor_of(EnvBase)[1]
