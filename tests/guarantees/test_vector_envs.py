"""A vector env keeps its mask, its wrappers' state and its settings, and each kind of it trains."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, vector as wrappers
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torchrl.envs import StepCounter, TransformedEnv, VecNormV2

import torchspecs as ts
from tests.guarantees.doors import Doors, ManyDoors

QUICK = {"frames": 64, "steps": 16, "eval_episodes": 2}


def short_and_long(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([lambda: Doors(length=2), lambda: Doors(length=21)], autoreset_mode=mode)


def play(env, steps=42):
    return ts.with_mask(env).rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_one_envs_reset_leaves_the_episode_statistics_of_the_others(mode):
    if mode == AutoresetMode.SAME_STEP and gym.__version__.startswith("1.3"):
        pytest.skip("there the wrapper itself leaves out each episode's first step")
    recorded = wrappers.RecordEpisodeStatistics(short_and_long(mode))
    play(recorded, 41)
    assert sorted(recorded.return_queue) == [2] * 20 + [21]
    assert sorted(recorded.length_queue) == [2] * 20 + [21]


def test_rewards_are_normalised_by_the_returns_of_whole_episodes():
    rewards = play(wrappers.NormalizeReward(short_and_long(), gamma=0.9))["next", "reward"]
    sums, seen = np.zeros(2), []
    for step in range(1, 43):
        ended = np.array([step % 2 == 0, step % 21 == 0])
        sums = sums * 0.9 * ~ended + 1  # Gymnasium's formula.
        seen += sums.tolist()
    np.testing.assert_allclose(rewards[:, -1, 0], 1 / np.std(seen), rtol=1e-3)


def test_a_wrapper_of_ones_own_keeps_what_it_holds_for_the_other_envs():
    class PaysItsClock(VectorWrapper):
        def reset(self, **options):
            self.clock = [0] * self.num_envs
            return super().reset(**options)

        def step(self, actions):
            observations, _, *rest = super().step(actions)
            self.clock = [count + 1 for count in self.clock]
            return observations, np.array(self.clock, float), *rest

    steps = play(PaysItsClock(short_and_long()))["next"]
    assert torch.equal(steps["reward"], steps["observation"])


def test_a_wrapper_that_rejects_partial_resets_gets_none():
    vector = wrappers.NormalizeObservation(short_and_long())
    steps = play(vector)
    assert steps["next", "reward"][steps["active"]].all()
    assert steps["next", "done"].sum((1, 2)).tolist() == [14, 1]


@pytest.mark.parametrize("place", ["info", "method"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_env_with_no_single_env_behind_it_gives_true_episodes(mode, place):
    vector = ManyDoors(mode, place)
    steps = play(vector, 30)
    real = steps.get("active", torch.ones(6, 30, dtype=torch.bool))
    clock = steps["observation"][..., 0]
    assert torch.equal(steps["next", "observation"][..., 0][real], clock[real] + 1)
    assert torch.equal(steps["action_mask"][real], steps["observation"][..., 1:][real] == 1)
    assert torch.equal(steps["next", "reward"][..., 0], real.float())
    env = ts.with_mask(vector)
    assert ts.evaluate(ts.MaskedPolicy(env), env, episodes=24).mean_return == 3
    assert vector.illegal == 0


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_stack_of_such_an_env_never_mixes_episodes(mode):
    env = ts.select_observations(ts.with_mask(ManyDoors(mode)), vector_stack=2)
    steps = env.rollout(12, break_when_any_done=False)
    real = steps.get("active", torch.ones(6, 12, dtype=torch.bool))
    before, now = steps["observation"][real][..., 0].unbind(-1)
    assert torch.equal(before, (now - 1).clamp(min=0))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vector_env_that_resets_by_itself_is_learned(mode, algorithm, tmp_path):
    vector = ManyDoors(mode, count=24, picky=True)
    result = ts.train(vector, algorithm=algorithm, frames=8000, lr=5e-3, out=tmp_path)
    assert result.mean_return > 2.8  # Of 3. A random policy gets 1.5.
    assert vector.illegal == 0
    observations, info = vector.reset()
    actions = ts.load(tmp_path).act(observations, info["action_mask"])
    assert (actions == vector.open.argmax(1)).mean() > 0.8


def test_frames_leave_out_the_steps_that_an_env_spends_on_its_reset(tmp_path):
    class Counting(ManyDoors):
        moves = 0

        def step(self, actions):
            self.moves += int((~self.over).sum())
            return super().step(actions)

    vector = Counting()
    result = ts.train(vector, eval_env=ManyDoors(), out=tmp_path, **QUICK)
    assert result.frames == vector.moves


def test_a_class_that_builds_its_own_batch_is_taken_as_it_is(tmp_path):
    class Thousand(ManyDoors):
        def __init__(self):
            super().__init__(count=1024)

        def deal(self, rows):
            self.open[rows] = [1, 0, 0, 1, 0]

    result = ts.train(Thousand, frames=4096, steps=2, eval_episodes=1024, out=tmp_path)
    resets = 342 * 2 + 341 + 341  # In six steps, with episodes of two, three and four.
    assert result.frames == 6 * 1024 - resets
    assert result.mean_return == pytest.approx(3, abs=0.01)
    ts.register("guarantees/thousand", Thousand)
    with pytest.raises(ts.SetupError, match=r"\[1024\] envs, not 8. Leave num_envs out"):
        ts.make("guarantees/thousand", num_envs=8)
    assert ts.make("guarantees/thousand").batch_size == (1024,)


def test_an_env_that_resets_otherwise_than_it_declares_is_refused():
    vector = ManyDoors(AutoresetMode.SAME_STEP)
    vector.metadata = {}
    with pytest.raises(ts.SetupError, match=r"autoreset_mode.*SAME_STEP"):
        play(vector)
    vector = ManyDoors(AutoresetMode.NEXT_STEP)
    vector.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
    with pytest.raises(ts.SetupError, match="reset_mask"):
        play(vector)


class CutShort(ManyDoors):
    """Truncates its episodes. `last_mask` makes the last info's mask of the doors' own array."""

    def __init__(self, place, last_mask=None):
        super().__init__(AutoresetMode.SAME_STEP, place)
        self.last_mask = last_mask

    def state(self):
        observations, info = super().state()
        return observations, {"action_mask": self.open} if info else {}

    def restart(self, rows):
        self.before_restart = self.last_mask and self.last_mask(self.open)
        super().restart(rows)

    def step(self, actions):
        observations, rewards, ended, cut, info = super().step(actions)
        if self.last_mask:
            info["final_info"] = {"action_mask": self.before_restart}
        return observations, rewards, cut, ended, info


@pytest.mark.parametrize("place", ["method", "info"])
def test_the_mask_after_a_truncation_is_the_true_one_or_is_asked_for(place):
    with pytest.raises(ts.SetupError, match=r'copy.*info\["final_info"\]\["action_mask"\]'):
        play(CutShort(place))
    after = play(CutShort(place, np.copy))["next"]
    assert after["truncated"].any()
    assert torch.equal(after["action_mask"], after["observation"][..., 1:] == 1)


class Refilling(Doors):
    """Observes its doors, and gives them as a mask in one array that it refills."""

    def __init__(self, place, give):
        super().__init__(place)
        self.buffer = np.zeros(5, np.int8)
        self.give = give

    def state(self):
        observation, info = super().state()
        self.buffer[:] = self.open
        (info or observation)["action_mask"] = self.give(self.buffer)
        return observation, info


def same_step(kind, place, give):
    makers = [lambda: gym.wrappers.TimeLimit(Refilling(place, give), 3)] * 2
    options = {"context": "fork"} if kind is AsyncVectorEnv else {}
    return VectorWrapper(kind(makers, autoreset_mode=AutoresetMode.SAME_STEP, **options))


@pytest.mark.parametrize(
    ("kind", "place"),
    [(SyncVectorEnv, "observation"), pytest.param(AsyncVectorEnv, "info", marks=pytest.mark.slow)],
)
def test_a_last_mask_that_a_reset_overwrites_is_refused_until_it_is_copied(kind, place):
    refusal = pytest.raises(ts.SetupError, match=r"refills its 'action_mask'.*Return a copy")
    with closing(same_step(kind, place, np.asarray)) as vector, refusal:
        play(vector)
    with closing(same_step(kind, place, np.copy)) as vector:
        assert play(vector)["next", "reward"].all()
    fixed = np.ones(5, np.int8)
    with closing(same_step(kind, place, lambda mask: fixed)) as vector:
        assert play(vector)["next", "action_mask"].all()


def test_a_step_limit_that_would_end_only_some_such_envs_is_refused():
    env = TransformedEnv(ts.with_mask(ManyDoors()), StepCounter(3))
    with pytest.raises(ts.SetupError, match="End episodes in the env"):
        env.rollout(20, break_when_any_done=False)


def pushed_right(env):
    """The cart's speed after one push from rest."""
    td = env.reset(options={"low": 0, "high": 0}).set("action", torch.ones(2, dtype=torch.int64))
    return env.step(td)["next", "observation"][:, 1]


def test_a_setting_of_a_natively_vectorised_env_holds_when_it_changes_after_wrapping():
    vector = gym.make_vec("CartPole-v1", 2)
    env = ts.with_mask(vector)
    usual = pushed_right(env)
    vector.force_mag = np.array([20.0, 30.0])
    torch.testing.assert_close(pushed_right(env), usual * torch.tensor([2, 3]))
    vector.force_mag[0] = 40
    torch.testing.assert_close(pushed_right(env), usual * torch.tensor([4, 3]))
    vector.force_mag = 10.0
    torch.testing.assert_close(pushed_right(env), usual)
    vector.max_episode_steps = 3
    assert env.rollout(9)["next", "truncated"][0].flatten().tolist() == [False, False, True]


def masks_of(envs):
    return np.stack([env.unwrapped.open for env in envs])


class MaskedMonitor(VecMonitor):
    def action_masks(self):
        return masks_of(self.unwrapped.envs)


class MaskedDummy(DummyVecEnv):
    def action_masks(self):
        return masks_of(self.envs)


class StackingDummy(DummyVecEnv):
    def action_masks(self):
        return np.stack(self.env_method("action_masks"))


class BufferedDummy(DummyVecEnv):
    def action_masks(self):
        return self.buf_obs["action_mask"]


@pytest.mark.parametrize(
    ("kind", "place"),
    [(MaskedDummy, None), (StackingDummy, "method"), (BufferedDummy, "observation")],
)
def test_the_mask_of_a_dummy_vec_env_subclass_is_used(kind, place, tmp_path):
    made = [Doors(place, 2), Doors(place, 5)]
    vector = kind([lambda: made[0], lambda: made[1]])
    env = ts.with_mask(vector, mask="action_masks" if place == "observation" else None)
    assert env.rollout(20, break_when_any_done=False)["next", "reward"].all()
    ts.train(env, out=tmp_path, **QUICK)
    assert [doors.illegal for doors in made] == [0, 0]


@pytest.mark.parametrize(
    "build",
    [
        lambda makers: MaskedMonitor(DummyVecEnv(makers)),
        lambda makers: VecMonitor(MaskedMonitor(DummyVecEnv(makers))),
    ],
)
def test_a_mask_on_a_stable_baselines_vec_wrapper_is_never_dropped(build):
    with pytest.raises(ts.SetupError, match=r"its own action_masks\(\).*ActionMasker"):
        play(build([lambda: Doors(None)] * 2))
    advised = DummyVecEnv([lambda: ActionMasker(Doors(None), lambda env: env.open)] * 2)
    assert play(advised)["next", "reward"].all()


def test_the_step_of_a_dummy_vec_env_subclass_is_never_passed_over():
    class Doubling(DummyVecEnv):
        def step_wait(self):
            observations, rewards, *rest = super().step_wait()
            return observations, 2 * rewards, *rest

    with pytest.raises(ts.SetupError, match=r"step_wait\(\) of its own"):
        play(Doubling([Doors]))


def test_a_mask_on_a_gymnasium_vector_wrapper_is_used():
    class Masked(VectorWrapper):
        def action_masks(self):
            return masks_of(self.unwrapped.envs)

    vector = Masked(SyncVectorEnv([lambda: Doors(None, 2), lambda: Doors(None, 5)]))
    assert play(vector)["next", "reward"].all()


NORMALISED = {
    "wrapper": lambda: NormalizeObservation(Doors()),
    "in a batch": lambda: SyncVectorEnv([lambda: NormalizeObservation(Doors())] * 2),
    "around a batch": lambda: wrappers.NormalizeObservation(short_and_long()),
    "transform": lambda: TransformedEnv(ts.with_mask(Doors()), VecNormV2(["observation"])),
}


@pytest.mark.parametrize("name", NORMALISED)
def test_training_under_statistics_that_a_run_cannot_hold_is_refused(name, tmp_path):
    with pytest.raises(ts.SetupError, match=r"running statistics.*normalize=True"):
        ts.train(NORMALISED[name](), out=tmp_path / "run", **QUICK)
    assert not list(tmp_path.glob("run/*.pt"))


def test_frozen_statistics_train(tmp_path):
    env = NormalizeObservation(Doors())
    env.update_running_mean = False
    assert ts.train(env, out=tmp_path, **QUICK).mean_return == 6
