"""A `mask` name that finds nothing never leaves an env unmasked."""

from functools import partial

import pytest

import torchspecs as ts
from tests.toys import Ring


def ring_of_any_options(**options):
    env = Ring()
    env.options = options
    return env


def test_a_name_that_only_the_envs_kwargs_would_take_is_refused_with_the_way_to_pass_it():
    ts.register("test/any_options", ring_of_any_options)
    with pytest.raises(ts.UnknownNameError, match=r"'round'.*functools\.partial"):
        ts.make("test/any_options", mask="round")
    ts.register("test/bound_options", partial(ring_of_any_options, mask="round"))
    env = ts.make("test/bound_options")
    assert env.simulator.options == {"mask": "round"}
    assert len(env.rollout(20, break_when_any_done=False)) == 20  # Ring refuses illegal actions.
