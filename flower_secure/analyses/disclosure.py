"""What an exact study may print: no figure that rests on fewer patients than `min-cell`."""

from flower_secure.errors import AnalysisError

PATIENTS_A_TERM = 3


def is_small(count: float, least: int) -> bool:
    """Tell whether a count of patients must be hidden. Nobody at all may be shown."""
    return 0 < round(count) < least


def require_patients(count: float, least: int, what: str, advice: str) -> None:
    """Stop an analysis unless enough patients have `what`."""
    if not count:
        raise AnalysisError(f"no patient in the model has {what}: {advice}")
    if is_small(count, least):
        raise AnalysisError(f"fewer than {least} patients (min-cell) have {what}: {advice}")


def require_room_for_terms(patients: float, terms: int) -> None:
    """Stop a model with so many terms that it could reproduce its patients."""
    if PATIENTS_A_TERM * terms > patients:
        raise AnalysisError(
            f"{terms} terms are too many, since each needs {PATIENTS_A_TERM} patients: use fewer "
            "covariates"
        )
