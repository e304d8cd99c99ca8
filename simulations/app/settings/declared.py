"""Each setting of the app, declared once. The flags and the run config follow from these."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flower_secure.errors import SettingError
from flower_secure.simulations.app.settings.choices import (
    AGGREGATIONS,
    AUTO,
    IMAGING,
    LEAST_SAMPLE,
    MODELS,
    NO_LEDGER,
    NOISES,
    SCHEDULES,
    SCHEMES,
    SUM_NOISES,
    TABLES,
)
from flower_secure.simulations.app.settings.declaration import (
    BY_SCENARIO,
    FLAG,
    FOLDER,
    POSITIVE,
    SHARE,
    TEXT,
    WHOLE,
    Limits,
    one_of,
    setting,
    whole,
)
from flower_secure.simulations.app.settings.lists import join_files, join_values
from flower_secure.simulations.scenarios.catalogue import IMAGE_HEAD, SCENARIOS, Scenario

_MODEL = Limits(
    str,
    f"{', '.join(MODELS)} or package.module:factory",
    pattern=rf"^({'|'.join(MODELS)}|\w[\w.]*:\w[\w.]*)$",
)
MOST_IMAGE_SIDE, MOST_ROUNDS = 2048, 100_000
_DELTA = Limits(float, "a number above 0 and below 1", gt=0, lt=1)
_DROPOUT = Limits(float, "a share, from 0 to under 0.5", ge=0, lt=0.5)

_of_tables = partial(setting, of_tables=True)
_column = partial(_of_tables, None, TEXT, metavar="COL")
_deployed_file = partial(
    setting, None, Limits(str, "an absolute path", pattern="^/"), of_deployment=True
)
_by_scenario = partial(setting, shown=BY_SCENARIO)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The fields of `Settings`, and what follows from them."""

    scenario: str = setting(
        AUTO,
        one_of(SCENARIOS),
        f"The data, the model and the defaults: {', '.join(SCENARIOS)}.",
        shown="nhanes, or what --data holds",
    )
    data: str | None = setting(
        None,
        None,
        "One table or file of images, or one for each hospital.",
        metavar="FILE...",
        join=join_files,
    )
    schema: str | None = _of_tables(
        None, TEXT, "Describes the columns. Without it, one is drafted.", metavar="FILE"
    )
    label: str | None = _column("The column to predict.")
    positive: str | None = _column(
        "The positive labels, or a comparison like '>0'.", metavar="VALUE...", join=join_values
    )
    site_column: str | None = _column("Names each row's site.")
    patient_column: str | None = _column("Tells which rows are one patient's.")
    one_row_per_patient: bool = setting(
        False,
        FLAG,
        "The rows are separate patients, though a column that looks like an id repeats.",
    )
    drop: str | None = _column("Columns to leave out.", metavar="COL...", join=join_values)
    encoding: str | None = _of_tables(
        None, TEXT, "That of the files' text, such as cp1252.", metavar="NAME", shown="UTF-8"
    )
    skew: float | None = _of_tables(
        None,
        POSITIVE,
        "Split one file unevenly, by a Dirichlet: 0.1 is strong, 10 slight.",
        metavar="ALPHA",
    )
    model: str = _of_tables("logistic", _MODEL, f"{_MODEL.allowed}.", metavar="NAME")
    backbone: str | None = setting(
        None,
        TEXT,
        "For images: a pretrained network, such as microsoft/resnet-18.",
        metavar="NAME_OR_FOLDER",
    )
    image_side: int | None = setting(
        None,
        whole(32, MOST_IMAGE_SIDE),
        "Resize each whole image to a square of so many pixels, and crop nothing.",
        metavar="N",
        shown="the backbone's own",
    )
    classes: str | None = setting(
        None,
        TEXT,
        "For images: the classes. Of two, the second is the positive one.",
        metavar="NAME...",
        join=join_values,
    )
    features: str | None = setting(
        None,
        FOLDER,
        "Folder that keeps a backbone's features, which are patients' data, across runs.",
        metavar="DIR",
    )
    public_size: int | None = setting(
        None, whole(1, 10**9), "A public, round figure for the patients of all sites.", metavar="N"
    )
    aggregation: str = _by_scenario(
        AUTO,
        one_of(AGGREGATIONS),
        f"How updates are summed: {', '.join(AGGREGATIONS)} (an unprotected baseline).",
    )
    scheme: str = _by_scenario(
        AUTO, one_of(SCHEMES), f"For Paillier: {', '.join(SCHEMES)} (for large models)."
    )
    noise: str = setting(
        "local",
        one_of(NOISES),
        f"Who adds the noise for differential privacy: {', '.join(NOISES)}.",
    )
    epsilon: float = _by_scenario(
        AUTO, POSITIVE, "ε for the whole run, per patient at one site or per device."
    )
    delta: float = setting(1e-5, _DELTA, "δ for the whole run.")
    schedule: str = setting(
        "constant",
        one_of(SCHEDULES),
        f"The noise over the rounds, for the same ε: {', '.join(SCHEDULES)}.",
    )
    colluders: int = setting(
        AUTO, None, "Sites that may take their shares of distributed noise out again.", shown="1"
    )
    ledger: str | None = setting(
        None,
        FOLDER,
        f"Folder that keeps the sites' ledgers across runs, or {NO_LEDGER!r}.",
        metavar="DIR",
        shown="fresh ledgers",
    )
    ledger_cap: float | None = setting(
        None, None, "ε that all runs on a new ledger may reach.", shown="this run's ε"
    )
    sites: int | None = _by_scenario(None, None, "Number of virtual hospitals or devices.")
    fraction: float = _by_scenario(AUTO, SHARE, "Share of the sites in each round.")
    dropout: float = _by_scenario(
        AUTO, _DROPOUT, "Share of each round's sites that is made to drop out."
    )
    rounds: int | None = _by_scenario(None, whole(1, MOST_ROUNDS), "Rounds of training.")
    seed: int = setting(
        0, whole(0, 2**63 - 1), "Fixes the split and the first weights, never keys or noise."
    )
    min_sites: int | None = setting(
        None, None, "Fewest sites in a sum that is opened.", shown="a majority"
    )
    threshold: int | None = setting(
        None, None, "Paillier key holders needed to open.", shown="a majority"
    )
    key_bits: int = setting(2048, WHOLE, "Size of the Paillier key.")
    bits: int | None = _by_scenario(None, WHOLE, "Bits for each value that a site sends.")
    keep: float = setting(1.0, SHARE, "Share of each weight matrix that is sent in a round.")
    timeout: float = setting(3600.0, POSITIVE, "Seconds to wait for the sites in one exchange.")
    roster: str | None = _deployed_file("A consortium's roster, for the pinned level of trust.")
    key: str | None = _deployed_file("With a roster, for Paillier: the ceremony's public key.")
    identity: str | None = _deployed_file("The identity that signs the coordinator's audit log.")
    passphrase_file: str | None = _deployed_file("Holds that identity's passphrase or PIN.")
    checkpoint: str | None = _deployed_file("Is written after each round, and resumed from.")
    out: str = setting("out", FOLDER, "Folder for the results.", metavar="DIR")

    @property
    def has_backbone(self) -> bool:
        return self.scenario == IMAGING and self.backbone is not None

    @property
    def preset(self) -> Scenario:
        return IMAGE_HEAD if self.has_backbone else SCENARIOS[self.scenario]

    @property
    def named_files(self) -> tuple[Path, ...]:
        """The paths in `data`, as they were given."""
        return () if self.data is None else tuple(map(Path, self.data.split(os.pathsep)))

    @property
    def files(self) -> tuple[Path, ...]:
        """The paths in `data`, which must mean the same in each process of the run."""
        if not all(path.is_absolute() for path in self.named_files):
            raise SettingError("data", self.data, "absolute paths in a run config")
        return self.named_files

    @property
    def schema_file(self) -> Path | None:
        if self.schema is not None and not Path(self.schema).is_absolute():
            raise SettingError("schema", self.schema, "an absolute path in a run config")
        return None if self.schema is None else Path(self.schema)

    @property
    def shared_files(self) -> tuple[Path, ...]:
        """All that the coordinator and the virtual sites read."""
        return self.files if self.schema_file is None else (*self.files, self.schema_file)

    @property
    def is_deployment(self) -> bool:
        """Whether the sites have data of their own, which the coordinator does not have."""
        return (self.scenario == TABLES or self.has_backbone) and self.data is None

    @property
    def num_sites(self) -> int:
        """`sites`, or one for each of several files, or the scenario's default."""
        files = len(self.named_files)
        return self.sites or (files if files > 1 else self.preset.sites)

    @property
    def cohort_size(self) -> int:
        """The sites that are sampled in a round."""
        return min(self.num_sites, max(LEAST_SAMPLE, round(self.fraction * self.num_sites)))

    @property
    def num_rounds(self) -> int:
        """`rounds`, or the scenario's default for the noise."""
        if self.rounds is not None:
            return self.rounds
        return self.preset.rounds * (self.preset.sum_rounds_factor if self.sums_gradients else 1)

    @property
    def turns(self) -> int:
        """The most rounds that one site is sampled in, which its ε must last for."""
        return -(-self.num_rounds * self.cohort_size // self.num_sites)

    @property
    def uses_ledgers(self) -> bool:
        return self.noise != "off" and self.ledger != NO_LEDGER and not self.is_deployment

    @property
    def sums_gradients(self) -> bool:
        return self.noise in SUM_NOISES and self.preset.unit == "patient"
