import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.signal import correlate

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box, flags


def random_net(observed, actions):
    net = ts.GridNet(ts.with_mask(Noise(observed, actions)), hidden=(16, 12)).double()
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return net


def test_the_logits_match_a_float64_reference():
    net = random_net({"board": box(4, 5, 2), "clock": box(1)}, [20, 5, 4, 3])
    weights = {name: value.numpy() for name, value in net.state_dict().items()}
    board, clock = np.random.default_rng(0).normal(size=(4, 5, 2)), np.array([0.7])

    def layer(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def convolved(name, cells):
        padded, kernels = np.pad(cells, [(1, 1), (1, 1), (0, 0)]), weights[f"{name}.weight"]
        planes = [correlate(padded, kernel.transpose(1, 2, 0), "valid") for kernel in kernels]
        return np.concatenate(planes, -1) + weights[f"{name}.bias"]

    cells = (convolved("convolutions.0", board) + layer("embed_context", clock)).clip(0)
    cells = convolved("convolutions.1", cells).clip(0)
    summary = np.r_[cells.ravel(), cells.mean((0, 1)), clock]
    summary = np.tanh(layer("head.2", np.tanh(layer("head.0", summary))))
    by_cell = layer("scores.0", (cells + layer("to_cells", summary)).clip(0)).ravel()
    by_column = [layer("scores.1", cells[:, x].ravel())[0] for x in range(5)]
    by_row = [layer("scores.2", cells[y].ravel())[0] for y in range(4)]
    expected = layer("dense", summary) + np.r_[by_cell, by_column, by_row, np.zeros(3)]
    np.testing.assert_allclose(
        net(*map(torch.tensor, (board, clock))).detach(), expected, atol=1e-9
    )


@pytest.mark.parametrize(("board", "actions"), [((6, 7, 2), 7), ((5, 5, 9), 26), ((4, 6, 8), 24)])
def test_both_channel_orders_give_the_same_logits(board, actions):
    last, first = random_net(box(*board), actions), random_net(box(board[2], *board[:2]), actions)
    first.load_state_dict(last.state_dict())
    boards = torch.randn(3, *board)
    torch.testing.assert_close(first(boards.permute(0, 3, 1, 2)), last(boards))


def test_a_cells_own_branches_move_with_its_piece():
    net, board = random_net(flags(8, 9, 1), [3, 2] * 72), torch.zeros(8, 9, 1)
    torch.nn.init.zeros_(net.head[0].weight)
    board[3, 3] = 1
    here, there = (net(each).reshape(8, 9, 5) for each in (board, board.roll((1, 2), (0, 1))))
    torch.testing.assert_close(here[3, 3], there[4, 5])
    assert not torch.allclose(here[3, 3], there[3, 3])


def test_each_kind_of_piece_gets_a_channel():
    assert random_net(spaces.Box(-6, 6, (8, 8), np.int8), 64).convolutions[0].in_channels == 13
    assert random_net(spaces.Box(0, 500, (8, 8), np.int64), 64).convolutions[0].in_channels == 1
