"""Each trained sample plays the episodes, and gets the gradients, that were recorded for it."""

import pytest
import torch

from tests.stored.recordings import FILE, greedy_rollout, loss_and_gradients
from tests.stored.trained import RUNS

RECORDED = torch.load(FILE, weights_only=True)

pytestmark = pytest.mark.parametrize("name", RUNS)


def test_the_greedy_policy_plays_the_same_episodes(name):
    torch.testing.assert_close(greedy_rollout(name), RECORDED[name]["rollout"])


def test_the_loss_has_the_same_terms_and_gradients(name):
    found = loss_and_gradients(name, RECORDED[name]["batch"])
    assert found["norm"] > 0
    torch.testing.assert_close(found, RECORDED[name]["learned"], rtol=1e-3, atol=1e-6)
