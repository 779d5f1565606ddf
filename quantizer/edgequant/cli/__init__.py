"""The `edgequant` command. Torch is imported only after parsing, so that `--help` is quick."""

import logging
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from ..errors import EdgequantError, escape_unprintable
from ..utils.terminal import suppress_upstream_logs
from .arguments import create_parser

_EXIT_ERROR = 1
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv`, and return its exit status."""
    args = create_parser().parse_args(argv)
    if args.verbose:
        logging.basicConfig(level=logging.INFO)
        logging.getLogger("edgequant").setLevel(logging.DEBUG)
    try:
        with suppress_upstream_logs():
            resolve_name(f"{__name__}.{args.handler}")(args)
    except EdgequantError as error:
        if args.verbose:
            logging.getLogger("edgequant").exception("The command failed.")
        lines = map(escape_unprintable, str(error).splitlines())
        print("edgequant: error:", "\n".join(lines), file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return 0
