"""Policies on stacked vectors: their networks, `act`, training, the run folder and export."""

import gymnasium as gym
import numpy as np
import onnx
import pettingzoo
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import torchspecs as ts
from tests.observations.test_vector_stack import SPACES
from tests.policies.acting.sims import Sampler, assert_follows, greedily, opinionated
from torchspecs.cli import app
from torchspecs.networks.shaped.choice import choose_network
from torchspecs.spec.groups import groups_of
from torchspecs.spec.records import as_record, from_record
from torchspecs.torchrl.spec import spec_of

STEERING = spaces.Box(-np.inf, np.inf, (2,))
TINY = {"frames": 64, "num_envs": 2, "steps": 16, "minibatch": 16, "eval_episodes": 2, "epochs": 1}


class Recall(gym.Env):
    """Shows one of three doors, then nothing. On the third step, that door pays."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.steps = int(self.np_random.integers(3)), 0
        return self.door, {}

    def step(self, action):
        self.steps += 1
        return 3, float(self.steps == 3 and action == self.door), self.steps == 3, False, {}


@pytest.mark.parametrize(("stack", "least", "most"), [(3, 1, 1), (2, 0, 0.5)])
def test_a_task_is_learnt_only_if_the_stack_reaches_its_cue(stack, least, most, tmp_path):
    options = {"frames": 3072, "steps": 16, "lr": 5e-3, "eval_episodes": 100}
    result = ts.train(Recall, vector_stack=stack, out=tmp_path, seed=0, **options)
    assert least <= ts.evaluate(result.policy, Recall, seed=1).mean_return <= most


@pytest.mark.parametrize(
    ("space", "options"),
    [
        *((space, {}) for space in SPACES),
        (spaces.Discrete(4, start=-1), {"mlp_keys": "state", "frame_dilation": 2}),
    ],
    ids=str,
)
def test_act_takes_one_step_and_stacks_it_as_in_training(space, options):
    simulator = Sampler(space, STEERING, length=6)
    env = ts.select_observations(ts.with_mask(simulator), vector_stack=3, **options)
    policy = opinionated(ts.MaskedPolicy(env))
    loaded = ts.MaskedPolicy(from_record(as_record(spec_of(env))))
    loaded.load_state_dict(policy.state_dict())
    memory = loaded.memory()
    assert_follows(
        env, simulator, policy, lambda: loaded.act(simulator.seen, memory=memory), 9, memory.reset
    )
    with pytest.raises(ts.SetupError, match=r"policy\.memory\(\)"):
        policy.act(simulator.seen)


def test_each_player_remembers_its_own_turns():
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    env = ts.select_observations(ts.make("pettingzoo/tictactoe"), vector_stack=2)
    policy = opinionated(ts.MaskedPolicy(env))
    td, memory, boards = env.reset(), policy.memory(), ([], [])
    game.reset()
    while not td["done"]:
        seat, seen = game.possible_agents.index(game.agent_selection), game.last()[0]
        boards[seat].append(seen["observation"])
        expected = [boards[seat][-2:][0], boards[seat][-1]]
        assert np.array_equal(td["player", "observation"][seat], expected)
        action = policy.act(seen, agent=game.agent_selection, memory=memory)
        assert action == greedily(policy, td)["player", "action"][seat]
        game.step(action)
        td = env.step_mdp(env.step(td))


SHAPES = [
    (spaces.Box(-1, 1, (6,)), 4, "mlp"),  # Its stack has one row per action.
    (spaces.MultiBinary(6), 3, "mlp"),  # Its stack looks like a board.
    (spaces.Box(-1, 1, (8, 3)), 8, "candidates"),
    (spaces.Box(-1, 1, (3, 8)), 8, "candidates"),
    (spaces.Box(0, 2, (5, 6), np.int8), 30, "grid"),
    (spaces.Box(0, 1, (5, 6, 2)), 30, "grid"),
    (spaces.Box(0, 1, (2, 5, 6)), 30, "grid"),
]


@pytest.mark.parametrize(("space", "actions", "kind"), SHAPES, ids=str)
def test_auto_chooses_as_it_does_without_the_stack(space, actions, kind, tmp_path):
    def make():
        return Sampler(space, spaces.Discrete(actions))

    plain = ts.with_mask(make())
    assert choose_network(spec_of(plain), groups_of(plain)[""], "auto").kind == kind
    result = ts.train(make, vector_stack=4, out=tmp_path, **TINY)
    assert result.network.startswith(f"Network: {kind}")
    policy, simulator = ts.load(tmp_path), make()
    env, memory = ts.load_env(tmp_path, env=simulator), policy.memory()

    def act():
        return policy.act(simulator.seen, simulator.mask, memory=memory)

    assert_follows(env, simulator, result.policy, act, 4)


@pytest.mark.parametrize(
    ("space", "net", "place", "action"),
    [
        (SHAPES[2][0], ts.CandidateNet, (5, 1), 5),
        (SHAPES[3][0], ts.CandidateNet, (1, 5), 5),
        (SHAPES[4][0], ts.GridNet, (3, 4), 22),
        (SHAPES[5][0], ts.GridNet, (3, 4, 1), 22),
        (SHAPES[6][0], ts.GridNet, (1, 3, 4), 22),
    ],
)
def test_the_past_of_a_row_or_a_cell_reaches_that_place(space, net, place, action):
    size = 8 if net is ts.CandidateNet else 30
    env = ts.select_observations(Sampler(space, spaces.Discrete(size)), vector_stack=3)
    built, seen = net(env), []
    first = built.embed[0] if net is ts.CandidateNet else built.convolutions[0]
    first.register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    td = env.reset()
    td["observation"][:] = 0
    td["observation"][(0, *place)] = 1
    built(td.select("observation"))
    places = seen[0] if net is ts.CandidateNet else seen[0].flatten(1).T
    assert (places != places[0]).any(1).nonzero().flatten().tolist() == [action]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("gym/Taxi-v4", {"algorithm": "dqn", "warmup": 16, "env_kwargs": {"max_episode_steps": 9}}),
        ("gym/CartPole-v1", {"algorithm": "sac", "warmup": 16, "mlp_keys": "state"}),
        ("pettingzoo/tictactoe", {"opponent": "pool"}),
        ("vmas/navigation", {"algorithm": "qmix", "warmup": 16, "env_kwargs": {"max_steps": 5}}),
    ],
)
def test_a_run_keeps_its_stack_in_resume_init_evaluation_and_export(task, options, tmp_path):
    run, tiny = tmp_path / "run", {**TINY, **options}
    ts.train(task, vector_stack=3, out=run, **tiny)
    ts.train(task, out=run, resume=True, frames=96)
    again = ts.train(task, init=run, out=tmp_path / "again", **tiny).policy
    env = ts.load_env(tmp_path / "again")
    (group,) = groups_of(env).values()
    key = group.key(options.get("mlp_keys", "observation"))
    assert spec_of(env).observation(key, group).shape[0] == 3
    assert ts.check(env, again, steps=5).ok
    assert ts.evaluate(ts.load(run), task, episodes=2).illegal_actions == 0
    model = onnx.load(ts.export_onnx(ts.load(run), tmp_path / "policy.onnx"))
    assert model.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 3


def test_the_commands_and_a_config_file_take_it(tmp_path):
    shown = CliRunner().invoke(app, ["show", "gym/CartPole-v1", "--vector-stack", "3"])
    assert "(3, 4)" in shown.output
    config = tmp_path / "config.yaml"
    config.write_text("".join(f"{k}: {v}\n" for k, v in {**TINY, "vector-stack": 5}.items()))
    for flags, stack in (([], 5), (["--vector-stack", "2"], 2)):
        command = ["train", "gym/CartPole-v1", "--config", str(config), "--overwrite", *flags]
        assert CliRunner().invoke(app, [*command, "--out", str(tmp_path / "run")]).exit_code == 0
        assert ts.load_env(tmp_path / "run").reset()["observation"].shape == (stack, 4)


def test_unity_gets_a_stack_as_one_flat_vector(tmp_path):
    policy = ts.MaskedPolicy(ts.select_observations(ts.make("gym/CartPole-v1"), vector_stack=3))
    model = onnx.load(ts.export_onnx(policy, tmp_path / "model.onnx", target="unity"))
    assert [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim][1:] == [12]
