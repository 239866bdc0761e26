"""If an element is said to do without some agents, no change to their rows changes it."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional

from torchspecs.policy.inference.data_flow import DataFlow, agent_labels

# All axes have one size, so that any step fits after any other, along any axis.
SIZE = 4
SHAPE = (SIZE,) * 3  # Envs, agents, features.
LABELS = agent_labels((SIZE,))[:, None]
PLACES = torch.arange(SIZE)

with torch.random.fork_rng():
    torch.manual_seed(0)
    TABLE = torch.randn(SIZE, SIZE)
    LAYERS = {
        "linear": nn.Linear(SIZE, SIZE),
        "layer norm": nn.LayerNorm(SIZE),
        "rms norm": nn.RMSNorm(SIZE),
        "batch norm": nn.BatchNorm1d(SIZE).eval(),
        "prelu": nn.PReLU(),
        "activations": nn.Sequential(nn.GELU(), nn.ELU(inplace=True), nn.Softplus(), nn.Mish()),
    }
    IMAGE = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=2, padding_mode="replicate"),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
    )
    LSTM = nn.LSTM(SIZE, SIZE)
    GRU = nn.GRUCell(SIZE, SIZE)
    ATTENTION = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True).eval()


def numbers(x):
    return (x.nan_to_num(0, 0, 0).clamp(-99, 99) * 3).long() % SIZE


def written(x, index, values, **options):
    return x.clone().index_put_(index, values, **options)


def assigned(x):
    mask = torch.zeros(SHAPE)
    mask[x[..., 0] > 0, 3] = 1
    mask[x[..., 1] > 0] += len(x[x > 1])
    return mask


def filled(x):
    mask = torch.zeros(SHAPE)
    mask[x[..., 0] > 0, 3] = 1
    mask[x[..., 1] > 0] = TABLE[0]
    mask[..., [0, 2]] = x[..., 1:3]
    mask[..., 1].add_(x[..., 0])
    return mask


def through_a_shared_array(x):
    array = np.zeros(SHAPE, np.float32)
    torch.from_numpy(array).copy_(x)
    return torch.tensor(array[:, ::-1].copy())


ROW_WISE = {
    **LAYERS,
    "pointwise": lambda x: torch.where((x > 0) & ~(x > 1), x.tanh(), 1 - x // 2),
    "reductions": lambda x: (
        x.sum(-1, keepdim=True) + x.amax(-1)[..., None] * x.std(-1)[..., None] + x
    ),
    "norm": lambda x: x / (1 + x.norm(dim=-1, keepdim=True)),
    "softmax": lambda x: x.softmax(-1).cumsum(-1),
    "sort": lambda x: x.sort().values + x.topk(1).indices,
    "moves": lambda x: torch.cat([x.flip(-1), x.roll(1, -1)], -1)[..., 2:6],
    "stack": lambda x: torch.stack(x.unbind(-1)[::-1], -1),
    "pad": lambda x: functional.pad(x, (1, 0), value=0.5)[..., :SIZE],
    "products": lambda x: (
        x @ TABLE + (x @ TABLE[0])[..., None] + torch.einsum("eaf,gf->eag", x, TABLE)
    ),
    "distances": lambda x: torch.cdist(x, TABLE[None]),
    "one hot": lambda x: functional.one_hot(numbers(x[..., 0]), SIZE).float(),
    "embedding": lambda x: functional.embedding(numbers(x[..., 0]), TABLE),
    "look-up": lambda x: TABLE[numbers(x[..., 0])] + TABLE[numbers(x), numbers(-x)],
    "own index": lambda x: x[PLACES[:, None], PLACES, numbers(x[..., 0])][..., None] + x,
    "index select": lambda x: x.index_select(-1, PLACES.flip(0)),
    "gather": lambda x: x.gather(-1, numbers(x)),
    "scatter": lambda x: x.scatter(-1, numbers(x[..., :1]), 0.0).scatter_add(-1, numbers(x), x),
    "put": lambda x: written(x, (PLACES[:, None], PLACES, numbers(x[..., 0])), x[..., 1]),
    "fill": filled,
    "index add": lambda x: x.index_add(-1, PLACES // 2, x),
    "tables": lambda x: TABLE.take(torch.searchsorted(TABLE[0].sort().values, x.contiguous())),
    "isin": lambda x: torch.isin(numbers(x), PLACES[:2]).float(),
    "image": lambda x: IMAGE(x.reshape(-1, 1, 2, 2)).reshape(SHAPE) + x,
    "lstm": lambda x: LSTM(x.reshape(1, -1, SIZE))[0].reshape(SHAPE),
    "gru": lambda x: GRU(x.reshape(-1, SIZE), x.reshape(-1, SIZE)).reshape(SHAPE),
    "attention": lambda x: ATTENTION(x.reshape(-1, 2, 2)).reshape(SHAPE),
    "vmap": lambda x: torch.vmap(torch.mv, (1, 0), 1)(x, TABLE)[..., None] + x,
    "tensordict": lambda x: (2 * TensorDict(x=x, y=x.flip(1), batch_size=SHAPE).clone())["x"],
    "shape alone": lambda x: x + torch.ones_like(x.sum(1, keepdim=True)),
}
ACROSS = {
    "teammate by index": lambda x: x[PLACES[:, None], numbers(x[..., 0])],
    "split index": lambda x: x[numbers(x[0, :, 0]), :, numbers(x[1, :, 0])][..., None] + x,
    "chosen columns": lambda x: x.index_select(2, numbers(x[0, :, 0])),
    "put anywhere": lambda x: written(x, (numbers(x[0, :, 0]),), x, accumulate=True),
    "read by a mask": assigned,
    "attend": lambda x: functional.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    "batch statistics": lambda x: functional.batch_norm(x.mT, None, None, training=True).mT,
    "branch": lambda x: x if x[:, 1].sum() > 0 else -x,
    "item": lambda x: x + x[0, 1, 0].item(),
    "list": lambda x: x + x[0, 1].tolist()[0],
    "numpy": lambda x: torch.from_numpy(np.asarray(x)[:, ::-1].copy()),
    "shared array": through_a_shared_array,
    "new tensor": lambda x: x + torch.tensor([x[0, 1, 0]]),
    "legacy tensor": lambda x: x + torch.Tensor([x[0, 1, 0]]),
    "list index": lambda x: x[..., [numbers(x)[0, 1, 0]]] + x,
    "slice": lambda x: x + x[..., : numbers(x)[0, 1, 0]].shape[-1],
    "count": lambda x: x + len(x[x > 0]),
    "nonzero": lambda x: x + len((x > 0).nonzero()),
    "equal": lambda x: x + torch.equal(x[0, 1, 0] > 0, x[0, 2, 0] > 0),
    "text": lambda x: x + len(str(x[0, 1].tolist())) + f"{x[0, 1]}".count("-"),
    "deep copy": lambda x: copy.deepcopy(x).flip(1),
    "bytes": lambda x: x.contiguous().view(torch.uint8).flip(1)[..., ::4].float(),
    "no rule": lambda x: torch.fft.fft(x, dim=1).real,
}


def follow(steps, x):
    flow = DataFlow()
    x = x.clone()
    flow.mark(x, LABELS)
    with torch.no_grad(), flow.following():
        for step in steps:
            x = step(x)
    return x, flow.reads(x)


def assert_sound(steps):
    x = torch.randn(SHAPE)
    result, reads = follow(steps, x)
    for agent in range(SIZE):
        changed = 2 * torch.randn(SHAPE)
        changed[:, agent] = x[:, agent]
        is_own = torch.from_numpy(reads & ~LABELS[agent] == 0)
        other, _ = follow(steps, changed)
        torch.testing.assert_close(other[is_own], result[is_own], equal_nan=True)


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_code_is_seen_to_be(name, inference_mode):
    with torch.inference_mode(inference_mode):
        _, reads = follow([ROW_WISE[name]], torch.randn(SHAPE))
    assert not (reads & ~LABELS).any()


@pytest.mark.parametrize("name", ACROSS)
def test_code_that_reads_across_agents_is_seen_to(name):
    torch.manual_seed(0)
    _, reads = follow([ACROSS[name]], torch.randn(SHAPE))
    assert (reads & ~LABELS).any()
    assert_sound([ACROSS[name]])


@pytest.mark.parametrize("name", [*ROW_WISE, *ACROSS])
def test_no_change_to_the_others_reaches_what_is_said_to_be_an_agents_own(name):
    torch.manual_seed(0)
    steps = ROW_WISE | ACROSS
    for order in ((0, 2, 1), (1, 0, 2), (2, 0, 1)):  # The agents lie along each axis in turn.
        before = ROW_WISE[list(ROW_WISE)[torch.randint(len(ROW_WISE), ())]]
        assert_sound([before, lambda x, order=order: x.permute(order), steps[name]])
