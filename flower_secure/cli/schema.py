"""`flower-secure schema`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from flower_secure.cli.options import DecimalMark, Encoding
from flower_secure.errors import FileError, SettingError

if TYPE_CHECKING:
    from flower_secure.tables.table import Table


def schema(
    files: Annotated[
        list[Path], Argument(help="CSV, TSV, xlsx, Parquet, SAS, Stata or SPSS files.")
    ],
    label: Annotated[str | None, Option(metavar="COL", help="The column to predict.")] = None,
    positive: Annotated[
        list[str] | None,
        Option(metavar="VALUE", help="A positive label, or a comparison like '>0'. Repeatable."),
    ] = None,
    patient_column: Annotated[
        str | None, Option(metavar="COL", help="Tells which rows are one patient's.")
    ] = None,
    site_column: Annotated[str | None, Option(metavar="COL", help="Names each row's site.")] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to leave out. Repeatable.")
    ] = None,
    names: Annotated[
        str | None, Option(metavar="A,B,...", help="The columns of files without a header.")
    ] = None,
    decimal: DecimalMark = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The new schema.", show_default="standard output")
    ] = None,
    check: Annotated[
        Path | None, Option(metavar="SCHEMA", help="Draft nothing: check the files against this.")
    ] = None,
    encoding: Encoding = None,
    one_row_a_patient: Annotated[
        bool, Option("--one-row-a-patient", help="Merge a patient's rows, such as REDCap's events.")
    ] = False,
) -> None:
    """Draft a schema for review from a site's tables, or check tables against a schema."""
    from flower_secure.files import require_writable, write_atomically
    from flower_secure.tables.drafting import describe_draft, draft_schema
    from flower_secure.tables.missing_codes import require_decided
    from flower_secure.tables.schema import load_schema, schema_text
    from flower_secure.tables.sites import read_sites, require_classes

    if check is not None:
        if any(
            (
                label,
                positive,
                patient_column,
                site_column,
                drop,
                names,
                decimal,
                out,
                one_row_a_patient,
            )
        ):
            raise SettingError("check", str(check), "the only option: the schema holds the rest")
        agreed = load_schema(check)
        agreed = agreed.model_copy(update={"encoding": encoding or agreed.encoding})
        sites = read_sites(files, agreed)
        for site in sites:
            for note in site.notes:
                echo(note, err=True)
        if agreed.label:
            require_classes(sites)
        for site in sites:
            echo(_describe_site(site))
        return
    if out is not None:
        if out.exists():
            raise FileError(f"{out} exists already, and is not overwritten")
        require_writable(out)
    draft = draft_schema(
        files,
        label=label,
        positive=positive or (),
        patient_column=patient_column,
        site_column=site_column,
        drop=drop or (),
        names=[name.strip() for name in names.split(",")] if names else (),
        decimal=decimal,
        encoding=encoding,
        one_row_a_patient=one_row_a_patient,
    )
    if out is None:
        echo(schema_text(draft).encode(), nl=False)
    else:
        write_atomically(out, schema_text(draft).encode())
    echo(describe_draft(draft), err=True)
    require_decided(column for column in draft.columns if column.is_read)


def _describe_site(site: "Table") -> str:
    import numpy as np

    from flower_secure.tables.features import digest, feature_names

    parts = [f"{len(site):,} rows", f"{site.count_patients():,} patients"]
    if site.schema.label:
        counts = np.bincount(site.labels(), minlength=len(site.schema.classes))
        parts.append("classes " + " / ".join(f"{count:,}" for count in counts))
    parts += [f"{len(feature_names(site.schema))} features", f"digest {digest(site)}"]
    return f"Site {site.name!r}: {', '.join(parts)}"
