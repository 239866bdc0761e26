import math
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings, strategies as st
from torchrl import data as specs

import torchspecs as ts
from torchspecs import ActionSpec
from torchspecs.envs.codecs import ActionCodec
from torchspecs.errors import SetupError, SpecError

T, F, INF = True, False, math.inf
SHAPES = st.sampled_from([(), (1,), (3,), (2, 3), (2, 1, 2)])
INTEGERS = st.sampled_from([np.int64, np.int32, np.int8])


@st.composite
def multi_discretes(draw):
    shape = draw(SHAPES.filter(len))
    numbers = np.random.default_rng(draw(st.integers(0, 99)))
    start = numbers.integers(-3, 4, shape) * draw(st.booleans())
    return spaces.MultiDiscrete(numbers.integers(1, 6, shape), draw(INTEGERS), start=start)


@st.composite
def boxes(draw):
    ends = draw(st.sampled_from([(-1, 1), (0.1, 0.7), (2, 2), (0, INF), (-INF, 3), (-INF, INF)]))
    dtype, shape = draw(st.sampled_from([np.float16, np.float32, np.float64])), draw(SHAPES)
    return spaces.Box(*(np.full(shape, end, dtype) for end in ends), dtype=dtype)


def nested(children):
    names = st.sampled_from(["z", "a", "move", "0", "Fire gun"])
    named = st.lists(st.tuples(names, children), min_size=1, max_size=3, unique_by=lambda p: p[0])
    return named.map(spaces.Dict) | st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)


SPACES = st.recursive(
    st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-3, 3))
    | multi_discretes()
    | st.builds(spaces.MultiBinary, st.integers(1, 3) | st.just((2, 2)))
    | boxes(),
    nested,
    max_leaves=6,
)


@settings(max_examples=80)
@given(SPACES)
def test_a_space_survives_every_round_trip(space):
    spec = ActionSpec.of(space)
    assert spec.to_gymnasium() == space
    for form in spec.to_gymnasium(), spec.to_torchrl(), pickle.loads(pickle.dumps(spec)):
        twin = ActionSpec.of(form)
        assert (twin, hash(twin), twin.names) == (spec, hash(spec), spec.names)
    assert spec.size == sum(spec.part_sizes.values())
    assert spec.is_discrete + spec.is_continuous + spec.is_hybrid == 1


@settings(max_examples=80)
@given(SPACES)
def test_an_action_reaches_the_simulator_in_its_own_form_and_dtype(space):
    codec = ActionCodec(space)
    td = codec.spec().zero((3,))
    continuous, discrete = (iter(half.T) for half in codec.action_spec.random_action(3))
    for part in codec.parts:
        columns = [next(continuous if part.is_continuous else discrete) for _ in range(part.size)]
        td["action", *map(str, part.path)].copy_(torch.stack(columns, -1).view(3, *part.shape))
    assert codec.spec().is_in(td[0])
    assert [space.contains(action) for action in codec.each(td)] == [T, T, T]
    assert batch_space(space, 3).contains(codec.batch(td))


def test_a_start_is_added_on_the_way_out():
    codec = ActionCodec(spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]))
    ((move, flags),) = codec.each(codec.spec().zero((1,)))
    assert (move, type(move), flags.dtype) == (-1, int, np.int8)


def test_it_gives_the_size_of_each_part_and_of_the_whole():
    spec = ActionSpec(2, (10, 5), low=0.1, high=[1, 2])
    assert spec.part_sizes == {"continuous": 2, "discrete": 2}
    assert (spec.size, spec.discrete_size, spec.mask_size, spec.is_hybrid) == (4, 2, 15, T)
    assert (spec.low, spec.high) == ((0.1, 0.1), (1, 2))
    assert eval(repr(spec)) == spec == ActionSpec.of(spec.to_gymnasium()) != ActionSpec(2, (10, 5))


@pytest.mark.parametrize(
    ("leaf", "branches"),
    [
        (specs.Categorical(4), (4,)),
        (specs.Categorical(4, (1,)), (4,)),
        (specs.Categorical(3, (2,)), (3, 3)),
        (specs.OneHot(4), (4,)),
        (specs.OneHot(3, (2, 3)), (3, 3)),
        (specs.MultiOneHot([4, 2]), (4, 2)),
        (specs.MultiOneHot([4, 2], (2, 6)), (4, 2, 4, 2)),
        (specs.MultiCategorical([4, 2]), (4, 2)),
        (specs.Binary(3), (2, 2, 2)),
        (specs.Binary(shape=()), (2,)),
        (specs.Bounded(-1, 1, (2,), dtype=torch.bfloat16), ()),
    ],
)
def test_it_reads_and_writes_each_torchrl_spec(leaf, branches):
    spec = ActionSpec.of(leaf)
    assert spec.discrete_branches == branches
    back = spec.to_torchrl()
    assert (type(back), back.shape, back.dtype) == (type(leaf), leaf.shape, leaf.dtype)
    assert ActionSpec.of(back) == ActionSpec.of(spec.to_gymnasium()) == spec


def test_a_godot_dict_keeps_its_order_and_large_discrete_actions():
    actions = {
        "turn": {"size": 2, "action_type": "continuous"},
        "item": {"size": 10, "action_type": "discrete"},
    }
    spec = ActionSpec.of({**actions, "item": {"size": 10.0, "action_type": " Discrete"}})
    assert spec == ActionSpec(2, (10,))
    assert list(spec.to_godot().items()) == list(actions.items())
    assert ActionSpec.of(ActionSpec(1, (4, 2)).to_godot()) == ActionSpec(1, (4, 2))
    with pytest.raises(SpecError, match="Rescale"):
        ActionSpec(1, low=0).to_godot()


def test_it_reads_the_fields_of_ml_agents_specs():
    action = namedtuple("ActionSpec", "continuous_size discrete_branches")(2, np.array([3, 2]))
    behavior = namedtuple("BehaviorSpec", "observation_specs action_spec")([], action)
    assert ActionSpec.of(action) == ActionSpec.of(behavior) == ActionSpec(2, (3, 2))


def test_a_plain_dict_of_spaces_keeps_its_order():
    assert ActionSpec.of({"z": spaces.Discrete(3), "a": specs.OneHot(2)}).names == ("z", "a")


@pytest.mark.parametrize("spec", [ActionSpec(2), ActionSpec(0, (3,)), ActionSpec(1, (4, 2))])
@pytest.mark.parametrize("agents", [0, 3])
def test_empty_and_random_actions_have_one_row_an_agent(spec, agents):
    for continuous, discrete in spec.empty_action(agents), spec.random_action(agents):
        assert (continuous.shape, continuous.dtype) == (
            (agents, spec.continuous_size),
            torch.float32,
        )
        assert (discrete.shape, discrete.dtype) == ((agents, spec.discrete_size), torch.int64)


def test_random_actions_are_uniform_over_what_is_allowed():
    spec, mask = ActionSpec(1, (4, 2), low=2, high=3), [[T, F, T, T], [F, T]]
    continuous, discrete = spec.random_action(9000, mask, generator=torch.Generator())
    assert 2 <= continuous.min() < 2.01 < 2.99 < continuous.max() <= 3
    assert discrete[:, 0].bincount().tolist() == pytest.approx([3000, 0, 3000, 3000], rel=0.06)
    assert (discrete[:, 1] == 1).all()
    assert torch.equal(spec.random_action(9000, mask, generator=torch.Generator())[1], discrete)
    with pytest.raises(ts.NoLegalActionError, match=r"agent 1 .* branch 1"):
        spec.random_action(2, [[T] * 4, [[T, T], [F, F]]])
    with pytest.raises(SetupError, match="n_agents is -1"):
        spec.random_action(-1)


def test_masks_split_and_join_by_branch():
    spec, mask = ActionSpec(1, (4, 2)), torch.rand(5, 3, 6) < 0.5
    pieces = spec.split_mask(mask)
    assert [piece.shape for piece in pieces] == [(5, 3, 4), (5, 3, 2)]
    assert torch.equal(spec.join_masks(pieces), mask)


def deeply(levels):
    return spaces.Tuple([deeply(levels - 1)]) if levels else spaces.Discrete(2)


TWO = spaces.Discrete(2)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(say=spaces.Text(5)), "'say' is a Text"),
        (spaces.Tuple([TWO, spaces.Graph(TWO, None)]), "'1' is a Graph"),
        (spaces.Dict(n=spaces.Box(0, 2**40, (1,), int)), "'n' holds 1 int64.*Box of floats"),
        (specs.Bounded(-1, 1, (1,), dtype=torch.int8), "int8 from -1.*without TorchRL's wrapper"),
        (spaces.Dict(aim=spaces.Box(0, 1, (0,))), r"'aim' has size \[0\]"),
        (spaces.Dict(a=spaces.Dict()), "'a' is empty"),
        (spaces.Dict({0: TWO}), "the key 0"),
        (spaces.Dict({"a.b": TWO, "a": spaces.Dict(b=TWO)}), "name 'a.b'"),
        (deeply(40), "32 levels"),
        ({"jump": {"size": 0, "action_type": "discrete"}}, "'jump' has size 0"),
        ({"jump": {"size": 10**12, "action_type": "continuous"}}, "1 to 1,000,000"),
        ({"jump": {"size": 2, "action_type": "discreet"}}, "'jump'.*Did you mean 'discrete'"),
        ({"jump": {"size": 2}}, "'jump'.*action_type"),
        ({}, "size 0"),
        (specs.Composite(say=specs.NonTensor()), "'say' is a NonTensor"),
        (None, "NoneType"),
    ],
)
def test_a_space_that_is_not_taken_names_the_part(space, message):
    with pytest.raises(SpecError, match=message):
        ActionSpec.of(space)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "size 0"),
        ({"continuous_size": -1}, "is -1"),
        ({"continuous_size": 10**12}, "0 to 1,000,000"),
        ({"continuous_size": 1.5}, "whole number"),
        ({"discrete_branches": 5}, "sequence"),
        ({"continuous_size": 1, "discrete_branches": (3, 0)}, r"'discrete' has size \[3, 0\]"),
        ({"continuous_size": 2, "low": [0, 2]}, "low 2.0 above high 1.0 in dimension 1"),
        ({"continuous_size": 2, "low": [0, 0, 0]}, "one number or 2"),
        ({"continuous_size": 1, "low": math.nan}, "contain no number"),
        ({"continuous_size": 1, "low": INF, "high": INF}, "contain no number"),
    ],
)
def test_bad_sizes_and_bounds_are_named(arguments, message):
    with pytest.raises(SpecError, match=message):
        ActionSpec(**arguments)
