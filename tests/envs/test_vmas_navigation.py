"""VMAS's navigation: its steps through our adapter, and its shield against the plain formula."""

import itertools
import math

import pytest
import torch
import vmas

import torchspecs as ts
from tests.vmas_arena import Arena
from torchspecs._compat.torch import without_autograd
from torchspecs.simulators.vmas.internals import is_shipped
from torchspecs.simulators.vmas.navigation_shield import NavigationShield


def room_of_each_move(observation):
    x, y, speed_x, speed_y = observation[:4]
    for push_x, push_y in itertools.product([0, -1, 1], repeat=2):
        stop_x = 0.3 * speed_x + 0.04 * push_x
        stop_y = 0.3 * speed_y + 0.04 * push_y
        rooms = [1 - abs(x + stop_x), 1 - abs(y + stop_y)]
        for ray, reading in enumerate(observation[-12:]):
            angle = 2 * math.pi * ray / 12
            advance = stop_x * math.cos(angle) + stop_y * math.sin(angle)
            rooms += [(0.35 - reading - 0.13) / 2 - advance] if reading else []
        yield min(rooms)


@pytest.mark.parametrize("shape", [(9,), (3, 3)])
def test_the_shield_allows_the_moves_with_room_or_else_those_with_the_most(shape):
    torch.manual_seed(0)
    observation = torch.rand(40, 3, 18) * 2 - 1
    observation[..., 2:4] *= 0.3
    observation[..., 6:] = torch.rand(40, 3, 12) * 0.3 * (torch.rand(40, 3, 12) < 0.2)
    shield = NavigationShield(vmas.make_env("navigation", num_envs=1).scenario, shape)
    rooms = torch.tensor(
        [[list(room_of_each_move(one)) for one in env] for env in observation.tolist()]
    )
    most = rooms.amax(-1, keepdim=True)
    assert (most < 0).any()
    allowed = shield({("agents", "observation"): observation})
    assert allowed.shape == (40, 3, *shape)
    allowed = allowed.flatten(2)
    assert allowed.any(-1).all()
    assert allowed[rooms >= 0].all()
    # Moves across a ray have the same room, up to rounding.
    assert ((rooms >= 0) | (rooms > most - 1e-6))[allowed].all()


def test_steps_are_the_same_with_gradients_on_and_off():
    def rollout(gradients):
        env = ts.make("vmas/navigation", num_envs=4, seed=0, max_steps=3)
        assert is_shipped(env.simulator.scenario)
        torch.manual_seed(0)
        with torch.set_grad_enabled(gradients):
            batch = env.rollout(7, break_when_any_done=False)
        env.simulator.reset_at(0)  # It writes in place, which an inference tensor would refuse.
        return batch

    assert (rollout(gradients=False) == rollout(gradients=True)).all()


class Downhill(Arena):
    def post_step(self):
        with torch.enable_grad():
            place = torch.ones(1, requires_grad=True)
            (self.slope,) = torch.autograd.grad(place.square(), place)


def test_a_users_scenario_may_use_autograd_in_a_step():
    scenario = Downhill()
    env = ts.with_mask(vmas.make_env(scenario, num_envs=2, continuous_actions=False))
    with torch.no_grad():
        env.rollout(2)
    assert scenario.slope == 2


def test_autograd_is_skipped_only_where_gradients_are_off():
    weight = torch.ones(2, requires_grad=True)
    with without_autograd():
        assert (weight * 2).requires_grad
    with torch.no_grad(), without_autograd(), torch.enable_grad():
        assert not (weight * 2).requires_grad
