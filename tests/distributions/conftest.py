import pytest

from torchspecs.distributions import softmax
from torchspecs.kernels import large, layouts


def _packed(mask):
    layout = layouts.Packed(mask)
    return layout if layout.counts.all() else None


_LAYOUTS = {"rows": layouts.Rows, "columns": layouts.Columns, "packed": _packed}


@pytest.fixture(params=["plain", "small", *_LAYOUTS])
def path(request, monkeypatch):
    """Sends every shape down one code path, for each path in turn."""
    if request.param == "plain":
        monkeypatch.setattr(softmax, "_FAST_TYPES", ())
    elif request.param == "small":
        monkeypatch.setattr(softmax, "_MAX_SMALL", 10**9)
    else:
        monkeypatch.setattr(softmax, "_MAX_SMALL", 0)
        monkeypatch.setattr(large, "choose_layout", _LAYOUTS[request.param])
