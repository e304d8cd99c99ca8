"""Divide tables among sites, and each site's patients into training and test rows.

A patient's site and side depend on that patient alone. So no size or share is exact, and a site may
have no rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.files import require_distinct
from flower_secure.setting_checks import require_count
from flower_secure.tables.features import encode
from flower_secure.tables.limits import VIRTUAL_SITES
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.patients import Patients, hold_out_by_lot
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table, read_table

# Up to so many sites are too few to point to a wrong schema.
_FEW = 10


def read_sites(files: Sequence[Path], schema: Schema) -> list[Table]:
    """Make a site of each file, or of each value in the site column. No patient is at two."""
    require_distinct(files)
    return as_sites([read_table(path, schema) for path in files], schema)


def as_sites(tables: Sequence[Table], schema: Schema) -> list[Table]:
    """Do as `read_sites` does, with files that are read already."""
    sites = [site for table in tables for site in _by_site_column(table)]
    names = [site.name.casefold() for site in sites]
    for number, site in enumerate(sites):
        if names.count(site.name.casefold()) > 1:
            if schema.site_column:
                raise FileError(f"{_place(site)}: this site is in two files: join its rows in one")
            sites[number] = replace(site, name=f"{site.name} ({number + 1})")
    if schema.patient_column and schema.patient_ids == "shared":
        sites = _keep_at_first_site(sites)
    return sites


def divide(table: Table, sites: int, seed: int, skew: float | None = None) -> list[Table]:
    """Deal one table's patients to virtual sites, evenly or with a skew in their labels.

    `skew` is the α of a Dirichlet distribution, from which each class draws its sites' shares:
    0.1 is strong and 10 is slight. A patient counts as the class of their first row.
    """
    require_count("sites", sites)
    if skew is not None and not 0 < skew < np.inf:
        raise SettingError("skew", skew, "a number above 0")
    lots = draw_lots(table, f"site {seed}")
    site_of = (lots * sites).astype(np.intp)
    if skew is not None:
        classes = table.first_rows().labels()[pd.factorize(table.patients)[0]]
        generator = np.random.default_rng(seed)
        # The schema's classes, since one patient may be all that the rows have of a class.
        for label in range(len(table.schema.classes)):
            bounds = generator.dirichlet(np.full(sites, skew)).cumsum()[:-1]
            site_of[classes == label] = np.searchsorted(bounds, lots[classes == label], "right")
    return _part(table, site_of, [f"site {number + 1}" for number in range(sites)])


def split(site: Table, seed: int) -> tuple[Patients, Patients]:
    """Return a site's encoded training and test rows, with each patient on one side."""
    return hold_out_by_lot(encode(site), draw_lots(site, f"side {seed}"))


def require_classes(sites: Sequence[Table]) -> None:
    """Refuse a label with one class at all sites together. A single site may have only one."""
    if len(np.unique(np.concatenate([site.labels() for site in sites]))) < 2:
        files = ", ".join(dict.fromkeys(str(site.path) for site in sites))
        raise FileError(
            f"{files}, column {sites[0].schema.label!r}: every row has the same class, "
            "so there is nothing to learn"
        )


def _place(site: Table) -> str:
    column = site.schema.site_column
    return f"{site.path}, row {site.rows[0]}, column {column!r}" if column else str(site.path)


def _by_site_column(table: Table) -> list[Table]:
    if table.sites is None:
        return [table]
    sites = table.sites.remove_unused_categories()
    count = len(sites.categories)
    if count > min(max(len(table) // 2, _FEW), VIRTUAL_SITES):
        raise FileError(f"{_place(table)}: it has {count:,} values, too many to be the sites")
    return _part(table, sites.codes, sites.categories.tolist())


def _part(table: Table, site_of: NDArray[np.intp], names: list[str]) -> list[Table]:
    """The first part carries the file's notes, so that each is shown once."""
    bounds = np.cumsum(np.bincount(site_of, minlength=len(names)))[:-1]
    groups = np.split(np.argsort(site_of, kind="stable"), bounds)
    return [
        replace(table.take(rows), name=name, notes=() if number else table.notes)
        for number, (name, rows) in enumerate(zip(names, groups, strict=True))
    ]


def _keep_at_first_site(sites: list[Table]) -> list[Table]:
    sizes = [len(site) for site in sites]
    site_of = pd.Series(np.repeat(np.arange(len(sites)), sizes))
    first = site_of.groupby(np.concatenate([site.patients for site in sites])).transform("min")
    kept = []
    for site, again in zip(
        sites, np.split((first != site_of).to_numpy(), np.cumsum(sizes)[:-1]), strict=True
    ):
        if again.any():
            place = (
                f"{site.path}, row {site.rows[again.argmax()]}, "
                f"column {site.schema.patient_column!r}"
            )
            if site.schema.at_several_sites is None:
                raise FileError(
                    f"{place}: the patient is at another site too ({again.sum():,} rows). If each "
                    'site numbers its own patients, put patient_ids = "local" in the schema. To '
                    'keep such a patient at the first site alone, put at_several_sites = "first"'
                )
            note = f"{place}: the patient is at another site, so left out ({again.sum():,} rows)"
            site = replace(site.take(np.flatnonzero(~again)), notes=(*site.notes, note))
        kept.append(site)
    return kept
