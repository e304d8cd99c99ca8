"""`flower-secure consortium`"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer, echo

from flower_secure.cli.options import (
    PassphraseFile,
    Pkcs11Module,
    Token,
    Witness,
    ask_passphrase,
    make_locker,
)
from flower_secure.errors import FlowerSecureError, SettingError

if TYPE_CHECKING:
    from flower_secure.consortium.folders import CoordinatorFolder
    from flower_secure.consortium.status import Status
    from flower_secure.trust.roster import Roster

consortium = Typer(no_args_is_help=True, help="Form a consortium and run it, as its coordinator.")

Folder = Annotated[Path, Argument(metavar="DIR", help="The consortium's folder.")]
Colluders = Annotated[
    int | None,
    Option(
        help="Members that may side with the coordinator.",
        show_default="as before, and at least 1 among three or more",
    ),
]
Systemd = Annotated[bool, Option("--systemd", help="Print a systemd unit that runs it, and stop.")]
Out = Annotated[Path, Option(metavar="DIR", help="Folder for the results.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="The longest wait without progress.")]
Anew = Annotated[bool, Option("--anew", help="Do not go on with an interrupted execution.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, for monitoring.")]
TIMEOUT_SECONDS = 3600.0


@consortium.command()
def create(
    folder: Folder,
    address: Annotated[str, Option(metavar="HOST:PORT", help="Where the hospitals will connect.")],
    witness: Witness = None,
    passphrase_file: PassphraseFile = None,
    pkcs11_module: Pkcs11Module = None,
    token: Token = None,
) -> None:
    """Make the coordinator's keys and certificates, and an invitation for the hospitals."""
    from flower_secure.consortium import founding

    locker = make_locker(passphrase_file, pkcs11_module, token)
    invitation = founding.create(folder, address, locker, passphrase_file, witness)
    echo(f"Send {invitation} to each hospital. It holds no secret.")
    echo("Each answers with its card.json, for `flower-secure consortium admit`.")


@consortium.command()
def admit(
    folder: Folder,
    cards: Annotated[list[Path], Argument(metavar="CARD...", help="The hospitals' cards.")],
    colluders: Colluders = None,
) -> None:
    """Add hospitals to the roster. The last line that it prints is the roster's fingerprint."""
    from flower_secure.consortium import founding

    _announce(folder, founding.admit(_open(folder), cards, colluders))


@consortium.command()
def remove(
    folder: Folder,
    name: Annotated[str, Argument(help="The hospital that leaves.")],
    colluders: Colluders = None,
) -> None:
    """Take a hospital off the roster, and revoke its node's key."""
    from flower_secure.consortium import founding

    _announce(folder, founding.remove(_open(folder), name, colluders))


@consortium.command()
def renew(folder: Folder, passphrase_file: PassphraseFile = None) -> None:
    """Give the SuperLink a new certificate. The hospitals need do nothing."""
    from flower_secure.consortium import founding
    from flower_secure.trust.identity import find_passphrase

    own = _open(folder)
    end = founding.renew(own, find_passphrase(own.passphrase_file(passphrase_file), ask_passphrase))
    echo(f"The new certificate lasts until {end:%Y-%m-%d}. A running SuperLink takes it by itself.")


@consortium.command()
def serve(
    folder: Folder,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="What to bind.", show_default="the consortium's address"),
    ] = None,
    systemd: Systemd = False,
) -> None:
    """Run the SuperLink, which the hospitals' nodes connect to."""
    own = _open(folder)
    if systemd:
        from flower_secure.consortium.wording import systemd_unit
        from flower_secure.trust.roster import split_address

        words = ["consortium", "serve", str(own.folder), *(["--listen", listen] if listen else [])]
        _, port = split_address(listen or own.read_invitation().address, "listen")
        return echo(systemd_unit("flower-secure SuperLink", words, port))
    from flower_secure.consortium import serving

    logging.getLogger("flwr").setLevel(logging.WARNING)
    serving.serve(own, listen, echo)


@consortium.command()
def run(
    folder: Folder,
    job: Annotated[Path, Argument(help="A study's or a training's plan, or an app's folder.")],
    out: Out = Path("out"),
    run_config: Annotated[str, Option(help="For an app, as for flwr run.")] = "",
    timeout: Timeout = TIMEOUT_SECONDS,
    anew: Anew = False,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Carry out a job that the hospitals have approved."""
    from flower_secure.consortium.jobs.bundle import BundleJob
    from flower_secure.consortium.running import read_job, run_job
    from flower_secure.flower.fab import parse_config
    from flower_secure.trust.identity import unlock_identity

    own = _open(folder)
    if isinstance(read := read_job(job, own.read_roster()), BundleJob):
        read.override(parse_config("--run-config", run_config))
    elif run_config:
        raise SettingError("--run-config", run_config, "left out, since a plan has its settings")
    else:
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
    signer = unlock_identity(own.identity, own.passphrase_file(passphrase_file), ask_passphrase)
    failures = run_job(own, read, signer, out, timeout=timeout, anew=anew, show=echo)
    for failure in failures:
        echo(f"flower-secure: {failure}", err=True)
    if failures:
        raise Exit(1)


@consortium.command()
def repair(folder: Folder) -> None:
    """After a restore, put back the roster and the job records that the backup lacks."""
    from flower_secure.consortium.folders import CoordinatorFolder, holding
    from flower_secure.consortium.records import CoordinatorWitness

    own = CoordinatorFolder.at(folder)
    with holding(own.folder / "job.lock", f"a job is running in {folder}: wait for it to end"):
        was_behind = CoordinatorWitness(own).repair()
    echo("Repaired. A new audit log begins." if was_behind else "There is nothing to repair.")


@consortium.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """Say who is connected, what is approved and has run, and what is wrong."""
    from flower_secure.consortium.folders import CoordinatorFolder
    from flower_secure.consortium.status import of_consortium

    show_status(lambda: of_consortium(CoordinatorFolder.at(folder)), as_json)


def show_status(find: Callable[[], "Status"], as_json: bool) -> None:
    """Print a status, and exit with 1 if anything is wrong."""
    from flower_secure.consortium.status import Status

    try:
        found = find()
    except FlowerSecureError as error:
        if not as_json:
            raise
        found = Status(problems=[f"{error}."])
    if as_json:
        echo(json.dumps(found.fields(), indent=2))
    else:
        echo("\n".join([*found.lines, *(f"Problem: {problem}" for problem in found.problems)]))
    if found.problems:
        raise Exit(1)


def _open(folder: Path) -> "CoordinatorFolder":
    from flower_secure.consortium.folders import CoordinatorFolder
    from flower_secure.consortium.records import CoordinatorWitness

    CoordinatorWitness(own := CoordinatorFolder.at(folder)).keep_up()
    return own


def _announce(folder: Path, roster: "Roster") -> None:
    from flower_secure.consortium.wording import describe_members

    echo("\n".join(describe_members(roster)))
    echo(f"Send {folder / 'roster.json'} to each, for `flower-secure site start`.")
    echo("The hospitals must compare this fingerprint among themselves, and not through you:")
    echo(roster.fingerprint)
