"""The report's opening sentences. A difference counts only if its whole interval is on one side."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from flower_secure.simulations.report.comparison import Comparison, Rival
    from flower_secure.simulations.report.evidence import Evidence
    from flower_secure.simulations.report.leakage.canaries import CanaryAudit
    from flower_secure.simulations.report.leakage.membership import Attack

Summary = Mapping[str, Any]
Tone = Literal["good", "open", "bad"]

HOLDS_AGAINST = {
    "local": "everyone, the coordinator included",
    "distributed": "those who see no more than the secure sum",
    "central": "those who get the model, but not against the coordinator",
}


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    detail: str
    tone: Tone = "open"


def findings(summary: Summary, evidence: "Evidence | None") -> list[Finding]:
    if evidence is None:
        return [guarantee(summary)]
    return [
        benefit(evidence.comparison),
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
    question, sites = "Is the joint model better than a site's own?", comparison.sites
    detail = f"Its AUC on the test rows is {comparison.auc.value:.3f}."
    if not sites:
        return Finding(question, "Not measured.", f"{detail} No site was trained alone.")
    overall = [site.overall for site in sites]
    detail += f" Against sites that train alone, with no privacy, {_tally(overall)}."
    if at_home := [site.at_home for site in sites if site.at_home]:
        detail += f" On their own test rows, {_tally(at_home)}."
    better, _, worse = _count_sides(overall)
    if worse:
        answer = f"For {better} of {len(sites)} sites, and worse for {worse}."
        if not better:
            answer = f"Not clearly for any site, and worse for {worse}."
        return Finding(question, "No." if worse == len(sites) else answer, detail, "bad")
    if not better:
        return Finding(question, "The test rows cannot tell.", detail)
    if _count_sides(at_home)[2]:
        return Finding(question, "Overall, but not on every site's own rows.", detail)
    answer = "Yes." if better == len(sites) else f"For {better} of {len(sites)} sites."
    return Finding(question, answer, detail, "good")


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
        return Finding(question, f"The model is worse, by {lost} of AUC.", detail, "bad")
    if gain.side_of(0) > 0:
        return Finding(question, "Nothing: it beat the pooled model.", detail, "good")
    return Finding(question, "No loss that the test rows can show.", detail)


def guarantee(summary: Summary) -> Finding:
    question, settings = "What is guaranteed?", summary["settings"]
    plain = settings["aggregation"] == "plain"
    sees = "every site's update" if plain else "only sums of the sites' updates"
    detail = f"The coordinator saw {sees}."
    if not plain and len(summary["sites"]) == 2:
        detail += " With two sites, each can work out the other's update."
    if summary["epsilon"] is None:
        answer = "Nothing about the model: it had no noise, and may reveal patients."
        return Finding(question, answer, detail, "bad")
    answer = (
        f"ε = {summary['epsilon']:.3g}, δ = {summary['delta']:g}, per {summary['privacy_unit']}."
    )
    detail = f"This holds against {HOLDS_AGAINST[settings['noise']]}. {detail}"
    return Finding(question, answer, detail, "open" if plain else "good")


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
