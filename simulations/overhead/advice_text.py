"""The advice as the command prints it."""

import textwrap
from collections.abc import Iterator

from flower_secure.report.findings import duration, size
from flower_secure.simulations.overhead.advice import Advice
from flower_secure.simulations.overhead.cost import (
    PACKED,
    PLAIN,
    SECRET_SHARE,
    TITLES,
    Setup,
    table,
)
from flower_secure.simulations.overhead.snippets import coordinator_code, site_code

_WIDTH = 88


def describe(advice: Advice) -> str:
    situation = advice.situation
    choice = _title(advice.setup)
    choice += f", {situation.noise} noise" if situation.noise else ""
    choice += ", at the pinned level of trust" if situation.pinned else ""
    bound = " (a lower bound)" if situation.pinned else ""
    sections = [
        [f"Recommended: {choice}", *map(_bullet, advice.reasons)],
        [f"Predicted for a round{bound}, with one core like this machine's for each party:"],
        table(list(_rows(advice))),
        list(map(_bullet, _limits(advice))),
        ["# At the coordinator", coordinator_code(advice)],
    ]
    if code := site_code(advice):
        sections.append(["# At each site", code])
    return "\n\n".join("\n".join(section) for section in sections)


def _title(setup: Setup) -> str:
    return TITLES[setup.method] + ("" if setup.bits is None else f", {setup.bits} bits")


def _bullet(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def _rows(advice: Advice) -> Iterator[tuple[str, ...]]:
    network = advice.situation.network
    yield "", "Round", "Computing", "Transfer", "Site up", "Site down", "Exchanges"
    for setup, cost in advice.costs.items():
        yield (
            f"{'>' if setup == advice.setup else ' '} {_title(setup)}",
            duration(network.round_seconds(cost)),
            duration(cost.computing_seconds),
            duration(network.transfer_seconds(cost)),
            size(cost.bytes_up),
            size(cost.bytes_down),
            str(cost.exchanges),
        )


def _limits(advice: Advice) -> Iterator[str]:
    situation, method = advice.situation, advice.setup.method
    yield (
        "Not included: training, noise, evaluation, the first round's set-up, waiting for a "
        "silent site, and Flower's own time. A SuperNode starts a process for each message, "
        "which takes seconds: add that with --latency."
    )
    if situation.pinned:
        counted = "each key holder's download of all ciphertexts"
        missing = "signatures, or the proofs that each holder verifies"
        if method == SECRET_SHARE:
            counted, missing = "the complete graph and one more exchange", "signatures"
        yield (
            f"The calibration ran at the open level. The prediction adds {counted}, but does not "
            f"cover {missing}."
        )
    if method == PACKED:
        yield "Most of the computing is the opening, which more cores shorten."
    if method != PLAIN and advice.setup.bits is None:
        yield "Large updates or very unequal weights widen the modulus, by a byte or two a value."
