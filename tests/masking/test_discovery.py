"""Where an env's own mask is found, and what is said of one that is not adopted."""

import copy
import pickle
import re
from contextlib import suppress
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import FlattenObservation, TimeLimit
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torchrl.envs import (
    GymWrapper,
    PettingZooWrapper,
    RenameTransform,
    SelectTransform,
    SerialEnv,
    TicTacToeEnv,
    TransformedEnv,
)
from torchrl.envs.utils import check_env_specs

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.masking.offers import (
    BOX,
    Fixed,
    Offer,
    ParallelOffer,
    TorchOffer,
    TurnOffer,
    as_indices,
    as_int8,
)
from tests.toys import ring_mask, ring_rule

pytestmark = pytest.mark.filterwarnings("error::torchspecs.MaskWarning")
FOUR = spaces.Discrete(4)
EPISODE = [ring_mask(position).tolist() for position in range(5)]


def gym_wrapper(env):
    return GymWrapper(env, categorical_action_encoding=True)


def assert_follows_the_ring(env):
    masks = env.rollout(10, break_when_any_done=False)["action_mask"]
    assert masks.reshape(-1, 5, 4).tolist() == [EPISODE] * 2 * env.batch_size.numel()


def options_in(message):
    return eval(f"dict({re.search(r'with_mask[(]env, (.*?)[)][.,]', str(message))[1]})")


def line_to_adopt(env):
    """The options of `with_mask` that the refusal of `env` tells the user to write."""
    with pytest.raises(ts.SetupError, match="mask=False") as raised:
        ts.with_mask(env)
    return options_in(raised.value)


def codes(report, severity):
    return {finding.code for finding in report.findings if finding.severity == severity}


def as_generator(mask):
    yield from as_indices(mask)


CERTAIN = {
    'info["valid_actions"]': ("info", "valid_actions", as_indices),
    'info["legal_action_mask"]': ("info", "legal_action_mask", as_int8),
    'info["actionMask"]': ("info", "actionMask", list),
    'info["extras"]["action_mask"]': ("nested info", "action_mask", as_int8),
    'obs["avail_actions"]': ("obs", "avail_actions", as_int8),
    "get_valid_actions()": ("method", "get_valid_actions", as_indices),
    "get_avail_actions()": ("method", "get_avail_actions", as_int8),
    "get_action_mask()": ("method", "get_action_mask", as_int8),
    "legal_actions()": ("method", "legal_actions", as_indices),
    "valid_actions()": ("method", "valid_actions", as_generator),
    "attribute action_mask": ("attribute", "action_mask", as_int8),
    "attribute available_actions": ("attribute", "available_actions", as_indices),
}
HOLDERS = {
    "plain": lambda make: make(),
    "wrapped": lambda make: TimeLimit(make(), 9),
    "vector": lambda make: SyncVectorEnv([make] * 2),
    "wrapped vector": lambda make: gym.wrappers.vector.ClipReward(SyncVectorEnv([make] * 2), 0, 1),
    "DummyVecEnv": lambda make: DummyVecEnv([make] * 2),
    "GymWrapper": lambda make: gym_wrapper(make()),
    "SerialEnv": lambda make: SerialEnv(2, lambda: gym_wrapper(make())),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("source", CERTAIN)
def test_a_mask_under_one_of_the_fields_names_is_adopted(source, holder):
    env = ts.with_mask(HOLDERS[holder](partial(Offer, *CERTAIN[source])))
    assert env.mask_source.replace("td[", "obs[") == source
    assert_follows_the_ring(env)


@pytest.mark.parametrize("source", ['info["valid_actions"]', "attribute available_actions"])
def test_a_mask_is_read_from_other_processes(source):
    env = ts.with_mask(AsyncVectorEnv([partial(Offer, *CERTAIN[source])] * 2, context="fork"))
    try:
        assert env.mask_source == source
        assert_follows_the_ring(env)
    finally:
        env.close()


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        (("spec",), "the action spec"),
        (("td", "legal_actions"), 'td["legal_actions"]'),
        (("td", "valid_actions", as_indices), 'td["valid_actions"]'),
        (("method", "get_action_mask"), "get_action_mask()"),
    ],
)
@pytest.mark.parametrize("batch", [lambda make: make(), partial(SerialEnv, 2)])
def test_the_mask_of_a_torchrl_env_is_adopted(arguments, source, batch):
    env = ts.with_mask(batch(partial(TorchOffer, *arguments)))
    assert env.mask_source == source
    assert_follows_the_ring(env)
    check_env_specs(env)


@pytest.mark.parametrize("kind", [ParallelOffer, TurnOffer])
@pytest.mark.parametrize(
    "arguments", [("info", "legal_actions", as_indices), ("method", "get_action_mask")]
)
def test_each_agents_mask_is_adopted(kind, arguments):
    env = ts.with_mask(kind(*arguments))
    assert arguments[1] in env.mask_source
    agents = env.rollout(30, break_when_any_done=False)["runner"]
    assert ring_rule(agents)[agents["active"]].equal(agents["action_mask"][agents["active"]])


@pytest.mark.parametrize("kind", [ParallelOffer, TurnOffer])
def test_agents_with_no_mask_have_no_source_and_a_likely_one_is_refused(kind):
    assert ts.with_mask(ParallelRunners(source=None)).mask_source is None
    env = ts.with_mask(kind("info", "mask"), **line_to_adopt(kind("info", "mask")))
    assert env.mask_source == 'info["mask"]'
    env.rollout(20, break_when_any_done=False)
    assert "unadopted-mask" in codes(ts.check(kind("info", "mask"), steps=1), "fault")


def test_torchrls_pettingzoo_wrapper_gets_the_mask_too():
    simulator = ParallelOffer("info", "legal_actions", as_int8)
    env = ts.with_mask(PettingZooWrapper(simulator, use_mask=True, categorical_actions=True))
    assert env.mask_source == 'info["legal_actions"]'
    assert env.reset()["runner", "action_mask"].tolist() == [EPISODE[0]] * 3


@pytest.mark.parametrize("source", CERTAIN)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_reads_its_own_simulator(source, duplicate):
    env = ts.with_mask(Offer(*CERTAIN[source]))
    env.rollout(2)
    assert_follows_the_ring(duplicate(env))


BY_NAME = [
    ("info", "mask", as_int8),
    ("obs", "mask", as_int8),
    ("info", "legal_moves", as_indices),
    ("info", "possible_actions", as_indices),
    ("attribute", "mask", as_int8),
    ("method", "compute_mask", as_int8),
    ("method", "valid_moves", as_indices),
    ("method", "legal_action_ids", as_indices),
    ("method", "_get_action_mask", as_int8),
]


@pytest.mark.parametrize("holder", ["plain", "vector", "GymWrapper", "SerialEnv"])
@pytest.mark.parametrize("arguments", BY_NAME)
def test_a_likely_name_is_refused_with_lines_that_work(arguments, holder):
    def build():
        return HOLDERS[holder](partial(Offer, *arguments))

    assert_follows_the_ring(ts.with_mask(build(), **line_to_adopt(build())))
    assert ts.with_mask(build(), mask=False).mask_source is None


@pytest.mark.parametrize("arguments", BY_NAME)
def test_a_likely_name_is_a_fault_unless_it_is_answered(arguments):
    assert codes(ts.check(Offer(*arguments), steps=5), "fault") == {"unadopted-mask"}
    assert ts.check(ts.with_mask(Offer(*arguments), mask=False), steps=5).findings == []
    simulator = Offer(*arguments)
    ruled = ts.with_mask(simulator, lambda td: ring_mask(simulator.position))
    assert ruled.mask_source == "rule"
    assert ts.check(ruled, steps=5).findings == []


def test_a_likely_shape_is_only_a_warning():
    arguments = "info", "doors", as_int8
    with pytest.warns(ts.MaskWarning, match="mask=False") as caught:
        assert ts.with_mask(Offer(*arguments)).mask_source is None
    (warning,) = [one for one in caught if one.category is ts.MaskWarning]
    assert warning.filename == __file__
    assert_follows_the_ring(ts.with_mask(Offer(*arguments), **options_in(warning.message)))
    report = ts.check(Offer(*arguments), steps=5)
    assert (report.ok, codes(report, "warning")) == (True, {"unadopted-mask"})
    assert "no mask" in str(report)


def test_a_name_that_says_forbidden_is_never_taken_for_allowed():
    simulator = Offer("info", "invalid_action_mask", np.logical_not)
    assert_follows_the_ring(ts.with_mask(simulator, **line_to_adopt(simulator)))
    with pytest.raises(ts.SetupError, match='mask_form="forbidden"'):
        ts.with_mask(simulator, mask="invalid_action_mask")


def test_tic_tac_toe_gets_the_line_that_makes_it_legal():
    steps = ts.with_mask(TicTacToeEnv(), **line_to_adopt(TicTacToeEnv())).rollout(
        60, break_when_any_done=False
    )
    assert (steps["board"].flatten(-2).gather(-1, steps["action"][:, None]) == -1).all()


def test_of_two_masks_that_differ_the_user_chooses():
    simulator = Fixed(FOUR, available_actions=[0, 1, 2, 3], legal_actions=[2])
    with pytest.raises(ts.MaskShapeError, match='mask="available_actions" or mask="legal_actions"'):
        ts.with_mask(simulator)
    assert ts.with_mask(simulator, mask="legal_actions").rollout(5)["action"].tolist() == [2] * 5


def test_an_unknown_method_is_never_called():
    simulator = Offer("method", "compute_mask")
    line_to_adopt(simulator)
    ts.check(simulator, steps=5)
    assert simulator.calls == 0


def test_a_known_method_is_called_once_per_state():
    simulator = Offer("method", "get_valid_actions", as_indices, length=99)
    env = ts.with_mask(simulator)
    simulator.calls = 0
    env.rollout(10)
    assert simulator.calls == 11


@pytest.mark.parametrize(
    "info",
    [
        {"mask": np.ones((3, 3), bool)},
        {"agent_mask": [True] * 7},
        {"is_valid": True, "valid_actions": 3},
        {"position": np.array([0.0, 1.0, 0.5, 0.0])},
        {"counts": [0, 0, 0, 0], "lives": [3, 1, 0, 2]},
        {"possible_actions": ["up", "down", "left", "right"]},
    ],
    ids=str,
)
def test_what_is_no_mask_raises_no_alarm(info):
    assert ts.with_mask(Fixed(FOUR, **info)).mask_source is None
    assert ts.check(Fixed(FOUR, **info), steps=3).findings == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gym/", "pettingzoo/", "vmas/"])
def test_no_built_in_task_raises_a_false_alarm(family):
    masked = {}
    for task in (task for task in ts.list_tasks() if task.startswith(family)):
        with suppress(ts.MissingExtraError, ts.SetupError):  # It needs a package, or arguments.
            masked[task] = ts.make(task, task_rule=False).mask_source is not None
    with_one = r"Taxi|tictactoe|connect|chess|/go(?!al)|holdem|rummy|hanabi"
    assert masked == {task: bool(re.search(with_one, task)) for task in masked}
    assert len(masked) > 8


def test_a_function_gets_the_simulator_through_its_wrappers():
    def by_position(env):
        return ring_mask(env.position)

    env = ts.with_mask(TimeLimit(Offer(None), 9), mask=by_position)
    assert env.mask_source == "function by_position"
    assert_follows_the_ring(env)


def test_mask_false_sets_the_envs_mask_aside():
    for build in (Offer, partial(Offer, "obs"), lambda: gym_wrapper(Offer("obs"))):
        env = ts.with_mask(build(), mask=False)
        assert env.mask_source is None
        assert env.rollout(4)["action_mask"].all()


def test_a_rule_narrows_a_mask_that_was_found():
    env = ts.with_mask(Offer("info", "valid_actions", as_indices), lambda td: [0, 1, 1, 1])
    assert env.mask_source == 'info["valid_actions"] and rule'
    assert env.reset()["action_mask"].tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"mask": "dors"}, ts.UnknownNameError, "doors"),
        ({"mask": "step"}, ts.SetupError, r"lambda env: env.step\(action=...\)"),
        ({"mask": lambda env: None}, ts.MaskValueError, "return"),
        ({"mask": "close"}, ts.MaskValueError, "return"),
        ({"mask": lambda td: td["doors"]}, ts.SetupError, "`rule`"),
        ({"mask": False, "mask_form": "indices"}, ts.SetupError, "leave mask_form out"),
    ],
)
def test_a_request_that_cannot_be_met_is_an_error(options, error, cause):
    with pytest.raises(error, match=cause):
        ts.with_mask(Offer("info", "doors"), **options)


def test_a_form_with_no_mask_to_describe_is_an_error():
    with pytest.raises(ts.SetupError, match="none was found"):
        ts.with_mask(Offer(None), mask_form="forbidden")
    with pytest.raises(ts.SetupError, match="Bounds"):
        ts.with_mask(Fixed(BOX), mask="limits")


def test_a_mask_that_vanishes_is_an_error():
    simulator = Fixed(FOUR, valid_actions=[2])
    env = ts.with_mask(simulator)
    simulator.info = {}
    with pytest.raises(ts.SetupError, match="now gives none"):
        env.reset()


class FlatRunners(BaseParallelWrapper):
    def observation_space(self, agent):
        return spaces.flatten_space(self.env.observation_space(agent))

    def reset(self, seed=None, options=None):
        seen, infos = self.env.reset()
        return {a: spaces.flatten(self.env.observation_space(a), seen[a]) for a in seen}, infos


def flat_ring():
    return FlattenObservation(Offer("obs"))


LOST = {
    "SelectTransform": lambda: TransformedEnv(
        gym_wrapper(gym.make("Taxi-v4")), SelectTransform("observation")
    ),
    "RenameTransform": lambda: TransformedEnv(
        gym_wrapper(gym.make("Taxi-v4")), RenameTransform(["action_mask"], ["doors"])
    ),
    "FlattenObservation on one env": flat_ring,
    "FlattenObservation in a vector env": lambda: SyncVectorEnv([flat_ring] * 2),
    "FlattenObservation on a vector env": lambda: gym.wrappers.vector.FlattenObservation(
        SyncVectorEnv([partial(Offer, "obs")] * 2)
    ),
    "FlattenObservation on PettingZoo": lambda: FlatRunners(ParallelRunners()),
}


@pytest.mark.parametrize("name", LOST)
def test_a_mask_that_a_layer_below_drops_is_refused(name):
    with pytest.raises(ts.SetupError, match=name.split()[0]):
        ts.with_mask(LOST[name]())
    assert ts.with_mask(LOST[name](), mask=False).mask_source is None


def test_a_renamed_mask_is_adopted_by_its_new_name():
    env = ts.with_mask(LOST["RenameTransform"](), mask="doors")
    steps = env.rollout(20)
    assert steps["action_mask"].equal(steps["doors"].bool())
    assert not steps["action_mask"].all()


@pytest.mark.parametrize("arguments", [("spec",), ("td", "legal_actions")])
def test_the_action_may_be_renamed_below_with_mask(arguments):
    env = TransformedEnv(TorchOffer(*arguments), RenameTransform([], [], ["action"], ["move"]))
    assert_follows_the_ring(ts.with_mask(env))


def test_torchrls_wrapper_is_refused_where_it_would_shift_the_actions():
    simulator = Fixed(spaces.Discrete(3, start=-1), action_mask=[True, True, False])
    with pytest.raises(ts.SetupError, match="count from 0"):
        ts.with_mask(gym_wrapper(simulator))


def test_a_vec_env_that_resets_by_itself_gets_the_line_to_write():
    with pytest.raises(ts.SetupError, match=r"env\.unwrapped"):
        ts.with_mask(VecMonitor(DummyVecEnv([Offer])))


class OldReset(Offer):
    def reset(self):
        return super().reset()[0]


def test_a_reset_with_no_info_gets_the_lines_that_mend_it():
    with pytest.raises(ts.SetupError, match="returns no info") as raised:
        ts.with_mask(OldReset("obs"))
    scope = {"gymnasium": gym, "env": OldReset("obs")}
    exec(re.sub(r"(?m)^    ", "", str(raised.value).partition("\n")[2]), scope)
    assert_follows_the_ring(ts.with_mask(scope["env"]))
