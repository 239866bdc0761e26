"""A selection can be repeated without its env, from what a policy stores."""

import torch

import torchspecs as ts
from tests.observations.cameras import Counter
from torchspecs.observations.feed import Feed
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
