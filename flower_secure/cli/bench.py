"""`flower-secure bench`"""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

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
