"""The coordinator's course through a study, however its sums travel."""

from collections.abc import Callable, Sequence

from flower_secure.analyses.programme import AddUp
from flower_secure.analyses.study.study import Study, as_findings
from flower_secure.errors import RoundError
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Ask, Sum


def conduct(
    study: Study, add_up: AddUp, show: Callable[[str], object]
) -> tuple[dict[str, Findings], int]:
    """Have every site admit the whole plan, then run it. Return the findings, and the sums taken.

    The asks follow from the earlier totals alone, and sites repeat what they have sent. So a study
    that was interrupted resumes by starting again under the same execution.
    """
    try:
        add_up([])
    except RoundError as error:
        detail = f"not every site admits the whole plan, so nothing was spent ({error.args[1]})"
        raise RoundError("not-admitted", detail) from None
    sums = 0

    def counted(asks: Sequence[Ask]) -> Sequence[Sum]:
        nonlocal sums
        totals = add_up(asks)
        sums += 1
        names = ", ".join(dict.fromkeys(ask.analysis for ask in asks))
        show(f"Sum {sums} of at most {study.most_sums}: {names}")
        return totals

    return as_findings(study.run(counted)), sums
