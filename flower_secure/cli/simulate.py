"""`flower-secure simulate`"""

from typing import Annotated, Any

from typer import Argument, Option, echo

from flower_secure.errors import SettingError
from flower_secure.simulations.scenarios.catalogue import SCENARIOS
from flower_secure.simulations.settings import (
    AGGREGATIONS,
    NOISES,
    SCHEDULES,
    SCHEMES,
    Settings,
    join_files,
)


def _by_scenario(text: str) -> Any:
    return Option(help=text, show_default="the scenario's")


def simulate(
    # An option takes one value, so the rest of `--data *.npz` arrives here.
    more_data: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    scenario: Annotated[
        str, Option(help=f"The data, the model and the defaults: {', '.join(SCENARIOS)}.")
    ] = Settings.scenario,
    data: Annotated[
        list[str] | None,
        Option(metavar="FILE...", help="For imaging: one .npz file for each hospital."),
    ] = None,
    aggregation: Annotated[
        str | None,
        _by_scenario(
            f"How updates are summed: {', '.join(AGGREGATIONS)} (an unprotected baseline)."
        ),
    ] = None,
    scheme: Annotated[
        str | None, _by_scenario(f"For Paillier: {', '.join(SCHEMES)} (for large models).")
    ] = None,
    noise: Annotated[
        str, Option(help=f"Who adds the noise for differential privacy: {', '.join(NOISES)}.")
    ] = Settings.noise,
    epsilon: Annotated[
        float | None, _by_scenario("ε for the whole run, per patient at one site or per device.")
    ] = None,
    delta: Annotated[float, Option(help="δ for the whole run.")] = Settings.delta,
    schedule: Annotated[
        str, Option(help=f"The noise over the rounds, for the same ε: {', '.join(SCHEDULES)}.")
    ] = Settings.schedule,
    colluders: Annotated[
        int, Option(help="Sites that may take their shares of distributed noise out again.")
    ] = Settings.colluders,
    ledger: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="Folder that keeps the sites' ledgers across runs, or 'none'.",
            show_default="fresh ledgers",
        ),
    ] = None,
    ledger_cap: Annotated[
        float | None,
        Option(help="ε that all runs on a new ledger may reach.", show_default="this run's ε"),
    ] = None,
    sites: Annotated[int | None, _by_scenario("Number of virtual hospitals or devices.")] = None,
    fraction: Annotated[float | None, _by_scenario("Share of the sites in each round.")] = None,
    dropout: Annotated[
        float | None, _by_scenario("Share of each round's sites that is made to drop out.")
    ] = None,
    rounds: Annotated[int | None, _by_scenario("Rounds of training.")] = None,
    seed: Annotated[
        int, Option(help="Fixes the split and the first weights, never keys or noise.")
    ] = Settings.seed,
    min_sites: Annotated[
        int | None, Option(help="Fewest sites in a sum that is opened.", show_default="a majority")
    ] = None,
    threshold: Annotated[
        int | None, Option(help="Paillier key holders needed to open.", show_default="a majority")
    ] = None,
    key_bits: Annotated[int, Option(help="Size of the Paillier key.")] = Settings.key_bits,
    bits: Annotated[int | None, _by_scenario("Bits for each value that a site sends.")] = None,
    keep: Annotated[
        float, Option(help="Share of each weight matrix that is sent in a round.")
    ] = Settings.keep,
    ray_address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Head of a Ray cluster that this machine belongs to."),
    ] = None,
    out: Annotated[str, Option(metavar="DIR", help="Folder for the results.")] = Settings.out,
) -> None:
    """Train a model across virtual hospitals or devices, with Flower on Ray."""
    if more_data and not data:
        raise SettingError("argument", more_data[0], "a file that follows --data")
    overrides: dict[str, Any] = {
        "aggregation": aggregation,
        "scheme": scheme,
        "epsilon": epsilon,
        "fraction": fraction,
        "dropout": dropout,
    }
    settings = Settings(
        scenario=scenario,
        data=join_files([*data, *(more_data or ())]) if data else None,
        noise=noise,
        delta=delta,
        schedule=schedule,
        colluders=colluders,
        ledger=ledger,
        ledger_cap=ledger_cap,
        sites=sites,
        rounds=rounds,
        seed=seed,
        min_sites=min_sites,
        threshold=threshold,
        key_bits=key_bits,
        bits=bits,
        keep=keep,
        out=out,
        **{name: value for name, value in overrides.items() if value is not None},
    )
    from flower_secure.simulations import simulate as simulation

    simulation.simulate(settings, echo, ray_address)
