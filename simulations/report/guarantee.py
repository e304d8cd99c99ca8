"""What a run's ε is worth. It is shown green only if nothing is known to weaken it."""

from collections.abc import Iterator

from flower_secure.simulations.report.verdict import Finding, Summary, Tone

_LARGE_EPSILON, _EMPTY_EPSILON, _EMPTY_DELTA = 4, 10, 0.01


def guarantee(summary: Summary) -> Finding:
    question, settings = "What is guaranteed?", summary["settings"]
    plain = settings["aggregation"] == "plain"
    sees = "every site's update" if plain else "only sums of the sites' updates"
    detail = f"The coordinator saw {sees}."
    if is_pair := not plain and len(summary["sites"]) == 2:
        detail += " With two sites, each can work out the other's update."
    if summary["epsilon"] is None:
        answer = "Nothing about the model: it had no noise, and may reveal patients."
        return Finding(question, answer, detail, "bad")
    answer = (
        f"ε = {summary['epsilon']:.3g}, δ = {summary['delta']:g}, per {summary['privacy_unit']}."
    )
    weaknesses = dict(_weaknesses(summary))
    detail = " ".join([f"This holds against {holds_against(summary)}.", detail, *weaknesses])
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
    return Finding(question, answer, detail, "bad" if "bad" in weaknesses.values() else tone)


def holds_against(summary: Summary) -> str:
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
