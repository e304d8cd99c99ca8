"""A training's report, as far as a coordinator knows: what ε is worth, and who was trusted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from flower_secure.files import write_output
from flower_secure.report.findings import Columns
from flower_secure.report.page import REPORT_FILE, render
from flower_secure.training.choices import SUM_NOISES

Summary = Mapping[str, Any]
Tone = Literal["good", "open", "bad"]

_LARGE_EPSILON, _EMPTY_EPSILON, _EMPTY_DELTA = 4, 10, 0.01


@dataclass(frozen=True)
class Verdict:
    """One of the answers with which a report opens."""

    question: str
    answer: str
    detail: str
    tone: Tone = "open"


def write_report(
    folder: Path,
    summary: Summary,
    template: str = "training.html",
    verdicts: Sequence[Verdict] = (),
    **parts: Any,
) -> Path:
    """Write the page. A simulation gives its own verdicts, and a template that extends this one."""
    rounds = [str(each["round"]) for each in summary["history"]]
    spent = [each["epsilon"] or 0 for each in summary["history"]]
    page = render(
        template,
        summary=summary,
        verdicts=verdicts or [guarantee(summary)],
        caveats=list(_caveats(summary)),
        spending=Columns("ε after each round", "ε after round", rounds, spent),
        parties=_parties(summary),
        holds_against=_holds_against(summary),
        **parts,
    )
    write_output(folder / REPORT_FILE, page)
    return folder / REPORT_FILE


def _caveats(summary: Summary) -> Iterator[str]:
    if summary["generated_data"]:
        yield "The data are generated: the costs are real, and the scores say nothing of real data."
    if failed := sum(each["error"] is not None for each in summary["history"]):
        yield f"{failed} of {len(summary['history'])} rounds failed and left the model unchanged."
    yield from summary["notes"]


def guarantee(summary: Summary) -> Verdict:
    """Say what the run's ε is worth. It is green only if nothing is known to weaken it."""
    question, settings = "What is guaranteed?", summary["settings"]
    plain = settings["aggregation"] == "plain"
    sees = "every site's update" if plain else "only sums of the sites' updates"
    detail = f"The coordinator saw {sees}."
    if is_pair := not plain and len(summary["sites"]) == 2:
        detail += " With two sites, each can work out the other's update."
    if summary["epsilon"] is None:
        answer = "Nothing about the model: it had no noise, and may reveal patients."
        return Verdict(question, answer, detail, "bad")
    answer = (
        f"ε = {summary['epsilon']:.3g}, δ = {summary['delta']:g}, per {summary['privacy_unit']}."
    )
    weaknesses = dict(_weaknesses(summary))
    detail = " ".join([f"This holds against {_holds_against(summary)}.", detail, *weaknesses])
    if (against_any := summary.get("epsilon_any_update")) is not None:
        detail += (
            " That ε compares a device's update with one of zero. Against any other update it is "
            f"{against_any:.3g}."
        )
    if (twice := summary.get("epsilon_at_two_sites")) is not None:
        detail += f" A patient whom two sites hold has ε = {twice:.2f} in all."
    is_trusting = (
        plain or is_pair or settings["noise"] == "central" or (against_any or 0) > _LARGE_EPSILON
    )
    tone: Tone = "open" if weaknesses or is_trusting else "good"
    return Verdict(question, answer, detail, "bad" if "bad" in weaknesses.values() else tone)


def _holds_against(summary: Summary) -> str:
    noise, colluders = summary["settings"]["noise"], summary["settings"]["colluders"]
    if noise == "local":
        return "everyone, the coordinator included"
    if noise == "central":
        return "those who get the model, but not against the coordinator"
    if not colluders:
        return "the coordinator and whoever gets the model, but not against a site that took part"
    sites = "any one site" if colluders == 1 else f"any {colluders} sites"
    return f"whoever gets the model, and against the coordinator together with {sites}"


def _weaknesses(summary: Summary) -> Iterator[tuple[str, Tone]]:
    epsilon, delta, size = summary["epsilon"], summary["delta"], summary.get("public_size")
    if epsilon > _EMPTY_EPSILON:
        yield "So large an ε guarantees next to nothing.", "bad"
    elif epsilon > _LARGE_EPSILON:
        yield "So large an ε guarantees little.", "open"
    if delta >= _EMPTY_DELTA or delta * (size or 0) >= 1:
        yield "This δ is so large that it allows for some records to be revealed outright.", "bad"
    elif delta * (size or 0) > 0.1:
        yield f"δ should be well under 1 in {size:,}, the rough number of those protected.", "open"
    if summary["privacy_unit"].startswith(("row", "image")):
        yield "A patient with several rows or images has less protection.", "open"
    if summary.get("drafted_schema"):
        yield "The schema was drafted from the rows, and ε does not cover what it shows.", "open"


class Party(NamedTuple):
    """Who saw what in a run, and what they were trusted to do."""

    name: str
    saw: str
    trusted: str


def _parties(summary: Summary) -> Iterator[Party]:
    settings = summary["settings"]
    aggregation, noise = settings["aggregation"], settings["noise"]
    is_pinned = summary["trust_level"] == "pinned"
    if aggregation == "plain":
        saw, trusted = "Every site's update and weight", "To keep the updates to itself"
    else:
        saw = "The sum of each round, who took part and for how long"
        if noise not in SUM_NOISES:
            saw += ", and rough counts of the updates' magnitudes"
        trusted = "To follow the protocol, and hand out the sites' keys unchanged"
        if is_pinned:
            trusted = "Not with the updates: the sites check its requests against their roster"
    if noise == "central":
        trusted += "; to add the noise, and reveal no sum without it"
    yield Party("The coordinator", saw, trusted)

    trusted = "To report its work truthfully"
    if noise == "local":
        trusted += ", and to add its own noise"
    if noise == "distributed":
        trusted += ", and to add its share of the noise. Sites that may take theirs out again: "
        trusted += str(settings["colluders"])
    if aggregation == "secret-share":
        trusted += ". Too few side with the coordinator to rebuild another's mask"
    yield Party("Each site", "Its own rows, and the model of each round", trusted)

    if aggregation == "paillier":
        trusted = "To forget the key, and not side with the coordinator"
        dealer = "The dealer, at the key ceremony" if is_pinned else "The dealer, one of the sites"
        yield Party(dealer, "The whole key, while making it", trusted)
        usual = "the ceremony's threshold" if is_pinned else "a majority"
        enough = usual if settings["threshold"] == "auto" else settings["threshold"]
        trusted = f"That fewer than {enough} of them side with the coordinator"
        yield Party("The key holders", "A share of the key, and the encrypted sum", trusted)
    if settings["scheme"] == "lattice":
        yield Party("The lattice scheme", "", "That Ring-LWE is hard, as well as Paillier")

    if noise == "off":
        yield Party("Whoever gets the model", "A model without noise", "Not to attack it")
    else:
        yield Party(
            "Whoever gets the model", "A model with noise", "Nothing: ε limits what it shows"
        )
