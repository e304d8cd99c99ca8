"""`flower-secure audit` and `ledger`, which read what a party has recorded."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer, echo

from flower_secure.errors import FileError

if TYPE_CHECKING:
    from flower_secure.trust.audit.reading import Log

audit = Typer(no_args_is_help=True, help="Check audit logs.")

Paths = list[Path] | None


@audit.command()
def verify(
    files: Annotated[list[Path], Argument(help="One log, or those of several parties.")],
    roster: Annotated[
        Paths,
        Option(help="A roster, or a folder of keys with its retired ones, to check signatures."),
    ] = None,
    key: Annotated[Paths, Option(help="A public key file that a transcript needs.")] = None,
    transcript: Annotated[
        Paths, Option(help="A saved transcript of a packed sum, or a folder of them.")
    ] = None,
) -> None:
    """Check that logs are unchanged, and agree with each other. Each option can be repeated."""
    from flower_secure.files import require_distinct
    from flower_secure.trust.audit.checking import check_transcript, compare
    from flower_secure.trust.audit.reading import PublicFiles, read_log

    # A log that agrees with its own copy shows nothing. A repeated name is read once.
    require_distinct(files := list(dict.fromkeys(files)))
    public = PublicFiles([*(roster or ()), *(key or ())])
    logs = [read_log(path, public) for path in files]
    notes = compare(logs)
    saved = [file for path in transcript or () for file in _transcripts(path)]
    proven = [f"{path}: {check_transcript(path, logs, public)}" for path in saved]
    # Plain echo, so that brackets in a path are not read as markup.
    echo("\n".join([*(_describe(log, bool(public.rosters)) for log in logs), *proven, *notes]))
    if len(logs) > 1:
        echo("The logs do not contradict each other.")
    else:
        echo("Only another party's log can show whether this one's end was cut off.")


def _transcripts(path: Path) -> list[Path]:
    if not (files := sorted(path.glob("*.transcript")) if path.is_dir() else [path]):
        raise FileError(f"the folder {path} holds no transcript")
    return files


def _describe(log: "Log", checked: bool) -> str:
    signed = [line for line in log.lines if line.signature is not None]
    if not signed:
        signatures = "not signed"
    elif not checked:
        signatures = "signatures NOT checked: give --roster"
    else:
        part = "" if len(signed) == len(log.lines) else f"only {len(signed)} "
        signatures = f"{part}signed by {signed[-1].party}"
    refusals = sum(line.event in ("refusal", "failed-round") for line in log.lines)
    return (
        f"{log.path}: an unbroken chain, {signatures} (lines: {len(log.lines)}, "
        f"runs: {len({line.run for line in log.lines})}, refusals and failed rounds: {refusals})"
    )


def ledger(
    path: Annotated[Path, Argument(help="A hospital's folder, or the file that dp-ledger names.")],
) -> None:
    """Show the privacy that a site has spent, against whom it holds, and what left outside it."""
    from flower_secure.privacy.ledger_statement import describe, read_statements

    path = _current_ledger(path)
    sections = ["\n".join(describe(statement)) for statement in read_statements(path)]
    # Plain echo, so that brackets in a name are not read as markup.
    echo("\n\n".join(sections) or "Nothing is spent, and no exact figure is recorded.")


def _current_ledger(path: Path) -> Path:
    """Find the file. That of a consortium's site is refused if it is an older copy."""
    from flower_secure.consortium.folders import SiteFolder

    is_folder = os.path.isdir(path)
    folder = path if is_folder else Path(os.path.realpath(path)).parent
    if not (is_folder or os.path.exists(SiteFolder(folder).node_key)):
        return path
    from flower_secure.consortium.status import current_ledger

    return current_ledger(SiteFolder.at(folder), None if is_folder else path)
