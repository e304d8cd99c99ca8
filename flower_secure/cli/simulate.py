"""`flower-secure simulate`"""

from typing import Annotated

from typer import Option, echo

from flower_secure.simulations.settings import (
    AGGREGATIONS,
    DEFAULT_ROUNDS,
    DEFAULT_SITES,
    DEFAULT_SUM_NOISE_ROUNDS,
    NOISES,
    SCHEDULES,
    Settings,
)


def simulate(
    aggregation: Annotated[
        str,
        Option(
            help=f"How updates are summed: {', '.join(AGGREGATIONS)} (an unprotected baseline)."
        ),
    ] = Settings.aggregation,
    noise: Annotated[
        str, Option(help=f"Who adds the noise for differential privacy: {', '.join(NOISES)}.")
    ] = Settings.noise,
    epsilon: Annotated[
        float, Option(help="ε for the whole run, per patient at one site.")
    ] = Settings.epsilon,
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
            help="Folder that keeps the sites' ledgers across runs.",
            show_default="fresh ledgers",
        ),
    ] = None,
    ledger_cap: Annotated[
        float | None,
        Option(help="ε that all runs on a new ledger may reach.", show_default="this run's ε"),
    ] = None,
    sites: Annotated[int, Option(help="Number of virtual hospitals.")] = DEFAULT_SITES,
    rounds: Annotated[
        int | None,
        Option(
            help="Rounds of training.",
            show_default=f"{DEFAULT_ROUNDS}; distributed or central: {DEFAULT_SUM_NOISE_ROUNDS}",
        ),
    ] = None,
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
    bits: Annotated[
        int | None, Option(help="Fixed-point precision.", show_default="automatic")
    ] = None,
    out: Annotated[str, Option(metavar="DIR", help="Folder for the results.")] = Settings.out,
) -> None:
    """Train a diabetes model across virtual hospitals, with Flower on this machine."""
    settings = Settings(
        aggregation=aggregation,
        noise=noise,
        epsilon=epsilon,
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
        out=out,
    )
    from flower_secure.simulations import simulate as simulation

    simulation.simulate(settings, echo)
