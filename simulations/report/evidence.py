"""All that the report measures on rows. Only a simulation has them in one place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.models.problem import Problem, Weights
from flower_secure.simulations.report.baselines import train_baselines
from flower_secure.simulations.report.comparison import Comparison, compare
from flower_secure.simulations.report.leakage.canaries import CanaryAudit, audit_with_canaries
from flower_secure.simulations.report.leakage.membership import Attack, infer_membership
from flower_secure.simulations.report.quality import Quality, assess


@dataclass(frozen=True)
class Evidence:
    """`qualities` has the run's model first, by name. The control is the pooled model."""

    comparison: Comparison
    qualities: Mapping[str, Quality]
    classes: Sequence[str]
    attack: Attack
    control_attack: Attack | None
    takes_canaries: bool
    canaries: CanaryAudit | None


def gather(problem: Problem, settings: Settings, weights: Weights, leakage_audit: bool) -> Evidence:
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
