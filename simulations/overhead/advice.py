"""From a user's situation to a set-up, with the reasons for it and code to paste."""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from flower_secure.errors import SettingError
from flower_secure.protocol.messages import MAX_SITES, MAX_VALUES
from flower_secure.protocol.paillier import MAX_HOLDERS
from flower_secure.protocol.sizing import SMALL_COHORT, Risks, majority
from flower_secure.report.findings import duration, size
from flower_secure.simulations.overhead.cost import (
    LATTICE,
    PACKED,
    PLAIN,
    SECRET_SHARE,
    TITLES,
    Cost,
    Network,
    Setup,
    table,
)
from flower_secure.simulations.overhead.kernels import Workload
from flower_secure.simulations.overhead.prediction import predict

SENSITIVITIES = ("public", "confidential", "patient", "device")
TRUSTS = ("trusted", "curious", "untrusted")

_SLOW_ROUND_SECONDS = 60
# A choice that adds an assumption must at least halve the round: predictions are no finer.
_CLEAR_GAIN = 2
_COMPRESSED_BITS, _COMPRESS_ABOVE_SECONDS, _COMPRESSION_GAIN = 8, 10, 1.2
_SITES_TO_SHARE_NOISE = 5

_WIDTH = 88

_EPSILON = 1.0
_ROUNDS, _ONE_STEP_ROUNDS = 10, 50
_PATIENTS_A_SITE = 1000


@dataclass(frozen=True)
class Situation:
    """What `flower-secure advise` is told. Its `--help` explains each field."""

    sites: int
    values: int
    network: Network
    dropout: float
    sensitivity: str
    trust: str
    homomorphic: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.sites <= MAX_SITES:
            raise SettingError("sites", self.sites, f"from 2 to {MAX_SITES:,}")
        if not 1 <= self.values <= MAX_VALUES:
            raise SettingError("model_size", self.values, f"from 1 to {MAX_VALUES:,} values")
        for name, allowed in (("sensitivity", SENSITIVITIES), ("trust", TRUSTS)):
            if getattr(self, name) not in allowed:
                raise SettingError(name, getattr(self, name), f"one of {', '.join(allowed)}")
        Risks(self.dropout)
        if self.pinned and self.survivors < 3:
            allowed_sites = "3 or more after dropout: an untrusted coordinator may have one's help"
            raise SettingError("sites", self.sites, allowed_sites)
        if self.pinned and self.sites > MAX_HOLDERS:
            allowed_sites = f"at most {MAX_HOLDERS:,} under an untrusted coordinator"
            raise SettingError("sites", self.sites, allowed_sites)

    @property
    def risks(self) -> Risks:
        return Risks(self.dropout)

    @property
    def survivors(self) -> int:
        return self.sites - self.risks.counts(self.sites)[0]

    @property
    def needs_secure_sum(self) -> bool:
        unprotected = self.sensitivity == "public" or (
            (self.sensitivity, self.trust) == ("confidential", "trusted")
        )
        return self.homomorphic or not unprotected

    @property
    def pinned(self) -> bool:
        return self.trust == "untrusted" and self.needs_secure_sum

    @property
    def noise(self) -> str | None:
        """The mode with the least noise that the trust allows."""
        if self.sensitivity not in ("patient", "device"):
            return None
        if self.trust == "trusted":
            return "central"
        shared = self.trust == "curious" and self.survivors >= _SITES_TO_SHARE_NOISE
        return "distributed" if shared else "local"


@dataclass(frozen=True)
class Advice:
    """The chosen set-up, and the predicted cost of each that was weighed."""

    situation: Situation
    setup: Setup
    costs: Mapping[Setup, Cost]
    reasons: tuple[str, ...]


def advise(situation: Situation, predictor: Callable[[Setup, bool], Cost] = predict) -> Advice:
    """Choose the protocol with the fewest assumptions, unless another is clearly faster."""
    dropped = situation.sites - situation.survivors
    setups = {
        method: Setup(
            method, situation.sites, situation.values, risks=situation.risks, dropped=dropped
        )
        for method in (PLAIN, *_protocols(situation))
    }
    costs = {setup: predictor(setup, situation.pinned) for setup in setups.values()}
    seconds = {name: situation.network.round_seconds(costs[at]) for name, at in setups.items()}
    method, reason = _choose(situation, seconds)
    setup, reasons = setups[method], [reason]
    # Shared noise sets its own grid, and Flower's FedAvg has no such setting.
    compressible = method != PLAIN and situation.noise in (None, "local")
    if compressible and seconds[method] > _COMPRESS_ABOVE_SECONDS:
        compressed = replace(setup, bits=_COMPRESSED_BITS)
        costs[compressed] = predictor(compressed, situation.pinned)
        shorter = situation.network.round_seconds(costs[compressed])
        if _COMPRESSION_GAIN * shorter < seconds[method]:
            setup = compressed
            reasons.append(
                f"bits={_COMPRESSED_BITS} cuts the round from {duration(seconds[method])} to "
                f"{duration(shorter)}. Its rounding is unbiased but adds noise: check the accuracy."
            )
    if method != PLAIN:
        reasons += _trust_reasons(situation, setup)
        reasons.append(_noise_reason(situation))
    return Advice(situation, setup, costs, tuple(reasons))


def _protocols(situation: Situation) -> list[str]:
    """List the protocols that are worth weighing."""
    if not situation.needs_secure_sum:
        return [SECRET_SHARE]
    # Pinning makes every site a key holder, and dropout near a half nearly does.
    huge_committee = situation.sites > SMALL_COHORT and (
        situation.pinned or situation.dropout > Risks.dropout
    )
    if huge_committee and not situation.homomorphic:
        return [SECRET_SHARE]
    if huge_committee and situation.sites > MAX_HOLDERS:
        allowed = f"at most 1/3 for Paillier with more than {MAX_HOLDERS:,} sites"
        raise SettingError("dropout", situation.dropout, allowed)
    return [SECRET_SHARE, PACKED, LATTICE]


def _choose(situation: Situation, seconds: Mapping[str, float]) -> tuple[str, str]:
    if not situation.needs_secure_sum:
        if situation.sensitivity == "public":
            return PLAIN, "Public data needs no encryption and no noise: there is nothing to hide."
        return PLAIN, (
            "The coordinator may see each update, so a secure sum would hide nothing more. "
            "Use TLS against outsiders."
        )
    sharing = "Secret sharing hides each update with cheap masks, and needs no dealer of keys."
    if PACKED not in seconds:
        return SECRET_SHARE, sharing
    method, scheme = PACKED, "The packed scheme rests on Paillier's assumption alone."
    if seconds[PACKED] > max(_SLOW_ROUND_SECONDS, _CLEAR_GAIN * seconds[LATTICE]):
        method = LATTICE
        scheme = (
            f"The packed scheme would take {duration(seconds[PACKED])} a round. The lattice "
            "scheme adds the Ring-LWE assumption: see docs/security.md first."
        )
    if situation.homomorphic:
        return method, f"Homomorphic encryption is required. {scheme}"
    if _CLEAR_GAIN * seconds[method] < seconds[SECRET_SHARE]:
        return method, f"Secret sharing would take {duration(seconds[SECRET_SHARE])}. {scheme}"
    return SECRET_SHARE, sharing


def _trust_reasons(situation: Situation, setup: Setup) -> Iterator[str]:
    method = setup.method
    if situation.pinned:
        dealt = "" if method == SECRET_SHARE else " and a key dealt in a ceremony"
        yield (
            "An untrusted coordinator could substitute keys or invent sites, so the sites need "
            f"the pinned level of trust, with a roster{dealt}: see docs/tutorials/consortium.md."
        )
        quorum = Workload(setup, pinned=True).pinned_quorum
        too_few = " That is more than this dropout leaves." * (quorum > situation.survivors)
        yield f"If one site may collude, a round needs {quorum} of the {setup.sites}.{too_few}"
    else:
        dealer = "" if method == SECRET_SHARE else ", and does not collude with the key's dealer"
        yield f"The open level of trust needs no set-up. The coordinator follows the rules{dealer}."
        if situation.sites > SMALL_COHORT:
            yield (
                f"It is sized for {situation.dropout:.0%} dropout and {Risks.corrupt:.0%} corrupt "
                "sites. A round that loses more may fail."
            )
    if situation.survivors == 2:
        yield "In a sum of two sites, each can work out the other's update. Find more sites."
        if situation.sites > 2:
            yield "For that reason, a round that is left with two of these sites has no result."


def _noise_reason(situation: Situation) -> str:
    if situation.noise is None:
        return "No noise is added, so the model and the sums can still reveal training data."
    unit = "patient" if situation.sensitivity == "patient" else "site"
    start = f"The model itself could reveal a {unit}, so it gets {situation.noise} noise"
    steps = " A round is then one step of DP-SGD." if unit == "patient" else ""
    if situation.noise == "local":
        return f"{start}, whose ε holds against everyone."
    if situation.noise == "central":
        return f"{start}: the least, but its ε does not hold against the coordinator.{steps}"
    return f"{start}: less than local noise, and its ε holds against whoever sees the sum.{steps}"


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
