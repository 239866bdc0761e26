"""A selection can be repeated without its env, from what a policy stores."""

import pytest
import torch

import torchspecs as ts
from tests.observations.cameras import Counter
from torchspecs.observations.feed import Feed
from torchspecs.observations.history import Stacking, with_new_rows
from torchspecs.torchrl.spec import spec_of


def test_the_stored_spec_gives_the_envs_own_frames_and_stacks():
    options = {"frame_stack": 2, "vector_stack": 3, "frame_dilation": 2, "screen_size": 8}
    env = ts.select_observations(Counter(length=9), mlp_keys="state", cnn_keys="rgb", **options)
    spec = spec_of(env)
    raw = ts.with_mask(Counter(length=9)).rollout(8)
    expected = env.rollout(8)
    for key in ("state", "rgb"):
        feed = Feed.of(spec.selection, key, spec.observation(key, None))
        history = None
        for step in range(8):
            history = feed.stacking.advance(history, feed.frames(raw[key][step, None]))
            assert torch.equal(feed.stacking.stacks(history)[0], expected[key][step])


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.bfloat16, torch.bool])
def test_a_history_of_any_dtype_restarts_row_by_row(dtype):
    stacking = Stacking(2)
    zeros = stacking.advance(None, torch.zeros(3, dtype=dtype))
    history = stacking.advance(zeros, torch.ones(3, dtype=dtype), torch.tensor([False, True, True]))
    history = with_new_rows(history, torch.tensor([2]), zeros[:1])
    assert history.dtype == dtype
    assert stacking.stacks(history).tolist() == [[0, 1], [1, 1], [0, 0]]
