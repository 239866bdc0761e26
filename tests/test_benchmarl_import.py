"""The rest of the BenchMARL bridge is tested in tests/integration/benchmarl."""

import importlib
from importlib.metadata import version

import pytest

import torchspecs as ts


@pytest.mark.skipif(version("torchrl").startswith("0.11."), reason="BenchMARL runs on this one")
def test_on_a_later_torchrl_the_import_names_the_version_and_the_extra():
    with pytest.raises(ts.MissingExtraError, match=r"runs on TorchRL 0\.11.*\[benchmarl\]"):
        importlib.import_module("torchspecs.benchmarl")
