import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import SoftUpdate

import torchspecs as ts
from tests.losses.games import Market, play, total


def reward_after_training(name, agents, *, masked):
    env = Market(agents, masked=masked, envs=128)
    if name == "sac":
        policy, options = ts.MaskedPolicy(env), {"alpha_init": 0.05, "target_entropy_weight": 0.3}
    else:
        policy, options = ts.MaskedQPolicy(env, epsilon=1), {}
    loss = ts.make_loss(name, policy, gamma=0.5, **options)
    updater, optimiser = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), 5e-3)
    steps = play(env, policy, 12).reshape(-1)
    for _ in range(100):
        optimiser.zero_grad()
        total(loss(steps[torch.randint(len(steps), (128,))])).backward()
        optimiser.step()
        updater.step()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        return play(env, policy).get(("next", *env.prefix, "reward")).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "agents"), [("dqn", None), ("iql", 2), ("vdn", 2), ("qmix", 2), ("sac", None)]
)
def test_each_algorithm_learns_with_the_mask_and_fails_without(name, agents):
    # A step pays 0.5 to random allowed actions, and 0.82 to the best ones.
    assert reward_after_training(name, agents, masked=True) > 0.77
    assert reward_after_training(name, agents, masked=False) < 0
