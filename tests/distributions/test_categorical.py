import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torchspecs as ts
from torchspecs import MaskedCategorical
from torchspecs.errors import SetupError

T, F, INF, NAN = True, False, math.inf, math.nan
MASK = torch.tensor([T, F, T, F])
SLOPE = torch.tensor([0.209987, 0, -0.209987, 0])
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

pytestmark = [pytest.mark.usefixtures("path"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def logits(dtype=torch.float32):
    return torch.tensor([1, 2, 3, 0.5], dtype=dtype, requires_grad=True)


def gradient(output, leaf):
    return torch.autograd.grad(output, leaf)[0]


def test_log_prob_entropy_and_probs_are_exact():
    dist = MaskedCategorical(logits(), MASK)
    assert dist.log_prob(torch.tensor(2)).item() == pytest.approx(-0.126928, abs=1e-6)
    assert dist.entropy().item() == pytest.approx(0.365334, abs=1e-6)
    assert dist.probs.tolist() == pytest.approx([0.119203, 0, 0.880797, 0], abs=1e-6)
    assert dist.logits.tolist() == pytest.approx([-2.126928, -INF, -0.126928, -INF], abs=1e-6)
    assert dist.mode == dist.deterministic_sample == 2


@pytest.mark.parametrize("scale", [2.0, 65536.0, 1e30])
def test_a_scaled_entropy_has_the_scaled_gradient(scale):
    x = logits()
    assert_close(gradient(scale * MaskedCategorical(x, MASK).entropy(), x) / scale, SLOPE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_and_gradients_keep_the_dtype_and_its_precision(dtype):
    x = logits(dtype)
    dist = MaskedCategorical(x, MASK)
    results = [dist.entropy(), dist.log_prob(dist.sample()), dist.probs, dist.logits]
    results += [kl_divergence(dist, dist), dist.expand((2,)).entropy()]
    assert {result.dtype for result in results} == {dtype}
    tolerance = max(torch.finfo(dtype).eps, 1e-6)
    assert_close(gradient(dist.entropy(), x), SLOPE.to(dtype), atol=tolerance, rtol=0)


def test_autocast_changes_nothing():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        entropy = MaskedCategorical(logits(), MASK).entropy()
    assert entropy.item() == pytest.approx(0.365334, abs=1e-6)


def test_kl_and_its_gradient_are_exact():
    x = logits()
    kl = kl_divergence(MaskedCategorical(x, MASK), MaskedCategorical(torch.zeros(4), MASK))
    assert kl.item() == pytest.approx(0.327813, abs=1e-6)
    assert_close(gradient(65536 * kl, x) / 65536, -SLOPE)


def test_kl_is_infinite_only_where_the_second_forbids_what_the_first_allows():
    x = torch.tensor([0.0, -500.0, 0.0], requires_grad=True)
    wide, narrow = MaskedCategorical(x, [T, T, T]), MaskedCategorical(x, [T, F, F])
    assert kl_divergence(narrow, wide).item() == pytest.approx(math.log(2))
    assert kl_divergence(wide, MaskedCategorical(x, [T, F, T])) == INF
    assert gradient(kl_divergence(wide, narrow), x).isfinite().all()
    with pytest.raises(SetupError, match="action sizes 3 and 4"):
        kl_divergence(wide, MaskedCategorical(logits(), MASK))


def test_kl_has_the_wider_dtype_and_needs_batches_that_broadcast():
    half, double = (MaskedCategorical(logits(dtype), MASK) for dtype in (torch.half, torch.double))
    assert kl_divergence(half, double).dtype == kl_divergence(double, half).dtype == torch.double
    with pytest.raises(SetupError, match=r"batches of shape \[2\] and \[3\]"):
        kl_divergence(half.expand((2,)), half.expand((3,)))


def test_the_entropy_of_a_nearly_certain_choice_is_accurate():
    dist = MaskedCategorical(torch.tensor([0, -30], dtype=torch.float64), [T, T])
    assert dist.entropy().item() == pytest.approx(31 * math.exp(-30), rel=1e-3, abs=0)


def test_a_rare_action_is_drawn_at_its_rate():
    dist = MaskedCategorical(torch.tensor([0.999, 0.001]).log(), [T, T])
    assert dist.sample((400_000,)).sum().item() == pytest.approx(400, rel=0.25)


def test_unchecked_the_numbers_in_a_cpu_mask_are_still_checked():
    with pytest.raises(ts.MaskValueError, match="additive"):
        MaskedCategorical(torch.zeros(2), [0, -INF], validate_args=False)


@pytest.mark.parametrize("forbidden", [1e9, NAN, INF, -INF])
def test_a_forbidden_logit_has_no_effect(forbidden):
    x = torch.tensor([0, forbidden, 0], requires_grad=True)
    dist = MaskedCategorical(x, [T, F, T])
    assert set(dist.sample((200,)).tolist()) == {0, 2}
    assert dist.entropy().item() == pytest.approx(math.log(2))
    assert gradient(dist.entropy() + dist.log_prob(0), x).tolist() == [0.5, 0, -0.5]


@pytest.mark.parametrize("allowed", [-1e9, torch.finfo().min])
def test_a_very_low_allowed_logit_still_beats_a_forbidden_one(allowed):
    dist = MaskedCategorical(torch.tensor([0, allowed, 0]), [F, T, F])
    assert (dist.sample((50,)) == 1).all()
    assert (dist.mode, dist.log_prob(1), dist.entropy()) == (1, 0, 0)


def test_logits_as_far_apart_as_floats_go_stay_finite():
    x = torch.tensor([-3e38, 3e38, -INF], requires_grad=True)
    with np.errstate(all="raise"):
        dist = MaskedCategorical(x, [T, T, T])
        assert (dist.sample(), dist.entropy()) == (1, 0)
        assert gradient(dist.entropy(), x).tolist() == [0, 0, 0]


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_one_mask_serves_every_row(shape):
    dist = MaskedCategorical(torch.zeros(3, 3), torch.tensor([T, T, F]).view(shape))
    assert_close(dist.entropy(), torch.full((3,), math.log(2)))


@pytest.mark.parametrize(
    "mask",
    [
        MASK.to(torch.int8),
        MASK.float(),
        MASK.numpy(),
        np.array([0, 1, 0, 1], np.int8)[::-1],
        np.broadcast_to(MASK.numpy(), (4,)),
        [T, F, T, F],
        (1, 0, 1, 0),
    ],
)
def test_every_mask_form_reads_as_bool(mask):
    assert MaskedCategorical(logits(), mask).mask.tolist() == [T, F, T, F]


@pytest.mark.parametrize("given", [[1, 2, 3, 0], np.array([0.5, 3, 2, 1])[::-1]])
def test_logits_may_be_a_list_or_an_array(given):
    assert MaskedCategorical(given, MASK).entropy().item() == pytest.approx(0.365334, abs=1e-6)


@pytest.mark.parametrize(
    ("x", "mask", "error", "message"),
    [
        ([[0, 0], [0, 0]], [[T, F], [F, F]], ts.NoLegalActionError, r"no action in row \[1\]"),
        ([[0] * 3] * 2, [[T, T]] * 3, ts.MaskShapeError, r"\[3, 2\].*\[2, 3\].*swapped"),
        ([0, 0], [[T, T]] * 3, ts.MaskShapeError, "logits never broadcast"),
        ([0, 0], [T], ts.MaskShapeError, "one entry for every action"),
        ([0, 0], T, ts.MaskShapeError, "one entry for every action"),
        ([0, 0, 0], [0, -INF, 0], ts.MaskValueError, "additive"),
        ([0] * 6, [1, 4], ts.MaskValueError, "indices"),
        ([0, 0], None, ts.MaskValueError, "None"),
        ([[0, 0], [0, NAN]], [T, T], SetupError, r"action 1 in row \[1\] is nan"),
        ([0, INF], [T, T], SetupError, "action 1 in the only row is inf"),
        ([-INF, 0], [T, F], ts.NoLegalActionError, "logit of -inf"),
        (1.0, [T], SetupError, "last axis"),
        ("ab", [T, T], SetupError, "list of numbers"),
    ],
)
def test_a_mistake_is_named(x, mask, error, message):
    with pytest.raises(error, match=message):
        MaskedCategorical(x, mask)


def test_unchecked_an_empty_row_counts_as_all_allowed():
    dist = MaskedCategorical(torch.zeros(2, 3), [[F, F, F], [F, T, F]], validate_args=False)
    assert dist.mask.tolist() == [[T, T, T], [F, T, F]]
    assert dist.entropy().tolist() == pytest.approx([math.log(3), 0])


@pytest.mark.parametrize("broken", [NAN, INF, -INF])
def test_unchecked_a_broken_row_scores_nan_and_still_acts_legally(broken):
    x = torch.tensor([[0, broken, broken], [0, 0, 0]])
    dist = MaskedCategorical(x, [F, T, T], validate_args=False)
    assert (dist.sample((50,)) > 0).all()
    assert (dist.mode > 0).all()
    assert dist.log_prob(dist.mode).isnan().tolist() == [T, F]


@pytest.mark.parametrize("value", [1, 4, -1, -2, 2**40, 2.5, NAN])
def test_an_impossible_value_scores_minus_infinity_and_gives_no_gradient(value):
    x = logits().expand(2, 4)
    score = MaskedCategorical(x, MASK).log_prob(torch.tensor([value, 2]))
    assert score.tolist() == pytest.approx([-INF, -0.126928], abs=1e-6)
    assert gradient(score.sum(), x)[0].tolist() == [0, 0, 0, 0]
    assert MaskedCategorical(x.detach(), MASK).log_prob([value, 2])[0] == -INF


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
def test_a_value_may_have_any_dtype(dtype):
    dist = MaskedCategorical(torch.zeros(2, 3), [T, T, F])
    assert_close(dist.log_prob(torch.tensor([0, 1]).to(dtype)), torch.full((2,), -math.log(2)))


def test_a_one_hot_value_is_refused():
    with pytest.raises(SetupError, match=r"\[2, 4\]; expected \[2\].*one-hot"):
        MaskedCategorical(torch.zeros(2, 4), MASK).log_prob(torch.eye(4)[:2])


def test_gradients_through_probs_and_logits_ignore_forbidden_entries():
    x = logits()
    dist = MaskedCategorical(x, MASK)
    by_hand = -torch.where(MASK, dist.probs * dist.probs.log(), 0).sum()
    assert_close(gradient(by_hand, x), SLOPE)


@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (0,)])
@pytest.mark.parametrize("draws", [(), (5,), (2, 1), (0,)])
def test_shapes_follow_torch_distributions(batch, draws):
    x = torch.randn(*batch, 4)
    dist = MaskedCategorical(x, MASK)
    sample = dist.sample(draws)
    assert (sample.shape, sample.dtype) == ((*draws, *batch), torch.int64)
    assert dist.mode.shape == dist.entropy().shape == dist.batch_shape == batch
    table = x.masked_fill(~MASK, -INF).log_softmax(-1).expand(*draws, *batch, 4)
    assert_close(dist.log_prob(sample), table.gather(-1, sample[..., None])[..., 0])


def test_expand_keeps_the_distribution_and_its_gradient():
    x = logits()
    wide = MaskedCategorical(x, MASK).expand((3, 2))
    assert wide.sample().shape == (3, 2)
    assert_close(gradient(wide.entropy().mean(), x), SLOPE)
    with pytest.raises(SetupError, match="cannot be expanded"):
        wide.expand((3, 5))


def test_the_support_is_what_the_mask_allows():
    dist = MaskedCategorical(torch.randn(2, 3), [[T, F, T], [F, T, F]])
    actions = dist.enumerate_support()
    assert dist.enumerate_support(expand=False).shape == (3, 1)
    assert torch.equal(dist.support.check(actions).T, dist.mask)
    assert not dist.support.check(torch.tensor([[-1, 3], [0.5, 1.5]])).any()
    assert_close(dist.log_prob(actions).exp().sum(0), torch.ones(2))


def test_the_mode_is_the_first_of_the_largest_allowed_logits():
    x = torch.tensor([[5, 1, 1, 1], [5, 0, 1e-12, 0]])
    assert MaskedCategorical(x, [F, T, T, T]).mode.tolist() == [1, 2]


def test_frequencies_match_the_probabilities():
    mask = [[F, T, T, F, T], [T, T, T, T, F]]
    dist = MaskedCategorical(torch.randn(2, 5), mask)
    for sample in dist.sample((40_000,)), dist.expand((40_000, 2)).sample():
        frequencies = torch.nn.functional.one_hot(sample, 5).float().mean(0)
        assert_close(frequencies, dist.probs, atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("top", [False, True])
def test_the_extremes_of_the_uniform_draw_are_legal(dtype, top, monkeypatch):
    mask = torch.rand(3000, 12) < 0.4
    mask[:, 5], mask[:, 0], mask[:, -1] = T, F, F
    dist = MaskedCategorical((20 * torch.randn(3000, 12)).to(dtype), mask)
    draws = []

    def extreme(like):
        draws.append(like)
        return like.fill_(1 - torch.finfo(like.dtype).eps / 2 if top else 0)

    monkeypatch.setattr(torch, "rand", lambda *a, **k: extreme(torch.empty(*a, **k)))
    monkeypatch.setattr(torch, "rand_like", lambda x: extreme(torch.empty_like(x)))
    assert mask.gather(-1, dist.sample()[:, None]).all()
    assert draws


def test_torchs_seed_decides_the_samples():
    def drawn(seed):
        torch.manual_seed(seed)
        return MaskedCategorical(torch.zeros(64, 4), MASK).sample().tolist()

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize("create_graph", [False, True])
def test_refilling_the_inputs_or_editing_results_changes_nothing(create_graph):
    x, buffer = logits(), MASK.numpy().copy()
    given = x.clone()
    dist = MaskedCategorical(given, torch.from_numpy(buffer))
    buffer[:] = ~buffer
    with torch.no_grad():
        for tensor in given, dist.mask, dist.entropy(), dist.probs, dist.logits, dist.log_prob(2):
            tensor.zero_()
    assert dist.mask.tolist() == MASK.tolist()
    assert set(dist.sample((200,)).tolist()) == {0, 2}
    assert dist.log_prob(2).item() == pytest.approx(-0.126928, abs=1e-6)
    assert_close(torch.autograd.grad(dist.entropy(), x, create_graph=create_graph)[0], SLOPE)


def test_acting_and_learning_give_the_same_bits():
    x, mask = torch.randn(50, 9), (torch.rand(50, 9) < 0.5).index_fill(1, torch.tensor(3), T)
    with torch.inference_mode():
        acting = MaskedCategorical(x, mask)
        action = acting.sample()
        stored = acting.log_prob(action)
    assert torch.equal(MaskedCategorical(x.requires_grad_(), mask).log_prob(action.clone()), stored)


def test_it_pickles_and_copies():
    dist = MaskedCategorical(logits().detach(), MASK)
    for twin in pickle.loads(pickle.dumps(dist)), copy.deepcopy(dist):
        assert torch.equal(twin.probs, dist.probs)
        assert repr(twin) == "MaskedCategorical(batch_shape=[], actions=4)"
