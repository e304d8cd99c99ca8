"""Who saw what in a run, and what each was trusted to do."""

from collections.abc import Iterator
from typing import NamedTuple

from flower_secure.simulations.app.settings import SUM_NOISES
from flower_secure.simulations.report.verdict import Summary


class Party(NamedTuple):
    name: str
    saw: str
    trusted: str


def parties(summary: Summary) -> Iterator[Party]:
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
