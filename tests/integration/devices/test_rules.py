"""The other tests mean something only if the device refuses, and waits for, what CUDA does."""

import pytest
import torch

from torchspecs._devices import HOST, moved_together

WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "equal": lambda x: x.equal(x + 1),
    "nonzero": lambda x: x.nonzero(),
    "flags as an index": lambda x: x[x > 0],
    "indices from the CPU": lambda x: x[torch.tensor([0, 2])],
    "writing by flags": lambda x: x.index_put([x > 0], x[1:]),
    "download": lambda x: x.tolist(),
    "upload": lambda x: x.new_tensor([1, 2]),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_read_or_a_blocking_copy_counts_as_a_wait(name, device, events):
    values = torch.arange(3.0, device=device) * torch.tensor(2)
    assert not events.kinds()["wait"]
    WAITS[name](values)
    assert events.kinds()["wait"] == 1


def test_the_device_does_not_mix_with_the_cpu(device):
    values = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        values.normal_(generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()


def test_tensors_of_any_type_and_layout_go_there_and_back_with_one_wait(device, events):
    tensors = [
        torch.tensor([True, False, True]),
        torch.randn(2, 3, dtype=torch.float64).T,
        torch.tensor(7).expand(1),
        torch.arange(6)[::2],
        torch.zeros(2, 0),
        torch.tensor(1.5, dtype=torch.bfloat16),
    ]
    sent = moved_together(tensors, device)
    assert {tensor.device for tensor in sent} == {device}
    torch.testing.assert_close(moved_together(sent, HOST), tensors, atol=0, rtol=0)
    assert events.kinds()["wait"] == 1
