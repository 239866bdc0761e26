import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.special import expit, softmax
from tensordict import TensorDict

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box
from torchspecs.networks.shaped.base import summary_of
from torchspecs.torchrl.policies.base import actor_of


def env_of(rows, extra=0):
    return ts.with_mask(Noise({"at": rows, "clock": box(1), "jobs": box(rows, 3)}, rows + extra))


def random_net(env, *, places=True):
    net = ts.CandidateNet(env, hidden=(32, 12)).double()
    for name, weight in net.named_parameters():
        torch.nn.init.normal_(weight, std=0.3 * (places or "place" not in name))
    return net


def state(rows, mask, at=0):
    values = {
        "at": at,
        "clock": [0.5],
        "jobs": np.array(rows, float),
        "action_mask": np.array(mask),
    }
    return TensorDict(values)


def reference(net, td):
    """The logits of one state with a no-op, row by row in NumPy."""
    weights = {name: value.numpy() for name, value in net.state_dict().items()}

    def layer(name, x):
        return weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]

    jobs, mask, at = td["jobs"].numpy(), td["action_mask"].numpy(), int(td["at"])
    every = range(len(jobs))
    present = [i for i in every if jobs[i].any() or (mask[i] and mask[i + 1]) or i == at]
    allowed = [i for i in present if mask[i] or mask[i + 1]]
    counts = np.log([1 + len(present), 1 + len(allowed)]) - 2
    spread = np.sqrt(jobs[allowed].var(0) + 1e-3)
    standing = ((jobs - jobs[allowed].mean(0)) / spread).clip(-3, 3)
    shared = np.r_[td["clock"], spread, jobs[at], 1, counts]
    rows = [
        np.r_[jobs[i], standing[i], mask[i], mask[i + 1], i == at, abs(jobs[i] - jobs[at])]
        for i in every
    ]
    rows = np.array([row * (i in present) for i, row in enumerate(rows)])
    first = np.array([layer("embed.0", row) + layer("embed_context", shared) for row in rows])
    first = (first + 5 * weights["embed_place.0.weight"][:, 0]).clip(0)
    projected = np.array([layer("attention.project", row) for row in first]).reshape(-1, 2, 2, 8)

    def attended(i, head, seen):
        shares = softmax([projected[i, head, 0] @ projected[j, head, 1] / 8**0.5 for j in seen])
        return shares @ first[seen, 8 * head : 8 * head + 8]

    both = [np.r_[first[i], attended(i, 0, present), attended(i, 1, allowed)] for i in every]
    second = np.array([layer("mix", row) for row in both]).clip(0)
    pooled = layer("pooled", np.r_[shared, second[present].mean(0), second[allowed].mean(0)])
    pooled = pooled + np.einsum("rf,rfh->h", rows, weights["by_place.0.weight"])
    summary = layer("head.1", pooled.clip(0)).clip(0)
    scores = [layer("scores.0", row)[0] for row in second] + layer("to_rows", summary)
    scores = scores + weights["place_scores.0.weight"][:, 0] @ summary
    no_op, gate = layer("extra_actions.0.scores", summary), weights["extra_actions.0.gate"]
    return expit(20 * gate) * np.r_[no_op, scores] + expit(-20 * gate) * np.r_[scores, no_op]


def test_the_logits_match_a_float64_reference():
    net, rows = random_net(env_of(6, extra=1)), np.random.default_rng(0).normal(size=(6, 3))
    torch.nn.init.constant_(net.extra_actions["0"].gate, 0.03)
    rows[4] = 0
    td = state(rows, [True, False, False, True, False, False, True], at=1)
    np.testing.assert_allclose(net(td).detach(), reference(net, td), atol=1e-7)


@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([0, -1, 1e9, np.nan, np.inf]))
def test_padding_changes_no_logit(seed, padded, filler):
    net, draw = random_net(env_of(5)), np.random.default_rng(seed)
    rows, mask = draw.normal(size=(5, 3)), draw.random(5) < 0.6
    longer = state(np.r_[rows, np.full((padded, 3), filler)], np.r_[mask, [False] * padded])
    torch.testing.assert_close(net(longer)[:5], net(state(rows, mask)))
    torch.testing.assert_close(summary_of(net, longer), summary_of(net, state(rows, mask)))
    assert net(longer).isfinite().all()


@given(st.permutations(range(6)))
def test_shuffled_rows_get_the_same_scores_but_for_their_places(order):
    net, draw = random_net(env_of(6), places=False), np.random.default_rng(0)
    rows, mask = draw.normal(size=(6, 3)), draw.random(6) < 0.6
    shuffled = net(state(rows[order], mask[order], at=order.index(2)))
    torch.testing.assert_close(shuffled, net(state(rows, mask, at=2))[order])


def test_a_masked_row_that_carries_something_counts():
    net, rows = random_net(env_of(5), places=False), np.random.default_rng(0).normal(size=(5, 3))
    mask = [True, True, True, True, False]
    other = rows + 3 * (np.arange(5) == 4)[:, None]
    assert not torch.allclose(net(state(rows, mask))[:4].diff(), net(state(other, mask))[:4].diff())


@pytest.mark.parametrize("columns", [1, 3])
def test_an_allowed_row_of_equal_values_counts_beside_a_masked_one(columns):
    net = ts.CandidateNet(ts.with_mask(Noise(box(6, columns), 7)), "observation")
    first, second = torch.rand(6, columns).expand(2, -1, -1).clone()
    first[2], second[2] = -5, -1
    mask = torch.arange(7) != 3
    assert not torch.equal(net(first, mask=mask), net(second, mask=mask))


@pytest.mark.parametrize("filler", [999, np.inf])
def test_padding_of_two_columns_changes_no_logit(filler):
    net, rows = ts.CandidateNet(ts.with_mask(Noise(box(6, 2), 6))), torch.rand(6, 2)
    padded = torch.cat([rows, torch.full((2, 2), filler)])
    torch.testing.assert_close(net(padded, mask=torch.arange(8) < 6)[:6], net(rows))


def test_a_state_dict_fits_a_net_for_more_rows():
    small, large = random_net(env_of(5, extra=1)), random_net(env := env_of(9, extra=1))
    large.load_state_dict(small.state_dict())
    td = env.reset()
    torch.testing.assert_close(large(td), small(td))
    assert len(env.rollout(3, ts.MaskedPolicy(env, small.float()))) == 3


def test_statistics_are_per_column_and_from_the_allowed_rows():
    env, draw = env_of(5), np.random.default_rng(0)
    net = actor_of(ts.MaskedPolicy(env, ts.CandidateNet(env))).net
    net.normalize(True)
    jobs, mask = draw.normal(500, 30, (40, 5, 3)), np.tile(np.arange(5) < 2, (40, 1))
    jobs[:, :2, 2] = 0  # "Busy for", which varies in masked rows alone.
    jobs[:, 2:, 0], jobs[:, 4] = 1e9, np.nan
    values = {"at": np.zeros(40, int), "clock": np.ones((40, 1)), "action_mask": mask}
    batch = TensorDict({**values, "jobs": jobs.astype(np.float32)}, [40])
    for half in batch.chunk(2):
        net.update_statistics(half)
    columns, entry = (jobs[:, :2, 0], jobs[:, :2, 1], jobs[:, :4, 2]), net.normalizer.of("jobs")
    np.testing.assert_allclose(entry.shift[0], [each.mean() for each in columns], rtol=1e-5)
    np.testing.assert_allclose(1 / entry.scale[0], [each.std() for each in columns], rtol=1e-5)
    assert net(batch, batch["action_mask"])[0].isfinite().all()


def test_inputs_of_another_shape_are_refused():
    net = random_net(env_of(5))
    with pytest.raises(ts.SetupError, match=r"'jobs' has shape \[3, 5\]; expected \[3, 3\]"):
        net(state(np.ones((3, 5)), [True] * 5))
    with pytest.raises(ts.SetupError, match="the mask has 4 entries, and these rows make 5"):
        net(state(np.ones((5, 3)), [True] * 4))
    with pytest.raises(ts.SetupError, match="root tensordict"):
        net(torch.ones(5, 3))


def test_many_rows_get_no_attention():
    assert ts.CandidateNet(ts.with_mask(Noise(box(256, 2), 256))).attention is not None
    assert ts.CandidateNet(ts.with_mask(Noise(box(257, 2), 257))).attention is None


@pytest.mark.parametrize("wrap", [lambda net: net, torch.nn.Sequential], ids=["alone", "inside"])
@pytest.mark.parametrize("dependent", [False, True])
def test_a_stored_step_gets_the_log_probability_that_it_was_drawn_with(wrap, dependent):
    def another(td, chosen):
        return torch.arange(6) != (chosen[-1][..., None] if len(chosen) else -1)

    env = ts.with_mask(Noise(box(6, 3), [6, 6]), mask=False)
    hook = ts.Dependent(another) if dependent else lambda td: torch.arange(12) % 6 != 2
    policy = ts.MaskedPolicy(env, wrap(random_net(env).float()), mask_hook=hook)
    steps = env.rollout(5, policy)
    torch.testing.assert_close(
        policy.get_dist(steps).log_prob(steps["action"]), steps["action_log_prob"]
    )
