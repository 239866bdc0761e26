"""A whole algorithm in one file: Q-learning on every step seen so far."""

import torch
from tensordict import TensorDict

import torchspecs as ts
from torchspecs.algorithms.base import Algorithm
from torchspecs.spec.tensordicts import as_tensordict


class ReplayQ(Algorithm):
    @staticmethod
    def build_policy(env, net, mask_hook, options):
        return ts.MaskedQPolicy(env, net, mask_hook=mask_hook, epsilon=1.0)

    def __init__(self, env, policy, options):
        super().__init__(env, policy, options)
        self.loss = ts.make_loss("dqn", policy, gamma=options.gamma, delay_value=False)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), options.lr)
        self.replay = []

    def update(self, batch, progress):
        self.replay.append(as_tensordict(batch).reshape(-1).clone())
        steps = torch.cat(self.replay)
        for _ in range(self.options.epochs):
            self.optimizer.zero_grad()
            self.loss(steps)["loss"].backward()
            self.optimizer.step()
        self.policy.epsilon = 1 - progress
        return {"replay_size": len(steps)}

    def state_dict(self):
        replay = [steps.to_dict() for steps in self.replay]
        return {"optimizer": self.optimizer.state_dict(), "replay": replay}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["optimizer"])
        self.replay = [TensorDict(steps, [len(steps["done"])]) for steps in state["replay"]]
