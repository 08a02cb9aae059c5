"""The attnkit command."""

import io
import sys
import warnings
from collections.abc import Sequence

from attnkit._errors import AttnkitError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. What the user can put right is printed without a traceback."""
    from attnkit.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(arguments, prog_name="attnkit")
    except (AttnkitError, OSError) as error:
        named = isinstance(error, OSError) and error.filename is not None
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and named else error
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
