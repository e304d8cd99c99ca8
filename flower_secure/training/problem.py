"""What a run trains: a model, its recipe and any rows at hand, and how the model is scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from flower_secure.errors import FileError
from flower_secure.models.metrics import auc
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
# What a head's halves in NumPy and in torch share: its clipping norm, and its intercept's input.
HEAD_CLIPPING_NORM, BIAS_INPUT = 0.1, 0.3


@dataclass(frozen=True)
class Outputs:
    """What the recipe for tables knows of a model.

    Attributes
    ----------
    intercept
        The name of any tensor that is added to its logits.
    emphasis
        Only for a linear model: each feature's factor in a row's gradient, or one for them all.
    """

    classes: int
    intercept: str | None
    emphasis: tuple[float, ...] | None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training constants for one data set and model.

    Attributes
    ----------
    public_size, site_size
        What a sum is divided by, under shared noise and under local noise: a round figure that
        does not follow from the patients. Without one, a noised count takes its place.
    sample_rate, clipping_norm
        As in `DPClient`. Where ε is for whole sites, the norm bounds a site's update.
    steps_per_round
        Under local noise or none. A round of distributed or central noise is one step.
    learning_rates
        Those of the first round and the last. Long steps first reach the optimum, and short ones
        then average the noise out.
    momentum
        The share of a step of DP-SGD that is added to the next.
    unclipped_factor, unclipped_steps
        For steps without DP-SGD, whose gradients are not clipped: what scales their learning
        rates, and how many a round has, if not `steps_per_round`.
    steered
        Set where the coordinator takes the steps and sets the risks, as `table_recipe` describes.
    """

    public_size: int | None = None
    site_size: int | None = None
    sample_rate: float
    clipping_norm: float
    steps_per_round: int
    learning_rates: tuple[float, float]
    momentum: float = 0.0
    unclipped_factor: float = 1.0
    unclipped_steps: int | None = None
    steered: Outputs | None = None

    def learning_rate(self, server_round: int, rounds: int) -> float:
        return float(np.interp(server_round, (1, max(rounds, 2)), self.learning_rates))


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


@dataclass(frozen=True)
class Score:
    """How well a model does on test rows.

    With more than two classes there is no risk, and `auc` is the mean of one against rest.
    """

    auc: float
    accuracy: float
    mean_risk: float | None = None
    prevalence: float | None = None


def score(logits: NDArray[Any], labels: NDArray[Any]) -> Score:
    """The labels must hold two classes or more. Classes that they lack are left out of the AUC."""
    aucs = [auc(scores, labels == label) for label, scores in class_scores(logits, labels).items()]
    mean = float(np.array(aucs, float).mean())
    if logits.shape[1] > 1:
        return Score(mean, float(np.mean(logits.argmax(axis=1) == labels)))
    margins = logits[:, 0].astype(np.float64)
    accuracy = float(np.mean((margins > 0) == labels))
    return Score(mean, accuracy, float(expit(margins).mean()), float(labels.mean()))


def class_scores(logits: NDArray[Any], labels: NDArray[Any]) -> dict[int, NDArray[np.float64]]:
    """Give what ranks the rows for each class that occurs, or of two for the second alone."""
    logits = logits.astype(np.float64)
    if logits.shape[1] == 1:
        return {1: logits[:, 0]}
    chances = softmax(logits, axis=1)
    return {int(label): chances[:, int(label)] for label in np.unique(labels)}
