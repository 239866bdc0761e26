import gc
import pickle
import tracemalloc
from functools import partial

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings, strategies as st
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import (
    EnvBase,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    check_env_specs,
)

import torchspecs as ts
from tests.observations.cameras import Counter, Still, image_space, vector_counter

RGB = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
LENGTHS, STARTS = (3, 5, 8), (10, 50, 100)


def prepared(image, high=255, **options):
    env = ts.select_observations(Still(image, high=high), cnn_keys="eye", **options)
    frame = env.reset()["eye"]
    assert env.observation_spec["eye"].is_in(frame)
    assert frame.dtype == torch.uint8
    return frame.numpy()


@pytest.mark.parametrize("size", [1, 3, 16, 64])
@pytest.mark.parametrize(
    ("image", "high"),
    [
        (RGB, 255),
        (RGB.transpose(2, 0, 1).copy(), 255),
        (np.dstack([RGB, RGB[..., :1]]), 255),
        (RGB.astype(np.float32) / 255, 1),
        (RGB.astype(np.float32) / 255, np.inf),
        (RGB.astype(np.int64), 255),
    ],
    ids=["last", "first", "alpha", "floats", "unbounded", "integers"],
)
def test_colour_images_become_what_opencv_makes_of_them(image, high, size):
    small = cv2.resize(RGB, (size, size), interpolation=cv2.INTER_AREA)
    assert np.array_equal(prepared(image, high, screen_size=size), small.transpose(2, 0, 1))
    gray = prepared(image, high, screen_size=size, grayscale=True)
    assert gray.shape == (1, size, size)
    assert np.abs(gray[0] - small @ [0.299, 0.587, 0.114]).max() <= 1


@pytest.mark.parametrize("shape", [(48, 64), (48, 64, 1), (1, 48, 64)])
@pytest.mark.parametrize("grayscale", [False, True])
def test_gray_images_become_the_means_of_their_areas(shape, grayscale):
    gray = RGB[:48, :64, 0].copy()
    frame = prepared(gray.reshape(shape), screen_size=16, grayscale=grayscale)
    assert frame.shape == (1 if grayscale else 3, 16, 16)
    assert np.abs(frame - gray.reshape(16, 3, 16, 4).mean((1, 3))).max() <= 0.5


def test_floats_outside_their_range_are_refused_and_not_wrapped_around():
    with pytest.raises(ts.SpecError, match="from 0 to 255; expected 0 to 1"):
        prepared(RGB.astype(np.float32), np.inf)


def test_floats_below_their_range_are_refused():
    with pytest.raises(ts.SpecError, match=r"from -0\.5 to -0\.5; expected 0 to 1"):
        prepared(np.full((8, 8, 3), -0.5, np.float32), 1)


@pytest.mark.parametrize(
    ("low", "high", "value", "byte"),
    [(-1, 1, -1, 0), (-1, 1, 0.5, 191), (0, 1, 0.999, 255), (-3e38, 3e38, 0.2, 51)],
)
def test_floats_are_scaled_from_their_bounds_to_the_nearest_byte(low, high, value, byte):
    raw = Still(np.full((8, 8, 3), value, np.float32), low, high)
    assert ts.select_observations(raw, cnn_keys="eye").reset()["eye"].unique().tolist() == [byte]


def expected_stack(start, step, stack, dilation):
    return [start + max(step - age * dilation, 0) for age in reversed(range(stack))]


def assert_stacks_follow(batch, stack, dilation, key="rgb"):
    for row, length, start in zip(batch, LENGTHS, STARTS, strict=True):
        for time, entry in enumerate(row):
            for td, step in ((entry, time % length), (entry["next"], time % length + 1)):
                found = td[key].reshape(stack, -1)
                assert (found == found[:, :1]).all()
                assert found[:, 0].tolist() == expected_stack(start, step, stack, dilation)


def makers(make=Counter, **options):
    pairs = zip(LENGTHS, STARTS, strict=True)
    return [partial(make, length=length, start=start, **options) for length, start in pairs]


def wrapped(create):
    return GymWrapper(create(), categorical_action_encoding=True)


BATCHES = {
    "sync": SyncVectorEnv,
    "wrapped vector": lambda fns: gym.vector.VectorWrapper(SyncVectorEnv(fns)),
    "serial": lambda fns: SerialEnv(3, [partial(wrapped, fn) for fn in fns]),
    "masked workers": lambda fns: SerialEnv(3, [lambda fn=fn: ts.with_mask(fn()) for fn in fns]),
    "parallel": lambda fns: ParallelEnv(3, [partial(wrapped, fn) for fn in fns]),
}
KINDS = [*list(BATCHES)[:-1], pytest.param("parallel", marks=pytest.mark.slow)]


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 4))
def test_stacks_are_oldest_first_at_any_depth_and_dilation(stack, dilation):
    options = {"frame_stack": stack, "frame_dilation": dilation, "screen_size": 2}
    env = ts.select_observations(SyncVectorEnv(makers()), cnn_keys="rgb", **options)
    assert_stacks_follow(env.rollout(9, break_when_any_done=False), stack, dilation)


@pytest.mark.parametrize("kind", KINDS)
def test_each_env_renders_its_own_frames_and_none_crosses_a_partial_reset(kind):
    batch = BATCHES[kind](makers(vector_counter, render_mode="rgb_array", masked=True))
    env = ts.select_observations(batch, cnn_keys="rgb", frame_stack=3, frame_dilation=2)
    env = ts.with_mask(env)
    check_env_specs(env)
    assert_stacks_follow(env.rollout(12, break_when_any_done=False), 3, 2)
    env.close(raise_if_closed=False)


@pytest.mark.parametrize(
    "make",
    [
        BATCHES["serial"],
        lambda fns: gym.vector.VectorWrapper(
            SyncVectorEnv(fns, autoreset_mode=AutoresetMode.SAME_STEP)
        ),
        lambda fns: GymWrapper(SyncVectorEnv(fns, autoreset_mode=AutoresetMode.SAME_STEP)),
    ],
    ids=["serial", "same step", "torchrl's vector wrapper"],
)
def test_no_observed_frame_crosses_a_partial_reset(make):
    env = ts.select_observations(make(makers(space=image_space())), cnn_keys="rgb", frame_stack=3)
    assert_stacks_follow(env.rollout(12, break_when_any_done=False), 3, 1)


def test_stacks_work_inside_workers():
    def worker(create):
        return ts.select_observations(create(), cnn_keys="rgb", frame_stack=2)

    env = SerialEnv(3, [partial(worker, create) for create in makers()])
    assert_stacks_follow(env.rollout(9, break_when_any_done=False), 2, 1)


@pytest.mark.parametrize("kind", ["sync", "serial"])
def test_an_env_that_is_not_stepped_keeps_its_stack(kind):
    env = ts.select_observations(BATCHES[kind](makers()), cnn_keys="rgb", frame_stack=2)
    td = env.reset()
    for stepped in ([True, False, True], [True, True, False]):
        td = env.step_mdp(env.step(env.rand_action(td).set("_step", torch.tensor(stepped))))
    assert td["rgb"][:, :, 0, 0, 0].tolist() == [[11, 12], [50, 51], [100, 101]]


def test_a_copy_goes_on_with_its_own_simulator_and_stack():
    raw = vector_counter(render_mode="rgb_array")
    env = ts.select_observations(raw, cnn_keys="rgb", frame_stack=3)
    td = env.step_mdp(env.rand_step(env.reset()))
    twin = pickle.loads(pickle.dumps(env))
    env.rollout(4)
    assert twin.rand_step(td)["next", "rgb"][:, 0, 0, 0].tolist() == [0, 1, 2]


def test_a_cloned_transform_renders_the_env_that_it_is_on():
    env = ts.select_observations(vector_counter(render_mode="rgb_array"), cnn_keys="rgb")
    other = ts.with_mask(vector_counter(render_mode="rgb_array", start=9))
    assert type(env)(other, env.transform.clone()).reset()["rgb"].unique().tolist() == [9]
    assert env.reset()["rgb"].unique().tolist() == [0]


def test_torchrl_gym_env_renders():
    raw = GymEnv("CartPole-v1", render_mode="rgb_array")
    frame = ts.select_observations(raw, cnn_keys="rgb").reset()["rgb"]
    expected = cv2.resize(raw._env.render(), (64, 64), interpolation=cv2.INTER_AREA)
    assert np.array_equal(frame.permute(1, 2, 0), expected)


def test_the_agents_of_a_game_share_their_own_envs_picture():
    game = ts.make("pettingzoo/connect_four", num_envs=2, seed=0, render_mode="rgb_array")
    env = ts.select_observations(game, cnn_keys="board", screen_size=16)
    td = env.reset().set(("player", "action"), torch.tensor([[0, 0], [6, 6]]))
    boards = env.step(td)["next", "player", "board"]
    assert torch.equal(boards[:, 0], boards[:, 1])
    assert not torch.equal(boards[0], boards[1])
    check_env_specs(env)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("CartPole-v1"), 'render_mode is None.*render_mode="rgb_array"'),
        (lambda: GymEnv("CartPole-v1"), "render_mode is None"),
        (lambda: SerialEnv(2, partial(wrapped, vector_counter)), "render_mode is None"),
        (
            lambda: gym.vector.VectorWrapper(
                SyncVectorEnv(
                    makers(vector_counter, render_mode="rgb_array"),
                    autoreset_mode=AutoresetMode.SAME_STEP,
                )
            ),
            "before its last frame can be drawn",
        ),
    ],
)
def test_an_env_that_cannot_render_says_how_to_create_it(make, message):
    with pytest.raises(ts.SetupError, match=message):
        ts.select_observations(make(), cnn_keys="rgb")


def test_a_render_that_returns_no_image_is_reported():
    raw = vector_counter(render_mode="rgb_array")
    raw.render = lambda: None
    with pytest.raises(ts.SimulatorError, match=r"render\(\) returned None"):
        ts.select_observations(raw, cnn_keys="rgb").reset()


def test_vmas_draws_each_env_or_says_that_it_needs_a_display():
    base = ts.make("vmas/navigation", num_envs=2, seed=0)
    try:
        base.render()
    except Exception:
        with pytest.raises(ts.SetupError, match="xvfb-run"):
            ts.select_observations(base, cnn_keys="rgb")
    else:
        frames = ts.select_observations(base, cnn_keys="rgb").reset()["agents", "rgb"]
        assert frames.shape == (2, 4, 3, 64, 64)
        assert not torch.equal(frames[0], frames[1])


class Slots(EnvBase):
    """Two agents that follow a script of (pixel, active, done), and a map that both share."""

    SCRIPT = (
        ((1, True, False), (0, False, False)),
        ((2, True, False), (11, True, False)),
        ((3, False, True), (11, False, False)),
        ((3, False, False), (12, True, False)),
        ((7, True, False), (13, True, False)),
        ((8, True, False), (21, True, True)),
        ((9, True, False), (22, True, False)),
    )

    def __init__(self):
        super().__init__()
        flag = Categorical(2, (1,), dtype=torch.bool)
        eye = Bounded(0, 255, (8, 8), dtype=torch.uint8)
        agent = Composite(eye=eye, active=Categorical(2, dtype=torch.bool))
        self.observation_spec = Composite(agents=agent.expand(2), map=eye, time=Unbounded((1,)))
        self.full_action_spec = Composite(agents=Composite(action=Categorical(2)).expand(2))
        self.full_done_spec = Composite(done=flag, agents=Composite(done=flag.clone()).expand(2))

    def _state(self):
        pixel, active, done = map(torch.tensor, zip(*self.SCRIPT[self.now], strict=True))
        eye = pixel.byte()[:, None, None].expand(2, 8, 8)
        agents = TensorDict({"eye": eye, "active": active, "done": done[:, None]}, [2])
        shared = {"map": eye[0] * 0 + self.now, "time": torch.tensor([float(self.now)])}
        return TensorDict({"agents": agents, "done": torch.tensor([False]), **shared})

    def _reset(self, tensordict=None):
        self.now = 0
        return self._state()

    def _step(self, tensordict):
        self.now += 1
        return self._state().set("reward", torch.zeros(1))

    def _set_seed(self, seed):
        pass


def test_an_agents_stack_holds_only_what_it_saw_itself():
    env = ts.select_observations(Slots(), cnn_keys=["eye", "map"], mlp_keys="time", frame_stack=3)
    td, stacks = env.reset(), []
    for _ in range(6):
        td = env.step_mdp(env.rand_step(td))
        stacks.append(td["agents", "eye"][:, :, 0, 0, 0].tolist())
    assert stacks == [
        [[1, 1, 2], [11, 11, 11]],
        [[1, 2, 3], [11, 11, 11]],
        [[1, 2, 3], [11, 11, 12]],
        [[7, 7, 7], [11, 12, 13]],
        [[7, 7, 8], [21, 21, 21]],
        [[7, 8, 9], [21, 21, 22]],
    ]
    assert td["agents", "map"][:, :, 0, 0, 0].tolist() == [[4, 5, 6]] * 2
    assert td["agents", "time"].tolist() == [[6.0]] * 2
    assert env.observation_spec.is_in(td.select(*env.observation_spec.keys(True, True)))


def test_an_agents_own_observation_wins_over_a_shared_one_of_the_same_name():
    both = Slots().append_transform(RenameTransform(["map"], ["eye"]))
    td = ts.select_observations(both, cnn_keys="eye").reset()
    assert td["agents", "eye"][:, 0, 0, 0].tolist() == [1, 0]


@pytest.mark.slow
def test_memory_stays_flat_over_a_hundred_thousand_env_steps():
    batch = SyncVectorEnv([partial(Counter, image_space(), length=37 + n) for n in range(100)])
    env = ts.select_observations(batch, cnn_keys="rgb", screen_size=8, frame_stack=4)
    td, held = env.reset(), []
    tracemalloc.start()
    for steps in (100, 1000):
        for _ in range(steps):
            _, td = env.step_and_maybe_reset(env.rand_action(td))
        # Like with like: after a partial reset, one more batch of frames is alive.
        td = env.reset()
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # A byte kept for each step of each env would show.
    assert held[1] - held[0] < 100_000
