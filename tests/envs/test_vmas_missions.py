import copy

import pytest
import torch
import vmas
from scipy.stats import chisquare
from torchrl.envs import VmasEnv
from torchrl.envs.utils import check_env_specs

import torchspecs as ts

MISSIONS = {
    "north": {"start": [0.0, -0.8], "goal": [0.0, 0.8]},
    "south": {"start": [0.2, 0.8], "goal": [0.2, -0.5]},
    "east": {"start": [-0.8, 0.1], "goal": [0.6, 0.1]},
    "west": {"Start": (0.8, -0.2), "Goal": torch.tensor([-0.3, -0.2])},
}
STARTS = torch.tensor([[0.0, -0.8], [0.2, 0.8], [-0.8, 0.1], [0.8, -0.2]])
GOALS = torch.tensor([[0.0, 0.8], [0.2, -0.5], [0.6, 0.1], [-0.3, -0.2]])
OPTIONS = {"num_envs": 6, "n_agents": 3, "continuous_actions": False, "pos_shaping_factor": 2}
ENVS = {
    "task": lambda: ts.make("vmas/navigation", **OPTIONS),
    "raw": lambda: vmas.make_env("navigation", **OPTIONS),
    "TorchRL": lambda: VmasEnv("navigation", **OPTIONS),
}


def assert_at_start(agents):
    position, velocity, from_goal = agents["observation"][..., :6].split(2, -1)
    torch.testing.assert_close(position, STARTS[agents["mission"]])
    torch.testing.assert_close(position - from_goal, GOALS[agents["mission"]])
    assert not velocity.any()


def stand_still(env, td):
    return env.step(td.set(("agents", "action"), torch.zeros(6, 3, dtype=torch.int64)))["next"]


@pytest.mark.parametrize("kind", ENVS)
def test_agents_start_on_their_missions_with_no_false_reward(kind):
    env = ts.with_missions(ENVS[kind](), MISSIONS)
    td = env.reset()
    assert_at_start(td["agents"])
    assert stand_still(env, td)["agents", "reward"].abs().max() < 1e-6
    check_env_specs(env)


@pytest.mark.parametrize("kind", ENVS)
def test_a_partial_reset_moves_only_the_marked_envs(kind):
    env, untouched = (ts.with_missions(ENVS[kind](), MISSIONS, seed=0) for _ in "ab")
    batch = env.rollout(3)
    replay = iter(batch["agents", "action"].unbind(1))
    other = untouched.rollout(3, lambda td: td.set(("agents", "action"), next(replay)))
    marks = torch.tensor([True, False, True, False, False, False])
    td = batch[:, -1]["next"].exclude(("agents", "reward")).clone()
    td = env.reset(td.set("_reset", marks[:, None]))
    assert_at_start(td["agents"][marks])
    after, expected = stand_still(env, td), stand_still(untouched, other[:, -1]["next"].clone())
    assert after["agents", "reward"][marks].abs().max() < 1e-6
    assert (after["agents"][~marks] == expected["agents"][~marks]).all()


def test_automatic_resets_restart_the_step_limit_and_assign_anew():
    env = ts.with_missions(ts.make("vmas/navigation", max_steps=3, **OPTIONS), MISSIONS, seed=0)
    batch = env.rollout(7, break_when_any_done=False)
    assert batch["next", "truncated"][0].flatten().int().tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert_at_start(batch["agents"][:, ::3])
    assert not torch.equal(batch["agents", "mission"][:, 0], batch["agents", "mission"][:, 3])


def test_the_24_assignments_are_uniform_across_a_batch():
    env = ts.with_missions(ts.make("vmas/navigation", num_envs=2400, n_agents=3, seed=0), MISSIONS)
    _, counts = env.reset()["agents", "mission"].unique(dim=0, return_counts=True)
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.01


def test_the_seed_of_make_reproduces_the_assignment():
    envs = [ts.make("vmas/navigation", seed=seed, **OPTIONS) for seed in (4, 4, 5)]
    first, same, other = (ts.with_missions(e, MISSIONS).reset()["agents", "mission"] for e in envs)
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_a_rule_given_to_make_sees_the_first_mission():
    def rule(td):
        return torch.arange(9) <= td["agents", "mission"].unsqueeze(-1)

    env = ts.make("vmas/navigation", rule=rule, task_rule=False, **OPTIONS)
    agents = ts.with_missions(env, MISSIONS).reset()["agents"]
    assert torch.equal(agents["action_mask"].sum(-1), agents["mission"] + 1)


def test_generated_missions_differ_between_envs():
    def lanes(rng):
        return [{"start": [x, rng.uniform(-1, 1)], "goal": [x, 0.9]} for x in (-0.5, 0, 0.5)]

    env = ts.with_missions(ENVS["raw"](), lanes, strategy="fixed")
    upcoming = [env.peek_scenario(index).missions["1"]["start"] for index in range(6)]
    starts = env.reset()["agents", "observation"][:, 1, :2]
    torch.testing.assert_close(starts, torch.tensor(upcoming))
    assert starts[:, 1].unique().numel() == 6


def test_a_copy_moves_its_own_agents():
    env = ts.with_missions(ENVS["task"](), MISSIONS)
    td = env.reset()
    assert_at_start(copy.deepcopy(env).reset()["agents"])
    assert_at_start(stand_still(env, td)["agents"])


@pytest.mark.parametrize(
    ("mission", "message"),
    [
        ({"start": [0, 0], "gaol": [1, 1]}, "mission 'odd' lacks the field 'goal'.*gaol"),
        ({"start": [0, 0, 0], "goal": [1, 1]}, "start of mission 'odd'.*two finite numbers"),
        ({"start": "12", "goal": [1, 1]}, "two finite numbers"),
        ({"start": [0, 0], "goal": [float("nan"), 1]}, "goal of mission 'odd'"),
        ({"start": [0, 1.5], "goal": [1, 1]}, "beyond the walls"),
        ([0, 1], "mission 'odd' is"),
    ],
)
def test_a_malformed_mission_is_named(mission, message):
    with pytest.raises(ts.SetupError, match=message):
        ts.with_missions(
            ts.make("vmas/navigation", enforce_bounds=True), {**MISSIONS, "odd": mission}
        )


def test_a_misspelt_option_is_refused_and_moves_nothing():
    env = ts.with_missions(ENVS["task"](), MISSIONS)
    td = env.reset()
    with pytest.raises(ts.SetupError, match=r"ignore the reset options \['mission'\]"):
        env.reset(options={"mission": {"agent_0": "east"}})
    assert_at_start(stand_still(env, td)["agents"])


def test_another_scenario_asks_for_an_apply_function():
    with pytest.raises(ts.SetupError, match="apply=fn"):
        ts.with_missions(ts.make("vmas/balance"), MISSIONS)


def test_vmas_goes_on_after_steps_in_inference_mode():
    env = ts.make("vmas/simple", num_envs=2)
    with torch.inference_mode():
        env.rollout(2)
    assert env.rollout(2).shape == (2, 2)
