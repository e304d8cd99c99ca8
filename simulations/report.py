"""What a simulation adds to the report, since it has all the rows in one place.

In the opening verdicts, a difference counts only if its whole interval is on one side.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file
from threadpoolctl import threadpool_limits

from flower_secure.report.findings import Curves, Line
from flower_secure.simulations.baselines import train_baselines
from flower_secure.simulations.comparison import (
    FALSE_POSITIVE_RATES,
    Comparison,
    Quality,
    Rival,
    SiteAlone,
    assess,
    compare,
)
from flower_secure.simulations.leakage import (
    FALSE_ALARM_RATES,
    Attack,
    CanaryAudit,
    audit_with_canaries,
    infer_membership,
)
from flower_secure.training.output import MODEL_FILE, read_summary
from flower_secure.training.problem import Problem, Weights
from flower_secure.training.report import (
    Summary,
    Tone,
    Verdict,
    guarantee,
    write_report,
)
from flower_secure.training.settings import Settings

_SMALL_LOSS = 0.01
NO_BETTER = "No: it is no better than chance."


@dataclass(frozen=True)
class Evidence:
    """All that is measured on rows. `qualities` go by name, and the control is the pooled model."""

    comparison: Comparison
    qualities: Mapping[str, Quality]
    classes: Sequence[str]
    attack: Attack
    control_attack: Attack | None
    takes_canaries: bool
    canaries: CanaryAudit | None


def _gather(
    problem: Problem, settings: Settings, weights: Weights, leakage_audit: bool
) -> Evidence:
    baselines = train_baselines(problem, settings, sum(each.size for each in weights.values()))
    models = {"This run": weights, "Pooled": baselines.pooled, "Plain FedAvg": baselines.fedavg}
    qualities = {
        name: assess(problem.model.logits(each, problem.test.features), problem.test.labels)
        for name, each in models.items()
        if each is not None
    }
    count = len(qualities["This run"].confusion)
    unnamed = ["Negative", "Positive"] if count == 2 else [f"Class {n}" for n in range(count)]
    takes_canaries = settings.preset.unit == "patient" and not settings.has_backbone
    return Evidence(
        comparison=compare(problem, weights, baselines),
        qualities=qualities,
        classes=problem.classes or unnamed,
        attack=infer_membership(problem, weights),
        control_attack=infer_membership(problem, baselines.pooled) if baselines.pooled else None,
        takes_canaries=takes_canaries,
        canaries=audit_with_canaries(problem, settings)
        if leakage_audit and takes_canaries
        else None,
    )


def complete_report(
    folder: Path, problem: Problem, settings: Settings, leakage_audit: bool
) -> Path:
    """Measure the model that was delivered. Nothing in the folder changes but the report."""
    with threadpool_limits(1):  # On busy cores, BLAS threads mostly wait for each other.
        evidence = _gather(problem, settings, load_file(folder / MODEL_FILE), leakage_audit)
    summary = read_summary(folder)
    verdicts, parts = _verdicts(summary, evidence), _measured(evidence)
    return write_report(folder, summary, "simulation.html", verdicts, evidence=evidence, **parts)


def _verdicts(summary: Summary, evidence: Evidence) -> list[Verdict]:
    return [
        benefit(evidence.comparison),
        *filter(None, [private_benefit(summary, evidence.comparison)]),
        cost(summary, evidence.comparison),
        guarantee(summary),
        leakage(summary, evidence.attack, evidence.control_attack, evidence.canaries),
    ]


def benefit(comparison: Comparison) -> Verdict:
    question, sites = (
        "Is the joint model better than one that a site keeps to itself?",
        comparison.sites,
    )
    detail = f"Its AUC on the test rows is {comparison.auc.value:.3f}."
    if comparison.auc.side_of(0.5) <= 0:
        return Verdict(question, NO_BETTER, f"{detail} A coin toss scores 0.5.", "bad")
    if not sites:
        return Verdict(question, "Not measured.", f"{detail} No site was trained alone.")
    overall = [site.overall for site in sites]
    detail += f" Against sites that train alone, with no noise, {_tally(overall)}."
    if at_home := [site.at_home for site in sites if site.at_home]:
        detail += f" On their own test rows, {_tally(at_home)}."
    answer, tone = _answer(sites, overall, comparison.all_sites)
    if tone == "good" and _count_sides(at_home)[2]:
        return Verdict(question, "Overall, but not on every site's own rows.", detail)
    return Verdict(question, answer, detail, tone)


def private_benefit(summary: Summary, comparison: Comparison) -> Verdict | None:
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
        return Verdict(question, NO_BETTER, detail, "bad")
    answer, tone = _answer(sites, rivals, comparison.all_sites)
    return Verdict(question, answer, detail, tone)


def _answer(sites: Sequence[SiteAlone], rivals: Sequence[Rival], total: int) -> tuple[str, Tone]:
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


def cost(summary: Summary, comparison: Comparison) -> Verdict:
    question = "What did privacy cost?" if summary["epsilon"] else "What did federating cost?"
    mark = "pooling all rows with no privacy"
    if (pooled := comparison.pooled) is None:
        detail = f"The AUC is {comparison.auc.value:.3f}, and {mark} gives "
        detail += f"{summary['pooled_auc']:.3f}. No interval was computed for the difference."
        return Verdict(question, "Measured only roughly.", detail)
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
        return Verdict(question, f"The model is worse, by {lost} of AUC.", detail, tone)
    if comparison.auc.side_of(0.5) <= 0:
        return Verdict(question, "The model is no better than chance.", detail, "bad")
    if gain.side_of(0) > 0:
        return Verdict(question, "Nothing: it beat the pooled model.", detail, "good")
    return Verdict(question, "No loss that the test rows can show.", detail)


def leakage(
    summary: Summary, attack: Attack, control: Attack | None, canaries: CanaryAudit | None
) -> Verdict:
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
            return Verdict(question, "It can: nothing hides a patient.", f"{detail}.", "bad")
        proven = f"ε ≥ {private.bound:.2f}" if private.bound else "nothing"
        detail += f", and {proven} with it."
        if private.bound > epsilon:
            return Verdict(question, "Yes: the audit contradicts the stated ε.", detail, "bad")
    # ε does not promise an AUC of 0.5, only one under e^ε / (1 + e^ε).
    if succeeded and epsilon and attack.auc.high < 1 / (1 + math.exp(-epsilon)):
        return Verdict(question, "An attack does better than chance, within what ε allows.", detail)
    if succeeded:
        return Verdict(question, "Training rows can be told from test rows.", detail, "bad")
    if canaries is None:
        return Verdict(question, "A simple attack found nothing.", detail)
    if canaries.control.bound <= epsilon:
        return Verdict(question, "The audit is too weak to test so large an ε.", detail)
    return Verdict(question, "The audit found nothing beyond the stated ε.", detail, "good")


def _count_sides(rivals: Sequence[Rival]) -> tuple[int, int, int]:
    sides = [rival.gain.side_of(0) for rival in rivals]
    return sides.count(1), sides.count(0), sides.count(-1)


def _tally(rivals: Sequence[Rival]) -> str:
    better, unclear, worse = _count_sides(rivals)
    words = ("it wins for {}", "it loses for {}", "it is too close to call for {}")
    counts = zip(words, (better, worse, unclear), strict=True)
    *most, last = (phrase.format(count) for phrase, count in counts if count)
    return f"{', '.join(most)} and {last}" if most else last


def _measured(evidence: Evidence) -> dict[str, Any]:
    comparison = evidence.comparison
    at_sites = [site.overall for site in comparison.sites]
    rivals = [each for each in (comparison.pooled, comparison.fedavg, *at_sites) if each]
    aucs = [comparison.auc, *(rival.auc for rival in rivals)]
    at_home = [site.at_home for site in comparison.sites if site.at_home]
    private = [site.private for site in comparison.sites if site.private]
    qualities = evidence.qualities.items()
    rocs = [Line(n, [0, *FALSE_POSITIVE_RATES], [0, *q.true_positive_rates]) for n, q in qualities]
    bins = [Line(name, [*each.predicted], [*each.observed]) for name, each in qualities]
    curves = partial(Curves, diagonal=True, percent=True, dashed=True)
    return {
        "roc": curves("ROC", "False positives", "True positives", rocs),
        "calibration": curves("Calibration", "Predicted", "Observed", bins, dots=True),
        "auc_scale": (min(a.low for a in aucs) - 0.005, max(a.high for a in aucs) + 0.005),
        "gain_scales": [*map(_around_zero, (at_sites, at_home, private))],
        "false_alarm_rates": FALSE_ALARM_RATES,
    }


def _around_zero(rivals: list[Rival]) -> tuple[float, float]:
    ends = [0.0, *(end for each in rivals for end in (each.gain.low, each.gain.high))]
    return min(ends) - 0.002, max(ends) + 0.002
