"""What a simulation trains: data by site, a model and a recipe. `scoring` scores any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.tables.patients import Patients

if TYPE_CHECKING:
    from torch import nn

# A torch state dict, as NumPy arrays.
Weights = Mapping[str, NDArray[Any]]

MODEL_FORMAT = 1
# Other readers of safetensors take a key named "format" for the name of a framework.
MODEL_FORMAT_KEY = "flower-secure-format"
# The metadata of a model for tables. Sites are sent the last, to compare with their own schemas.
SCHEMA_KEY, MODEL_KEY, ENCODING_KEY = "schema", "model", "encoding-digest"
# The places of the classes whose risks are withheld, joined by commas, and a sentence on why.
WITHHELD_KEY, WITHHELD_NOTE_KEY = "withheld-risks", "withheld-note"
# The metadata of a head for images, and the version of how those become features.
IMAGES_KEY, IMAGES_FORMAT = "images", 2
NAMED_SITES = "The sites are those that the rows name, and ε does not cover which there are."
# A note for every problem on the user's files.
NOT_COVERED = "ε covers the model. It does not cover the scores, the report or the logs."


class Classifier(Protocol):
    """A classifier, with one logit for two classes and otherwise one for each class."""

    def build(self) -> "nn.Module":
        """Make the module that a site trains. Its weights will be replaced."""

    def initial_weights(self, seed: int) -> Weights:
        """Draw the first global model."""

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        """Predict, with a row of logits for each row of features."""

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        """Fit on all rows at once, with no privacy: the mark to compare with."""


def require_fit(path: Path, weights: Weights, model: Classifier) -> None:
    """Refuse a saved model's weights unless they have the model's names and shapes."""
    saved, own = (
        {n: w.shape for n, w in each.items()} for each in (weights, model.initial_weights(0))
    )
    if saved != own:
        raise FileError(f"{path} has weights that do not fit the model and the schema")


@dataclass(frozen=True)
class Source:
    """All that a problem may depend on. Each process of a run must build the same one."""

    sites: int
    seed: int


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Problem:
    """One learning problem.

    Attributes
    ----------
    title
        A few words for the output and the summary.
    generated
        Whether the data are made up, which the output and the summary then say.
    sites
        Each virtual site's training rows. A deployment's coordinator has none, and no test rows.
    test
        The rows that the coordinator scores on. ε does not cover them.
    names
        Each site's name, or empty. These may be the user's texts: escape them where they are shown.
    classes
        Each class's name, or empty. These too may be the user's texts.
    site_tests
        Each site's own part of `test`, or empty. A small site's part may have one class, or no row.
    notes
        What a reader of the results must know, one sentence each.
    file_notes
        What was clipped or left out, by file and row. For the terminal, never for the results.
    columns_used, columns_left_out, drafted_schema
        For a table: what the model reads, what it does not, and whether the rows gave the schema.
    is_covered
        For the user's files: whether nothing but noised sums of their rows shaped the model.
    unit_name
        What ε protects, where that is not the scenario's unit.
    metadata
        Saved in the model's file: what it takes to prepare new rows.
    """

    title: str
    generated: bool
    sites: Sequence[Patients]
    test: Patients
    model: Classifier
    recipe: Recipe
    names: Sequence[str] = ()
    classes: Sequence[str] = ()
    site_tests: Sequence[Patients] = ()
    notes: Sequence[str] = ()
    file_notes: Sequence[str] = ()
    columns_used: Sequence[str] = ()
    columns_left_out: Sequence[str] = ()
    drafted_schema: bool = False
    is_covered: bool = False
    unit_name: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
