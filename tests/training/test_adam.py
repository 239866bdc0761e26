import copy

import torch
from torch import nn

from torchspecs.algorithms.adam import ClippedAdam


def test_it_steps_as_torchs_adam_with_clipping_does():
    image = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    ours = nn.ParameterList([image, torch.randn(3).double(), torch.randn(3)])
    theirs = copy.deepcopy(ours)
    adam, stock = torch.optim.Adam(ours, fused=True), torch.optim.Adam(theirs)
    # The small gradients are not clipped, and a weight that is left out does not drift on.
    for batch, (scale, used) in enumerate([(1, 3), (1e-3, 2), (1, 3)]):
        adam.param_groups[0]["lr"] = stock.param_groups[0]["lr"] = 0.1 / (1 + batch)
        clipped = ClippedAdam(adam)
        for _ in range(3):
            for each, weights in ((clipped, ours), (stock, theirs)):
                each.zero_grad()
                (scale * sum(weight.sin().sum() for weight in weights[:used])).backward()
            nn.utils.clip_grad_norm_(theirs, 0.5)
            clipped.step(), stock.step()
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-5, rtol=0)
    found, expected = (each.state_dict()["state"] for each in (adam, stock))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_sparse_gradient_steps_as_the_dense_one_does():
    table = torch.randn(5, 3)
    nets = [
        nn.Embedding.from_pretrained(table.clone(), freeze=False, sparse=sparse)
        for sparse in (True, False)
    ]
    for net in nets:
        net(torch.tensor([1, 3, 1])).sin().sum().backward()
        ClippedAdam(torch.optim.Adam(net.parameters(), fused=True)).step()
    assert not torch.equal(nets[0].weight, table)
    torch.testing.assert_close(nets[0].weight, nets[1].weight)
