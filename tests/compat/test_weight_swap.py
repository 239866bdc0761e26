from contextlib import ExitStack

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import MultiAgentMLP

from torchspecs._compat.torch_modules import using_weights

NETS = {
    "buffers": lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval(),
    "recurrent": lambda: nn.GRU(3, 2),
    "weights in a tensordict": lambda: MultiAgentMLP(
        3, 2, 2, centralized=False, share_params=False
    ),
}


@pytest.mark.parametrize("kind", NETS)
def test_a_module_runs_on_the_other_weights_and_gets_its_own_back(kind):
    net, other, x = NETS[kind](), NETS[kind](), torch.randn(4, 2, 3)
    own = net(x)
    with ExitStack() as stack:
        stack.enter_context(using_weights(net, TensorDict.from_module(other)))
        torch.testing.assert_close(net(x), other(x))
    torch.testing.assert_close(net(x), own)
