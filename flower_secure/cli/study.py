"""`flower-secure study`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from flower_secure.cli.consortium import TIMEOUT_SECONDS, Anew, Timeout, run
from flower_secure.cli.options import OneRowPerPatient, PassphraseFile
from flower_secure.errors import SettingError
from flower_secure.files import refuse_url


def study(
    plan: Annotated[Path, Argument(help="The study's plan, a TOML file.")],
    data: Annotated[
        list[Path] | None,
        Option(metavar="FILE...", help="Rehearse on these: one table, or one for each hospital."),
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the results.")] = Path("out"),
    ledger: Annotated[
        Path | None,
        Option(metavar="DIR", help="Folder that keeps the rehearsal's ledgers, as for simulate."),
    ] = None,
    ledger_cap: Annotated[
        float | None, Option(help="The cap of new ledgers.", show_default="the plan's ε")
    ] = None,
    one_row_per_patient: OneRowPerPatient = False,
    consortium: Annotated[
        Path | None, Option(metavar="DIR", help="Run it at the hospitals of this consortium.")
    ] = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    anew: Anew = False,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Run a clinical study: Table 1, odds ratios, survival, and a validated risk model."""
    for path in data or ():
        refuse_url(path)
    if consortium is not None:
        own = {"data": data, "ledger": ledger, "ledger-cap": ledger_cap}
        for flag, value in (own | {"one-row-per-patient": one_row_per_patient}).items():
            if value:
                raise SettingError(flag, str(value), "left out, since each hospital has its own")
        return run(consortium, plan, out, "", timeout, anew, passphrase_file)
    from flower_secure.analyses import rehearse_study
    from flower_secure.report.page import REPORT_FILE

    result = rehearse_study(
        plan,
        data or [],
        out=out,
        ledger=ledger,
        ledger_cap=ledger_cap,
        one_row_per_patient=one_row_per_patient,
        show=echo,
    )
    echo(f"The report is {(out / REPORT_FILE).absolute()}")
    for name, error in result.errors.items():
        echo(f"flower-secure: {name}: {error}", err=True)
    if result.errors:
        raise Exit(1)
