"""What later Python versions have built in."""

import warnings
from pathlib import Path
from traceback import extract_stack


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first frame outside this package, as `skip_file_prefixes` does from 3.12."""
    package = Path(__file__).parents[1]
    inside = [Path(frame.filename).is_relative_to(package) for frame in reversed(extract_stack())]
    warnings.warn(message, category, stacklevel=[*inside, False].index(False) + 1)
