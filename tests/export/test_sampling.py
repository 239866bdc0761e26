import math

import pytest
import torch
from hypothesis import example, given, strategies as st
from scipy.stats import truncnorm

from torchspecs.export.graph.sampling import truncated_normal

QUANTILES = torch.tensor([2.0**-24, 1e-4, 0.1, 0.3, 0.5, 0.7, 0.9, 1 - 1e-4])


@given(
    low=st.floats(-40, 40, width=32) | st.just(-math.inf),
    width=st.floats(2.0**-6, 80, width=32) | st.just(math.inf),
)
@example(low=-math.inf, width=math.inf)
@example(low=300.0, width=5.0)
def test_the_graphs_truncated_normal_has_scipys_quantiles(low, width):
    high = width if low == -math.inf else low + width
    parameters = torch.tensor([0.0, 1.0, low, high])
    expected = truncnorm.ppf(QUANTILES.double(), *parameters[2:].tolist())
    found = truncated_normal(*parameters, QUANTILES)
    assert found.tolist() == pytest.approx(expected, rel=1e-5, abs=1e-5)
