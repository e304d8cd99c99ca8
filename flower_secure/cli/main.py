"""The entry point. Subcommands import their work only when they run, so `--help` is quick."""

import os
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from flower_secure import __version__
from flower_secure.cli.advise import advise
from flower_secure.cli.audit import audit
from flower_secure.cli.bench import bench
from flower_secure.cli.bundle import bundle
from flower_secure.cli.consortium import consortium
from flower_secure.cli.failures import describe_failure
from flower_secure.cli.keys import keys
from flower_secure.cli.ledger import ledger
from flower_secure.cli.schema import schema
from flower_secure.cli.score import score
from flower_secure.cli.simulate import ListCommand, simulate
from flower_secure.cli.site import site
from flower_secure.cli.stats import stats
from flower_secure.cli.study import study
from flower_secure.cli.supernode import supernode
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
