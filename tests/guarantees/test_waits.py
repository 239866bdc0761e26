"""A move is credited however long the agent then waits, and a death is not taken for a wait."""

import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, SerialEnv

import torchspecs as ts

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


class Bet(EnvBase):
    """The first agent acts once, and is then inactive. In the end both get 1 if it chose `wins`."""

    def __init__(self, length, wins=1, envs=(8,)):
        super().__init__(batch_size=envs)
        self.length = length
        self.wins = wins
        self.time = torch.zeros(envs, dtype=torch.long)
        self.bet = torch.zeros(envs, dtype=torch.long)
        pair = (*envs, 2)
        self.observation_spec = self.by_agent(
            observation=Unbounded((*pair, 1)), active=Categorical(2, pair, dtype=torch.bool)
        )
        self.full_action_spec = self.by_agent(action=Categorical(2, pair))
        self.full_reward_spec = self.by_agent(reward=Unbounded((*pair, 1)))

    def by_agent(self, **specs):
        agents = Composite(specs, shape=(*self.batch_size, 2))
        return Composite(agents=agents, shape=self.batch_size)

    def shown(self, **more):
        active = torch.stack([self.time == 0, self.time >= 0], -1)
        seen = torch.tensor([[1.0], [0.0]]).expand(*active.shape, 1).clone()
        agents = TensorDict(observation=seen, active=active, **more, batch_size=active.shape)
        done = (self.time == self.length).unsqueeze(-1)
        return TensorDict(agents=agents, done=done, terminated=done, batch_size=self.batch_size)

    def _reset(self, tensordict=None):
        self.time = torch.zeros_like(self.time)
        return self.shown()

    def _step(self, tensordict):
        self.bet = torch.where(self.time == 0, tensordict["agents", "action"][..., 0], self.bet)
        self.time = self.time + 1
        won = (self.time == self.length) & (self.bet == self.wins)
        return self.shown(reward=torch.stack([won, won], -1).float().unsqueeze(-1))

    def _set_seed(self, seed):
        pass


class Waiting(Bet):
    pays_the_dead = False


class Dying(Bet):
    pays_the_dead = True


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [None, "gru"])
@pytest.mark.parametrize("wins", [0, 1])
def test_ppo_credits_a_move_whose_wait_is_longer_than_a_batch(wins, recurrent, tmp_path):
    options = {"frames": 32 * 120, "steps": 4, "lr": 0.02, "hidden": (8,), "eval_episodes": 1}
    env = Waiting(6, wins, envs=(32,))
    policy = ts.train(env, out=tmp_path, recurrent=recurrent, **options).policy
    with torch.no_grad():
        bets = policy(ts.load_env(tmp_path, env=env).reset())["agents", "action"][:, 0]
    assert (bets == wins).float().mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("wins", [0, 1])
def test_replay_credits_a_move_after_a_wait_of_hundreds_of_steps(wins, tmp_path):
    options = {"frames": 64 * 900, "steps": 300, "minibatch": 9_600, "epochs": 10, "lr": 0.02}
    env = Waiting(270, wins, envs=(64,))
    result = ts.train(env, algorithm="iql", out=tmp_path, hidden=(8,), eval_episodes=1, **options)
    assert result.mean_return == 1


@pytest.mark.parametrize("algorithm", ["ppo", "iql"])
def test_an_own_env_that_pays_inactive_agents_must_say_if_they_are_dead(algorithm, tmp_path):
    options = {"algorithm": algorithm, "frames": 256, "steps": 32, "eval_episodes": 1}
    with pytest.raises(ts.SetupError, match=r"pays_the_dead = True.*pays_the_dead = False"):
        ts.train(Bet(3), out=tmp_path / "unsaid", **options)
    ts.train(Dying(3), out=tmp_path / "dead", **options)


@pytest.mark.parametrize(
    ("build", "discount"),
    [
        (partial(Waiting, 3), 1),
        (partial(Dying, 3), 0.25),
        (lambda: SerialEnv(2, partial(Dying, 3, envs=())), 0.25),
    ],
    ids=["waiting", "dead", "dead, in workers"],
)
def test_the_rewards_of_the_dead_are_discounted_and_those_of_a_wait_are_not(build, discount):
    env = ts.with_mask(build())
    loss = ts.make_loss("ppo", ts.MaskedPolicy(env), gamma=0.5, lmbda=1)
    ones = torch.ones(*env.batch_size, 2, dtype=torch.long)
    batch = loss.value_estimator(env.rollout(3, lambda td: td.set(("agents", "action"), ones)))
    assert batch["agents", "value_target"][0, 0, 0].item() == pytest.approx(discount, abs=1e-5)


BEYOND_THE_LIMIT = """
import resource, sys
import torchspecs as ts

options = {"algorithm": "dqn", "frames": 16, "num_envs": 1, "eval_episodes": 1, "overwrite": True}
ts.train("gym/CartPole-v1", out=sys.argv[1], **options)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 10**9, resource.getrlimit(resource.RLIMIT_AS)[1]))
try:
    ts.train("gym/CartPole-v1", out=sys.argv[1], buffer_size=30_000_000, **options)
except ts.SetupError as error:
    print(error)
ts.train("gym/CartPole-v1", out=sys.argv[1], buffer_size=1_000, **options)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_buffer_beyond_the_limit_on_address_space_is_refused_before_it_is_allocated(tmp_path):
    command = [sys.executable, "-c", BEYOND_THE_LIMIT, str(tmp_path / "run")]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"30,000,000 frames, at .* each.*Lower `buffer_size`", said)
