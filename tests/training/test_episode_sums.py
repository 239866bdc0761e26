import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from tensordict import TensorDict

import torchspecs as ts
from tests.toys import Ring
from torchspecs.evaluation.episodes import EpisodeSums
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_batch


@given(st.integers(0, 999), st.integers(1, 6))
def test_returns_are_summed_across_batches_of_any_length(seed, steps):
    random, sums = np.random.default_rng(seed), EpisodeSums(groups_of(ts.with_mask(Ring()))[""])
    rewards, done = random.normal(size=(2, 30)).astype(np.float32), random.random((2, 30)) < 0.1
    expected, running = [], np.zeros(2)
    for time in range(30):
        running += rewards[:, time]
        expected += running[done[:, time]].tolist()
        running[done[:, time]] = 0
    entries = {"reward": torch.tensor(rewards)[..., None], "done": torch.tensor(done)[..., None]}
    batches = map(as_batch, TensorDict({"next": entries}, [2, 30]).split(steps, 1))
    assert [each for batch in batches for each in sums.returns(batch)[0]] == pytest.approx(expected)
