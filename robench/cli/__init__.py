"""The command line: parse, call the library, print."""

import sys

from robench.cli.commands import app
from robench.errors import CellError, UsageError


def main() -> None:
    try:
        app(prog_name="robench")
    except (UsageError, OSError, CellError) as error:
        print(f"robench: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CellError) else 2)
