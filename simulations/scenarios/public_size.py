"""The size that a recipe goes by: the user's figure, or else the patients to one digit."""

from collections.abc import Sequence

from flower_secure.tables.patients import Patients

NOT_COVERED = (
    "The recipe follows the number of training patients to one digit, and ε does not cover that "
    "digit: set public-size to a figure that you may publish."
)
ON_THE_EDGE = (
    "One patient more or fewer would change the rounded number of patients, and so the recipe. "
    "The model may then tell whether that patient is there, whatever ε is: set public-size."
)


def choose(stated: int | None, sites: Sequence[Patients]) -> tuple[int, list[str]]:
    """Give the size, and a warning for the terminal if one patient decides it."""
    if stated is not None:
        return stated, []
    count = sum(site.count_patients() for site in sites)
    below, size, above = (int(float(f"{count + step:.0e}")) for step in (-1, 0, 1))
    return size, [] if below == above else [ON_THE_EDGE]
