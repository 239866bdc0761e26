import gc
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["SDL_AUDIODRIVER"] = "dummy"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    """`train` notes there the paths and methods that it is given."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_collection_finish():
    """The garbage collector need not look through the imported libraries again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _no_curves(request):
    """Drawing its curve is a third of a tiny run. A module that needs one sets `DRAWS_CURVES`."""
    is_integration = "integration" in request.path.parts
    with pytest.MonkeyPatch.context() as patch:
        if not (is_integration or getattr(request.module, "DRAWS_CURVES", False)):
            patch.setattr("torchspecs.storage.folder.RunFolder.draw", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
