"""The `tilework` command."""

import io
import sys

import click

from tilework.cli.app import app
from tilework.cli.output import complain
from tilework.core.errors import Error

_MISUSE, _INTERRUPTED = 2, 130


def main() -> None:
    """Runs a command. A mistake is one line on standard error, and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        # Left to read the arguments itself, it expands the wildcards that Windows's shells do not.
        arguments = None if sys.argv[1:] else ["--help"]
        status = app(arguments, prog_name="tilework", standalone_mode=False)
    except click.ClickException as error:
        complain(error.format_message())
        status = _MISUSE
    except click.Abort:
        status = _INTERRUPTED
    except (Error, OSError, MemoryError) as error:
        complain(error)
        status = 1
    sys.exit(status)
