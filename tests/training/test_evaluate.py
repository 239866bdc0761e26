"""`ts.evaluate`, as users call it."""

import gc
import math
import random
import warnings
from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from PIL import Image
from tensordict import TensorDict
from torchrl.envs import GymWrapper, PettingZooWrapper

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.godot_game import Controller, Game
from tests.toys import Bandit, Ring, ring_rule
from tests.training.reporters import Shop
from tests.training.tasks import QUICK, Doors, Recall
from torchspecs.evaluation import evaluator as evaluation
from torchspecs.evaluation.scores import standard_error
from torchspecs.storage.playback import Playback

ON_AN_ENV = {"frames": 16, "steps": 8, "eval_episodes": 2}


def policy_for(env, *rule, **options):
    return ts.MaskedPolicy(ts.with_mask(env, *rule), **options)


@contextmanager
def no_mask_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ts.MaskWarning)
        yield


class Lottery(ParallelRunners):
    """Two steps, which pay every runner one shared draw and a little noise of its own."""

    def __init__(self):
        super().__init__(lives=(2, 2, 2))
        self.paid = []

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        self.paid.append(np.float32(np.random.normal() + 0.1 * np.random.normal(size=3)))
        return seen, dict(zip(rewards, self.paid[-1].tolist(), strict=True)), *rest


def test_the_standard_error_is_over_episodes_and_not_over_agents():
    env = Lottery()
    result = ts.evaluate(policy_for(Lottery()), env, episodes=30, seed=1)
    means = np.float64(env.paid[:60]).reshape(30, 2, 3).sum(1).mean(1)
    assert result.mean_return == pytest.approx(means.mean(), rel=1e-12)
    assert result.standard_error == pytest.approx(means.std(ddof=1) / math.sqrt(30), rel=1e-12)
    assert (result.episodes, result.win_rate, result.by_mission) == (30, None, {})
    assert result.by_group == {"runner": result.mean_return}


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=4), min_size=2, max_size=9))
def test_the_standard_error_is_that_of_a_ratio_where_episodes_differ_in_agents(episodes):
    totals, sizes = np.array([sum(one) for one in episodes]), np.array(list(map(len, episodes)))
    residuals = totals - totals.sum() / sizes.sum() * sizes
    expected = residuals.std(ddof=1) / math.sqrt(len(episodes)) / sizes.mean()
    values, owners = zip(*((v, i) for i, one in enumerate(episodes) for v in one), strict=True)
    assert standard_error(values, owners) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", ["id", "factory", "name", "raw", "masked", "vector"])
def test_a_seed_fixes_the_result_on_any_kind_of_env(kind):
    source = {
        "id": lambda: "gym/CartPole-v1",
        "factory": lambda: Doors,
        "name": lambda: "tests.training.tasks:Doors",
        "raw": Doors,
        "masked": lambda: ts.with_mask(Doors()),
        "vector": lambda: gym.vector.SyncVectorEnv([Doors] * 3),
    }[kind]()
    policy = ts.MaskedPolicy(ts.make(source)) if kind == "id" else policy_for(Doors())
    play = partial(ts.evaluate, policy, source, episodes=40, greedy=False)
    with no_mask_warning():
        first, *others = (play(seed=seed) for seed in (0, 0, 1, 2, 3))
    assert first == others[0]
    assert any(other.mean_return != first.mean_return for other in others)
    assert (first.episodes, first.illegal_actions) == (40, 0)


@pytest.mark.parametrize("seed", [None, 2**70])
def test_the_callers_random_state_threads_and_module_modes_are_left_alone(seed):
    net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 4))
    policy, seen = policy_for(Lottery(), net=net), set()
    net.register_forward_hook(lambda *_: seen.add((torch.get_num_threads(), net[0].training)))

    def state():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()

    torch.set_num_threads(2)
    before = state()
    ts.evaluate(policy, Lottery, episodes=3, seed=seed, greedy=False)
    np.testing.assert_equal(state(), before)
    assert (torch.get_num_threads(), net[0].training, seen) == (2, True, {(1, False)})


def test_greedy_false_samples():
    net = torch.nn.Linear(2, 2)
    net.weight.data, net.bias.data = torch.zeros(2, 2), torch.tensor([0, math.log(3)])
    make = partial(Bandit, spaces.Discrete(2), float)
    play = partial(ts.evaluate, policy_for(make(), net=net), make, episodes=1000, seed=0)
    assert play().mean_return == 1
    assert play(greedy=False).mean_return == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    "policy",
    [
        lambda td: td.set("action", torch.ones(td.shape, dtype=torch.int64)),
        lambda td: td.__setitem__("action", torch.ones(td.shape, dtype=torch.int64)),
        lambda td: TensorDict(action=torch.ones(td.shape, dtype=torch.int64), batch_size=td.shape),
    ],
)
def test_any_function_of_a_tensordict_is_a_policy(policy):
    make = partial(Bandit, spaces.Discrete(2), float, 3)
    for source in (make, GymWrapper(make(), categorical_action_encoding=True)):
        assert ts.evaluate(policy, source, episodes=4).mean_return == 3


def test_an_envs_mask_holds_for_a_policy_that_was_built_without_one():
    result = ts.evaluate(policy_for(Ring(None)), Ring(), episodes=8, greedy=False)
    assert (result.mean_return, result.mask_source) == (5, 'info["action_mask"]')


def test_a_policy_with_its_own_memory_needs_no_set_up():
    assert ts.evaluate(policy_for(Ring(), recurrent="lstm"), Ring, episodes=3).mean_return == 5


@pytest.mark.parametrize("had", [(Ring(),), (Ring(None), ring_rule)])
def test_an_env_that_lacks_the_policys_mask_is_refused(had):
    with pytest.raises(ts.SetupError, match=r"had a (mask|rule)"):
        ts.evaluate(policy_for(*had), Ring(None), episodes=1)
    with no_mask_warning():
        ts.evaluate(policy_for(Ring(None), mask_hook=ring_rule), Ring(None), episodes=1)


def changed(env, **attributes):
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        (Ring, Doors, r"its actions are .*4.*the env's are .*30"),
        (Ring, partial(Bandit, spaces.Discrete(4)), r"'observation' in the shape \[1\].*\[2\]"),
        (Ring, lambda: GymWrapper(Ring()), r"'action' in the shape \[\].*\[4\].*one-hot"),
        (Ring, ParallelRunners, "a single agent, and the env has the groups 'runner'"),
        (ParallelRunners, partial(ParallelRunners, (1, 2)), r"\[3\] in the policy, and \[2\]"),
        (Recall, lambda: changed(Recall(), observation_space=spaces.Discrete(5)), "3 values.*5"),
        (lambda: ts.select_observations(Ring(), mlp_keys="x"), Ring, "reads 'x'.*'observation'"),
    ],
)
def test_an_env_that_does_not_fit_is_refused_with_the_difference(own, other, message):
    with pytest.raises(ts.SetupError, match=f"does not fit the env.*{message}"):
        ts.evaluate(policy_for(own()), other())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episodes": 0}, "episodes is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"greedy": "no"}, "greedy is 'no'"),
        ({"gif": True}, "gif is True"),
        ({"gif": "never.gif"}, "cannot render"),
        ({"policy": "runs/taxi"}, r"ts\.load\(folder\)"),
        ({"policy": lambda td: torch.tensor(0)}, "returned a Tensor"),
        ({"task_or_env": 3}, "expected a TorchRL"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ts.SetupError, match=message):
        ts.evaluate(**{"policy": policy_for(Ring()), "task_or_env": Ring(), **change})


class Painted(Shop):
    def __init__(self, render_mode="rgb_array", length=3):
        super().__init__(length)
        self.render_mode = render_mode

    def render(self):
        return np.full((8, 8, 3), 50 * self.time % 256, np.uint8)


@pytest.mark.parametrize("source", [Painted, Painted()])
def test_a_gif_shows_a_whole_episode(tmp_path, source):
    result = ts.evaluate(policy_for(Shop()), source, episodes=2, gif=tmp_path / "a" / "b.gif")
    with Image.open(tmp_path / "a" / "b.gif") as picture:
        assert (picture.n_frames, result.episodes, result.mean_return) == (4, 2, 3)


def test_a_nan_reward_is_said_and_counted():
    rewards = iter([1, math.nan, 1, math.inf, -math.inf, 1] + [1] * 9)
    env = Bandit(spaces.Discrete(2), lambda action: next(rewards))
    with pytest.warns(UserWarning, match="NaN or infinite"):
        result = ts.evaluate(policy_for(env), env, episodes=6)
    assert math.isnan(result.mean_return)
    assert (result.nonfinite_episodes, result.cut_episodes) == (3, 0)


def test_a_cut_episode_is_said_and_cuts_no_other(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 7)
    env = gym.vector.SyncVectorEnv([partial(Shop, 99), partial(Shop, 3)])
    with pytest.warns(UserWarning, match="did not end within 7 steps"):
        result = ts.evaluate(policy_for(Shop()), env, episodes=10)
    figures = {"makespan": 30, "return_so_far": (7 + 3 + 3) / 3}
    assert (result.cut_episodes, result.episodes, result.figures) == (1, 3, figures)
    assert math.isnan(result.mean_return)


def test_the_limit_spares_an_episode_of_just_that_length_and_an_env_that_does_not_count(
    monkeypatch,
):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 7)
    env = gym.vector.SyncVectorEnv([partial(Shop, 7), partial(Shop, 99)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*did not end")
        assert ts.evaluate(policy_for(Shop()), env, episodes=1).cut_episodes == 0
        assert ts.evaluate(policy_for(Shop()), Shop(7), episodes=3).episodes == 3


class Walled(Painted):
    """Its mask goes by a name that is not looked for, and says what is forbidden."""

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"walls": np.array([False, True])}

    def step(self, action):
        assert action == 0
        *outcome, info = super().step(action)
        return *outcome, {**info, "walls": np.array([False, True])}


def test_a_trained_policy_brings_its_mask_options_observations_and_memory(tmp_path):
    options = {"mask": "walls", "mask_form": "forbidden", "recurrent": "gru", "hidden": 8}
    options |= {"cnn_keys": "rgb", "frame_stack": 2, "screen_size": 16, **ON_AN_ENV}
    trained = ts.train(Walled(), out=tmp_path / "run", **options).policy
    torch.save(trained, tmp_path / "policy.pt")
    copies = ts.load(tmp_path / "run"), torch.load(tmp_path / "policy.pt", weights_only=False)
    sources = Walled(), Walled, ts.load_env(tmp_path / "run", env=Walled())
    for policy, source in zip((trained, *copies), sources, strict=True):
        with no_mask_warning():
            result = ts.evaluate(policy, source, episodes=4, greedy=False)
        assert (result.mean_return, result.mask_source) == (3, 'info["walls"]')


def test_env_kwargs_follow_a_policy_to_its_own_task_only(tmp_path):
    for name in ("test/shop", "test/other-shop"):
        ts.register(name, Shop)
    options = {"env_kwargs": {"length": 5}, **QUICK}
    named, unnamed = (
        ts.train(task, out=tmp_path / str(number), **options).policy
        for number, task in enumerate(["test/shop", Shop])
    )
    cases = [(named, "test/shop"), (named, "test/other-shop"), (unnamed, Shop)]
    cases += [(unnamed, partial(Shop, length=2)), (unnamed, lambda: Shop(4))]
    by_name = f"{Shop.__module__}:Shop"
    cases += [(unnamed, by_name), (ts.train(by_name, out=tmp_path / "2", **options).policy, Shop)]
    assert [ts.evaluate(*case, episodes=1).mean_return for case in cases] == [5, 3, 5, 2, 4, 5, 5]


def test_a_function_of_an_observation_and_a_mask_is_shown_the_form_of_a_policy():
    with pytest.raises(ts.SetupError, match="called with one argument"):
        ts.evaluate(lambda observation, mask: 0, Shop)


def test_a_rule_of_the_training_that_the_env_lacks_is_refused(tmp_path):
    ts.train(Ring(), rule=ring_rule, out=tmp_path, **ON_AN_ENV)
    with pytest.raises(ts.SetupError, match="had a rule"):
        ts.evaluate(ts.load(tmp_path), Ring(), episodes=1)
    with no_mask_warning():
        ts.evaluate(ts.load(tmp_path), ts.with_mask(Ring(), ring_rule), episodes=1)


def test_a_tasks_own_rule_and_mask_do_not_pass_for_the_users(tmp_path):
    ts.register("test/ruled", Ring, rule=ring_rule)
    ruled = ts.load(ts.train("test/ruled", rule=ring_rule, out=tmp_path / "a", **QUICK).out)
    with pytest.raises(ts.SetupError, match="had a rule"):
        ts.evaluate(ruled, "test/ruled", episodes=1)

    def mask(ring):
        return np.arange(4) == ring.position % 4

    narrowed = ts.load(ts.train(Ring(), mask=mask, out=tmp_path / "b", **ON_AN_ENV).out)
    with pytest.raises(ts.SetupError, match="had a mask"):
        ts.evaluate(narrowed, Ring(), episodes=1)
    with no_mask_warning():
        ts.evaluate(narrowed, ts.with_mask(Ring(), mask=mask), episodes=1)


def test_missions_are_reported_by_name_as_the_command_does(tmp_path):
    missions = {f"m{n}": {"start": [n / 3 - 0.7, 0.8], "goal": [0.7 - n / 3, 0]} for n in range(4)}
    options = {"missions": missions, "env_kwargs": {"max_steps": 4}, **QUICK}
    ts.train("vmas/navigation", out=tmp_path, **options)
    with no_mask_warning():
        result = ts.evaluate(ts.load(tmp_path), "vmas/navigation", episodes=8, seed=3)
    assert list(result.by_mission) == list(missions)
    assert np.mean(list(result.by_mission.values())) == pytest.approx(result.mean_return)
    assert result == Playback(tmp_path, None).evaluate(8, 3)


@pytest.fixture
def _young_heap():
    """A collection then looks at this test's objects alone, and takes no time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_young_heap")
@pytest.mark.parametrize("recurrent", [None, "gru"])
@pytest.mark.parametrize("wrap", [lambda env: env, ts.with_mask, GymWrapper])
def test_the_callers_env_stays_open(tmp_path, wrap, recurrent):
    env = wrap(shop := Shop())
    ts.train(env, recurrent=recurrent, out=tmp_path, **ON_AN_ENV)
    gc.collect()
    assert ts.evaluate(policy_for(env), env, episodes=2).mean_return == 3
    gc.collect()
    assert not shop.closed
    ts.with_mask(env).close()
    assert shop.closed


@pytest.mark.usefixtures("_young_heap")
def test_torchrls_pettingzoo_wrapper_stays_open(tmp_path):
    closed = []
    env = PettingZooWrapper(
        changed(ParallelRunners(), close=lambda: closed.append(1)), use_mask=True
    )
    ts.train(env, out=tmp_path, **ON_AN_ENV)
    gc.collect()
    assert not closed


def test_an_env_that_evaluate_builds_is_closed():
    built = []
    ts.evaluate(policy_for(Shop()), lambda: built.append(Shop()) or built[-1], episodes=2)
    assert [shop.closed for shop in built] == [True, True]


@pytest.mark.usefixtures("_young_heap")
@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_a_godot_game_goes_on_after_training(tmp_path, recurrent):
    game = Game([Controller(seed=seed) for seed in range(2)])
    with closing(ts.GodotEnv(port=game.start())) as env:
        ts.train(env, recurrent=recurrent, out=tmp_path, **ON_AN_ENV)
        gc.collect()
        assert ts.evaluate(policy_for(env), env, episodes=4).episodes == 4
        assert env.call("illegal_count") == [0, 0]


def test_train_says_what_went_wrong_in_its_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 7)
    broken = Bandit(spaces.Discrete(2), lambda action: math.nan, length=99)
    with pytest.warns(UserWarning, match="NaN or infinite"), pytest.warns(match="did not end"):
        result = ts.train(Bandit(spaces.Discrete(2)), eval_env=broken, out=tmp_path, **ON_AN_ENV)
    assert math.isnan(result.mean_return)


def test_an_env_without_the_policys_bounds_is_refused_with_the_way_out():
    policy = ts.MaskedPolicy(ts.make("gym/Pendulum-v1", rule=ts.Bounds(lambda td: (-1, 1))))
    with pytest.raises(ts.SetupError, match=r"had a Bounds rule.*Pass ts.with_mask\(env, rule\)"):
        ts.evaluate(policy, "gym/Pendulum-v1")
