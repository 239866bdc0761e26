"""A team learns from all its members and its global state, and no one learns to die."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.models import DeepsetsConfig, GruConfig
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from tests.guarantees.test_teams import UNEQUAL, Favour, Shift, Toy
from tests.integration.benchmarl.market import build, run
from torchspecs.benchmarl import MaskedExperiment, masked_task

pytestmark = pytest.mark.filterwarnings("ignore:No episode terminated")

DIE = 2
GAMMA = 0.8
SMALL = {
    "gamma": GAMMA,
    "evaluation": False,
    "on_policy_n_envs_per_worker": 2,
    "off_policy_n_envs_per_worker": 2,
}


class Vigil:
    """A SMAC-style pair, which after 8 steps gets 1.0 if both live, and else `after_a_death`.

    On the first step `mortals` of them may kill themselves. The dead observe zeros. With `wage`,
    the second agent also earns that on each step.
    """

    length = 8

    def __init__(self, after_a_death=0.8, mortals=1, wage=0.0):
        self.after_a_death = after_a_death
        self.mortals = mortals
        self.wage = wage

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": self.length + 2}

    def reset(self):
        self.time = 0
        self.alive = [True, True]

    def get_obs(self):
        seen = np.float32([*np.eye(self.length + 1)[self.time], not all(self.alive)])
        return [seen * alive for alive in self.alive]

    def get_avail_agent_actions(self, agent):
        may_die = agent < self.mortals and self.time == 0
        return [0, 1, int(may_die)] if self.alive[agent] else [1, 0, 0]

    def step(self, actions):
        for agent, action in enumerate(actions):
            assert self.get_avail_agent_actions(agent)[action]
            self.alive[agent] &= action != DIE
        self.time += 1
        over = self.time == self.length
        prize = over * (1.0 if all(self.alive) else self.after_a_death)
        return [prize, prize + self.wage], over, {}


ts.register("test/vigil", Vigil)
ts.register("test/favour", partial(Favour, UNEQUAL))
ts.register("test/shift", partial(Shift, UNEQUAL))


def trained(folder, algorithm, task, frames, **changes):
    config = algorithm_config_registry[algorithm].get_from_yaml()
    if "sac" in algorithm:
        config.alpha_init = 0.02
        config.fixed_alpha = True
    if "ppo" in algorithm:
        config.lmbda = 0.3
    quick = {
        "lr": 0.01,
        "max_n_frames": frames,
        "polyak_tau": 0.3,
        "exploration_eps_end": 0.8,
        "on_policy_n_minibatch_iters": 8,
        "off_policy_n_optimizer_steps": 20,
    }
    experiment = build(folder, config, task, config=SMALL | quick | changes)
    experiment.close = lambda: None
    experiment.run()
    return experiment


def greedy_episode(experiment):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return experiment.test_env.rollout(20, experiment.policy)


@pytest.mark.parametrize("algorithm", ["iql", "ippo", "isac", "masac"])
@pytest.mark.parametrize(("after_a_death", "best"), [(0.6, 1.0), (1.5, 1.5)])
def test_an_agent_kills_itself_only_if_that_pays(tmp_path, algorithm, after_a_death, best):
    task = masked_task("test/vigil", after_a_death=after_a_death)
    experiment = trained(tmp_path, algorithm, task, 1280 if algorithm == "ippo" else 640)
    prizes = greedy_episode(experiment)["next", "agents", "reward"][:, -1]
    assert prizes.mean().item() == pytest.approx(best)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("iql", {"wage": 1.0}), ("iql", {"mortals": 2}), ("vdn", {"mortals": 2})],
)
def test_a_death_with_no_teammate_to_stand_in_is_worth_what_follows(tmp_path, algorithm, options):
    config = SMALL | {"off_policy_collected_frames_per_batch": 256, "max_n_frames": 256}
    experiment = build(tmp_path, algorithm, masked_task("test/vigil", **options), config=config)
    steps = experiment.algorithm.process_batch("agents", next(iter(experiment.collector)))
    agents = steps["agents"]
    steps = steps[(agents["action"][..., : options.get("mortals", 1)] == DIE).all(-1)]
    assert len(steps)
    loss = experiment.losses["agents"]
    loss(steps)
    worth = 0.8 * GAMMA ** (Vigil.length - 1)
    values = steps["agents", "action_value"][..., DIE].double()
    if algorithm == "vdn":
        errors = steps["td_error"][:, 0].double()
        torch.testing.assert_close(errors, (values.sum(-1) - worth) ** 2, rtol=1e-4, atol=1e-6)
    else:
        errors = steps["agents", "td_error"][:, 0, 0].double()
        torch.testing.assert_close(errors, (values[:, 0] - worth) ** 2, rtol=1e-4, atol=1e-6)
    experiment.close()


@pytest.mark.parametrize("algorithm", ["vdn", "qmix"])
def test_teammates_with_unequal_actions_learn_as_one_team(tmp_path, algorithm):
    following = greedy_episode(
        trained(tmp_path, algorithm, "test/favour", 384, exploration_eps_end=0.3)
    )["next"]
    rewards = torch.cat([following[name, "reward"] for name in UNEQUAL])
    assert rewards.mean().item() == pytest.approx(0.5)


def test_each_group_of_a_team_has_the_teams_error(tmp_path):
    experiment = build(tmp_path, "vdn", "test/shift", config=SMALL)
    batch = next(iter(experiment.collector)).reshape(-1)
    assert not batch["agent_0", "active"].all()
    with torch.no_grad():
        future = experiment.policy(batch["next"].clone())
    errors = 0
    for name in UNEQUAL:
        now = batch[name][:, 0]
        then = future[name][:, 0]
        value = now["action_value"].gather(-1, now["action"][:, None])[:, 0].double()
        best = then["action_value"].amax(-1).double()
        errors += value * now["active"] - then["reward"][:, 0] / 2 - GAMMA * best * then["active"]
    for name in UNEQUAL:
        loss = experiment.losses[name](experiment.algorithm.process_batch(name, batch.clone()))
        assert loss["loss"].item() == pytest.approx(errors.square().mean().item(), rel=1e-4)
    experiment.close()


class Secret(Toy):
    """The reward is a number that only the state shows."""

    def __init__(self, shape=(1,)):
        super().__init__()
        self.shape = shape

    def state(self):
        return np.full(self.shape, self.secret)

    def play(self, actions):
        return dict.fromkeys(self.agents, self.secret)


def with_missions():
    return ts.with_missions(Secret(), dict.fromkeys("ab"), apply=lambda *arguments: None)


ts.register("test/secret", Secret)
ts.register("test/secret-missions", with_missions)


@pytest.mark.parametrize(
    ("algorithm", "term", "task"),
    [
        ("qmix", "loss", "test/secret"),
        ("masac", "loss_qvalue", "test/secret-missions"),
        ("mappo", "loss_critic", masked_task("test/secret", shape=(2, 2))),
    ],
)
def test_central_critics_and_mixers_read_the_global_state(tmp_path, algorithm, term, task):
    experiment = trained(tmp_path, algorithm, task, 256, checkpoint_at_end=True)
    assert experiment.callbacks[0].losses[-1][term].mean() < 0.2  # It is 1 or more without.
    (checkpoint,) = tmp_path.glob("*/checkpoints/*.pt")
    MaskedExperiment.reload_from_file(checkpoint, {"max_n_frames": 320}).run()


@pytest.mark.parametrize("kind", [DeepsetsConfig, GruConfig])
@pytest.mark.parametrize("algorithm", ["mappo", "masac"])
def test_other_kinds_of_critic_train_on_an_env_with_a_state(tmp_path, algorithm, kind):
    critic = kind.get_from_yaml()
    actor = critic if critic.is_rnn else None
    run(tmp_path, algorithm, "test/secret", actor, critic_model_config=critic, config=SMALL)


STORED = SMALL | {
    "max_n_frames": 4,
    "checkpoint_at_end": True,
    "off_policy_collected_frames_per_batch": 4,
    "off_policy_memory_size": 8,
    "off_policy_init_random_frames": 0,
}


@pytest.mark.parametrize("name", ["secret", "favour"])
def test_a_stored_checkpoint_that_read_no_state_and_no_teammates_trains_on(tmp_path, name):
    """Release 0.1 wrote these under the settings `STORED`, with their replay buffers."""
    checkpoint = tmp_path / "run" / "checkpoints" / "checkpoint_4.pt"
    checkpoint.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "checkpoints" / f"qmix_{name}.pt", checkpoint)
    config = STORED | {"restore_file": checkpoint, "max_n_frames": 8}
    resumed = run(tmp_path, "qmix", f"test/{name}", config=config).experiment
    # Its stored steps hold no other group, so zeros would stand for one.
    for group, buffer in resumed.replay_buffers.items():
        assert set(buffer[:].keys()) & set(resumed.group_map) == {group}
    again = checkpoint.with_name("checkpoint_8.pt")
    MaskedExperiment.reload_from_file(again, {"max_n_frames": 12}).run()
