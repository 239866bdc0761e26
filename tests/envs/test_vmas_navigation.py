"""The navigation shield, against its plain formula."""

import itertools
import math

import pytest
import torch
import vmas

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
