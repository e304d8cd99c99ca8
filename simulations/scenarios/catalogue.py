"""What each scenario is, as far as the settings need to know. It imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A scenario's defaults for the settings of the same names, and its limits.

    Attributes
    ----------
    module
        The module of this package whose `load` gives the problem.
    unit, unit_name
        What ε protects, "patient" or "site", and how the output words it.
    fresh_ledgers
        Whether the sites get ledger files for the run when `ledger` is unset.
    module_for_files
        The same for the user's files, if `data` may name some.
    sum_rounds_factor
        How many times the rounds a run takes under distributed or central noise.
    """

    module: str
    aggregation: str
    scheme: str = "packed"
    epsilon: float = 0.5
    sites: int = 5
    rounds: int = 10
    bits: int | None = None
    fraction: float = 1.0
    dropout: float = 0.0

    most_sites: int = 500
    unit: str = "patient"
    unit_name: str = "patient at one site"
    fresh_ledgers: bool = True
    module_for_files: str | None = None
    sum_rounds_factor: int = 5


SCENARIOS = {
    "nhanes": Scenario(module="nhanes", aggregation="paillier", rounds=25, sum_rounds_factor=2),
    "imaging": Scenario(
        module="imaging",
        aggregation="paillier",
        scheme="lattice",
        rounds=5,
        module_for_files="image_cnn",
    ),
    "iot": Scenario(
        module="iot",
        aggregation="secret-share",
        epsilon=4.0,
        sites=1000,
        bits=8,
        fraction=0.1,
        dropout=0.1,
        most_sites=1000,
        unit="site",
        unit_name="device",
        # Syncing a thousand files to disk, only to remove them, can take a minute.
        fresh_ledgers=False,
    ),
    "mlp": Scenario(
        module="mlp",
        aggregation="secret-share",
        scheme="lattice",
        epsilon=1.0,
        unit_name="image at one site",
    ),
    "tables": Scenario(
        module="own_tables",
        aggregation="paillier",
        epsilon=1.0,
        rounds=25,
        module_for_files="own_tables",
        sum_rounds_factor=2,
    ),
}
# The imaging scenario, where a backbone is named.
IMAGE_HEAD = Scenario(
    module="image_head", aggregation="paillier", module_for_files="image_head", sum_rounds_factor=1
)
