import logging
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torchrl.data import Unbounded
from torchrl.modules import MultiAgentMLP

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.losses.games import Market
from tests.toys import Bandit
from tests.training.tasks import Doors, Recall
from tests.training.team_tasks import LongWait, Team
from torchspecs.spec.tensordicts import as_batch
from torchspecs.storage.folder import RunFolder
from torchspecs.torchrl.policies.base import actor_of, actors_of

NAMES = ["dqn", "iql", "vdn", "qmix", "sac"]
SMALL = {"num_envs": 8, "steps": 8, "minibatch": 64, "hidden": 16, "eval_episodes": 32}
SMALL |= {"lr": 1e-2, "epochs": 4, "eval_every": 10**6}
TINY = {"frames": 128, "epochs": 1, "eval_episodes": 2}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def train(tmp_path):
    def run(task, algorithm, **options):
        options = {**SMALL, "overwrite": not options.get("resume"), **options}
        return ts.train(task, algorithm=algorithm, out=tmp_path, **options)

    return run


def task_for(name, game):
    return game if name in ("dqn", "sac") else partial(Team, game)


def column(result, name):
    return [row.get(name) for row in RunFolder(result.out).history()]


def value_at_the_start(policy, task):
    actor = actor_of(policy)
    with torch.no_grad():
        return actor.critic(actor, as_batch(ts.with_mask(task()).reset()))


@pytest.mark.parametrize("name", NAMES)
def test_it_learns_with_the_mask_and_not_without(train, name):
    masked = train(task_for(name, Doors), name, frames=768)
    assert (masked.mean_return, masked.illegal_actions) == (1, 0)
    assert train(task_for(name, partial(Doors, masked=False)), name, frames=768).mean_return < 0.3


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_a_short_run_learns_with_no_option(tmp_path, name):
    assert ts.train(Doors, algorithm=name, frames=1000, out=tmp_path).mean_return == 1


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_loads_evaluates_and_exports(train, tmp_path, name):
    task = task_for(name, Doors)
    train(task, name, **TINY)
    result = train(task, None, frames=192, epochs=1, resume=True)
    assert column(result, "replay_frames") == [64, 128, 192]
    learner = torch.load(tmp_path / "checkpoint.pt")["learner"]
    assert learner["optimizer"]["state"][0]["step"] == 3
    loaded = ts.load(tmp_path, env=ts.with_mask(task()))
    torch.testing.assert_close(loaded.state_dict(), result.policy.state_dict())
    critics = (actor_of(policy).critic.state_dict() for policy in (loaded, result.policy))
    torch.testing.assert_close(*critics)
    assert ts.evaluate(loaded, task, episodes=4).illegal_actions == 0
    ts.export_onnx(loaded, tmp_path / "policy.onnx")
    ts.verify_onnx(loaded, tmp_path / "policy.onnx")


def test_a_resumed_run_has_its_targets_and_needs_no_buffer(train, tmp_path):
    train(Doors, "dqn", **TINY)
    before = torch.load(tmp_path / "checkpoint.pt")["learner"]["targets"]
    RunFolder(tmp_path).experience.unlink()
    result = train(Doors, "dqn", frames=192, tau=1e-9, resume=True)
    assert column(result, "replay_frames") == [64, 128, 64]
    torch.testing.assert_close(torch.load(tmp_path / "checkpoint.pt")["learner"]["targets"], before)
    result = train(Doors, "dqn", frames=240, num_envs=3, buffer_size=99, resume=True)
    assert column(result, "replay_frames")[3:] == [63 + 24, 99]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cell"), [("qmix", "gru"), ("sac", None)])
def test_workers_act_on_the_newest_weights_and_epsilon(train, name, cell):
    options = {"epsilon": (1, 0, 0.5)} if name == "qmix" else {}
    result = train(task_for(name, Doors), name, frames=768, workers=2, recurrent=cell, **options)
    first, *_, last = column(result, "train_return")
    assert first < 0.7 < 0.95 < last


@pytest.mark.parametrize(
    ("name", "cell"), [("dqn", "gru"), slow("qmix", "gru"), slow("sac", "gru")]
)
def test_only_a_recurrent_policy_solves_a_task_that_needs_memory(train, tmp_path, name, cell):
    options = {
        "frames": 2560,
        "hidden": 32,
        "minibatch": 128,
        "epochs": 8,
        "tau": 0.2,
        "eval_episodes": 64,
    }
    result = train(task_for(name, Recall), name, recurrent=cell, **options)
    assert result.mean_return == 1
    ts.export_onnx(result.policy, tmp_path / "policy.onnx")
    ts.verify_onnx(result.policy, tmp_path / "policy.onnx")
    if name == "dqn":
        assert train(Recall, name, **options).mean_return < 0.7


def test_a_move_is_learned_from_a_reward_that_comes_after_a_long_wait(train):
    result = train(LongWait, "iql", frames=2560, minibatch=256, epochs=24, lr=0.03)
    assert result.mean_return == 0.5
    assert value_at_the_start(result.policy, LongWait)[0] == pytest.approx(1, abs=0.1)


class TwoTeams(Team):
    metadata = {"name": "two teams", "cooperative": False}  # noqa: RUF012


@pytest.mark.parametrize("name", ["iql", "qmix", "sac"])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        (ParallelRunners, {"share_params": False}),
        (TurnRunners, {"recurrent": "gru"}),
        (partial(TwoTeams, names=("a_0", "a_1", "b_0")), {}),
    ],
    ids=["dead agents", "turns", "two groups"],
)
def test_every_group_is_trained(train, name, task, options):
    seen = []

    def note(now):
        seen.append(
            [nn.utils.parameters_to_vector(a.net.parameters()) for a in actors_of(now.policy)]
        )

    result = train(task, name, callback=note, **TINY, **options)
    assert result.illegal_actions == 0
    assert all(not torch.equal(*pair) for pair in zip(*seen, strict=True))


class Ladder(gym.Env):
    """Two steps, at readings of 5,000 and 5,030. Action `a` pays `100 * a`, and 3 is forbidden."""

    observation_space = spaces.Box(0, 10_000, (1,))
    action_space = spaces.Discrete(4)

    def action_masks(self):
        return [1, 1, 1, 0]

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([5000]), {}

    def step(self, action):
        self.time += 1
        return np.float32([5030]), 100.0 * action, self.time == 2, False, {}


@pytest.mark.parametrize("name", ["dqn", slow("vdn"), "sac"])
def test_the_value_is_the_return_under_the_hook_in_reward_units(train, name):
    task, key = task_for(name, Ladder), ("a",) * (name == "vdn") + ("action_mask",)
    hook = lambda td: td[key] & (torch.arange(4) < 2)  # noqa: E731
    result = train(task, name, frames=1024, epochs=8, tau=0.2, gamma=0.5, mask_hook=hook)
    assert result.mean_return == 200
    assert value_at_the_start(result.policy, task).sum() == pytest.approx(150, rel=0.05)


def test_sac_trains_the_users_critic_and_normalises_for_it_when_asked(train):
    for normalize, largest in ((None, 5030), (True, 1)):
        critic, inputs = nn.Linear(1, 4), []
        critic.register_forward_pre_hook(lambda _, given, seen=inputs: seen.append(given[0].max()))
        before = critic.bias.clone()
        train(Ladder, "sac", critic=critic, normalize=normalize, **TINY)
        assert float(max(inputs)) == pytest.approx(largest)
        assert not torch.equal(critic.bias, before)


class WithState(Market):
    """A team whose observations and global state are all near 7,000."""

    def __init__(self):
        super().__init__(2, envs=8)
        self.observation_spec["state"] = Unbounded((8, 3))

    def _deal(self, **entries):
        td = super()._deal(**entries).set("state", 7000 + torch.rand(8, 3))
        return td.set(("agents", "observation"), 7000 + torch.rand(8, 2, 2))


def test_the_mixer_and_the_targets_see_normalised_inputs(train):
    inputs = []

    def watch(now):
        actor = actor_of(now.policy)
        actor.critic.mixing.mixer.register_forward_pre_hook(lambda _, x: inputs.append(x[1]))
        actor.net.net.head.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))

    train(WithState(), "qmix", num_envs=None, callback=watch, **TINY)
    assert {value.shape[1:] for value in inputs} == {(3,), (2, 2)}
    assert all(1 < value.abs().max() < 2.5 for value in inputs)


def test_epochs_warmup_and_epsilon_keep_their_meaning(train, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "torchspecs"):
        options = {"epochs": 3, "minibatch": 128, "warmup": 150, "epsilon": (1, 0.2, 0.5)}
        result = train(Doors, "dqn", frames=512, buffer_size=256, **options)
    assert [loss is not None for loss in column(result, "loss")] == [False] * 2 + [True] * 6
    learner = torch.load(tmp_path / "checkpoint.pt")["learner"]
    assert learner["optimizer"]["state"][0]["step"] == 6 * 64 * 3 / 128
    assert column(result, "epsilon") == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2, 0.2])
    # Twice an observation, a mask and three flags; an action and a reward.
    size = 256 * (2 * (4 + 30 + 3) + 8 + 4)
    assert column(result, "replay_mb")[-1] == pytest.approx(size / 1e6)
    assert f"256 frames, {size / 1e3:.1f} kB" in caplog.text
    with pytest.warns(UserWarning, match="learning starts after 500"):
        train(Doors, "dqn", warmup=500, **TINY)


def test_a_nan_reward_is_named_even_in_a_short_batch(train):
    pay = iter([1.0] * 9 + [np.nan] * 999)
    task = partial(Bandit, spaces.Discrete(2), lambda action: next(pay))
    with pytest.raises(ts.SetupError, match="reward of nan"):
        train(
            task,
            "dqn",
            num_envs=1,
            steps=1,
            warmup=0,
            frames=12,
            eval_env=partial(Bandit, spaces.Discrete(2), float),
        )


STEERING = partial(Bandit, spaces.Box(-1, 1, (2,)), lambda action: 0.0)
PAIRS = partial(Bandit, spaces.MultiDiscrete([2, 2]), lambda action: float(action[0]))
JOINT = ts.Joint(lambda td: torch.eye(2, dtype=torch.bool).expand(*td.batch_size, 2, 2))


def test_dqn_learns_under_a_joint_mask(train):
    assert train(PAIRS, "dqn", rule=JOINT, frames=256).mean_return == 1


@pytest.mark.parametrize(
    ("task", "name", "options", "message"),
    [
        (Doors, "vdn", {}, 'single agent. Use algorithm="dqn"'),
        (Doors, "qmix", {}, "qmix mixes"),
        (STEERING, "dqn", {}, '2 continuous.*algorithm="ppo"'),
        (STEERING, "sac", {}, '2 continuous.*algorithm="ppo"'),
        (PAIRS, "sac", {"rule": JOINT}, 'Joint.*algorithm="ppo" or "dqn"'),
        (Doors, "dqn", {"critic": nn.Linear(1, 1)}, "no critic.*as `net`"),
        (Doors, "dqn", {"buffer_size": 10**13}, "860.0 TB of memory.*`buffer_size`"),
    ],
)
def test_a_wrong_set_up_is_refused_in_the_words_of_train(train, task, name, options, message):
    with pytest.raises(ts.TorchSpecsError, match=message):
        train(task, name, **options)


class Fork(gym.Env):
    """Action 0 pays 3 and ends. Action 1 leads to a second choice, between -100 and `prize`."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self, prize=10.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([1, 0]), {}

    def step(self, action):
        self.time += 1
        reward = [3.0, 0.0][action] if self.time == 1 else [-100.0, self.prize][action]
        return np.float32([0, 1]), reward, self.time == 2 or action == 0, False, {}


def no_prize(td):
    return torch.stack([torch.ones(td.shape), td["observation"][..., 0]], -1).bool()


@pytest.mark.parametrize("hook", [None, slow(lambda td: [True, True])], ids=["recorded", "plain"])
def test_the_first_nets_mistakes_do_not_stay_in_the_targets(tmp_path, hook):
    net = nn.Linear(2, 2)
    net.load_state_dict({"weight": torch.tensor([[0.0, 3], [3, 0]]), "bias": torch.zeros(2)})
    options = {"frames": 4096, "warmup": 2048, "lr": 0.03, "tau": 0.2, "eval_episodes": 2}
    result = ts.train(Fork, algorithm="dqn", net=net, mask_hook=hook, out=tmp_path, **options)
    assert result.mean_return == 10
    assert result.policy.value([1, 0]) == pytest.approx(9.9, abs=0.5)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"rule": no_prize}, "rule"),
        ({"mask_hook": no_prize}, "mask_hook"),
        ({"env_kwargs": {"prize": -50.0}}, "env_kwargs"),
    ],
)
def test_a_resume_on_another_problem_starts_a_new_buffer_and_a_new_best(train, change, name):
    first = train(Fork, "dqn", frames=1024)
    assert first.mean_return == 10
    with pytest.warns(UserWarning, match=rf"(replay|best)\.pt was written with another {name}"):
        result = train(Fork, "dqn", frames=2048, epochs=8, epsilon=1, resume=True, **change)
    assert (column(result, "replay_frames")[-1], result.mean_return) == (1024, 3)
    assert RunFolder(result.out, best=True).read()["mean_return"] == 3


class Glitch(Fork):
    """Gives one NaN, as a reward or in the last observation of an episode that is cut off."""

    def __init__(self, place):
        super().__init__()
        self.place, self.left = place, 20

    def step(self, action):
        seen, reward, ended, _, info = super().step(action)
        self.left -= 1
        if self.left:
            return seen, reward, ended, False, info
        if self.place == "reward":
            return seen, np.nan, ended, False, info
        return seen * np.nan, reward, False, True, info


@pytest.mark.parametrize("place", ["reward", "observation"])
def test_a_run_that_a_nan_stopped_resumes_once_the_env_is_mended(train, place):
    with pytest.raises(ts.SetupError, match="not finite"):
        train(partial(Glitch, place), "dqn", frames=1024, eval_env=Fork)
    assert train(Fork, "dqn", frames=1024, resume=True, eval_env=Fork).frames == 1024


def test_a_layer_that_a_callback_freezes_stays_as_it_is(train):
    seen = []

    def freeze(now):
        seen.append(next(now.policy.parameters()).requires_grad_(False).clone())

    train(Ladder, "dqn", frames=256, callback=freeze)
    assert seen[0].equal(seen[-1])


def test_weights_that_a_callback_replaces_go_on_learning(train):
    seen = []

    def replace(now):
        seen.append(nn.utils.parameters_to_vector(now.policy.parameters()).detach())
        nn.utils.vector_to_parameters(seen[-1].clone(), now.policy.parameters())

    train(Ladder, "dqn", frames=192, anneal=False, callback=replace)
    assert not seen[-2].equal(seen[-1])


def test_a_net_that_keeps_its_weights_in_a_tensordict_has_a_target_too(train, tmp_path):
    runs = []
    for tau in (1e-9, 1.0):
        torch.manual_seed(0)
        net = MultiAgentMLP(2, 8, 3, centralized=False, share_params=False, depth=0)
        first = [weight.clone() for weight in net.parameters()]
        result = train(Market(3, envs=8), "iql", net=net, tau=tau, num_envs=None, seed=0, **TINY)
        targets = torch.load(tmp_path / "checkpoint.pt")["learner"]["targets"]
        runs.append(list(result.policy.parameters()))
        torch.testing.assert_close(targets, runs[-1] if tau == 1 else first)
    assert not torch.equal(runs[0][0], runs[1][0])


def test_a_resume_explores_as_it_is_told_to_from_its_first_batch(train):
    train(Doors, "dqn", **TINY)
    assert column(train(Doors, "dqn", frames=192, epsilon=0.5, resume=True), "epsilon")[-1] == 0.5


@pytest.mark.parametrize("name", ["qmix", "sac"])
def test_a_policy_in_init_goes_on_with_its_algorithm(train, name):
    first = train(task_for(name, Doors), name, **TINY)
    result = train(task_for(name, Doors), None, init=first.policy, **TINY)
    assert RunFolder(result.out).read()["options"]["algorithm"] == name
