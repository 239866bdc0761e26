"""Transforms that step past the mask, or that keep it from the policy, are named."""

import re
import warnings

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymWrapper, SerialEnv, StepCounter, TransformedEnv

import torchspecs as ts
from tests.toys import Ring, ring_rule


def ring(source="info", **options):
    return GymWrapper(Ring(source, length=50), categorical_action_encoding=True, **options)


def always(action):
    return TensorDictModule(lambda seen: torch.tensor(action), ["observation"], ["action"])


def noops():
    return envs.NoopResetEnv(20, random=False)


def refused(env, rule=None, **options):
    """The layer that `with_mask` names, if any."""
    try:
        ts.with_mask(env, rule, **options)
    except ts.SetupError as error:
        return {str(error).split()[0]}
    return set()


class OwnSkip(envs.FrameSkipTransform):
    pass


STEPPING = [
    noops,
    lambda: envs.FrameSkipTransform(3),
    lambda: OwnSkip(2),
    lambda: envs.ConditionalPolicySwitch(always(3), lambda td: bool(td["observation"] == 1)),
]


@pytest.mark.parametrize("make", STEPPING)
@pytest.mark.parametrize(("source", "rule"), [("info", None), (None, ring_rule)])
def test_a_transform_that_steps_below_the_mask_is_named(make, source, rule):
    env = TransformedEnv(ring(source), Compose(StepCounter(), transform := make()))
    assert refused(env, rule) == {type(transform).__name__}


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(("source", "rule"), [("info", None), (None, ring_rule)])
def test_it_is_named_inside_the_workers_of_a_batch_too(started, source, rule):
    batch = SerialEnv(2, lambda: TransformedEnv(ring(source), envs.FrameSkipTransform(2)))
    if started:
        batch.reset()
    assert refused(batch, rule) == {"FrameSkipTransform"}


def test_a_simulator_that_repeats_actions_is_named():
    assert refused(ring(frame_skip=2)) == {"GymWrapper(frame_skip=2)"}
    assert refused(gym.wrappers.StickyAction(Ring(), 0.5)) == {"StickyAction"}


def test_nothing_is_refused_where_no_illegal_action_can_slip_through():
    assert not refused(TransformedEnv(ring(None), noops()))
    assert not refused(TransformedEnv(ring(), envs.FrameSkipTransform(1)))
    assert not refused(TransformedEnv(ring(), noops()), on_illegal="ignore")
    assert not refused(TransformedEnv(ts.with_mask(ring()), noops()))
    assert not refused(TransformedEnv(envs.ChessEnv(), noops()))


def test_a_rule_above_the_transform_is_not_covered_by_a_mask_below_it():
    env = TransformedEnv(ts.with_mask(ring()), noops())
    assert refused(env, lambda td: [1, 1, 1, 0]) == {"NoopResetEnv"}


@pytest.mark.parametrize("make", [lambda: Ring(length=50), ring])
def test_above_the_mask_random_starts_are_legal(make):
    env = TransformedEnv(ts.with_mask(make()), noops())
    assert env.rollout(5, ts.MaskedPolicy(env))["observation"][0] == 20


@pytest.mark.parametrize("make", STEPPING[1:])
def test_above_the_mask_an_illegal_step_is_stopped_and_its_transform_named(make):
    env = TransformedEnv(ts.with_mask(Ring()), transform := make())
    with pytest.raises(ts.IllegalActionError, match=f"{type(transform).__name__} took this step"):
        env.rollout(1, always(0))


LOSING = [
    lambda: envs.ExcludeTransform("action_mask"),
    lambda: envs.SelectTransform("observation"),
    lambda: envs.RenameTransform(["action_mask"], ["legal"]),
]


@pytest.fixture(params=LOSING)
def lossy(request):
    transform = request.param()
    around = Compose(envs.RewardScaling(0, 2), transform, StepCounter())
    cause = rf"\b{type(transform).__name__} removes or renames the mask 'action_mask'"
    return TransformedEnv(ts.with_mask(Ring()), around), cause


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_a_policy_that_gets_no_mask_names_the_transform_that_took_it(lossy, kind):
    env, cause = lossy
    with pytest.raises(ts.SetupError, match=cause):
        kind(env)
    policy = kind(env, mask_hook=lambda td: [True] * 4)  # A hook might have read it elsewhere.
    with pytest.raises(ts.IllegalActionError, match=cause) as error:
        env.rollout(100, policy, break_when_any_done=False)
    assert "MaskedPolicy" not in str(error.value)


def test_the_transform_is_named_for_any_policy_and_any_way_of_stepping(lossy):
    env, cause = lossy
    with pytest.raises(ts.IllegalActionError, match=cause):
        env.step(always(3)(env.reset()))
    with pytest.raises(ts.IllegalActionError, match=cause):
        next(iter(Collector(env, always(3), frames_per_batch=2)))


def test_the_transform_is_named_for_a_policy_of_the_env_below_it(lossy):
    env, cause = lossy
    policy = ts.MaskedPolicy(ts.with_mask(Ring()))
    with pytest.raises(ts.SetupError, match=cause):
        env.rollout(2, policy)
    with pytest.raises(ts.SetupError, match=cause):
        next(iter(Collector(env, policy, frames_per_batch=2, trust_policy=True)))


def test_train_and_check_name_the_transform(lossy, tmp_path):
    env, cause = lossy
    with pytest.raises(ts.SetupError, match=cause):
        ts.train(env, out=tmp_path / "run", frames=128)
    (finding,) = ts.check(env, always(3), steps=4).findings
    assert finding.code == "dropped-mask"
    assert re.findall(r"\((\w+)\)", finding.problem) == [cause.split()[0].removeprefix(r"\b")]


def test_the_transform_is_named_in_an_inner_layer_too():
    inner = TransformedEnv(ts.with_mask(Ring()), LOSING[0](), auto_unwrap=False)
    env = TransformedEnv(inner, StepCounter(), auto_unwrap=False)
    with pytest.raises(ts.IllegalActionError, match="ExcludeTransform removes"):
        env.rollout(1, always(3))


def test_a_transform_that_does_no_harm_is_not_blamed():
    kept = TransformedEnv(ts.with_mask(Ring()), envs.SelectTransform("observation", "action_mask"))
    with pytest.raises(ts.IllegalActionError, match=r"Sample with ts\.MaskedPolicy"):
        kept.rollout(1, always(3))
    unmasked = TransformedEnv(ts.with_mask(Ring(None)), LOSING[1]())
    renamed = TransformedEnv(ts.with_mask(Ring()), LOSING[2]())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        unmasked.rollout(5, ts.MaskedPolicy(unmasked))
        renamed.rollout(5, ts.MaskedPolicy(renamed, mask_hook=lambda td: td["legal"]))


class Refills(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Ring(length=2))
        self.shown = self.observation_space.sample()

    def observation(self, observation):
        self.shown[:] = observation
        return self.shown


def test_a_rollout_keeps_each_observation_of_a_wrapped_env_that_refills_one_array():
    env = ts.with_mask(GymWrapper(Refills(), categorical_action_encoding=True))
    steps = env.rollout(4, break_when_any_done=False)
    assert steps["observation"].flatten().tolist() == [0, 1, 0, 1]
    assert steps["next", "observation"].flatten().tolist() == [1, 2, 1, 2]
