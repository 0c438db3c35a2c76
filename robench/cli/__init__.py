"""The command line: parse, call the library, print."""

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import suppress

from robench.cli import authors, reports
from robench.cli.commands import app
from robench.errors import CellError, UsageError, describe, full_disk

app.add_typer(reports.app)
app.add_typer(authors.app, name="plugin")


def main() -> None:
    before = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a pipe or a file would get a code page with no ε
    atexit.register(gc.freeze)  # or Python would spend a second on taking torch apart
    try:
        app(prog_name="robench")
    except (UsageError, OSError, CellError) as error:
        print(f"robench: {describe(error) if full_disk(error) else error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CellError) else 2)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(number: int, frame: object) -> None:
    """At once, since every stored file is whole. A plugin could catch an exception, and return half an attack."""
    show_cursor = "\x1b[?25h\n" * os.isatty(2)
    with suppress(OSError):
        os.write(2, f"{show_cursor}robench: stopped. Finished work is kept, and the same command goes on.\n".encode())
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)  # so that a shell's loop stops too
    os._exit(128 + number)  # the first process of a container survives that
