"""No wrapper or transform between the simulator and the mask lets an illegal action through."""

from contextlib import closing, suppress
from copy import deepcopy
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import MaxAndSkipObservation, StickyAction, TransformAction
from hypothesis import given, settings, strategies as st
from pettingzoo import make as make_game
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from torchrl.envs import (
    FrameSkipTransform,
    GymWrapper,
    PettingZooWrapper,
    SerialEnv,
    Transform,
    TransformedEnv,
)

import torchspecs as ts
from tests.guarantees.doors import DOORS, Doors, TwoAtDoors

QUICK = {"frames": 64, "steps": 16, "eval_episodes": 2}


def play(env, *args, steps=40, **options):
    """The rewards of random actions. An illegal one pays 0."""
    masked = ts.with_mask(env, *args, **options)
    masked.set_seed(0)
    return masked.rollout(steps, break_when_any_done=False)["next", "reward"]


def through_torchrl(env, **options):
    return GymWrapper(env, categorical_action_encoding=True, **options)


class Reverse(gym.ActionWrapper):
    def action(self, action):
        return self.action_space.n - 1 - action


class ReverseMaskToo(Reverse):
    def reset(self, **options):
        observation, info = super().reset(**options)
        return observation, {"action_mask": info["action_mask"][::-1]}

    def step(self, action):
        *result, info = super().step(action)
        info["action_mask"] = info["action_mask"][::-1]
        return *result, info


def with_own_method(wrapper, mask_of):
    wrapper.action_masks = lambda: mask_of(wrapper.unwrapped.open)
    return wrapper


def test_taxi_under_reversed_actions_never_pays_its_penalty():
    assert (play(Reverse(gym.make("Taxi-v4")), steps=200) != -10).all()


ROUTES = {
    "one": lambda make: make(),
    "sync": lambda make: SyncVectorEnv([make] * 2),
    "wrapped": lambda make: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([make] * 2)),
    "torchrl": lambda make: through_torchrl(make()),
    "serial": lambda make: SerialEnv(2, lambda: through_torchrl(make())),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("place", ["info", "method", "indices"])
def test_a_mask_is_mapped_through_an_action_wrapper(route, place):
    assert play(ROUTES[route](lambda: Reverse(Doors(place)))).all()


def reversed_doors():
    return Reverse(Doors())


@pytest.mark.slow
def test_a_mask_is_mapped_in_other_processes_too():
    with closing(AsyncVectorEnv([reversed_doors] * 2, context="fork")) as vector:
        assert play(vector).all()


def test_torchrls_wrapper_is_refused_where_it_would_copy_an_unmapped_mask():
    with pytest.raises(ts.SetupError, match="Pass the Gymnasium env itself"):
        play(through_torchrl(Reverse(Doors("observation"))))
    assert play(Reverse(Doors("observation"))).all()


@settings(max_examples=10)
@given(st.permutations(range(DOORS)), st.permutations(range(DOORS)), st.integers(DOORS - 1, DOORS))
def test_a_stack_of_renumberings_allows_exactly_the_open_doors(inner, outer, size):
    doors = Doors()
    env = TransformAction(doors, inner.__getitem__, None)
    env = ts.with_mask(TransformAction(env, outer.__getitem__, gym.spaces.Discrete(size)))
    td = env.reset()
    for _ in range(5):
        assert td["action_mask"].tolist() == [doors.open[inner[a]] == 1 for a in outer[:size]]
        td = env.step_and_maybe_reset(env.rand_action(td))[1]
    assert doors.illegal == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: TransformAction(Doors("indices"), int, None),
        lambda: ReverseMaskToo(Doors()),
        lambda: with_own_method(Reverse(Doors("method")), lambda mask: mask[::-1]),
        lambda: with_own_method(Reverse(Doors(None)), lambda mask: mask[::-1]),
    ],
    ids=["keeps the numbers", "translates", "overrides the method", "adds the mask"],
)
def test_a_mask_that_fits_the_wrapper_already_is_left_as_it_is(make):
    assert play(make()).all()


def test_a_wrapper_that_only_replaces_forbidden_actions_does_not_widen_the_mask():
    class Fallback(gym.ActionWrapper):
        def action(self, action):
            return action if self.unwrapped.open[action] else int(self.unwrapped.open.argmax())

    masks = ts.with_mask(Fallback(Doors())).rollout(6)["action_mask"]
    assert masks.sum(-1).tolist() == [2] * 6


@pytest.mark.parametrize("place", ["info", "observation", "indices"])
def test_a_trained_policy_acts_legally_on_the_simulators_own_mask(place, tmp_path):
    result = ts.train(lambda: Reverse(Doors(place)), num_envs=2, out=tmp_path, **QUICK)
    assert result.mean_return == 6
    env = Reverse(Doors(place, length=20))
    for policy in (result.policy, ts.load(tmp_path)):
        observation, info = env.reset()
        for _ in range(10):
            observation, *_, info = env.step(policy.act(observation, *info.values()))
    assert env.unwrapped.illegal == 0


def test_act_asks_whose_numbers_a_mask_has_where_a_rule_narrows_a_mapped_one():
    raw = Reverse(Doors())
    policy = ts.MaskedPolicy(ts.with_mask(raw, lambda td: [True] * DOORS))
    observation, info = raw.reset()
    with pytest.raises(ts.MaskShapeError, match=r"entries \[4, 3, 2, 1, 0\].*mask_form"):
        policy.act(observation, info["action_mask"])
    raw.step(policy.act(observation, info["action_mask"][[4, 3, 2, 1, 0]], mask_form="allowed"))
    assert raw.unwrapped.illegal == 0


class Turning(gym.ActionWrapper):
    """Keeps the numbers in the first state alone."""

    def action(self, action):
        return (action + self.unwrapped.clock) % DOORS


class ReverseInStep(gym.Wrapper):
    def step(self, action):
        return self.env.step(DOORS - 1 - action)


@pytest.mark.parametrize("route", ["one", "sync", "wrapped", "torchrl", "serial"])
@pytest.mark.parametrize("place", ["info", "method"])
@pytest.mark.parametrize("wrapper", [Turning, ReverseInStep])
def test_a_change_that_shows_only_in_play_is_stopped_before_the_simulator(wrapper, place, route):
    made = []

    def make():
        made.append(Doors(place))
        return wrapper(made[-1])

    with pytest.raises(ts.IllegalActionError, match=f"{wrapper.__name__}.*action_masks"):
        play(ROUTES[route](make))
    assert not any(doors.illegal for doors in made)


@pytest.mark.parametrize("place", ["info", "method"])
def test_a_method_of_the_wrapper_is_the_way_forward(place):
    doors = Doors(place)
    env = with_own_method(Turning(doors), lambda mask: np.roll(mask, -doors.clock))
    assert play(env, mask="action_masks").all()


def test_a_wrapper_of_the_whole_batch_is_refused_unless_it_keeps_the_numbers():
    of_batch = gym.wrappers.vector.TransformAction
    with pytest.raises(ts.SetupError, match=r"TransformAction changes.*gymnasium\.ActionWrapper"):
        play(of_batch(SyncVectorEnv([Doors] * 2), lambda actions: DOORS - 1 - actions))
    assert play(of_batch(SyncVectorEnv([Doors] * 2), np.copy)).all()
    vector = of_batch(SyncVectorEnv([Doors] * 2), lambda actions: DOORS - 1 - actions)
    vector.action_masks = lambda: np.stack([env.open[::-1] for env in vector.unwrapped.envs])
    assert play(vector, mask="action_masks").all()


def test_swapped_branches_are_refused():
    class Pair(Doors):
        def __init__(self):
            super().__init__()
            self.action_space = gym.spaces.MultiDiscrete([2, 3])

        def state(self):
            return np.zeros(1, np.float32), {"action_mask": np.array([1, 0, 0, 1, 1])}

    swapped = TransformAction(Pair(), lambda action: action[::-1], gym.spaces.MultiDiscrete([3, 2]))
    with pytest.raises(ts.SetupError, match="TransformAction changes the actions"):
        ts.with_mask(swapped)
    assert ts.with_mask(TransformAction(Pair(), np.copy, None)).mask_source


def test_the_env_is_left_as_it_was_and_its_wrappers_work_as_they_did():
    class LookingAhead(gym.Wrapper):
        def step(self, action):
            assert isinstance(self.env, Doors)
            self.env.note = "set by the wrapper"
            deepcopy(self.env).step(int(self.env.open.argmin()))
            return self.env.step(action)

    class Strict(Doors):
        def step(self, action):
            assert type(action) is int
            return super().step(action)

    doors = Strict()
    env = LookingAhead(doors)
    assert play(env).all()
    assert env.env is doors
    assert (doors.note, doors.steps) == ("set by the wrapper", 40)


def test_a_wrapper_that_fails_gets_its_env_back():
    class Failing(gym.Wrapper):
        def step(self, action):
            raise KeyError("of the wrapper")

    doors = Doors()
    env = Failing(doors)
    with pytest.raises(KeyError, match="of the wrapper"):
        play(env)
    assert env.env is doors


def test_a_wrapper_can_use_its_env_as_a_key_a_sequence_and_a_pickle():
    class Listed(Doors):
        def __len__(self):
            return DOORS

        def __getitem__(self, door):
            return self.open[door]

    doors = Listed()

    class Curious(gym.Wrapper):
        def step(self, action):
            for env in (self.env, self.unwrapped):
                assert {doors: "found"}[env] == "found"
                assert (len(env), env[action]) == (DOORS, 1)
                assert type(cloudpickle.loads(cloudpickle.dumps(env))).__name__ == "Listed"
            self.kept = self.unwrapped
            return self.env.step(action)

    env = Curious(doors)
    assert play(env, steps=3).all()
    env.kept.step(int(doors.open.argmin()))  # Outside our steps, nothing is in the way.
    assert doors.illegal == 1


def test_a_mask_may_be_found_by_trying_each_action():
    class Trying(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, 2 * reward, *rest

        def action_masks(self):
            saved = deepcopy({name: getattr(self.unwrapped, name) for name in ("open", "clock")})
            mask = []
            for door in range(DOORS):
                mask.append(self.env.step(door)[1] > 0)
                vars(self.unwrapped).update(deepcopy(saved))
            return mask

    assert play(Trying(Doors("method")), steps=10).all()


class ReverseInTheCore(gym.Wrapper):
    def step(self, action):
        return self.unwrapped.step(DOORS - 1 - action)


class ReverseByAnotherName(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.game = env.unwrapped

    def step(self, action):
        return self.game.step(DOORS - 1 - action)


@pytest.mark.parametrize("place", ["info", "method"])
@pytest.mark.parametrize("wrapper", [ReverseInTheCore, ReverseByAnotherName])
def test_a_wrapper_that_steps_the_simulator_directly_is_stopped_too(wrapper, place):
    doors = Doors(place)
    with pytest.raises(ts.IllegalActionError, match=wrapper.__name__):
        play(wrapper(gym.wrappers.TimeLimit(doors, 9)))
    assert doors.illegal == 0


def test_torchrls_wrapper_of_a_vector_env_is_guarded_too():
    made = [Doors("observation"), Doors("observation")]
    makers = [partial(ReverseInStep, doors) for doors in made]
    vector = SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    env = through_torchrl(vector)
    before = [doors.illegal for doors in made]  # TorchRL has played a few steps by itself.
    with pytest.raises(ts.IllegalActionError, match="ReverseInStep"):
        play(env)
    assert [doors.illegal for doors in made] == before


class ReverseBoth(BaseParallelWrapper):
    def step(self, actions):
        return self.env.step({agent: DOORS - 1 - action for agent, action in actions.items()})


def zoo_in_torchrl(game):
    groups = {"agents": list(game.possible_agents)}
    return PettingZooWrapper(game, group_map=groups, use_mask=True, categorical_actions=True)


ZOO_ROUTES = pytest.mark.parametrize("route", [lambda game: game, zoo_in_torchrl])


@ZOO_ROUTES
def test_a_parallel_pettingzoo_wrapper_is_stopped_before_the_simulator(route):
    game = TwoAtDoors()
    with pytest.raises(ts.IllegalActionError, match=r"ReverseBoth.*own numbers"):
        ts.with_mask(route(ReverseBoth(game))).rollout(40, break_when_any_done=False)
    assert game.illegal == 0


def test_a_pettingzoo_wrapper_is_stopped_in_the_workers_of_a_batch_too():
    env = ts.with_mask(SerialEnv(2, lambda: zoo_in_torchrl(ReverseBoth(TwoAtDoors()))))
    with pytest.raises(ts.IllegalActionError, match="ReverseBoth"):
        env.rollout(40, break_when_any_done=False)


@ZOO_ROUTES
def test_a_pettingzoo_wrappers_repeat_is_refused_under_a_rule(route):
    class BothTwice(BaseParallelWrapper):
        def step(self, actions):
            self.env.step(actions)
            return self.env.step({agent: int(action) for agent, action in actions.items()})

    def rule(td):
        return torch.arange(DOORS) < 2

    game = TwoAtDoors()
    wrapper = BothTwice(game)
    with pytest.raises(ts.SetupError, match=r"BothTwice repeats.*repeats_are_safe = True"):
        ts.with_mask(route(wrapper), rule, mask=False).rollout(2)
    assert game.doors["left"].steps == 1
    wrapper.repeats_are_safe = True
    ts.with_mask(route(wrapper), rule, mask=False).rollout(2)
    assert game.doors["left"].steps == 5


class MirrorBoard(BaseWrapper):
    def step(self, action):
        self.env.step(None if action is None else 8 - action)


class MirrorBoardAndMask(MirrorBoard):
    def observe(self, agent):
        seen = self.env.observe(agent)
        return {**seen, "action_mask": seen["action_mask"][::-1].copy()}


@ZOO_ROUTES
def test_a_turn_based_wrapper_is_stopped_unless_it_translates_the_mask(route):
    def rewards(wrapper):
        env = ts.with_mask(route(wrapper(make_game("aec", "classic/tictactoe-v3"))))
        after = env.rollout(60, break_when_any_done=False)["next"]
        return torch.cat([after[key] for key in env.reward_keys], -2)

    with pytest.raises(ts.IllegalActionError, match=r"MirrorBoard.*own numbers"):
        rewards(MirrorBoard)
    assert not rewards(MirrorBoardAndMask).sum(-2).any()  # An illegal move pays -1 and 0.


class Mirror(Transform):
    def __init__(self, **keys):
        super().__init__(in_keys_inv=["action"], out_keys_inv=["action"], **keys)

    def _inv_apply_transform(self, action):
        return DOORS - 1 - action


class MirrorMaskToo(Mirror):
    def __init__(self):
        super().__init__(in_keys=["action_mask"], out_keys=["action_mask"])

    def _apply_transform(self, mask):
        return mask.flip(-1)

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


class Cast(Mirror):
    def _inv_apply_transform(self, action):
        return action.to(torch.int64)


@pytest.mark.parametrize("batched", [False, True])
def test_a_transform_that_renumbers_is_refused_until_it_translates_the_mask(batched):
    def build(transform):
        def make():
            return TransformedEnv(through_torchrl(Doors()), transform())

        return SerialEnv(2, make) if batched else make()

    with pytest.raises(ts.SetupError, match=r"Mirror changes the actions.*_apply_transform"):
        play(build(Mirror))
    assert play(build(MirrorMaskToo)).all()
    assert play(build(Cast)).all()


class AlwaysOpen(Doors):
    """An open door stays open for the whole episode."""

    def state(self):
        if self.clock:
            return np.array([self.clock], np.float32), {"action_mask": self.open.copy()}
        return super().state()


def skipping(env):
    layer = FrameSkipTransform(2)
    return TransformedEnv(through_torchrl(env), layer), layer


def alone(layer):
    return layer, layer


REPEATERS = {
    "MaxAndSkipObservation": lambda env: alone(MaxAndSkipObservation(env, 2)),
    "StickyAction": lambda env: alone(StickyAction(env, 0.5)),
    "GymWrapper": lambda env: alone(through_torchrl(env, frame_skip=2)),
    "FrameSkipTransform": skipping,
}


@pytest.mark.parametrize("name", REPEATERS)
def test_a_layer_that_repeats_actions_is_refused_until_that_is_called_safe(name, tmp_path):
    made = []

    def make(is_safe=False):
        made.append(AlwaysOpen())
        env, layer = REPEATERS[name](made[-1])
        if is_safe:
            layer.repeats_are_safe = True
        return env

    refusal = rf"layer\.repeats_are_safe = True.*{name}"
    with pytest.raises(ts.SetupError, match=refusal):
        ts.with_mask(make())
    with pytest.raises(ts.SetupError, match=refusal):
        ts.train(make, num_envs=2, out=tmp_path / "refused", **QUICK)
    assert not any(doors.steps for doors in made)
    ts.train(lambda: make(is_safe=True), num_envs=2, out=tmp_path / "run", **QUICK)
    assert sum(doors.steps for doors in made) >= 64
    assert not any(doors.illegal for doors in made)


def test_repeats_are_refused_under_a_rule_and_in_any_env_of_a_batch():
    with pytest.raises(ts.SetupError, match="StickyAction"):
        ts.with_mask(StickyAction(Doors(None), 0.5), lambda td: [1, 1, 0, 0, 0])
    with pytest.raises(ts.SetupError, match="StickyAction"):
        ts.with_mask(SyncVectorEnv([Doors, lambda: StickyAction(Doors(), 0.5)]))


def sticky_doors():
    return StickyAction(Doors(), 0.5)


@pytest.mark.slow
def test_repeats_are_refused_in_other_processes_too():
    vector = AsyncVectorEnv([sticky_doors] * 2, context="fork")
    with closing(vector), pytest.raises(ts.SetupError, match="StickyAction"):
        ts.with_mask(vector)


def test_a_frame_skip_of_one_is_no_repeat():
    assert play(MaxAndSkipEnv(Doors(), skip=1)).all()
    with pytest.raises(ts.SetupError, match="MaxAndSkipEnv"):
        play(MaxAndSkipEnv(Doors(), skip=2))


def test_repeats_are_no_matter_without_a_mask():
    assert len(play(StickyAction(Doors(None), 0.5))) == 40
    assert len(play(StickyAction(Doors(), 0.5), mask=False)) == 40


class Twice(gym.Wrapper):
    """Steps once more, with an action from `second`."""

    def __init__(self, env, second):
        super().__init__(env)
        self.second = second

    def step(self, action):
        self.env.step(action)
        return self.env.step(self.second(action, self.unwrapped.open))


@pytest.mark.parametrize("place", ["info", "observation", "method"])
def test_a_wrappers_own_steps_go_through_only_if_they_are_legal(place):
    assert play(Twice(Doors(place), lambda action, mask: int(mask.argmax()))).all()
    repeating = Twice(Doors(place), lambda action, mask: action)
    with pytest.raises(ts.IllegalActionError, match=r"Twice.*repeats_are_safe = True"):
        play(repeating)
    assert repeating.unwrapped.illegal == 0
    repeating.repeats_are_safe = True
    assert len(play(repeating)) == 40


@pytest.mark.parametrize("route", ["one", "wrapped", "torchrl"])
@pytest.mark.parametrize("limit", ["rule", "function", "method above"])
def test_a_repeat_that_no_mask_below_can_vouch_for_is_refused(route, limit):
    made = []

    def run(second):
        def make():
            made.append(Doors(None))
            env = Twice(made[-1], second)
            return with_own_method(env, np.copy) if limit == "method above" else env

        env = ROUTES[route](make)
        if limit == "rule":
            return play(env, lambda td: [True] + [False] * (DOORS - 1))
        return play(env, mask=(lambda env: env.unwrapped.open) if limit == "function" else None)

    with pytest.raises(ts.SetupError, match=r"Twice repeats.*repeats_are_safe = True"):
        run(lambda action, mask: action)
    assert max(doors.steps for doors in made) == 1
    run(lambda action, mask: 0)  # An opponent's move is no repeat, though its number may be.


def first_door_only(td):
    return torch.arange(DOORS) == 0


def repeating_doors():
    return Twice(Doors(None), lambda action, mask: action)


class Sticky(gym.Wrapper):
    last = None

    def step(self, action):
        self.last = action if self.unwrapped.clock % 2 == 0 else self.last
        return self.env.step(self.last)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sticky(Doors(None)),
        lambda: TransformAction(repeating_doors(), lambda action: DOORS - 1 - action, None),
        lambda: SerialEnv(2, lambda: through_torchrl(repeating_doors())),
    ],
    ids=["sticky", "below a renumbering", "in workers"],
)
def test_other_repeats_of_ones_own_are_refused_under_a_rule(make):
    with pytest.raises(ts.SetupError, match=r"repeats an action.*repeats_are_safe = True"):
        play(make(), first_door_only)


class Opposed(Twice):
    def __init__(self, env):
        super().__init__(env, lambda action, mask: int(mask.argmax()))


def safely_repeating_doors():
    env = repeating_doors()
    env.repeats_are_safe = True
    return env


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "rule", "refusal"),
    [
        (lambda: ReverseInStep(Doors()), None, "ReverseInStep.*action_masks"),
        (lambda: Turning(Doors("method")), None, "Turning.*action_masks"),
        (lambda: Sticky(Doors("observation")), None, "Sticky repeats"),
        (repeating_doors, first_door_only, "Twice repeats"),
        (safely_repeating_doors, first_door_only, None),
        (lambda: Opposed(Doors()), None, None),
        (lambda: ReverseMaskToo(Doors()), None, None),
    ],
)
def test_a_wrapper_in_other_processes_is_tried_out_first(make, rule, refusal):
    with closing(AsyncVectorEnv([make] * 2, context="fork")) as vector:
        if refusal:
            with pytest.raises(ts.SetupError, match=refusal):
                ts.with_mask(vector, rule)
            assert vector.get_attr("steps") == (0, 0)
        else:
            assert play(vector, rule).all() or rule


@pytest.mark.parametrize("route", ["one", "torchrl"])
@pytest.mark.parametrize("place", ["info", "observation"])
def test_a_copy_of_a_masked_env_is_guarded_too(route, place):
    env = deepcopy(ts.with_mask(ROUTES[route](lambda: ReverseInStep(Doors(place)))))
    with pytest.raises(ts.IllegalActionError, match="ReverseInStep"):
        env.rollout(40, break_when_any_done=False)


def test_turning_the_checks_off_turns_the_guard_off_too():
    assert not play(ReverseInStep(Doors()), on_illegal="ignore").all()


def test_check_does_not_pass_a_wrapper_that_gets_illegal_actions_through():
    env = ReverseInStep(Doors())
    with suppress(ts.IllegalActionError):
        assert not ts.check(env).ok
    assert env.unwrapped.illegal == 0
