"""A mask is obeyed, or the program stops before an illegal action with advice that works."""

import re
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings, strategies as st
from torchrl.envs import GymWrapper, SerialEnv

import torchspecs as ts
from tests.guarantees.judged_envs import (
    Given,
    Judge,
    Ring,
    Shrinking,
    Team,
    TorchRing,
    allowed_at,
    as_indices,
    obeying,
    unrelated,
)

pytestmark = pytest.mark.filterwarnings("error::torchspecs.MaskWarning")
TINY = {"frames": 48, "num_envs": 4, "steps": 12, "epochs": 1, "eval_episodes": 2}
TASK_NUMBERS = count()


@pytest.fixture(autouse=True)
def _fresh_counts():
    torch.manual_seed(0)
    Judge.steps = Judge.illegal = 0


def play(env, steps=24):
    env.rollout(steps, break_when_any_done=False)


def assert_plays_legally(env):
    before = Judge.steps
    play(env)
    assert Judge.steps >= before + 24
    assert Judge.illegal == 0


def refusal_of(build, *rules, match="mask=False"):
    with pytest.raises(ts.TorchSpecsError, match=match) as raised:
        play(ts.with_mask(build(), *rules))
    assert Judge.illegal == 0
    assert getattr(ts, raised.typename) is raised.type
    return str(raised.value)


def advised(message):
    """The options of the `with_mask` line in a message."""
    return eval(f"dict({re.search(r'with_mask[(]env, (.*?)[)][.]( |$)', message)[1]})")


def batch_of(factory, num_envs, **options):
    task = f"test/doubts-{next(TASK_NUMBERS)}"
    ts.register(task, factory)
    return ts.make(task, num_envs=num_envs, **options)


def in_gym_wrapper(make):
    return GymWrapper(make(), categorical_action_encoding=True)


def started(batch):
    batch.set_seed(0)
    return batch


LIKELY = {
    "info mask": partial(Ring, "info", "mask"),
    "obs mask": partial(Ring, "obs", "mask"),
    "attribute mask": partial(Ring, "attribute", "mask"),
    "method": partial(Ring, "method", "legal_moves", as_indices),
    "longer name": partial(Ring, "info", "valid_moves_by_id", as_indices),
    "longer method": partial(Ring, "method", "get_player_legal_moves", as_indices),
    "forbidden": partial(Ring, "info", "invalid_action_mask", np.logical_not),
    "shrinking": partial(Ring, "attribute", "possible_actions", as_indices),
    "smaller space": Shrinking,
    "td mask": partial(TorchRing, "td"),
    "shrinking in TorchRL": partial(TorchRing, "attribute"),
    "wrapped vector": lambda: gym.wrappers.vector.ClipReward(SyncVectorEnv([Shrinking] * 2), 0, 1),
    "vector": lambda: SyncVectorEnv([Ring] * 2),
    "GymWrapper": partial(in_gym_wrapper, Ring),
    "serial": lambda: SerialEnv(2, partial(in_gym_wrapper, Ring)),
    "serial smaller space": lambda: SerialEnv(2, partial(in_gym_wrapper, Shrinking)),
    "serial shrinking": lambda: SerialEnv(2, partial(in_gym_wrapper, LIKELY["shrinking"])),
    "serial shrinking in TorchRL": lambda: SerialEnv(2, partial(TorchRing, "attribute")),
    "serial td mask": lambda: SerialEnv(2, partial(TorchRing, "td")),
}
LATE = {
    "late info": partial(Ring, "info", "mask", late=True),
    "late list": partial(Ring, "info", "valid_actions", as_indices, late=True),
    "late nested": partial(Ring, "nested", "action_mask", late=True),
    "late attribute": partial(Ring, "attribute", "legal_moves", as_indices, late=True),
    "None at first": partial(Ring, "info", "mask", lambda mask: None if mask.all() else mask),
    "late spec": partial(TorchRing, "spec"),
    "serial late spec": lambda: SerialEnv(2, partial(TorchRing, "spec")),
    "serial late info": lambda: SerialEnv(2, partial(in_gym_wrapper, LATE["late info"])),
    "started late info": lambda: started(LATE["serial late info"]()),
}
DOUBTFUL = LIKELY | LATE


@pytest.mark.parametrize("name", LIKELY)
def test_a_likely_mask_is_refused_with_the_line_that_adopts_it(name):
    options = advised(refusal_of(LIKELY[name]))
    assert_plays_legally(ts.with_mask(LIKELY[name](), **options))


@pytest.mark.parametrize("name", LATE)
def test_a_mask_that_first_shows_on_a_step_is_refused(name):
    assert "reset()" in refusal_of(LATE[name])


@pytest.mark.parametrize("name", DOUBTFUL)
def test_mask_false_dismisses_the_doubt(name):
    play(ts.with_mask(DOUBTFUL[name](), mask=False))
    assert Judge.illegal > 0


@pytest.mark.parametrize("name", DOUBTFUL)
def test_an_unrelated_rule_does_not_hide_a_mask(name):
    refusal_of(DOUBTFUL[name], unrelated)


@pytest.mark.parametrize(
    "name", [name for name in DOUBTFUL if "smaller" not in name and name != "wrapped vector"]
)
def test_a_rule_that_obeys_the_mask_keeps_working(name):
    env = ts.with_mask(DOUBTFUL[name](), obeying)
    assert env.mask_source == "rule"
    assert_plays_legally(env)


@pytest.mark.parametrize("name", ["info mask", "late info", "shrinking", "late spec"])
@pytest.mark.parametrize("rule", [None, unrelated])
def test_check_and_train_stop_at_a_likely_mask(name, rule, tmp_path):
    env = DOUBTFUL[name]()
    report = ts.check(ts.with_mask(env, rule) if rule else env, steps=20)
    assert [one.code for one in report.findings if one.severity == "fault"] == ["unadopted-mask"]
    with pytest.raises(ts.SetupError, match="mask=False"):
        ts.train(DOUBTFUL[name], rule=rule, out=tmp_path, **TINY)
    assert Judge.illegal == 0


def test_train_stops_at_a_late_mask_in_torchrls_wrapper(tmp_path):
    with pytest.raises(ts.SetupError, match="not on reset"):
        ts.train(partial(in_gym_wrapper, LATE["late info"]), out=tmp_path, **TINY)
    assert Judge.illegal == 0


@pytest.mark.parametrize("name", ["mask", "action_mask"])
def test_a_mask_that_only_a_later_worker_has_is_refused(name):
    workers = [partial(in_gym_wrapper, partial(Ring, place, name)) for place in (None, "info")]
    refusal_of(partial(SerialEnv, 2, workers), unrelated)


def test_a_hook_has_to_obey_a_likely_mask(tmp_path):
    with pytest.raises(ts.SetupError, match='mask="mask"'):
        ts.train(Ring, mask_hook=unrelated, out=tmp_path / "unrelated", **TINY)
    ts.train(Ring, mask_hook=obeying, out=tmp_path / "obeying", **TINY)
    assert Judge.steps > 48
    assert Judge.illegal == 0


def test_a_run_that_never_had_the_mask_loads_and_takes_no_illegal_action(tmp_path):
    ts.train(partial(Ring, None), out=tmp_path, **TINY)
    Judge.illegal = 0
    assert ts.load(tmp_path, env=Ring()).act(np.zeros(1, np.float32)) in range(4)
    with pytest.raises(ts.SetupError, match='mask="mask"'):
        play(ts.load_env(tmp_path, env=Ring()))
    assert_plays_legally(ts.load_env(tmp_path, env=Ring(), mask="mask"))


def test_a_rule_may_invert_a_mask_that_marks_what_is_forbidden():
    assert_plays_legally(
        ts.with_mask(Ring("obs", "mask", np.logical_not), lambda td: td["mask"] == 0)
    )


class WithHelper(Ring):
    def action_mask(self, position):
        return allowed_at(position)


def test_a_mask_that_cannot_be_read_needs_a_rule_that_uses_it():
    refusal_of(partial(WithHelper, None), unrelated)
    helped = WithHelper(None)
    assert_plays_legally(ts.with_mask(helped, lambda td: helped.action_mask(helped.position)))


def test_a_match_by_shape_and_values_alone_is_a_warning():
    with pytest.warns(ts.MaskWarning, match='mask="doors"'):
        play(ts.with_mask(Ring("info", "doors")))


@pytest.mark.parametrize(
    "members",
    [
        {"possible_actions": [0, 1, 2, 3]},
        {"possible_actions": ["up", "down", "left", "right"]},
        {"mask": None, "num_valid_actions": 4, "invalid_moves_per_episode": [1, 2]},
        {"has_legal_moves": lambda: True, "wall_mask": np.ones((3, 3), bool)},
    ],
)
def test_what_never_limits_the_actions_raises_no_alarm(members):
    simulator = Ring(None)
    vars(simulator).update(members)
    env = ts.with_mask(simulator)
    play(env)
    assert env.mask_source is None


def test_a_table_that_never_changes_is_asked_about():
    def with_table():
        simulator = Given(spaces.Discrete(4), lambda action: True)
        simulator.available_actions = [1, 2, 3]
        return simulator

    options = advised(refusal_of(with_table))
    assert not ts.with_mask(with_table(), **options).reset()["action_mask"][0]
    assert ts.with_mask(with_table(), mask=False).reset()["action_mask"].all()


@pytest.mark.parametrize(
    ("space", "smaller"),
    [
        (spaces.Discrete(4), spaces.Discrete(2, start=2)),
        (spaces.MultiDiscrete([4, 4]), spaces.MultiDiscrete([4, 1])),
        (spaces.Dict(go=spaces.Discrete(4)), spaces.Dict(go=spaces.Discrete(1))),
        (spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (2,))),
    ],
)
def test_any_smaller_action_space_is_refused_by_name(space, smaller, tmp_path):
    refusal_of(partial(Shrinking, space, smaller), match="action_space")
    with pytest.raises(ts.SetupError, match="action_space"):
        ts.train(partial(Shrinking, space, smaller), out=tmp_path, **TINY)
    assert Judge.illegal == 0


@pytest.mark.parametrize(
    "batch",
    [
        lambda make: SyncVectorEnv([make] * 2),
        lambda make: SerialEnv(2, partial(in_gym_wrapper, make)),
    ],
)
def test_a_smaller_box_is_refused_in_a_batch(batch):
    make = partial(Shrinking, spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (2,)))
    refusal_of(partial(batch, make), match="action_space")
    assert_plays_legally(ts.with_mask(batch(make), ts.Bounds(lambda td: (0, 1))))


class WithNewTable(Ring):
    def reset(self, **options):
        self.available_actions = [1, 2, 3]
        return super().reset(**options)


def test_a_table_that_each_reset_assigns_is_asked_about_once_steps_leave_it_alone():
    with pytest.raises(ts.SetupError, match=r"fixed table.*mask=False") as raised:
        play(ts.with_mask(WithNewTable(None)), 520)
    play(ts.with_mask(WithNewTable(None), **advised(str(raised.value))), 520)
    Judge.illegal = 0
    play(ts.with_mask(Ring("attribute", "available_actions", lambda mask: [mask.argmax()])), 520)
    assert Judge.illegal == 0


def test_a_smaller_action_space_is_no_error_where_a_rule_keeps_within_it():
    assert_plays_legally(ts.with_mask(Shrinking(), lambda td: [True, True, False, False]))
    box = Shrinking(spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (2,)))
    assert_plays_legally(ts.with_mask(box, ts.Bounds(lambda td: (0, 1))))


def turn_and_item(**info):
    space = spaces.Dict({"turn": spaces.Discrete(3), "item": spaces.Discrete(3)})
    return Given(space, lambda action: action["turn"] == 0 and action["item"] != 0, **info)


TURN = np.array([True, False, False])


@pytest.mark.parametrize("holder", [lambda make: make(), in_gym_wrapper])
def test_masks_named_for_the_parts_of_the_action_are_adopted(holder):
    assert_plays_legally(
        ts.with_mask(holder(partial(turn_and_item, turn_mask=TURN, item_mask=~TURN)))
    )


@pytest.mark.parametrize(
    "build",
    [
        partial(turn_and_item, valid_turns=[0], valid_items=[1, 2]),
        partial(Given, spaces.MultiDiscrete([2, 3]), lambda action: action[1] == 0, turn_mask=TURN),
    ],
)
def test_a_likely_mask_of_one_part_is_refused_with_the_line_that_adopts_it(build):
    assert_plays_legally(ts.with_mask(build(), **advised(refusal_of(build))))


def test_masks_of_parts_in_different_forms_are_refused():
    refusal_of(partial(turn_and_item, turn_mask=TURN, valid_items=[1, 2]), match="different forms")


def test_a_mask_that_fits_several_branches_is_refused():
    space = spaces.MultiDiscrete([3, 3])
    refusal_of(partial(Given, space, lambda action: action[1] == 0, turn_mask=TURN))


@pytest.mark.parametrize("written", [np.concatenate([TURN, ~TURN]), [TURN, ~TURN]])
def test_a_dict_action_needs_a_mask_with_names_or_a_confirmed_order(written):
    message = refusal_of(partial(turn_and_item, action_mask=written), match="'item', 'turn'")
    assert_plays_legally(ts.with_mask(turn_and_item(action_mask={"turn": TURN, "item": ~TURN})))
    in_order = turn_and_item(action_mask=np.concatenate([~TURN, TURN]))
    assert_plays_legally(ts.with_mask(in_order, **advised(message)))


def test_a_dict_action_that_keeps_its_order_takes_a_flat_mask():
    simulator = turn_and_item(action_mask=np.concatenate([TURN, ~TURN]))
    simulator.action_space = spaces.Dict([(key, spaces.Discrete(3)) for key in ("turn", "item")])
    assert_plays_legally(ts.with_mask(simulator))


def playing_with(role, function, env):
    if role == "rule":
        return play(ts.with_mask(env, function))
    env = ts.with_mask(env)
    return env.rollout(6, ts.MaskedPolicy(env, mask_hook=function))


@pytest.mark.parametrize("role", ["rule", "hook"])
@pytest.mark.parametrize(
    "build",
    [
        turn_and_item,
        lambda: SyncVectorEnv([turn_and_item] * 2),
        lambda: SerialEnv(2, partial(in_gym_wrapper, turn_and_item)),
    ],
)
def test_a_rule_or_hook_for_a_dict_action_needs_names(role, build):
    for written in (np.concatenate([TURN, ~TURN]), [TURN, ~TURN]):
        with pytest.raises(ts.MaskShapeError, match="without names") as raised:
            playing_with(role, lambda td, written=written: written, build())
    line = str(raised.value).rpartition("return ")[2].removesuffix(".")
    in_order = {"torch": torch, "mask": np.concatenate([~TURN, TURN])}
    playing_with(role, lambda td: eval(line, in_order), build())
    playing_with(role, lambda td: {"turn": TURN, "item": ~TURN}, build())
    assert Judge.steps >= 12
    assert Judge.illegal == 0


def test_a_flat_rule_works_where_the_order_is_known_or_makes_no_difference():
    in_order = np.concatenate([~TURN, TURN])
    confirmed = turn_and_item(action_mask=np.ones(6, bool))
    assert_plays_legally(ts.with_mask(confirmed, lambda td: in_order, mask_form="allowed"))
    ordered = turn_and_item()
    ordered.action_space = spaces.Dict([(key, spaces.Discrete(3)) for key in ("turn", "item")])
    assert_plays_legally(ts.with_mask(ordered, lambda td: np.concatenate([TURN, ~TURN])))
    alike = Given(turn_and_item().action_space, lambda action: 0 not in action.values())
    assert_plays_legally(ts.with_mask(alike, lambda td: [~TURN, ~TURN]))


def test_a_tuple_action_takes_a_flat_rule():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(3)])
    simulator = Given(space, lambda action: action[0] == 0 and action[1] != 0)
    assert_plays_legally(ts.with_mask(simulator, lambda td: np.concatenate([TURN, ~TURN])))


def test_a_stored_policy_keeps_acting_under_its_flat_hook(tmp_path):
    ts.train(
        turn_and_item, mask_hook=lambda td: {"turn": TURN, "item": ~TURN}, out=tmp_path, **TINY
    )
    env = ts.with_mask(turn_and_item())
    for options in ({}, {"env": env}):
        env.rollout(6, ts.load(tmp_path, mask_hook=lambda td: [~TURN, TURN], **options))
    assert Judge.illegal == 0


def test_index_lists_for_a_dict_action_are_asked_for_by_name():
    refusal_of(partial(turn_and_item, valid_actions=[[0], [1, 2]]), match="expected a dict")
    assert_plays_legally(ts.with_mask(turn_and_item(valid_actions={"turn": [0], "item": [1, 2]})))


@pytest.mark.parametrize(
    "view", [lambda buffer: torch.from_numpy(buffer).flatten(), list, tuple, np.ravel]
)
def test_a_buffer_that_is_refilled_for_each_agent_is_copied(view):
    buffer = np.zeros((2, 4), bool)

    def refilled(rows):
        buffer[:] = rows
        return view(buffer)

    assert_plays_legally(ts.with_mask(Team(agents=3, branches=2, encode=refilled)))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(2, 3), st.integers(2, 3), st.sampled_from([list, np.array]))
def test_one_mask_per_branch_is_adopted_however_many_agents_there_are(agents, branches, encode):
    assert_plays_legally(ts.with_mask(Team(agents, branches, encode)))


def test_indices_that_turn_into_zeros_and_ones_are_refused():
    def changing(mask):
        return [2, 3] if mask.all() else mask.astype(int).tolist()

    with pytest.raises(ts.MaskValueError, match="one form"):
        play(ts.with_mask(Ring("info", "legal_actions", changing)))
    assert Judge.illegal == 0


def by_env(td):
    return torch.eye(4, dtype=torch.bool)[: len(td)] & (td["agents", "observation"][:, 0] >= 0)


def test_a_row_per_env_is_not_taken_for_a_row_per_agent():
    with pytest.raises(ts.MaskShapeError, match="2 envs and 2 agents") as raised:
        batch_of(Team, 2, rule=by_env).reset()
    line = re.search(r"per env, return (.*?)[.] For", str(raised.value))[1]
    env = batch_of(Team, 2, rule=lambda td: eval(line, {"mask": by_env(td), "td": td}))
    assert env.rollout(1)["agents", "action"].flatten().tolist() == [0, 0, 1, 1]
    plain = batch_of(Team, 2)
    with pytest.raises(ts.MaskShapeError, match="2 envs and 2 agents"):
        plain.rollout(1, ts.MaskedPolicy(plain, mask_hook=by_env))


def test_rows_from_the_simulators_are_not_taken_for_rows_per_agent():
    teams = [Team(), Team()]
    with pytest.raises(ts.MaskShapeError, match="2 envs and 2 agents"):
        batch_of(Team, 2, rule=lambda td: [allowed_at(team.branches) for team in teams]).reset()


def test_rows_that_change_are_not_taken_for_a_fixed_row_per_agent():
    refilled = torch.ones(2, 4, dtype=torch.bool)
    env = batch_of(Team, 2, rule=lambda td: refilled)
    state = env.reset()
    refilled[0, 1:] = False
    with pytest.raises(ts.MaskShapeError, match="2 envs and 2 agents"):
        env.rand_step(state)


class Roles:
    def __init__(self):
        self.table = torch.eye(4, dtype=torch.bool)[:2]

    def rule(self, td):
        return self.table


ROLES = Roles()


@pytest.mark.parametrize("rule", [ROLES.rule, lambda td: ROLES.table, lambda td: np.eye(4)[:2]])
def test_a_fixed_row_per_agent_works_with_as_many_envs(rule):
    env = batch_of(Team, 2, rule=rule)
    assert env.rollout(2)["agents", "action"].flatten().tolist() == [0, 1] * 4


def continuous():
    return Given(spaces.Box(-1, 1, (2,)), lambda action: not np.isnan(action).any())


def test_a_nan_never_reaches_the_simulator():
    env = ts.with_mask(continuous())
    with pytest.raises(ts.IllegalActionError, match="nan in continuous dimension 1"):
        env.step(env.reset().set("action", torch.tensor([0, torch.nan])))
    assert Judge.steps == 0


def with_item(td):
    return [td["observation"].item() > 0, True, True, True]


@pytest.mark.parametrize("role", ["rule", "mask_hook"])
def test_a_function_for_one_env_is_told_that_it_gets_a_batch(role, tmp_path):
    build = partial(Given, spaces.Discrete(4), lambda action: action != 0)
    with pytest.raises(ts.SetupError, match="get a batch") as raised:
        ts.train(build, out=tmp_path / "first", **{role: with_item}, **TINY)
    line = str(raised.value).partition("slower: ")[2].removesuffix(".")
    env_by_env = eval(line, {"torch": torch, "fn": with_item})
    ts.train(build, out=tmp_path / "second", **{role: env_by_env}, **TINY)
    assert Judge.steps > 48
    assert Judge.illegal == 0


def test_a_rule_that_fails_on_one_env_too_keeps_its_own_error():
    with pytest.raises(ZeroDivisionError):
        batch_of(partial(Ring, None), 2, rule=lambda td: 1 / 0).reset()


@pytest.mark.parametrize(("option", "line"), [("mask", "lambda env:"), ("rule", "lambda td:")])
def test_a_function_with_no_parameter_is_told_which_it_needs(option, line):
    with pytest.raises(ts.SetupError, match=line):
        ts.with_mask(Ring(None), **{option: lambda: [True] * 4})


def test_a_space_of_the_old_gym_is_named_as_one():
    old = pytest.importorskip("gym").spaces
    for space in (old.Discrete(2), old.Dict(go=old.Discrete(2))):
        with pytest.raises(ts.SpecError, match="old `gym` package"):
            ts.with_mask(Given(space, bool))


def test_check_reports_a_wrapper_that_with_mask_refuses():
    report = ts.check(gym.wrappers.StickyAction(Ring("info", "action_mask"), 0.5))
    assert not report.ok
    assert "StickyAction steps the env by itself" in str(report)


def test_check_blames_no_mask_where_an_env_without_one_raises():
    (finding,) = ts.check(Given(gym.spaces.Discrete(2), lambda action: 1 / 0), steps=2).findings
    assert "ZeroDivisionError" in finding.problem
    assert "no mask" in finding.fix
    assert "stale" not in finding.fix
