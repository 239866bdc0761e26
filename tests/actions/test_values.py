import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import torchspecs as ts
from torchspecs.masks.values import read_mask
from torchspecs.spec.actions import parts_of

T, F = True, False
FLAT = [T, T, F, F, F, T]
MOVE, FIRE = [T, T, F, F], [F, T]
SPACE = spaces.Dict(
    [
        ("move", spaces.Discrete(4)),
        ("aim", spaces.Box(-1, 1, (2,))),
        ("gun", spaces.Dict(fire=spaces.Discrete(2))),
    ]
)


def read(value, space=SPACE):
    parts = parts_of(ts.ActionSpec.of(space))
    return read_mask(value, parts, {"envs": (5,), "agents": (3,)}, "the rule 'f' returned")


@pytest.mark.parametrize(
    "value",
    [
        FLAT,
        [FLAT] * 3,
        [torch.tensor(flag) for flag in FLAT],
        [np.array(FLAT)] * 3,
        np.array(FLAT, np.uint8),
        np.array(FLAT[::-1])[::-1],
        np.array(FLAT, object),
        torch.tensor(FLAT, dtype=torch.bfloat16).expand(5, 3, 6),
        [MOVE, FIRE],
        np.array([np.array(MOVE), np.array(FIRE)], object),
        (np.array([MOVE] * 3), torch.tensor(FIRE).float()),
        {"gun": {"fire": FIRE}, "move": MOVE},
        {"gun.fire": FIRE, "move": [MOVE] * 3},
        {("gun", "fire"): FIRE, "move": MOVE},
        TensorDict({"gun": {"fire": torch.tensor(FIRE)}, "move": torch.tensor(MOVE)}),
    ],
)
def test_every_form_reads_as_the_flat_mask(value):
    mask = read(value)
    assert mask.dtype == torch.bool
    assert mask.tolist() == [[FLAT] * 3] * 5


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.array([MOVE, [F, T, F, F]]), ts.MaskShapeError, "length 6.*not padded.*dict"),
        ([MOVE, [F, T, F, F]], ts.MaskShapeError, "not padded"),
        ([FIRE, MOVE], ts.MaskShapeError, r"lengths \[2, 4\].*\[4, 2\]"),
        ([1, 4], ts.MaskValueError, "indices"),
        ({1, 4}, ts.MaskValueError, "indices"),
        (np.array([1, 4], np.uint32), ts.MaskValueError, "indices"),
        (None, ts.MaskValueError, "None.*return"),
        ([MOVE, None], ts.TorchSpecsError, "None"),
        ([0, -math.inf, 0, 0, 0, 0], ts.MaskValueError, "additive"),
        ([0, -1e9, 0, 0, 0, 0], ts.MaskValueError, "additive"),
        ([0, -100, 0, 0, 0, 0], ts.MaskValueError, "additive"),
        ([0.2, 1, 0, 0, 0, 0], ts.MaskValueError, "threshold"),
        ([255, 0, 255, 0, 0, 255], ts.MaskValueError, "threshold"),
        ([math.nan, 1, 0, 0, 0, 0], ts.MaskValueError, "nan"),
        ("TTFFFT", ts.MaskValueError, "a str"),
        (True, ts.MaskShapeError, r"shape \[\]"),
        (torch.ones(5, 6), ts.MaskShapeError, "5 envs, 3 agents, 6 actions"),
        (torch.ones(5, 6, 3), ts.MaskShapeError, "swapped"),
        ([torch.ones(2, 6), torch.ones(6)], ts.MaskShapeError, "unequal"),
        ({"mvoe": MOVE, "gun.fire": FIRE}, ts.MaskValueError, "Did you mean 'move'"),
        ({"move": MOVE}, ts.MaskValueError, "without 'gun.fire'"),
        ({"move": FIRE, "gun.fire": FIRE}, ts.MaskShapeError, "for 'move'"),
    ],
)
def test_a_mistake_names_the_rule_and_the_likely_cause(value, error, message):
    with pytest.raises(error, match=f"the rule 'f' returned.*{message}"):
        read(value)


def test_list_rows_move_to_the_device_of_the_tensor_rows():
    assert read([FLAT, torch.tensor(FLAT, device="meta"), FLAT]).is_meta


@pytest.mark.parametrize("indices", [[0, 1], [1], []])
def test_indices_that_pass_for_flags_are_caught_by_their_length(indices):
    with pytest.raises(ts.MaskShapeError, match="indices"):
        read(indices, spaces.Discrete(6))
