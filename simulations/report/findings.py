"""The report's opening sentences. A difference counts only if its whole interval is on one side."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from flower_secure.simulations.report.guarantee import guarantee
from flower_secure.simulations.report.verdict import Finding, Summary, Tone

if TYPE_CHECKING:
    from flower_secure.simulations.report.comparison import Comparison, Rival, SiteAlone
    from flower_secure.simulations.report.evidence import Evidence
    from flower_secure.simulations.report.leakage.canaries import CanaryAudit
    from flower_secure.simulations.report.leakage.membership import Attack


_SMALL_LOSS = 0.01
NO_BETTER = "No: it is no better than chance."


def findings(summary: Summary, evidence: "Evidence | None") -> list[Finding]:
    if evidence is None:
        return [guarantee(summary)]
    return [
        benefit(evidence.comparison),
        *filter(None, [private_benefit(summary, evidence.comparison)]),
        cost(summary, evidence.comparison),
        guarantee(summary),
        leakage(summary, evidence.attack, evidence.control_attack, evidence.canaries),
    ]


def caveats(summary: Summary) -> Iterator[str]:
    if summary["generated_data"]:
        yield "The data are generated: the costs are real, and the scores say nothing of real data."
    if failed := sum(each["error"] is not None for each in summary["history"]):
        yield f"{failed} of {len(summary['history'])} rounds failed and left the model unchanged."
    yield from summary["notes"]


def benefit(comparison: "Comparison") -> Finding:
    question, sites = (
        "Is the joint model better than one that a site keeps to itself?",
        comparison.sites,
    )
    detail = f"Its AUC on the test rows is {comparison.auc.value:.3f}."
    if comparison.auc.side_of(0.5) <= 0:
        return Finding(question, NO_BETTER, f"{detail} A coin toss scores 0.5.", "bad")
    if not sites:
        return Finding(question, "Not measured.", f"{detail} No site was trained alone.")
    overall = [site.overall for site in sites]
    detail += f" Against sites that train alone, with no noise, {_tally(overall)}."
    if at_home := [site.at_home for site in sites if site.at_home]:
        detail += f" On their own test rows, {_tally(at_home)}."
    answer, tone = _answer(sites, overall, comparison.all_sites)
    if tone == "good" and _count_sides(at_home)[2]:
        return Finding(question, "Overall, but not on every site's own rows.", detail)
    return Finding(question, answer, detail, tone)


def private_benefit(summary: Summary, comparison: "Comparison") -> Finding | None:
    question = "Is it better than what a site could publish alone?"
    sites = [site for site in comparison.sites if site.private]
    if not (rivals := [site.private for site in sites if site.private]):
        return None
    aucs = [rival.auc.value for rival in rivals]
    detail = (
        f"Alone, at the same ε of {summary['epsilon']:.3g}, the sites' models score from "
        f"{min(aucs):.3f} to {max(aucs):.3f}. Against them {_tally(rivals)}."
    )
    if comparison.auc.side_of(0.5) <= 0:
        return Finding(question, NO_BETTER, detail, "bad")
    answer, tone = _answer(sites, rivals, comparison.all_sites)
    return Finding(question, answer, detail, tone)


def _answer(
    sites: Sequence["SiteAlone"], rivals: Sequence["Rival"], total: int
) -> tuple[str, Tone]:
    """A count of sites alone would let many small ones outvote those with most of the patients."""
    better, _, worse = _count_sides(rivals)
    sides = [(site.share, rival.gain.side_of(0)) for site, rival in zip(sites, rivals, strict=True)]
    gaining, losing = (sum(share for share, side in sides if side == own) for own in (1, -1))
    if total in (better, worse):
        return ("Yes, for every site.", "good") if better else ("No.", "bad")
    of = f"of {total:,} sites" if len(sites) == total else f"of the {len(sites)} sites compared"
    lost = f"worse for {worse}{f' {of}' * (not better)}, with {losing:.0%} of the patients"
    if not better:
        return (f"No: it is {lost}.", "bad") if worse else ("The test rows cannot tell.", "open")
    won = f"For {better} {of}, with {gaining:.0%} of the patients"
    if worse:
        return f"{won}; {lost}.", "bad"
    return f"{won}.", "good" if gaining > 0.5 else "open"


def cost(summary: Summary, comparison: "Comparison") -> Finding:
    question = "What did privacy cost?" if summary["epsilon"] else "What did federating cost?"
    mark = "pooling all rows with no privacy"
    if (pooled := comparison.pooled) is None:
        detail = f"The AUC is {comparison.auc.value:.3f}, and {mark} gives "
        detail += f"{summary['pooled_auc']:.3f}. No interval was computed for the difference."
        return Finding(question, "Measured only roughly.", detail)
    gain = pooled.gain
    detail = f"The AUC is {comparison.auc.value:.3f}, and {mark} gives {pooled.auc.value:.3f}. "
    span = f"{gain.value:+.3f} (95% interval: {gain.low:+.3f} to {gain.high:+.3f})"
    detail += f"The difference is {span.replace('-', '−')}."
    if summary["epsilon"] and comparison.fedavg:
        # Part of the gap may be that of federated training, and not of the noise.
        detail += f" Federated training with no privacy gives {comparison.fedavg.auc.value:.3f}."
    if gain.side_of(0) < 0:
        lost = f"{-gain.value:.3f}" if gain.value <= -0.0005 else "under 0.001"
        tone: Tone = "bad" if gain.value < -_SMALL_LOSS else "open"
        return Finding(question, f"The model is worse, by {lost} of AUC.", detail, tone)
    if comparison.auc.side_of(0.5) <= 0:
        return Finding(question, "The model is no better than chance.", detail, "bad")
    if gain.side_of(0) > 0:
        return Finding(question, "Nothing: it beat the pooled model.", detail, "good")
    return Finding(question, "No loss that the test rows can show.", detail)


def leakage(
    summary: Summary, attack: "Attack", control: "Attack | None", canaries: "CanaryAudit | None"
) -> Finding:
    question, epsilon = "Does it leak?", summary["epsilon"]
    succeeded = attack.auc.side_of(0.5) > 0
    detail = f"An attack that guesses who was in the training rows scores {attack.auc.value:.3f}"
    detail += (
        ", above the 0.5 of chance." if succeeded else ", not clearly above the 0.5 of chance."
    )
    if not succeeded and control is not None and control.auc.side_of(0.5) <= 0:
        detail += " It also fails on a model with no privacy, so that proves little."
    if canaries is not None:
        detail += f" Planted canaries prove ε ≥ {canaries.control.bound:.2f} without noise"
        if (private := canaries.private) is None:
            return Finding(question, "It can: nothing hides a patient.", f"{detail}.", "bad")
        proven = f"ε ≥ {private.bound:.2f}" if private.bound else "nothing"
        detail += f", and {proven} with it."
        if private.bound > epsilon:
            return Finding(question, "Yes: the audit contradicts the stated ε.", detail, "bad")
    # ε does not promise an AUC of 0.5, only one under e^ε / (1 + e^ε).
    if succeeded and epsilon and attack.auc.high < 1 / (1 + math.exp(-epsilon)):
        return Finding(question, "An attack does better than chance, within what ε allows.", detail)
    if succeeded:
        return Finding(question, "Training rows can be told from test rows.", detail, "bad")
    if canaries is None:
        return Finding(question, "A simple attack found nothing.", detail)
    if canaries.control.bound <= epsilon:
        return Finding(question, "The audit is too weak to test so large an ε.", detail)
    return Finding(question, "The audit found nothing beyond the stated ε.", detail, "good")


def _count_sides(rivals: Sequence["Rival"]) -> tuple[int, int, int]:
    sides = [rival.gain.side_of(0) for rival in rivals]
    return sides.count(1), sides.count(0), sides.count(-1)


def _tally(rivals: Sequence["Rival"]) -> str:
    better, unclear, worse = _count_sides(rivals)
    words = ("it wins for {}", "it loses for {}", "it is too close to call for {}")
    counts = zip(words, (better, worse, unclear), strict=True)
    *most, last = (phrase.format(count) for phrase, count in counts if count)
    return f"{', '.join(most)} and {last}" if most else last
