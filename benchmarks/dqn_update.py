"""The overhead of masking in a DQN update: loss, backward pass, Adam step and target update."""

from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, LossModule, SoftUpdate

import torchspecs as ts
from benchmarks.harness import Result, compare

OBSERVATION_SIZE, BATCH = 32, 256
AT_MOST_TEN_PERCENT_SLOWER = 1 / 1.1


class Noise(gym.Env):
    """An env with random observations and about half of its actions allowed."""

    def __init__(self, actions: int) -> None:
        self.action_space = gym.spaces.Discrete(actions)
        self.observation_space = gym.spaces.Box(0, 1, (OBSERVATION_SIZE,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mask = self.np_random.random(self.action_space.n) < 0.5
        mask[self.np_random.integers(len(mask))] = True
        return self.np_random.random(OBSERVATION_SIZE, np.float32), {"action_mask": mask}

    def step(self, action):
        observation, info = self.reset()
        return observation, self.np_random.random(), self.np_random.random() < 0.05, False, info


def update(loss: LossModule, batch: TensorDictBase) -> Callable[[], None]:
    optimiser, updater = torch.optim.Adam(loss.parameters(), 1e-4), SoftUpdate(loss, tau=0.01)

    def step() -> None:
        optimiser.zero_grad()
        loss(batch)["loss"].backward()
        optimiser.step()
        updater.step()

    return step


def run() -> Iterator[Result]:
    for actions, width, double in ((6, 64, False), (6, 64, True), (362, 256, False)):
        env = ts.with_mask(Noise(actions))
        env.set_seed(0)
        batch = env.rollout(BATCH, break_when_any_done=False).contiguous()
        ours, theirs = (MLP(OBSERVATION_SIZE, actions, num_cells=[width] * 2) for _ in range(2))
        masked = ts.make_loss("dqn", ts.MaskedQPolicy(env, ours), double_dqn=double)
        actor = QValueActor(theirs, action_space="categorical")
        plain = DQNLoss(actor, action_space="categorical", double_dqn=double)
        without_masks = batch.exclude("action_mask", ("next", "action_mask"))
        yield compare(
            f"Masked {'double ' * double}DQN update, {actions} actions, 2 x {width} units",
            update(masked, batch),
            {"TorchRL DQNLoss, no mask": update(plain, without_masks)},
            target=AT_MOST_TEN_PERCENT_SLOWER,
            rounds=101,
            least=0.02,
        )
