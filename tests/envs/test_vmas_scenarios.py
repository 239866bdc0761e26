"""A user's own VMAS scenario: as a task, with missions, and with agents that die."""

import pytest
import torch
import vmas
from torchrl.envs import VmasEnv
from torchrl.envs.utils import check_env_specs
from typer.testing import CliRunner

import torchspecs as ts
from tests.vmas_arena import GOALS, LIFETIMES, Arena, never_rests, set_goals
from torchspecs.cli import app

ts.register("test/arena", Arena, rule=never_rests, missions=GOALS, apply=set_goals)
ts.register("test/arena-by-name", "tests.vmas_arena:Arena", rule=never_rests)

OPTIONS = {"num_envs": 4, "max_steps": 6, "continuous_actions": False}
ENVS = {
    "task": lambda: ts.make("test/arena", **OPTIONS),
    "module:class": lambda: ts.make("test/arena-by-name", **OPTIONS),
    "raw": lambda: ts.with_mask(vmas.make_env(Arena(), **OPTIONS), never_rests),
    "TorchRL": lambda: ts.with_mask(VmasEnv(Arena(), **OPTIONS), never_rests),
}
ALIVE = (torch.arange(12) % 6).unsqueeze(-1) < torch.tensor(LIFETIMES)
SMALL = {"num_envs": 4, "steps": 12, "frames": 192, "minibatch": 16, "eval_episodes": 4, "seed": 0}


@pytest.mark.parametrize("kind", ENVS)
def test_the_dead_have_one_action_whatever_the_rule_says(kind):
    env = ENVS[kind]()
    check_env_specs(env)
    batch = env.rollout(12, break_when_any_done=False)
    agents, alive = batch["agents"], ALIVE.expand(4, -1, -1)
    assert torch.equal(agents["active"], alive)
    assert (agents["action_mask"][~alive] == (torch.arange(9) == 0)).all()
    assert torch.equal(agents["action"] > 0, alive)
    last = batch["next", "agents"][0, 5]
    assert last["terminated"].flatten().tolist() == [True, True, False]
    assert last["truncated"].flatten().tolist() == [False, False, True]


@pytest.mark.parametrize("policy", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_a_hook_leaves_the_dead_their_action(policy):
    env = ts.make("test/arena", task_rule=False, **OPTIONS)
    actions = env.rollout(6, policy(env, mask_hook=never_rests))["agents", "action"]
    assert torch.equal(actions > 0, ALIVE[:6].expand(4, -1, -1))


@pytest.mark.parametrize(
    "form", [{}, {"continuous_actions": True}, {"multidiscrete_actions": True}]
)
def test_the_dead_never_move_and_earn_nothing(form):
    env = ts.make("test/arena", task_rule=False, junk=7.0, **OPTIONS | form)
    push = torch.ones_like(env.full_action_spec.zero()["agents", "action"])
    batch = env.rollout(6, lambda td: td.set(("agents", "action"), push.clone()))
    assert env.scenario.moves_of_the_dead == 0
    assert not batch["next", "agents", "reward"][:, ~ALIVE[:6]].any()


def test_the_dead_have_no_force_where_no_action_stands_for_none():
    class Even(Arena):
        def make_world(self, *arguments):
            world = super().make_world(*arguments)
            for agent in world.agents:
                agent.discrete_action_nvec = [4, 4]
            return world

    env = ts.with_mask(vmas.make_env(Even(), **OPTIONS))
    assert env.rollout(6)["agents", "action_mask"].shape[-1] == 16
    assert env.scenario.moves_of_the_dead == 0


def test_a_dependent_rule_leaves_the_dead_their_action():
    rule = ts.Dependent(lambda td, chosen: [False, True, True])
    env = ts.make("test/arena", task_rule=False, rule=rule, multidiscrete_actions=True, **OPTIONS)
    for policy in (None, ts.MaskedPolicy(env)):
        actions = env.rollout(6, policy)["agents", "action"]
        assert torch.equal(actions > 0, ALIVE[:6, :, None].expand(4, -1, -1, 2))


def test_an_evaluation_ends_though_a_whole_group_is_never_alive():
    class Ghost(Arena):
        def make_world(self, *arguments):
            world = super().make_world(*arguments)
            world.agents[0].lifetime, world.agents[0]._name = 0, "ghost_0"
            return world

    env = ts.with_mask(vmas.make_env(Ghost(), **OPTIONS))
    result = ts.evaluate(ts.MaskedPolicy(env), env, episodes=8)
    assert (result.episodes, list(result.by_group), result.frames) == (8, ["agent"], 48)


def test_a_scenarios_own_mask_is_found_or_the_right_line_is_given():
    def env_with(method):
        return vmas.make_env(type("Own", (Arena,), {"action_mask": method})(), **OPTIONS)

    allowed = (torch.arange(9) == 4).expand(4, -1)
    env = ts.with_mask(env_with(lambda self, a: allowed))
    assert (env.rollout(2)["agents", "action"] == 4).all()
    with pytest.raises(ts.SetupError, match=r"lambda env: env.scenario.action_mask\(i=...\)"):
        ts.with_mask(env_with(lambda self, i: allowed))


def test_a_joint_rule_leaves_the_dead_one_combination():
    rule = ts.Joint(lambda td: ~torch.eye(3, dtype=torch.bool))
    env = ts.make("test/arena", task_rule=False, rule=rule, multidiscrete_actions=True, **OPTIONS)
    agents = env.rollout(6)["agents"]
    assert torch.equal(agents["joint_mask"][0].sum((-1, -2)), torch.where(ALIVE[:6], 6, 1))
    assert not agents["action"][:, ~ALIVE[:6]].any()


@pytest.mark.parametrize("algorithm", ["ppo", "iql", "vdn", "qmix", "sac"])
def test_what_the_dead_see_and_earn_changes_no_weight(algorithm, tmp_path):
    def trained(junk, **options):
        options |= SMALL | ({} if algorithm == "ppo" else {"warmup": 48})
        options |= {"env_kwargs": {"max_steps": 6, "junk": junk}, "overwrite": True}
        result = ts.train("test/arena", algorithm=algorithm, out=tmp_path, **options)
        assert result.illegal_actions == 0
        return torch.cat([weight.flatten() for weight in result.policy.parameters()])

    clean = trained(0.0)
    torch.testing.assert_close(trained(50.0), clean, rtol=0, atol=1e-6)


def test_an_own_scenario_learns_its_missions_under_its_rule(tmp_path):
    options = {"num_envs": 32, "steps": 12, "frames": 6_000, "minibatch": 128, "eval_episodes": 32}
    result = ts.train("test/arena", env_kwargs={"max_steps": 6}, out=tmp_path, **options)
    assert (list(result.by_mission), result.illegal_actions) == (list(GOALS), 0)
    assert min(result.by_mission.values()) > 0.2  # Random moves earn 0, and the best 0.42.
    agents = ts.load_env(tmp_path, num_envs=4).reset()["agents"]
    goals = torch.tensor(list(GOALS.values()))
    assert torch.equal(agents["observation"][..., 2:], goals[agents["mission"]])


@pytest.mark.parametrize("value", [None, torch.zeros(3), torch.full((4,), 0.5), torch.tensor(True)])
def test_a_wrong_answer_from_marked_dead_is_named(value):
    scenario = type("Odd", (Arena,), {})()
    simulator = vmas.make_env(scenario, **OPTIONS)
    scenario.observation = lambda agent: agent.state.pos
    scenario.marked_dead = lambda agent: value
    with pytest.raises(ts.SpecError, match=r"marked_dead\(agent_0\) returned.*one bool per env"):
        ts.with_mask(simulator)


def test_a_scenario_is_not_taken_for_an_env():
    with pytest.raises(ts.SetupError, match="Pass its class"):
        ts.with_mask(Arena())
    with pytest.raises(ts.SetupError, match="It is a VMAS scenario"):
        ts.with_mask(Arena)


def test_the_check_command_takes_a_scenarios_class():
    result = CliRunner().invoke(app, ["check", "tests.vmas_arena:Arena", "--env-arg", "junk=1"])
    assert result.exit_code == 0, result.output


def starts(*seeds, scenario="navigation"):
    simulators = [vmas.make_env(scenario, seed=seed, **OPTIONS) for seed in seeds]
    return [ts.with_mask(one).reset()["agents", "observation"] for one in simulators]


def test_simulators_that_are_wrapped_later_have_streams_of_their_own():
    first, second, third, again = starts(1, 2, 3, 1)
    assert len({str(each) for each in (first, second, third)}) == 3
    assert torch.equal(first, again)
    assert torch.equal(torch.stack(starts(1, 2)), torch.stack(starts(1, 2)))


def test_the_newest_simulator_goes_on_as_it_would_unwrapped():
    raw = torch.stack(vmas.make_env("navigation", seed=2, **OPTIONS).reset(), 1)
    assert torch.equal(starts(1, 2)[1], raw)
