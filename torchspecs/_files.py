"""Atomic file writes."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchspecs.errors import SetupError


@contextmanager
def atomic_path(
    path: str | os.PathLike[str], failure: type[Exception] = SetupError
) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block ends without an error.

    An `OSError` is raised as `failure`.
    """
    final = Path(path)
    scratch = final.with_name(f".{final.stem}-{uuid.uuid4().hex[:8]}{final.suffix}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(final)
    except OSError as error:
        raise failure(f"cannot write {str(final)!r}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def remove_scratch_files(final: Path) -> None:
    """Remove what `atomic_path(final)` left behind in a process that was killed."""
    for scratch in final.parent.glob(f".{glob.escape(final.stem)}-{'[0-9a-f]' * 8}{final.suffix}"):
        scratch.unlink(missing_ok=True)
