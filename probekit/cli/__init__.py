"""The command line: argument parsing and printing only."""

import io
import os
import sys
from collections.abc import Sequence

from probekit.cli.parser import build_parser
from probekit.cli.quiet import quiet_libraries
from probekit.core.errors import InputError, ProbekitError
from probekit.core.terminal import printable

_BAD_INPUT = InputError, FileExistsError, IsADirectoryError, NotADirectoryError


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 on success, 2 on bad input and 1 on any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # any text must print, in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(build_parser().parse_args(arguments))
    handler = options.pop("handler")
    try:
        with quiet_libraries():
            handler(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ProbekitError, OSError) as error:
        print(f"probekit: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, _BAD_INPUT) else 1
    except KeyboardInterrupt:
        print("probekit: interrupted. Run the same command again to resume.", file=sys.stderr)
        return 1
    return 0
