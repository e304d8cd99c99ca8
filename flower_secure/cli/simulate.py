"""`flower-secure simulate`"""

from typing import Annotated, Any

from typer import Option, echo
from typer.core import TyperCommand

from flower_secure.simulations.app.settings import (
    AGGREGATIONS,
    NOISES,
    SCHEDULES,
    SCHEMES,
    Settings,
    join_files,
    join_values,
)
from flower_secure.simulations.scenarios.catalogue import SCENARIOS

_LISTS = ("--data", "--drop", "--positive")


class ListCommand(TyperCommand):
    """Reads `--data A B`, as a shell's glob gives it, as `--data A --data B`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = None
        for word in args:
            if word.startswith("--"):
                option = word.partition("=")[0]
            elif option in _LISTS and spread[-1] != option:
                spread.append(option)
            spread.append(word)
        return super().parse_args(ctx, spread)


def _of_tables(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Your own tables")


def _by_scenario(text: str) -> Any:
    return Option(help=text, show_default="the scenario's")


def simulate(
    scenario: Annotated[
        str,
        Option(
            help=f"The data, the model and the defaults: {', '.join(SCENARIOS)}.",
            show_default="nhanes, or what --data holds",
        ),
    ] = Settings.scenario,
    data: Annotated[
        list[str] | None,
        _of_tables("FILE...", "One table, or a table (or .npz of images) for each hospital."),
    ] = None,
    schema: Annotated[
        str | None, _of_tables("FILE", "Describes the columns. Without it, one is drafted.")
    ] = None,
    label: Annotated[str | None, _of_tables("COL", "The column to predict.")] = None,
    positive: Annotated[
        list[str] | None, _of_tables("VALUE...", "The positive labels, or a comparison like '>0'.")
    ] = None,
    site_column: Annotated[str | None, _of_tables("COL", "Names each row's site.")] = None,
    patient_column: Annotated[
        str | None, _of_tables("COL", "Tells which rows are one patient's. Else ε is per row.")
    ] = None,
    drop: Annotated[list[str] | None, _of_tables("COL...", "Columns to leave out.")] = None,
    skew: Annotated[
        float | None,
        _of_tables("ALPHA", "Split one file unevenly, by a Dirichlet: 0.1 is strong, 10 slight."),
    ] = None,
    model: Annotated[
        str, _of_tables("NAME", "logistic, mlp or package.module:factory.")
    ] = Settings.model,
    public_size: Annotated[
        int | None, _of_tables("N", "A public, round figure for the patients of all sites.")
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
    leakage_audit: Annotated[
        bool, Option("--leakage-audit", help="Add the canary audit to the report. It is slower.")
    ] = False,
    out: Annotated[str, Option(metavar="DIR", help="Folder for the results.")] = Settings.out,
) -> None:
    """Train a model across virtual hospitals or devices, with Flower on Ray."""
    overrides: dict[str, Any] = {
        "aggregation": aggregation,
        "scheme": scheme,
        "epsilon": epsilon,
        "fraction": fraction,
        "dropout": dropout,
    }
    settings = Settings(
        scenario=scenario,
        data=join_files(data) if data else None,
        schema=schema,
        label=label,
        positive=join_values(positive),
        site_column=site_column,
        patient_column=patient_column,
        drop=join_values(drop),
        skew=skew,
        model=model,
        public_size=public_size,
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
    from flower_secure.simulations import run_simulation

    run_simulation(settings, echo, ray_address, leakage_audit)
