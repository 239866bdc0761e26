"""`act` never takes an illegal action, whatever form the mask has and wherever it came from."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.masking.offers import Cells, Fixed, Offer, as_indices, as_int8
from tests.policies.acting.sims import Sampler, assert_same, prefers
from tests.toys import Bandit, Ring, ring_mask, ring_rule
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.simulators.unity.adapter import Unity
from torchspecs.spec.records import as_record, from_record
from torchspecs.torchrl.spec import spec_of

SEEN = [0.0]


def stored(env):
    return from_record(as_record(spec_of(env)))


@pytest.mark.parametrize("keep", [lambda env: env, stored])
@pytest.mark.parametrize(
    ("place", "name", "encode", "options"),
    [
        ("info", "action_mask", as_int8, {}),
        ("method", "action_masks", list, {}),
        ("info", "valid_actions", as_indices, {}),
        ("method", "legal_actions", lambda mask: set(as_indices(mask)), {}),
        ("info", "a", lambda mask: [*as_indices(mask), -1], {"mask": "a", "mask_form": "indices"}),
        ("info", "walls", np.invert, {"mask": "walls", "mask_form": "forbidden"}),
        ("info", "b", lambda mask: as_indices(~mask), {"mask": "b", "mask_form": "forbidden"}),
        ("obs", "action_mask", as_int8, {}),
        ("obs", "open", as_int8, {"mask": "open"}),
        ("obs", "walls", lambda m: as_int8(~m), {"mask": "walls", "mask_form": "forbidden"}),
    ],
)
def test_a_mask_is_read_as_it_was_in_training(place, name, encode, options, keep):
    policy = prefers(keep(ts.with_mask(Offer(place, name, encode), **options)), 0, 1, 2, 3)
    masks, best = [encode(ring_mask(position)) for position in range(4)], [1, 2, 3, 3]
    if place == "obs":
        calls = [({"seen": SEEN, name: mask},) for mask in masks]
        assert [policy.act(seen, seen[name]) for (seen,) in calls] == best
        assert policy.act([seen for (seen,) in calls]).tolist() == best
    else:
        calls = [(SEEN, mask) for mask in masks]
        assert policy.act([SEEN] * 4, masks).tolist() == best
        assert policy.act([SEEN] * 4, tuple(masks)).tolist() == best
        with pytest.raises(ts.SetupError, match=rf"under the env's mask, .*{name}.*got none"):
            policy.act(SEEN)
        assert policy.act(SEEN, False) == 3
    assert [policy.act(*call) for call in calls] == best


def test_another_form_is_taken_only_where_it_has_one_reading():
    by_table = prefers(ts.with_mask(Offer()), 0, 1, 2, 3)
    assert by_table.act(SEEN, {0, 1}) == by_table.act(SEEN, [0, 1], mask_form="Indices") == 1
    assert by_table.act(SEEN, torch.tensor([0, 0, 0, 1.0]), mask_form="forbidden") == 2
    with pytest.raises(ts.MaskShapeError, match='mask_form="indices"'):
        by_table.act(SEEN, [0, 1])
    with pytest.raises(ts.MaskValueError, match="additive"):
        by_table.act(SEEN, [0, -np.inf, 0, 0])
    with pytest.raises(ts.MaskShapeError, match=r"batch of shape \[2\]"):
        by_table.act([SEEN] * 2, [1, 1, 0, 0])
    by_list = prefers(ts.with_mask(Offer(name="valid_actions", encode=as_indices)), 0, 1, 2, 3)
    assert by_list.act(SEEN, [False, False, True, False]) == 2
    assert by_list.act(SEEN, [0, 0, 1, 0], mask_form="allowed") == 2
    with pytest.raises(ts.MaskShapeError, match="more than one way"):
        by_list.act(SEEN, [0, 0, 1, 0])
    with pytest.raises(ts.MaskValueError, match="allowed actions' numbers"):
        by_list.act(SEEN, [2, 7])


def test_indices_count_from_the_spaces_start():
    env = ts.with_mask(Fixed(spaces.Discrete(4, start=10), valid_actions=[10, 12]))
    assert prefers(stored(env), 0, 1, 2, 3).act(SEEN, [10, 11]) == 11


def test_gymnasiums_tuples_work_alone_and_in_a_batch():
    mask = (np.int8([1, 0]), np.int8([1, 1, 0]))
    other = (np.int8([1, 1]), np.int8([1, 0, 0]))
    env = ts.with_mask(Fixed(spaces.MultiDiscrete([2, 3]), action_mask=mask))
    policy = prefers(env, 0, 1, 0, 1, 2)
    assert policy.act(SEEN, mask).tolist() == [0, 1]
    for batch in (
        [mask, other],
        (mask, other),
        tuple(map(np.stack, zip(mask, other, strict=True))),
    ):
        assert policy.act([SEEN] * 2, batch).tolist() == [[0, 1], [1, 0]]


def test_unitys_masks_mark_what_is_forbidden_and_come_by_branch():
    adapter = GymBatch([Fixed(spaces.MultiDiscrete([2, 2]))])
    adapter.mask_source = Unity.mask_source
    adapter.root.add_mask()
    policy = prefers(stored(ts.with_mask(adapter)), 0, 1, 0, 1)
    forbidden = [np.array([[0, 1], [0, 1], [1, 0]], bool), np.array([[1, 0], [0, 1], [0, 0]], bool)]
    assert policy.act([SEEN] * 3, forbidden).tolist() == [[0, 1], [0, 0], [1, 1]]
    assert policy.act(SEEN, [branch[0] for branch in forbidden]).tolist() == [0, 1]
    two = [branch[:2] for branch in forbidden]
    with pytest.raises(ts.MaskShapeError, match="one per row or one per branch"):
        policy.act([SEEN] * 2, two)
    assert policy.act([SEEN] * 2, tuple(two)).tolist() == [[0, 1], [0, 0]]


UNEQUAL = ~np.eye(3, dtype=bool)


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
@pytest.mark.parametrize("by_rule", [False, True])
def test_a_joint_mask_is_obeyed_and_a_flat_one_does_not_stand_in_for_it(kind, by_rule):
    simulator = Fixed(spaces.MultiDiscrete([3, 3]), **{} if by_rule else {"action_mask": UNEQUAL})
    env = ts.with_mask(simulator, ts.Joint(lambda td: UNEQUAL) if by_rule else None)
    policy = prefers(stored(env), 0, 0, 5, 0, 1, 2, kind=kind)
    assert policy.act(SEEN, UNEQUAL).tolist() == [2, 1]
    assert policy.act(SEEN, [(0, 2), (0, 0)], mask_form="joint").tolist() == [0, 2]
    assert policy.act(SEEN, False).tolist() == [2, 2]
    with pytest.raises(ts.MaskShapeError, match="trained under a joint mask"):
        policy.act(SEEN, np.ones(6, bool))


def not_three(td):
    return torch.arange(4) != 3


@pytest.mark.parametrize("keep", [lambda env: env, stored])
def test_a_rule_of_the_env_needs_its_mask_even_if_the_observation_has_one(keep):
    policy = prefers(keep(ts.with_mask(Ring(None), ring_rule)), 0, 1, 2, 3)
    with pytest.raises(ts.SetupError, match="rule 'ring_rule', which it does not hold"):
        policy.act(SEEN)
    policy = prefers(keep(ts.with_mask(ts.with_mask(Ring("observation"), not_three))), 0, 1, 2, 3)
    seen = {"observation": SEEN, "action_mask": [1, 0, 0, 1]}
    with pytest.raises(ts.SetupError, match=r"'not_three'.*observation's mask is wider"):
        policy.act(seen)
    assert policy.act(seen, [1, 1, 1, 0]) == 0


def test_beside_a_mask_of_what_is_forbidden_a_rules_mask_has_to_say_what_it_is():
    simulator = Offer("info", "walls", np.invert)
    env = ts.with_mask(simulator, not_three, mask="walls", mask_form="forbidden")
    policy = prefers(env, 0, 1, 2, 3)
    with pytest.raises(ts.MaskShapeError, match="Say what True means"):
        policy.act(SEEN, [1, 1, 0, 0])
    assert policy.act(SEEN, [1, 1, 0, 0], mask_form="allowed") == 1


def test_no_mask_is_asked_for_where_there_was_none_or_it_was_set_aside():
    assert prefers(ts.with_mask(ParallelRunners(source=None)), 0, 1, 2, 3).act(SEEN) == 3
    policy = prefers(ts.with_mask(Ring("observation"), mask=False), 0, 1, 2, 3)
    assert policy.act({"observation": SEEN, "action_mask": [1, 0, 0, 0]}) == 3


@pytest.mark.parametrize(
    "masked", [ts.with_mask, lambda env: ts.select_observations(env, mlp_keys="x")]
)
def test_a_hook_narrows_the_given_mask_even_where_the_env_had_none(masked):
    policy = ts.MaskedPolicy(masked(Ring(None)), mask_hook=not_three, validate_args=False)
    for action in range(3):
        assert policy.act(SEEN, [action == 0, action == 1, action == 2, True]) == action
    with pytest.raises(ts.NoLegalActionError):
        policy.act(SEEN, [0, 0, 0, 1])


def test_a_hook_gets_the_axes_and_the_entries_that_it_had_in_training():
    def hook(td):
        assert not td.batch_size
        return torch.arange(5) == int(td["wanted"])

    space = spaces.Dict(seen=spaces.Box(0, 1, (1,)), wanted=spaces.Discrete(5, start=1))
    env = ts.select_observations(Sampler(space, masked=False), mlp_keys="seen")
    policy = ts.MaskedPolicy(stored(ts.with_mask(env)), mask_hook=hook)
    assert policy.act({"seen": [SEEN] * 2, "wanted": [5, 2]}).tolist() == [4, 1]
    with pytest.raises(ts.SetupError, match="reads 'wanted', which was not given"):
        policy.act({"seen": SEEN})


def test_a_dependent_rule_of_the_env_still_applies():
    def unequal(td, chosen):
        return torch.arange(3) != (chosen[0].unsqueeze(-1) if chosen else -1)

    env = ts.with_mask(Fixed(spaces.MultiDiscrete([3, 3])), ts.Dependent(unequal))
    assert prefers(env, 0, 0, 5, 0, 1, 2).act(SEEN).tolist() == [2, 1]


def test_an_empty_mask_raises_unless_branches_idle():
    policy = prefers(ts.with_mask(Offer()), 0, 1, 2, 3)
    with pytest.raises(ts.NoLegalActionError, match="no action in row 1"):
        policy.act([SEEN] * 2, [[1, 0, 0, 0], [0, 0, 0, 0]])
    idling = prefers(stored(ts.with_mask(Cells(), idle_branches=True)), *[0, 1, 2] * 3)
    assert idling.act([0, 1, 0], [0, 0, 0, 0, 1, 1, 0, 0, 0]).tolist() == [0, 2, 0]


def test_the_bounds_of_an_envs_rule_are_needed_and_obeyed():
    simulator = Bandit(spaces.Box(-1, 1, (2,)))
    env = ts.with_mask(simulator, ts.Bounds(lambda td: (-0.5, 0.5)))
    policy, seen = prefers(stored(env), 3, -3, 0, 0), [0, 0]
    with pytest.raises(ts.SetupError, match=r"bounds=\(low, high\)"):
        policy.act(seen)
    assert_same(policy.act(seen, bounds=([-9, -0.25], 0.5)), np.float32([0.5, -0.25]))
    assert_same(policy.act(seen, bounds=False), np.float32([1, -1]))
    drawn = policy.act([seen] * 50, bounds=(0.25, np.inf), greedy=False)
    assert ((drawn >= 0.25) & (drawn <= 1)).all()
    for bounds, error in [((2, 3), ts.NoLegalActionError), ((np.nan, 1), ts.MaskValueError)]:
        with pytest.raises(error):
            policy.act(seen, bounds=bounds)
    hooked = prefers(ts.with_mask(simulator), 3, -3, 0, 0, mask_hook=ts.Bounds(lambda td: (0, 1)))
    assert_same(hooked.act(seen, bounds=(-1, 0.5)), np.float32([0.5, 0]))


def test_a_tensordict_whose_mask_was_converted_already_is_refused():
    env = ts.with_mask(Offer("info", encode=np.invert), mask_form="forbidden")
    with pytest.raises(ts.SetupError, match=r"Call policy\(td\)"):
        ts.MaskedPolicy(env).act(env.reset())


class WithAWiderMask(Offer):
    """Its observation has an "action_mask" that is not the one to obey."""

    def __init__(self):
        super().__init__("obs", encode=np.ones_like)

    def _report(self):
        return super()._report()[0], {"safe": self.safe()}

    def safe(self):
        return ring_mask(self.position)


@pytest.mark.parametrize("keep", [lambda env: env, stored])
@pytest.mark.parametrize("place", ["safe", WithAWiderMask.safe])
def test_an_observed_mask_that_training_did_not_use_is_not_read(place, keep):
    policy = prefers(keep(ts.with_mask(WithAWiderMask(), mask=place)), 0, 1, 2, 3)
    with pytest.raises(ts.SetupError, match="got none"):
        policy.act({"seen": SEEN, "action_mask": [1, 1, 1, 1]})
    assert policy.act({"seen": SEEN, "action_mask": [0, 0, 1, 1]}, ring_mask(0)) == 1


def test_what_holds_the_mask_is_told_from_the_mask():
    simulator = Offer()
    policy = ts.MaskedPolicy(ts.with_mask(simulator))
    with pytest.raises(ts.SetupError, match=r'whole info. Pass info\["action_mask"\]'):
        policy.act(*simulator.reset())
    with pytest.raises(ts.SetupError, match="Call it"):
        policy.act(SEEN, ring_mask)
