"""The internals of VMAS and PettingZoo that we lean on. SMARTS's are in its integration suite."""

import pettingzoo
import torch
import vmas

from torchspecs.simulators.pettingzoo.internals import position, without_checks
from torchspecs.simulators.vmas.internals import RandomStream, is_navigation, reset_navigation


def test_vmas_draws_from_the_stream_that_we_swap():
    simulator = vmas.make_env("navigation", num_envs=2, seed=0)
    first, second, shared = RandomStream(simulator), RandomStream(simulator), []
    for stream in (first, second):
        with stream:
            shared.append(simulator.reset()[0])
    assert torch.equal(*shared)
    assert torch.equal(simulator.reset()[0], shared[0])
    with first:
        assert not torch.equal(simulator.reset()[0], shared[0])


def test_a_navigation_agent_that_we_place_is_not_paid_for_the_jump():
    simulator = vmas.make_env("navigation", num_envs=1, n_agents=1, continuous_actions=False)
    assert is_navigation(simulator)
    assert not is_navigation(vmas.make_env("balance", num_envs=1))
    places = torch.tensor([[[[0.5, 0.0], [0.0, 0.25]]]])
    reset_navigation(simulator, simulator.agents, torch.tensor([0]), places)
    (seen,), (reward,), *_ = simulator.step([torch.zeros(1, dtype=torch.int64)])
    assert seen[0, :6].tolist() == [0.5, 0, 0, 0, 0.5, -0.25]
    assert reward.item() == 0


def test_a_classic_game_has_only_checking_wrappers_and_holds_its_board():
    game = pettingzoo.make("aec", "classic/connect_four-v3")
    game.reset()
    assert without_checks(game) is game.unwrapped is not game
    assert "board" in dict(position(game.unwrapped))[game.unwrapped]
