"""`flower-secure bench` and `advise`, which measure what the protocols cost."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from flower_secure.errors import SettingError

Bandwidth = Annotated[float, Option(help="Each site's link, in Mbit/s.")]
CoordinatorBandwidth = Annotated[float, Option(help="The coordinator's link, in Mbit/s.")]
Latency = Annotated[float, Option(help="Seconds that each exchange waits, whatever its size.")]
BANDWIDTH, COORDINATOR_BANDWIDTH, LATENCY = 100.0, 1000.0, 0.05


def bench(
    seconds: Annotated[
        float, Option(help="About how long to measure. Points that do not fit are extrapolated.")
    ] = 120,
    bandwidth: Bandwidth = BANDWIDTH,
    coordinator_bandwidth: CoordinatorBandwidth = COORDINATOR_BANDWIDTH,
    latency: Latency = LATENCY,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the JSON and the plots.")] = Path(
        "out/overhead"
    ),
) -> None:
    """Measure what secure aggregation costs, by model size, key size and number of sites."""
    from flower_secure.simulations.overhead import bench as study
    from flower_secure.simulations.overhead.cost import Network

    study.bench(out, Network(bandwidth, coordinator_bandwidth, latency), seconds, echo)


def advise(
    sites: Annotated[int, Option(help="Sites in one round.")] = 5,
    model_size: Annotated[float, Option(help="Values in the model, such as 5e6.")] = 100_000,
    bandwidth: Bandwidth = BANDWIDTH,
    coordinator_bandwidth: CoordinatorBandwidth = COORDINATOR_BANDWIDTH,
    latency: Latency = LATENCY,
    dropout: Annotated[
        float, Option(help="The largest share of the sites that may drop out of a round.")
    ] = 0.1,
    sensitivity: Annotated[
        str,
        Option(
            help="The data: public, confidential (hide each update), patient (the model must "
            "reveal no patient) or device (it must reveal no whole site)."
        ),
    ] = "patient",
    trust: Annotated[
        str,
        Option(
            help="The coordinator: trusted (may see updates), curious (follows the protocol) or "
            "untrusted (may cheat)."
        ),
    ] = "curious",
    homomorphic: Annotated[
        bool, Option("--homomorphic", help="A policy requires homomorphic encryption.")
    ] = False,
) -> None:
    """Recommend a set-up, with its reasons, its predicted cost and the settings to paste."""
    from flower_secure.simulations.overhead import advice
    from flower_secure.simulations.overhead.advice import describe
    from flower_secure.simulations.overhead.cost import Network

    if not float(model_size).is_integer():
        raise SettingError("model_size", model_size, "a whole number of values")
    network = Network(bandwidth, coordinator_bandwidth, latency)
    situation = advice.Situation(
        sites, int(model_size), network, dropout, sensitivity, trust, homomorphic
    )
    echo("Calibrating on this machine.", err=True)
    echo(describe(advice.advise(situation)))
