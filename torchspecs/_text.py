"""Shows a user's text as text."""

import sys


def printable(text: object, encoding: str | None = None) -> str:
    """`text` on one line, with escapes for control characters and for what `encoding` lacks.

    By default the result suits both standard output and standard error.
    """
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    streams = (getattr(stream, "encoding", None) for stream in (sys.stdout, sys.stderr))
    for name in [encoding] if encoding else filter(None, streams):
        shown = shown.encode(name, "backslashreplace").decode(name)
    return shown
