import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torchrl.collectors import Collector
from torchrl.data import Binary
from torchrl.envs import (
    GymEnv,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

import torchspecs as ts
from tests.toys import Ring, ring_rule


def assert_masks_follow_the_ring(batch):
    assert torch.equal(batch["action_mask"], ring_rule(batch))
    assert torch.equal(batch["next", "action_mask"], ring_rule(batch["next"]))
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1)
    action = batch["action"]
    index = action.long().argmax(-1) if action.shape == batch["action_mask"].shape else action
    assert batch["action_mask"].gather(-1, index.unsqueeze(-1)).all()


def rings(source="info", **options):
    return [partial(Ring, source, length, **options) for length in (2, 3, 5)]


def torchrl_ring(source, length):
    return GymWrapper(Ring(source, length), categorical_action_encoding=True)


def masked_ring(length):
    return ts.with_mask(Ring("info", length))


@pytest.mark.parametrize("source", ["info", "observation", "method"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        GymWrapper,
        partial(GymWrapper, categorical_action_encoding=True),
        lambda env: TransformedEnv(GymWrapper(env), StepCounter()),
    ],
    ids=["raw", "one-hot", "integer", "transformed"],
)
def test_a_native_mask_is_adopted_and_kept_from_the_network(source, wrap):
    env = ts.with_mask(wrap(Ring(source)))
    check_env_specs(env)
    assert env.observation_spec["action_mask"] == Binary(4, dtype=torch.bool, device="cpu")
    assert_masks_follow_the_ring(env.rollout(12, break_when_any_done=False))
    policy = ts.MaskedPolicy(env, torch.nn.Linear(1, 4))
    assert_masks_follow_the_ring(env.rollout(12, policy, break_when_any_done=False))


@pytest.mark.parametrize("make", [gym.make, GymEnv])
def test_taxi_keeps_its_mask(make):
    env = ts.with_mask(make("Taxi-v4"))
    batch = env.rollout(50)
    states = batch["observation"]
    states = states if states.ndim == 1 else states.long().argmax(-1)
    taxi = gym.make("Taxi-v4").unwrapped
    expected = np.stack([taxi.action_mask(int(state)) for state in states])
    assert np.array_equal(batch["action_mask"], expected)
    assert (batch["next", "reward"] != -10).all()


@pytest.mark.parametrize("source", ["info", "observation", "method"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", ["sync", "async", "wrapped"])
def test_vector_envs_keep_terminal_observations_and_masks(kind, mode, source):
    # In SAME_STEP mode Gymnasium itself lets the reset overwrite a refilled terminal mask.
    refills = mode != AutoresetMode.SAME_STEP or kind == "sync"
    vector = (AsyncVectorEnv if kind == "async" else SyncVectorEnv)(
        rings(source, refills=refills), autoreset_mode=mode
    )
    wrapped = RecordEpisodeStatistics(vector) if kind == "wrapped" else vector
    try:
        if (source, mode) == ("method", AutoresetMode.SAME_STEP) and kind != "sync":
            with pytest.raises(ts.SetupError, match="NEXT_STEP or DISABLED"):
                ts.with_mask(wrapped)
            return
        batch = ts.with_mask(wrapped).rollout(12, break_when_any_done=False)
        assert_masks_follow_the_ring(batch)
        assert batch["next", "truncated"].sum((1, 2)).tolist() == [6, 4, 2]
    finally:
        vector.close()


def test_a_natively_vectorised_env_resets_only_the_envs_that_ended():
    env = ts.with_mask(gym.make_vec("CartPole-v1", 4))
    env.set_seed(0)
    batch = env.rollout(60, break_when_any_done=False)
    going_on = ~batch["next", "done"][:, :-1, 0]
    assert not going_on.all()
    assert torch.equal(
        batch["next", "observation"][:, :-1][going_on], batch["observation"][:, 1:][going_on]
    )


BATCHES = {
    "rule outside": lambda cls: ts.with_mask(
        cls(2, [partial(torchrl_ring, None, n) for n in (2, 5)]), ring_rule
    ),
    "native outside": lambda cls: ts.with_mask(
        cls(2, [partial(torchrl_ring, "info", n) for n in (2, 5)])
    ),
    "in the workers": lambda cls: cls(2, [partial(masked_ring, n) for n in (2, 5)]),
    "in equal workers": lambda cls: cls(2, partial(masked_ring, 3)),
    "both": lambda cls: ts.with_mask(cls(2, [partial(masked_ring, n) for n in (2, 5)])),
}


@pytest.mark.parametrize(
    ("cls", "where"),
    [
        *((SerialEnv, where) for where in BATCHES),
        pytest.param(ParallelEnv, "native outside", marks=pytest.mark.slow),
        pytest.param(ParallelEnv, "in the workers", marks=pytest.mark.slow),
    ],
)
def test_actions_stay_legal_after_partial_resets(cls, where):
    env = BATCHES[where](cls)
    try:
        assert_masks_follow_the_ring(env.rollout(20, break_when_any_done=False))
        policy = ts.MaskedPolicy(env)
        assert_masks_follow_the_ring(env.rollout(20, policy, break_when_any_done=False))
        assert_masks_follow_the_ring(next(iter(Collector(env, None, frames_per_batch=40))))
    finally:
        env.close(raise_if_closed=False)


@pytest.mark.parametrize("outer", [lambda env: env, lambda e: TransformedEnv(e, StepCounter(4))])
@pytest.mark.parametrize("warm_up", [False, True])
def test_collectors_draw_legal_random_actions(outer, warm_up):
    env = outer(ts.with_mask(SyncVectorEnv(rings())))
    policy, frames = (ts.MaskedPolicy(env), 60) if warm_up else (None, 0)
    collector = Collector(
        env, policy, frames_per_batch=30, total_frames=90, init_random_frames=frames
    )
    for batch in collector:
        assert_masks_follow_the_ring(batch)


def test_random_actions_are_uniform_over_the_allowed_ones():
    env = ts.with_mask(Ring(None), lambda td: [1, 0, 1, 1])
    env.reset()
    counts = env.full_action_spec.rand((6000,))["action"].bincount(minlength=4)
    assert counts[1] == 0
    assert counts[[0, 2, 3]].tolist() == pytest.approx([2000] * 3, abs=150)
    assert all(env.rand_action()["action"] != 1 for _ in range(30))


def test_a_rollout_can_wait_for_every_env_to_end():
    batch = ts.with_mask(SyncVectorEnv(rings())).rollout(
        9, break_when_all_done=True, break_when_any_done=False
    )
    assert batch["next", "observation"][:, -1, 0].tolist() == [2, 3, 5]


@pytest.mark.parametrize("action", [2, 7, -1])
def test_an_illegal_action_is_stopped_before_the_simulator_moves(action):
    vector = SyncVectorEnv(rings())
    env = ts.with_mask(vector)
    td = env.reset().set("action", torch.tensor([0, action, 1]))
    td["action_mask"].fill_(True)
    with pytest.raises(
        ts.IllegalActionError, match=rf"env 1 took action {action}.*allowed: 0, 1\."
    ):
        env.step(td)
    assert [ring.position for ring in vector.envs] == [0, 0, 0]


def test_a_one_hot_action_must_name_one_action():
    env = ts.with_mask(GymWrapper(Ring()))
    with pytest.raises(ts.IllegalActionError, match="not a single action"):
        env.step(env.reset().set("action", torch.tensor([1, 1, 0, 0])))


def test_the_check_can_be_turned_off():
    env = ts.with_mask(Ring(None), ring_rule, on_illegal="ignore")
    assert env.step(env.reset().set("action", torch.tensor(3)))["next", "observation"] == 1
    with pytest.raises(ts.SetupError, match='"raise" or "ignore"'):
        ts.with_mask(Ring(), on_illegal="warn")


def test_masks_only_narrow():
    env = ts.with_mask(Ring(), [lambda td: [1, 1, 1, 0], lambda td: [0, 1, 1, 1]])
    assert env.reset()["action_mask"].tolist() == [False, True, False, False]
    twice = ts.with_mask(ts.with_mask(Ring(None), lambda td: [1, 1, 0, 1]), lambda td: [0, 1, 1, 1])
    assert twice.reset()["action_mask"].tolist() == [False, True, False, True]


def test_a_rule_that_refills_its_buffer_leaves_stored_masks_alone():
    buffer = torch.zeros(4, dtype=torch.bool)
    env = ts.with_mask(Ring(None), lambda td: buffer.copy_(ring_rule(td)))
    assert_masks_follow_the_ring(env.rollout(5))


def test_a_partial_reset_keeps_the_masks_of_the_other_envs():
    def random_rule(td):
        return (torch.rand(3, 4) < 0.5) | torch.tensor([True, False, False, False])

    env = ts.with_mask(SyncVectorEnv(rings(None)), random_rule)
    batch = env.rollout(30, break_when_any_done=False)
    going_on = ~batch["next", "done"][:, :-1, 0]
    before, after = batch["next", "action_mask"][:, :-1], batch["action_mask"][:, 1:]
    assert torch.equal(before[going_on], after[going_on])


def test_an_empty_row_raises_only_for_a_live_env():
    def nothing_at(position):
        return lambda td: (td["observation"] != position).expand(*td.batch_size, 4)

    last = ts.with_mask(Ring(None, length=3), nothing_at(3)).rollout(3)[-1]
    assert last["next", "action_mask"].all()
    env = ts.with_mask(SyncVectorEnv(rings(None)), nothing_at(2))
    with pytest.raises(ts.NoLegalActionError, match="env 1 has no allowed action"):
        env.rollout(3)


@pytest.mark.parametrize("wrap", [lambda e: e, GymWrapper, lambda e: AsyncVectorEnv([lambda: e])])
def test_a_mask_that_is_missing_on_reset_is_named(wrap):
    env = ts.with_mask(wrap(Ring("step only")))
    with pytest.raises(ts.SetupError, match="on step but not on reset"):
        env.rollout(2)
    env.close()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_has_its_own_simulator_and_its_rule_reads_that_one(duplicate):
    ring = Ring(None, length=50)
    env = ts.with_mask(ring, lambda td: np.arange(4) == ring.position % 4)
    env.rollout(2)
    twin = duplicate(env)
    assert twin.rand_action()["action"] == 2
    assert twin.rollout(6)["action"].tolist() == [0, 1, 2, 3, 0, 1]
    assert ring.position == 2


def test_what_is_no_env_is_named():
    with pytest.raises(ts.SetupError, match=r"use ts\.make"):
        ts.with_mask("gym/Taxi-v4")
    with pytest.raises(ts.SetupError, match="lambda td: mask"):
        ts.with_mask(Ring(), torch.ones(4))


def keep_the_last_action(td):
    td["action_mask"][..., 3] = True
    return td["action_mask"]


class TwoPicks(gym.Env):
    """The second pick may not be 0."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.MultiDiscrete([2, 3])

    def action_masks(self):
        return np.array([1, 1, 0, 1, 1], bool)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action[1] != 0, "an illegal action reached the simulator"
        return np.zeros(1, np.float32), 0.0, False, False, {}


def open_the_second_branch(td, chosen):
    return td["action_mask"][..., 2:].fill_(True) if chosen else torch.ones(2, dtype=torch.bool)


def overwrite_the_first_choice(td, chosen):
    if not chosen:
        return torch.tensor([False, True])
    chosen[0].zero_()
    return torch.ones(3, dtype=torch.bool)


@pytest.mark.parametrize("role", ["rule", "hook"])
@pytest.mark.parametrize("careless", [open_the_second_branch, overwrite_the_first_choice])
def test_a_dependent_function_that_edits_its_arguments_changes_no_choice(role, careless):
    torch.manual_seed(0)
    function = ts.Dependent(careless)
    env = ts.with_mask(TwoPicks(), function if role == "rule" else None)
    policy = ts.MaskedPolicy(env, mask_hook=function if role == "hook" else None)
    with torch.no_grad():
        actions = env.rollout(30, policy)["action"]
    assert actions[:, 1].all()
    assert actions[:, 0].all() or careless is open_the_second_branch


def test_a_function_that_edits_the_mask_in_place_cannot_widen_it():
    env = ts.with_mask(Ring(), keep_the_last_action)
    assert_masks_follow_the_ring(
        env.rollout(5, ts.MaskedPolicy(env, mask_hook=keep_the_last_action))
    )
    assert ts.with_mask(Ring(None), keep_the_last_action).reset()["action_mask"].all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gym.wrappers.FlattenObservation(Ring("observation")), "hides the env's"),
        (
            lambda: GymWrapper(gym.wrappers.FlattenObservation(Ring("observation"))),
            "hides the env's",
        ),
        (lambda: gym.wrappers.vector.DictInfoToList(SyncVectorEnv(rings())), "DictInfoToList"),
        (lambda: SyncVectorEnv([lambda ring=Ring(): ring] * 2), "in the batch twice"),  # noqa: B008
    ],
)
def test_a_set_up_that_would_lose_the_mask_is_refused(build, message):
    with pytest.raises(ts.SetupError, match=message):
        ts.with_mask(build())


@pytest.mark.parametrize("rule", [lambda td, chosen: None, ts.Dependent(lambda td: None)])
def test_a_function_with_the_wrong_parameters_is_named(rule):
    with pytest.raises(ts.SetupError, match="cannot be called as fn"):
        ts.with_mask(Ring(), rule)
