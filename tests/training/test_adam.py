import copy

import pytest
import torch
from torch import nn

from torchspecs.training.algorithms.adam import ClippedAdam


@pytest.mark.parametrize("last", [torch.float32, torch.float64])
def test_it_steps_as_torchs_adam_with_clipping_does_and_shares_its_state(last):
    ours = nn.ParameterList(
        [torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last), torch.randn(3, dtype=last)]
    )
    theirs = copy.deepcopy(ours)
    optimizer, stock = ClippedAdam(ours, 1), torch.optim.Adam(theirs, eps=1e-5)
    for batch, scale in enumerate([1, 1e-3, 1]):  # The small gradients are not clipped.
        if batch == 2:
            state = optimizer.state_dict()
            optimizer = ClippedAdam(ours, 1)
            optimizer.load_state_dict(copy.deepcopy(state))
        stock.param_groups[0]["lr"] = lr = 0.1 / (1 + batch)
        optimizer.begin_batch(lr)
        for _ in range(3):
            for each, weights in ((optimizer, ours), (stock, theirs)):
                each.zero_grad()
                (scale * sum(weight.sin().sum() for weight in weights)).backward()
            nn.utils.clip_grad_norm_(theirs, 0.5)
            optimizer.step(), stock.step()
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-5, rtol=0)
    found, expected = (each.state_dict()["state"] for each in (optimizer, stock))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
