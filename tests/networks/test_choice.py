import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box, flags
from torchspecs.networks.shaped.base import shaped_net
from torchspecs.networks.shaped.choice import SHAPED, choose_network
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.spec import spec_of

PIECES = spaces.Box(-1, 1, (6, 7), np.int8)
CAMERA = spaces.Box(0, 255, (16, 16, 3), np.uint8)
HYBRID = {"job": 8, "speed": spaces.Box(-1, 1, (2,))}
CASES = {
    "a vector": (box(4), 2, "mlp"),
    "a vector as long as the actions": (box(9), 9, "mlp"),
    "short vectors": ({"at": box(3), "speed": box(3)}, 3, "mlp"),
    "a vector and a copy of the mask": ({"x": box(20), "open": flags(8)}, 8, "mlp"),
    "a table of something else": (box(20, 6), 3, "mlp"),
    "tic-tac-toe": (flags(3, 3, 2), 9, "mlp"),
    "a camera": (CAMERA, 16, "mlp"),
    "a window of prices": (box(30, 3), 3, "mlp"),
    "five cars and five manoeuvres": (box(5, 5), 5, "mlp"),
    "four ghosts in a maze": ({"ghosts": box(4, 2), "maze": flags(9, 8)}, 5, "grid"),
    "a table whose other axes multiply to its rows": (box(20, 5, 4), 20, "candidates"),
    "a table": (box(10, 4), 10, "candidates"),
    "a table of whole numbers": (spaces.Box(0, 9, (10, 4), np.int64), 10, "candidates"),
    "features first": (box(4, 10), 10, "candidates"),
    "a no-op": (box(15, 7), 16, "candidates"),
    "six jobs, seven features and a no-op": (box(6, 7), 7, "candidates"),
    "operations per job": (box(10, 5, 2), 10, "candidates"),
    "columns": ({"due": box(8), "size": box(8), "clock": box(1)}, 8, "candidates"),
    "a column without the depot": ({"at": box(11, 2), "demand": box(10)}, 11, "candidates"),
    "kinds per row": ({"x": box(8, 2), "kind": [5] * 8, "current": 8}, 8, "candidates"),
    "from and to": (box(8, 3), [8, 3, 9], "candidates"),
    "jobs and machines": ({"jobs": box(8, 3), "machines": box(5, 2)}, [8, 5], "candidates"),
    "branches per row": (box(6, 5), [3, 2] * 6, "candidates"),
    "a hybrid action": (box(8, 3), HYBRID, "candidates"),
    "a table and a camera": ({"jobs": box(8, 3), "view": CAMERA}, 8, "candidates"),
    "connect four": (flags(6, 7, 2), 7, "grid"),
    "connect four, channels first": (flags(2, 6, 7), 7, "grid"),
    "connect four, one plane": (PIECES, 7, "grid"),
    "go, with a pass": (flags(9, 9, 17), 82, "grid"),
    "a map of amounts": (box(5, 6), 30, "grid"),
    "a large map": (spaces.Box(0, 1, (3, 26, 26)), 26 * 26, "grid"),
    "moves per cell": (flags(5, 5, 4), 5 * 5 * 8, "grid"),
    "branches per cell": (flags(4, 5, 3), [3, 2] * 20, "grid"),
    "a row and a column": (flags(5, 5, 2), [5, 5], "grid"),
    "a maze": ({"walls": flags(7, 7), "things": flags(7, 7, 2), "keys": 3}, 4, "grid"),
    "units, as in MicroRTS": (flags(10, 10, 27), [100, 6, 4, 100], "grid"),
}


def built(env, kind="auto"):
    (group,) = groups_of(env).values()
    design = choose_network(spec_of(env), group, kind)
    net = (
        shaped_net(SHAPED[design.kind], spec_of(env), group, design.layout, (16, 16))
        if design.layout
        else None
    )
    return design, net


@pytest.mark.parametrize("name", CASES)
def test_the_choice_fits_the_specs_and_exports(name, tmp_path):
    *both, expected = CASES[name]
    env = ts.with_mask(Noise(*both))
    design, net = built(env)
    assert design.kind == expected
    assert design.reason
    if net is not None:
        for weight in net.parameters():
            torch.nn.init.normal_(weight, std=0.2)
        policy = ts.MaskedPolicy(env, net)
        steps = env.rollout(4, policy)
        assert policy.get_dist(steps).entropy().isfinite().all()
        ts.export_onnx(policy, tmp_path / "model.onnx")  # Which verifies it.


sizes = st.integers(1, 9)
observations = st.one_of(
    st.builds(
        lambda make, shape: make(*shape),
        st.sampled_from([box, flags]),
        st.lists(sizes, min_size=1, max_size=3),
    ),
    sizes,
)


@given(st.lists(observations, min_size=1, max_size=3), st.lists(sizes, min_size=1, max_size=4))
@pytest.mark.parametrize("kind", ["auto", "grid", "candidates"])
def test_any_specs_give_a_working_net_or_a_clear_refusal(kind, observed, branches):
    env = ts.with_mask(Noise({f"x{at}": each for at, each in enumerate(observed)}, branches))
    try:
        _, net = built(env, kind)
    except ts.SpecError:
        assert kind != "auto"
        return
    assert len(env.rollout(2, ts.MaskedPolicy(env, net))) == 2


def test_an_action_per_column_decides_the_channel_order():
    assert ts.GridNet(ts.with_mask(Noise(flags(6, 7, 12), 7))).layout["size"] == (6, 7)
    assert ts.GridNet(ts.with_mask(Noise(flags(6, 7, 12), 12))).layout["size"] == (7, 12)


def test_a_net_that_finds_nothing_says_what_it_needs():
    env = ts.with_mask(Noise(box(40), 10))
    with pytest.raises(ts.SpecError, match=r"one row per action.*'observation' \[40\].*\[10\]"):
        ts.CandidateNet(env)
    with pytest.raises(ts.SpecError, match=r"\[H, W, C\].*'observation' \[40\]"):
        ts.GridNet(env)


def test_a_key_keeps_an_observation_of_the_same_length_out_of_the_rows():
    env = ts.with_mask(Noise({"jobs": box(8, 3), "machines": box(8), "clock": box(1)}, 8))
    assert set(ts.CandidateNet(env).shared_axes) == {"jobs", "machines"}
    assert set(ts.CandidateNet(env, "jobs").shared_axes) == {"jobs"}
    assert set(ts.CandidateNet(env, ("jobs", "machines")).shared_axes) == {"jobs", "machines"}
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'jobs'"):
        ts.CandidateNet(env, key="Job")
    with pytest.raises(ts.SpecError, match=r"Found 'clock' \[1\]"):
        ts.CandidateNet(env, key=["jobs", "clock"])
