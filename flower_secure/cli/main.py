"""The entry point. Subcommands import their work only when they run, so `--help` is quick."""

import errno
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Annotated

import typer

from flower_secure import __version__
from flower_secure.cli.audit import audit, ledger
from flower_secure.cli.consortium import consortium
from flower_secure.cli.keys import keys
from flower_secure.cli.overhead import advise, bench
from flower_secure.cli.schema import schema
from flower_secure.cli.score import score
from flower_secure.cli.simulate import ListCommand, simulate
from flower_secure.cli.site import bundle, site, supernode
from flower_secure.cli.stats import stats
from flower_secure.cli.study import study
from flower_secure.errors import FlowerSecureError, SettingError

# Typer's own tracebacks can show local variables, which may hold keys or patient data.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=ListCommand)(simulate)
app.command(cls=ListCommand)(study)
app.add_typer(consortium, name="consortium")
app.add_typer(site, name="site")
app.command()(schema)
app.command()(score)
app.command()(stats)
app.command()(ledger)
app.add_typer(audit, name="audit")
app.command()(bundle)
app.command()(supernode)
app.add_typer(keys, name="keys")
app.command()(bench)
app.command()(advise)

# How torch, Python's threads and the system's loader say that memory ran out.
_NO_MEMORY = ("can't allocate memory", "can't start new thread", "failed to map segment")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"flower-secure {__version__}")
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Secure aggregation and patient-level differential privacy for Flower."""


def main() -> None:
    signal.signal(signal.SIGTERM, _unwind)
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    try:
        app()
    except FlowerSecureError as error:
        print(f"flower-secure: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)
    except Exception as error:
        if (cause := describe_failure(error, sys.argv[1:])) is None:
            raise
        print(f"flower-secure: {cause}", file=sys.stderr)
        sys.exit(1)


def _unwind(number: int, _frame: FrameType | None) -> None:
    """End as Ctrl-C does, through every `finally`."""
    sys.exit(128 + number)


def describe_failure(error: Exception, arguments: Sequence[str]) -> str | None:
    """Put a failure of the machine in one line. A fault in the code keeps its traceback.

    It names the cause and the path. Where the system gives none, the command's words have it.
    """
    command = f"`{shlex.join(arguments)}`"
    if _is_lack_of_memory(error):
        return f"there is not enough memory for {command}"
    if not isinstance(error, OSError) or error.errno is None:
        return None
    # A library's own text may quote a cell.
    cause = os.strerror(error.errno)
    if isinstance(error.filename, str | bytes | os.PathLike):
        return f"{os.fsdecode(error.filename)} cannot be used: {cause}"
    if _drop_stuck_output():
        return f"standard output cannot be written: {cause}"
    return f"{command} failed: {cause}"


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    is_of_loader_or_library = isinstance(error, RuntimeError | ImportError | OSError)
    return is_of_loader_or_library and any(words in str(error) for words in _NO_MEMORY)


def _drop_stuck_output() -> bool:
    """Tell whether output is stuck, and keep Python from failing on it again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False
