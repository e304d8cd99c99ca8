"""The kinds of analysis, by the name that selects them."""

from typing import Any

from flower_secure.analyses.analysis import Analysis
from flower_secure.analyses.cohort import Cohort
from flower_secure.analyses.describe.analysis import Describe
from flower_secure.analyses.prediction.analysis import Prediction
from flower_secure.analyses.regression.analysis import Regression
from flower_secure.analyses.survival.analysis import Survival
from flower_secure.analyses.validation import Validation

COHORT, VALIDATION = "(cohort)", "validation"

KINDS: dict[str, type[Analysis[Any]]] = {
    COHORT: Cohort,
    "prediction": Prediction,
    "regression": Regression,
    "describe": Describe,
    "survival": Survival,
    VALIDATION: Validation,
}


def study_kinds() -> dict[str, type[Analysis[Any]]]:
    """List the kinds that a study's plan may name."""
    return {name: kind for name, kind in KINDS.items() if name != COHORT}
