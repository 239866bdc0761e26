from tests.training.conftest import _no_curves  # noqa: F401
