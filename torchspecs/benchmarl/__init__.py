"""Action masks in BenchMARL: `masked_task`, `MaskedExperiment` and `MaskedBenchmark`."""

from importlib.metadata import version
from importlib.util import find_spec

from torchspecs._extras import require
from torchspecs.errors import MissingExtraError

_TORCHRL = version("torchrl")
# On a later TorchRL, BenchMARL fails on import with an error that names neither of them.
if not _TORCHRL.startswith("0.11."):
    raise MissingExtraError(
        ("" if find_spec("benchmarl") else "benchmarl is not installed. ")
        + f"BenchMARL 1.5.2 runs on TorchRL 0.11, and this is TorchRL {_TORCHRL}. Install the"
        " 'benchmarl' extra of torchspecs, which brings both: pip install \".[benchmarl]\" in its"
        " checkout."
    )
require("benchmarl", "benchmarl")

from torchspecs.benchmarl.benchmark import MaskedBenchmark  # noqa: E402
from torchspecs.benchmarl.experiment import MaskedExperiment  # noqa: E402
from torchspecs.benchmarl.tasks import masked_task  # noqa: E402

__all__ = ["MaskedBenchmark", "MaskedExperiment", "masked_task"]
