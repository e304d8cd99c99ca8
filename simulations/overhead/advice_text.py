"""The advice as the command prints it, with code to paste."""

import math
import textwrap
from collections.abc import Iterator

from flower_secure.protocol.sizing import SMALL_COHORT, majority
from flower_secure.report.findings import duration, size
from flower_secure.simulations.overhead.advice import Advice, Situation
from flower_secure.simulations.overhead.cost import (
    PACKED,
    PLAIN,
    SECRET_SHARE,
    TITLES,
    Setup,
    table,
)

_WIDTH = 88

_EPSILON = 1.0
_ROUNDS, _ONE_STEP_ROUNDS = 10, 50
_PATIENTS_A_SITE = 1000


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


def coordinator_code(advice: Advice) -> str:
    situation, method = advice.situation, advice.setup.method
    lines = ["from flwr.serverapp.strategy import FedAvg"]
    if method == PLAIN:
        return "\n".join([*lines, "", "strategy = FedAvg()"])
    strategy = "SecretShareStrategy" if method == SECRET_SHARE else "PaillierStrategy"
    arguments, names, noise = ["FedAvg()", *_arguments(advice)], [strategy], []
    if situation.noise is not None and not _is_local_dp_sgd(situation):
        names.append("PatientNoise" if situation.sensitivity == "patient" else "SiteNoise")
        noise = [f"noise = {names[-1]}(", *_noise_arguments(situation), ")"]
        arguments.append("noise=noise")
    lines += [f"from flower_secure.strategies import {', '.join(sorted(names))}", "", *noise]
    return "\n".join([*lines, f"strategy = {strategy}({', '.join(arguments)})"])


def site_code(advice: Advice) -> str | None:
    """Return None if the sites need no change."""
    situation = advice.situation
    if advice.setup.method == PLAIN:
        return None
    lines = ["from flwr.clientapp import ClientApp"]
    if situation.sensitivity != "patient":
        lines += ["from flower_secure.clients import secure_mod", ""]
        return "\n".join([*lines, "app = ClientApp(mods=[secure_mod])"])
    budget = f'epsilon={_EPSILON}, rounds={_rounds(situation)}, noise="{situation.noise}"'
    lines += [
        "from flower_secure.clients import DPClient, secure_mod",
        "",
        "def client_fn(context):  # with your own model and data",
        "    return DPClient(",
        "        model, features, labels, patients=patient_ids, context=context,",
        f"        {budget},",
        "    ).to_client()",
        "",
        "app = ClientApp(client_fn=client_fn, mods=[secure_mod])",
    ]
    return "\n".join(lines)


def _arguments(advice: Advice) -> list[str]:
    situation, setup = advice.situation, advice.setup
    arguments = [] if setup.method == SECRET_SHARE else [f'scheme="{setup.method}"']
    if situation.pinned:
        arguments.append('roster="roster.json"')
        arguments += [] if setup.method == SECRET_SHARE else ['key="key.json"']
    elif situation.noise == "distributed":
        # Shares are sized for the fewest sites that may be opened, so more means less noise.
        # Rounding the dropout up lets a small cohort lose a site too.
        least = situation.sites - math.ceil(situation.dropout * situation.sites - 1e-9)
        arguments.append(f"min_sites={max(least, majority(situation.sites))}")
    if situation.sites > SMALL_COHORT and not situation.pinned:
        arguments.append(f"dropout={situation.dropout!r}")
    if setup.bits is not None:
        arguments.append(f"bits={setup.bits}")
    return arguments


def _noise_arguments(situation: Situation) -> list[str]:
    lines = [
        f'mode="{situation.noise}",',
        f"epsilon={_EPSILON}, rounds={_rounds(situation)},  # set your own budget",
    ]
    if situation.sensitivity == "patient":
        patients = _PATIENTS_A_SITE * situation.sites
        lines.append(f"public_size={patients},  # set to about how many patients all sites have")
    else:
        lines.append("clipping_norm=1.0,  # set to about the norm of an update")
    if situation.noise == "distributed":
        lines.append(f"colluders={max(1, situation.risks.counts(situation.sites)[1])},")
    return [f"    {line}" for line in lines]


def _is_local_dp_sgd(situation: Situation) -> bool:
    return (situation.sensitivity, situation.noise) == ("patient", "local")


def _rounds(situation: Situation) -> int:
    one_step = situation.sensitivity == "patient" and not _is_local_dp_sgd(situation)
    return _ONE_STEP_ROUNDS if one_step else _ROUNDS
