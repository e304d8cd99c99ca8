"""The fits beside a model, in regression and survival alike: in subgroups, and crude."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from flower_secure.analyses.analysis import Role
from flower_secure.analyses.covariates import Coefficients, Covariate, Covariates, ProductOf
from flower_secure.analyses.disclosure import ESTIMATES, SUBGROUPS, Disclosure, coarse_p
from flower_secure.analyses.estimates import show_p, show_terms
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.models.design import Contrasts, Product, Spline
from flower_secure.report.findings import Forest, Listing
from flower_secure.tables.schema import Column


class Subgroups(BaseModel):
    """The `subgroups` key: the effect `of` one covariate, in the levels of each column of `by`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    of: str
    by: Annotated[tuple[str, ...], Field(min_length=1, max_length=20)]

    def covariates(
        self, listed: Sequence[Covariate], main: Covariates, use: Callable[[str, str, Role], Column]
    ) -> dict[str, list[Covariate]]:
        """For each column of `by`, add it and its product with `of` to the `listed` covariates."""
        term = main.terms.get(of := use("of", self.of, "any").name)
        if term is None or len(term.names) > 1 or _is_crossed(main, of):
            allowed = "a covariate of one term, such as two arms, that is in no product"
            raise SettingError("of", self.of, allowed)
        columns = [use("by", name, "category").name for name in self.by]
        return {by: [*listed, by, ProductOf(product=(of, by))] for by in columns}


def crude_columns(covariates: Covariates, most: int) -> list[str]:
    """Name the plain covariates, whose crude estimates compare with the adjusted ones.

    Each is a fit of its own, so a model of over `most` columns has none.
    """
    names = [column.name for column in covariates.columns]
    return [
        name
        for name in names * (1 < len(names) <= most)
        if not isinstance(covariates.terms[name], Spline) and not _is_crossed(covariates, name)
    ]


def show_subgroups(
    of: str,
    fits: Mapping[str, tuple[Covariates, Coefficients] | AnalysisError],
    disclosure: Disclosure,
    measure: str,
    is_ratio: bool,
    why_withheld: str,
) -> tuple[dict[str, Any], Listing, Forest, list[str]]:
    """Write up the effect `of` a column in each level, from the fit for each column of `by`."""
    data, estimates, tests, warnings = {}, [], {}, []
    for by, fit in fits.items():
        if isinstance(fit, AnalysisError):
            warnings.append(f"There are no subgroups by {by!r}: {fit}.")
            continue
        terms, found = fit[0].terms, fit[1]
        levels, crossed = terms[by], terms[f"{of} × {by}"].names
        assert isinstance(levels, Contrasts)
        names = [f"{by}: {levels.column.levels[code]}" for code in levels.levels]
        picks = np.array([[1, *(name == each for each in levels.names)] for name in names])
        combined = found.of([*terms[of].names, *crossed]).combined(names, picks)
        effects, p = combined.printed(disclosure, SUBGROUPS), found.of(crossed).joint_p()
        p = coarse_p(p) if {ESTIMATES, SUBGROUPS} & {*disclosure.gives_way} else p
        if p is None:
            warnings.append(f"Some subgroups by {by!r} have no estimate, since {why_withheld}.")
        data[by] = {"terms": [each.as_data() for each in effects], "interaction_p": p}
        estimates += effects
        tests[names[0]] = "" if p is None else show_p(p)
    effect = next((f[0].terms[of].names[0] for f in fits.values() if isinstance(f, tuple)), of)
    note = f"Each is the estimate for {effect}, from the model with its product with that column."
    listing, forest = show_terms(
        estimates, measure, is_ratio, "subgroups", note, beside={"Interaction p": tests}
    )
    title = f"{measure}s in subgroups"
    return data, replace(listing, title=title), replace(forest, title=title), warnings


def _is_crossed(covariates: Covariates, name: str) -> bool:
    terms = covariates.terms
    return any(terms[name] in (t.first, t.second) for t in terms.values() if isinstance(t, Product))
