import pytest

from torchspecs.storage.folder import RunFolder


@pytest.fixture(autouse=True, scope="module")
def _no_curves(request):
    """Drawing its curve is a third of a tiny run. A module that needs one sets `DRAWS_CURVES`."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "DRAWS_CURVES", False):
            patch.setattr(RunFolder, "draw", lambda *_: None)
        yield
