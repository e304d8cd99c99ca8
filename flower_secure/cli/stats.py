"""`flower-secure stats`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from flower_secure.cli.options import Encoding, OneRowPerPatient
from flower_secure.errors import SettingError


def stats(
    files: Annotated[list[Path], Argument(help="One file a site, or one with a site column.")],
    schema: Annotated[
        Path | None, Option(metavar="FILE", show_default="drafted from the files")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="COL", help="Repeatable.", show_default="all")
    ] = None,
    by: Annotated[str | None, Option(metavar="COL", help="A category to group by.")] = None,
    bins: Annotated[int, Option(help="Parts of each number's range.")] = 5,
    min_cell: Annotated[int, Option(help="Suppress what rests on fewer patients.")] = 10,
    epsilon: Annotated[float | None, Option(help="ε of all the figures together.")] = None,
    exact: Annotated[bool, Option("--exact", help="No noise, and so no ε.")] = False,
    delta: Annotated[float, Option(help="δ of all the figures together.")] = 1e-5,
    ledger: Annotated[
        Path | None, Option(metavar="DIR", help="The sites' ledgers, as for simulate.")
    ] = None,
    ledger_cap: Annotated[
        float | None, Option(help="The cap of new ledgers.", show_default="ε")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write a CSV file.")] = None,
    encoding: Encoding = None,
    patient_column: Annotated[
        str | None, Option(metavar="COL", help="For a draft: tells which rows are one patient's.")
    ] = None,
    one_row_per_patient: OneRowPerPatient = False,
) -> None:
    """Joint counts, means, variances, histograms and incidence, through the secure sum."""
    from flower_secure.analyses.statistics import Question
    from flower_secure.files import require_replaceable
    from flower_secure.simulations.launch import joint_statistics
    from flower_secure.simulations.ledgers import ledger_files
    from flower_secure.tables.database import running_queries_once
    from flower_secure.tables.drafting import draft_schema
    from flower_secure.tables.export import write_csv
    from flower_secure.tables.identifiers import require_separate_patients
    from flower_secure.tables.schema import load_schema
    from flower_secure.tables.sites import read_sites

    question = Question(
        columns=tuple(column or ()),
        by=by,
        bins=bins,
        min_cell=min_cell,
        epsilon=epsilon,
        delta=delta,
        exact=exact,
    )
    with running_queries_once():
        if schema is None:
            agreed = draft_schema(files, encoding=encoding, patient_column=patient_column)
        elif patient_column is None:
            agreed = load_schema(schema)
        else:
            raise SettingError("patient-column", patient_column, "left out: put it in the schema")
        agreed = agreed.model_copy(update={"encoding": encoding or agreed.encoding})
        sites = read_sites(files, agreed)
    how = (
        "name it with --patient-column" if schema is None else "make it the schema's patient_column"
    )
    for site in () if one_row_per_patient else sites:
        require_separate_patients(site.path, site.repeated_id, how)
    for note in (note for site in sites for note in site.notes):
        echo(note, err=True)
    if out is not None:
        ledgers = [] if ledger is None else ledger_files(ledger, len(sites))
        require_replaceable(out, [*files, schema, *ledgers])
    figures = joint_statistics.statistics_of(sites, question, ledger, ledger_cap)
    frame = joint_statistics.as_frame(figures)
    lines = [frame.to_string(index=False), *joint_statistics.describe(sites, question)]
    try:
        if out is not None:
            write_csv(out, frame)
    finally:  # The figures are paid for, so a failure of one copy must not cost the other.
        echo("\n".join(lines))
