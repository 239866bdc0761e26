"""BenchMARL's tasks and ours, checkpoints, and what is refused."""

import gymnasium as gym
import pytest
import torch
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment
from gymnasium import spaces
from torch import nn
from torchrl.envs import check_env_specs

import torchspecs as ts
from tests.integration.benchmarl.market import (
    ACTION,
    MASK,
    MarketTask,
    build,
    forbid_price_4,
    model_that,
    not_price,
    prices_paid,
    run,
)
from tests.toys import Bandit
from torchspecs.benchmarl import MaskedExperiment, masked_task

pytestmark = pytest.mark.filterwarnings("ignore:No episode terminated")


def _vmas(task, **config):
    task = task.get_from_yaml()
    task.config.update(max_steps=3, **config)
    return task


def _all_legal(batches, group="agents"):
    chosen = (td[group, "action_mask"].gather(-1, td[group, "action"][..., None]) for td in batches)
    return all(allowed.all() for allowed in chosen)


@pytest.mark.parametrize("algorithm", ["mappo", "qmix", "masac"])
def test_benchmarls_vmas_task_turns_discrete_and_obeys(tmp_path, algorithm):
    task = masked_task(_vmas(VmasTask.NAVIGATION), lambda td: torch.arange(9) != 0)
    seen = run(tmp_path, algorithm, task, rule=lambda td: torch.arange(9) != 1)
    assert torch.cat(seen.batches)[ACTION].unique().tolist() == list(range(2, 9))


def test_a_rule_for_one_group_of_a_vmas_task_leaves_the_other_free(tmp_path):
    rule = {"adversary": lambda td: torch.arange(9) < 2}
    batch = torch.cat(run(tmp_path, "iql", _vmas(VmasTask.SIMPLE_TAG), rule=rule).batches)
    assert batch["adversary", "action"].unique().tolist() == [0, 1]
    assert batch["agent", "action_mask"].all()


@pytest.mark.parametrize("parallel", [False, True])
def test_an_env_that_is_not_vectorised_obeys(tmp_path, parallel):
    config = {"off_policy_n_envs_per_worker": 2, "parallel_collection": parallel}
    task = MarketTask(batched=False, env_mask=True)
    seen = run(tmp_path, "vdn", task, rule=not_price(0), mask_hook=not_price(4), config=config)
    assert prices_paid(seen.batches) == {2, 3}


def test_our_vmas_task_brings_its_shield(tmp_path):
    seen = run(tmp_path, "mappo", masked_task("vmas/navigation", max_steps=4, n_agents=3))
    assert seen.batches[0][MASK].shape == (16, 4, 3, 9)
    assert not torch.cat(seen.batches)[MASK].all()
    assert _all_legal(seen.batches)


@pytest.mark.parametrize("algorithm", ["iql", "qmix", "mappo", "masac"])
def test_a_single_agent_task_becomes_a_group_of_one(tmp_path, algorithm):
    def no_dropoff(td):
        return (torch.arange(6) != 5).expand(*td["observation"].shape, 6)

    task = masked_task("gym/Taxi-v4", lambda td: torch.arange(6) != 4, max_episode_steps=3)
    batch = torch.cat(run(tmp_path, algorithm, task, mask_hook=no_dropoff).batches).reshape(-1)
    taxi = gym.make("Taxi-v4").unwrapped
    for state, action in zip(batch["observation"].tolist(), batch[ACTION][:, 0], strict=True):
        assert taxi.action_mask(state)[action]
        assert action < 4
    assert torch.equal(batch["agents", "observation"].argmax(-1)[:, 0], batch["observation"])


def test_a_turn_based_game_obeys(tmp_path):
    seen = run(tmp_path, "ippo", masked_task("pettingzoo/tictactoe"), config={"evaluation": False})
    for group in seen.experiment.group_map:
        assert _all_legal(seen.batches, group)
        assert not seen.batches[0][group, "action_mask"].all()


@pytest.mark.parametrize("task", ["gym/Taxi-v4", "vmas/simple_tag", MarketTask(env_mask=True)])
def test_a_masked_tasks_env_matches_its_specs_and_draws_legal_actions(task):
    task = masked_task(task)
    env = task.get_env_fun(3, False, 0, "cpu")()
    check_env_specs(env)
    batch = env.rollout(10, break_when_any_done=False)
    for group in task.group_map(env):
        assert _all_legal([batch], group)
        assert task.action_mask_spec(env)[group, "action_mask"].is_in(batch[group, "action_mask"])


class Threshold(nn.Module):
    def __init__(self):
        super().__init__()
        self.least = nn.Parameter(torch.tensor(0.0))

    def forward(self, td):
        return td["agents", "observation"] >= self.least


@pytest.mark.parametrize("algorithm", ["qmix", "mappo", "masac"])
def test_a_reloaded_experiment_keeps_its_weights_and_every_mask(tmp_path, algorithm):
    hook = Threshold()
    first = build(
        tmp_path,
        algorithm,
        model=model_that(forbid_price_4),
        rule=not_price(2),
        mask_hook=[hook, lambda td: td["agents", "observation"] != 9],
        config={"checkpoint_at_end": True},
    )
    hook.least.data.fill_(1)  # Learned after the settings were saved.
    first.run()
    (checkpoint,) = tmp_path.glob("*/checkpoints/*.pt")
    second = MaskedExperiment.reload_from_file(checkpoint, {"max_n_frames": 256})
    torch.testing.assert_close(
        *([*e.losses["agents"].parameters()] for e in (first, second)), rtol=0, atol=0
    )
    second.run()
    assert second.total_frames == 256
    assert prices_paid(second.callbacks[0].batches) == {1, 3}


def test_a_reload_that_would_lose_masks_is_refused(tmp_path):
    run(tmp_path, "iql", mask_hook=not_price(4), config={"checkpoint_at_end": True})
    (checkpoint,) = tmp_path.glob("*/checkpoints/*.pt")
    with pytest.raises(ts.UnknownNameError, match="max_n_frames"):
        MaskedExperiment.reload_from_file(checkpoint, {"max_frames": 1})
    with pytest.raises(ts.RunError, match="is not a file"):
        MaskedExperiment.reload_from_file(checkpoint.parent)
    with pytest.raises(ts.SetupError, match=r"MaskedExperiment\.reload_from_file"):
        Experiment.reload_from_file(str(checkpoint))
    assert MaskedExperiment.reload_from_file(checkpoint).total_frames == 128


def _literal_group(model, td):
    td["group", "action_mask"] = td["agents", "observation"] != 4


def _additive(model, td):
    td[MASK] = torch.where(td["agents", "observation"] == 4, -torch.inf, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"algorithm": "maddpg"}, ts.SetupError, "continuous actions only"),
        ({"task": "gym/Pendulum-v1"}, ts.SetupError, "nothing to mask"),
        ({"task": "benchmarl-tests/branches"}, ts.SetupError, "multi-discrete"),
        (
            {"task": _vmas(VmasTask.SIMPLE_TAG), "rule": not_price(1)},
            ts.SetupError,
            "several groups",
        ),
        ({"task": "gym/Taxi-v9"}, ts.UnknownTaskError, "Taxi-v4"),
        ({"task": Bandit(spaces.Discrete(2))}, ts.SetupError, "ts.register"),
        ({"rule": ts.Dependent(lambda td, chosen: True)}, ts.SetupError, "would ignore Dependent"),
        (
            {"mask_hook": ts.Dependent(lambda td, chosen: True)},
            ts.SetupError,
            "would ignore Dependent",
        ),
        ({"mask_hook": {"agent": not_price(1)}}, ts.UnknownNameError, "Did you mean 'agents'"),
        ({"mask_hook": lambda td: [True] * 4}, ts.MaskShapeError, "5 actions"),
        ({"model": model_that(_literal_group)}, ts.SetupError, "nothing reads"),
        ({"model": model_that(_additive)}, ts.MaskValueError, "additive"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(tmp_path, arguments, error, words):
    ts.register("benchmarl-tests/branches", lambda: Bandit(spaces.MultiDiscrete([2, 3])))
    with pytest.raises(error, match=words):
        build(tmp_path, **{"algorithm": "ippo", **arguments})


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(ts.SetupError, match="n_envs_per_worker"):
        masked_task("gym/Taxi-v4", num_envs=4)
    with pytest.raises(ts.SetupError, match=r"task\.config"):
        masked_task(MarketTask(), max_steps=4)


@pytest.mark.parametrize("lone", [False, True])
def test_a_network_sees_its_agents_mission(lone):
    def create():
        env = Bandit(spaces.Discrete(2)) if lone else ts.make("pettingzoo/rps")
        return ts.with_missions(env, dict.fromkeys("abc"), apply=lambda *arguments: None)

    ts.register(f"tests/missions-{lone}", create)
    task = masked_task(f"tests/missions-{lone}")
    env = task.get_env_fun(2, False, 0, "cpu")()
    (key,) = task.observation_spec(env).keys(True, True)
    td = env.reset()
    mission = td["mission"].unsqueeze(-1) if lone else td["player", "mission"]
    assert torch.equal(td[key][..., -3:], torch.eye(3)[mission])


def test_a_network_sees_the_mission_beside_selected_observations():
    def create():
        env = ts.select_observations(ts.make("pettingzoo/tictactoe"), mlp_keys=["observation"])
        return ts.with_missions(env, dict.fromkeys("abc"), apply=lambda *arguments: None)

    ts.register("tests/selected", create)
    task = masked_task("tests/selected")
    (spec,) = task.observation_spec(task.get_env_fun(2, False, 0, "cpu")()).values(True, True)
    assert spec.shape == (2, 3 * 3 * 2 + 3)
