"""How to train on a table that nobody has tuned for. Only public facts and noised sums go in.

In every round each site gives one sum over all its patients, and the coordinator does the rest:

1. The first rounds count the classes. That starts the intercept, and sets the length of a step.
2. The middle rounds are steps of gradient descent, whose results are averaged. A linear model's
   weights decay while they are no larger than the noise would make them.
3. The last rounds measure each class's errors, and shift the intercept until they cancel. They
   also tell whose risks the noise still hides, so that those can be withheld.

`TableModule` is the sites' half. A constant called tuned was chosen on the tables that
benchmarks/table_training.py lists as `TUNED_ON`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.privacy.accounting import noise_schedule
from flower_secure.sums.coordinator import Needs
from flower_secure.tables.features import ROW_NORM
from flower_secure.training.problem import Outputs, Recipe, Weights
from flower_secure.training.settings import Settings

Floats = NDArray[np.float64]
# What the coordinator keeps between rounds. A checkpoint stores it.
Memory = dict[str, NDArray[Any]]

# The keys of a round's config, and the values of the first.
STAGE_KEY, LEAST_LENGTH_KEY, MOST_ROWS_KEY = "stage", "least-length", "most-rows"
COUNT, TRAIN, LEVEL = "count", "train", "level"
# The layer whose bias carries a sum outside training, with two entries for each class.
TALLY = "round_tally"
# With these factors, a row's errors and variances have a length of at most 1 together.
ERROR_SCALE, VARIANCE_SCALE = math.sqrt(0.5), 1.4
# The metric that has a 1 for each class whose risk is known well enough to be given.
KNOWN_KEY = "risk-known"

# Shared noise divides by a stated size unless it is far too low, so a high one keeps the divisor
# known. It also leaves one site room for four times as many patients.
_LEAST_STATED_SIZE = 250_000
_ROUNDS_PER_COUNT, _ROUNDS_PER_LEVEL = 25, 10
# After fewer steps all risks are still close to their mean, so they are wrong at any level.
_LEAST_STEPS = 5
# Tuned: the noise that all steps together may add to a weight, and the most momentum.
_LINEAR_WEIGHT_NOISE, _NETWORK_WEIGHT_NOISE, _MOST_MOMENTUM = 0.6, 0.25, 0.8
# Tuned: the rate at which a weight near 0 decays over all steps, and the share of the steps' noise
# variance at which a weight's square halves that rate.
_DECAY, _FAINT = 7.0, 0.1
# Fewer steps decay no faster than so many, or they would undo a weight before it has shown itself.
_DECAY_STEPS = 20
# Tuned: a linear model gets all of that noise and decay only with so many patients for each weight,
# in deviations of the noise.
_CLEAR = 4.0
# Tuned: what stands for the intercept in a linear model's gradient, beside a row of `ROW_NORM`.
INTERCEPT_INPUT = 0.5
# Tuned: added to a feature's variance, as a share of the largest, to bound its emphasis.
_LEAST_VARIANCE = 0.02
# Tuned: a step grows by this factor while the cosine of two gradients in a row is above the next
# figure, and halves when it is below minus that. The last bounds the growth in all.
_GROWTH, _COSINE, _MOST_GROWTH = 1.3, 0.3, 16
# Tuned: the noise, as a share of the sampling error, at which usual rows are no longer stretched.
# Few rows are longer than the second figure times the usual one.
_NEGLIGIBLE, _LONGEST_ROW = 0.25, 2.0
# How far the log odds are taken to be off after training. Some of a network's gradients are still
# clipped, so its level is less to be trusted.
_LINEAR_LEVEL_PRIOR, _NETWORK_LEVEL_PRIOR = 0.2, 0.5
# The deviation of the noise in a class's mean risk, as a share of that risk. Above the first, the
# risk is withheld. Below the second, precision is spent on counting more of a patient's rows.
MOST_LEVEL_NOISE, _SPARE_LEVEL_NOISE = 0.15, 0.04
_MOST_ROWS = 32

_LOGISTIC = Outputs(classes=2, intercept="bias", emphasis=(1.0,))


def emphasis_of(variances: Floats) -> tuple[float, ...]:
    """Give each feature the factor variance^(-1/4), scaled so that a usual row keeps its length.

    A level of a category varies far less than a number, so the same noise drowns its gradient.
    The power is tuned: -1/2 would spend as much of the bound on a rare level as on a number.
    """
    variances = variances / (variances.max() or 1) + _LEAST_VARIANCE
    return tuple(
        (variances**-0.25 * math.sqrt(variances.sum() / np.sqrt(variances).sum())).tolist()
    )


def table_recipe(
    settings: Settings, public_size: int | None = None, outputs: Outputs = _LOGISTIC
) -> Recipe:
    """The norm and rate are `DPClient`'s defaults, and mere units: `Steering` divides them out."""
    return Recipe(
        public_size=max(public_size or settings.public_size or 0, _LEAST_STATED_SIZE),
        sample_rate=1.0,
        clipping_norm=3.0,
        steps_per_round=1,
        learning_rates=(0.6, 0.6),
        steered=outputs,
    )


class Steering:
    """The coordinator's half. It reads only sums that have their noise, so it spends no ε."""

    def __init__(self, settings: Settings, recipe: Recipe, outputs: Outputs) -> None:
        self._settings, self._recipe, self._outputs = settings, recipe, outputs
        self._sent: Weights = {}
        rounds = settings.num_rounds
        # Where sites take turns, a measurement lasts until each has had one.
        cycle = math.ceil(settings.num_sites / settings.cohort_size)
        counts = max(rounds // _ROUNDS_PER_COUNT, cycle)
        levels = max(rounds // _ROUNDS_PER_LEVEL, cycle)
        self._counts = counts if rounds > counts else 0
        self._levels = (
            levels if rounds >= counts + _LEAST_STEPS + levels and outputs.intercept else 0
        )
        self._last_step = rounds - self._levels

    def ask(
        self, memory: Memory, server_round: int, weights: Weights
    ) -> tuple[Weights, dict[str, str | float]]:
        """Give the arrays to send in this round, and the keys for its config."""
        self._sent, stage = weights, self._stage(memory, server_round)
        config: dict[str, str | float] = {STAGE_KEY: stage}
        noise = self._noise(self._settings.cohort_size, server_round)
        if stage == TRAIN:
            return weights, config | {LEAST_LENGTH_KEY: self._least_length(memory, noise)}
        if stage == LEVEL and "sizes" in memory:
            least = self._error_noise(noise) / math.sqrt(self._levels) / memory["sizes"].min()
            most = _SPARE_LEVEL_NOISE / max(least, _SPARE_LEVEL_NOISE / _MOST_ROWS)
            config[MOST_ROWS_KEY] = max(1, int(most))
        tally = np.zeros(2 * self._outputs.classes, np.float32)
        return {**weights, f"{TALLY}.weight": tally[:, None], f"{TALLY}.bias": tally}, config

    def conclude(
        self, memory: Memory, server_round: int, mean: Weights, weight: float, sites: int
    ) -> tuple[Weights, dict[str, list[int]]]:
        """Give the next global model and any metrics, from the mean of so many sites' replies."""
        recipe, settings = self._recipe, self._settings
        size = (recipe.public_size or 1) if settings.sums_gradients else weight
        # Undo the sites' step, to get the sums in which a patient has a length of 1.
        undo = size / recipe.learning_rate(server_round, settings.num_rounds) / recipe.clipping_norm
        sums = {n: undo * (mean[n].astype(np.float64) - self._sent.get(n, 0)) for n in mean}
        noise, stage = self._noise(sites, server_round), self._stage(memory, server_round)
        if stage == COUNT:
            return self._count(memory, sums[f"{TALLY}.bias"], noise), {}
        if stage == TRAIN:
            return self._step(memory, sums, noise, size, server_round == self._last_step), {}
        if "sizes" not in memory:
            return self._sent, {}
        weights, is_known = self._level(memory, sums[f"{TALLY}.bias"], noise)
        return weights, {KNOWN_KEY: is_known.astype(int).tolist()}

    def _stage(self, memory: Memory, server_round: int) -> str:
        """A count that failed is made again, as long as a step can follow."""
        if server_round > self._last_step:
            return LEVEL
        is_due = memory.get("count-rounds", 0) < self._counts and server_round < self._last_step
        return COUNT if is_due else TRAIN

    def _least_length(self, memory: Memory, noise: float) -> float:
        """Give the length below which a row is not stretched to the bound.

        Stretching makes the most of a noised sum, but weighs the rows unequally. So it ends as the
        noise falls well below the sampling error of a weight's gradient.
        """
        if "sizes" not in memory:
            return 0.0
        sampling = math.sqrt(self._patients_a_weight(memory["sizes"]))
        return ROW_NORM * min(_NEGLIGIBLE * sampling / self._mean_noise(noise), _LONGEST_ROW)

    def _patients_a_weight(self, sizes: Floats) -> float:
        """Count those outside the largest class, who carry the signal, for each weight."""
        return float(sizes.sum() - sizes.max()) / sum(each.size for each in self._sent.values())

    def _mean_noise(self, noise: float) -> float:
        """Give the deviation in the mean of all steps' sums, or a trace where there is none."""
        return max(noise / math.sqrt(self._last_step - self._counts), 1e-9)

    def _count(self, memory: Memory, tally: Floats, noise: float) -> Weights:
        done = _advance(memory, "count-rounds")
        counts = _average(memory, "counts", tally[: self._outputs.classes], 1 / done)
        # A class that the noise hides is taken to be as large as the noise.
        memory["sizes"] = np.maximum(counts, max(noise / math.sqrt(done), 0.5))
        logs = np.log(memory["sizes"])
        return self._with_intercept(logs - logs.mean(), kept=0)

    def _step(
        self, memory: Memory, sums: Weights, noise: float, size: float, is_last: bool
    ) -> Weights:
        """Go as far as the noise allows. Where so long a step is unstable, momentum carries on."""
        outputs, steps = self._outputs, self._last_step - self._counts
        sizes = memory.get("sizes", np.full(outputs.classes, size / outputs.classes))
        # Where the noise swamps most weights, long steps and their decay would only follow it.
        clarity = min(self._patients_a_weight(sizes) / (_CLEAR * self._mean_noise(noise)), 1)
        allowed = _LINEAR_WEIGHT_NOISE * clarity**0.5 if outputs.emphasis else _NETWORK_WEIGHT_NOISE
        wanted = allowed / (noise * math.sqrt(steps)) if noise else math.inf
        first = 1 / _curvature(sizes)
        rate = memory.get("rate", first) * _growth(memory, sums, noise)
        rate = memory["rate"] = np.min([rate, wanted, _MOST_GROWTH * first])
        momentum = min(1 - rate / wanted, _MOST_MOMENTUM)
        done, weights = _advance(memory, "steps"), {}
        for name, sent in self._sent.items():
            emphasis = None if name == outputs.intercept else outputs.emphasis
            move = momentum * memory.get(f"move/{name}", 0.0) + rate * sums[name] * (emphasis or 1)
            memory[f"move/{name}"], moved = np.asarray(move), sent + move
            if emphasis and noise:
                faint = _FAINT * steps * (rate / (1 - momentum) * noise) ** 2
                squares = memory.get(f"average/{name}", 0.0) ** 2
                decay = _DECAY * clarity / max(steps, _DECAY_STEPS)
                moved *= np.exp(-decay * faint / (faint + squares))
            # Step t counts t times, so the noise is averaged and the way from the start is not.
            average = _average(memory, f"average/{name}", moved, 2 / (done + 1))
            weights[name] = np.asarray(average if is_last else moved, sent.dtype)
        return weights

    def _level(
        self, memory: Memory, tally: Floats, noise: float
    ) -> tuple[Weights, NDArray[np.bool_]]:
        """Shift the intercept by a Newton step, and tell whose risks are then known."""
        errors, variances = np.split(tally, 2)
        errors, error_noise = (errors - errors.mean()) / ERROR_SCALE, self._error_noise(noise)
        variances = np.maximum(variances / VARIANCE_SCALE, max(noise, 1e-6))
        sizes, done = memory["sizes"], _advance(memory, "level-rounds")
        # For a rare class this is log(observed / expected), which is right at any distance.
        shifts = np.log(np.maximum(1 + (1 - sizes / sizes.sum()) * errors / variances, 0.1))
        # This round counts as much as each earlier one, and training as far as it is trusted.
        prior = _LINEAR_LEVEL_PRIOR if self._outputs.emphasis else _NETWORK_LEVEL_PRIOR
        shifts /= done + (error_noise / variances / prior) ** 2
        is_settled = np.abs(shifts) * done <= 1
        is_clear = error_noise / math.sqrt(done) <= MOST_LEVEL_NOISE * sizes
        return self._with_intercept(shifts, kept=1), is_settled & is_clear

    def _with_intercept(self, by_class: Floats, kept: int) -> Weights:
        if (name := self._outputs.intercept) is None:
            return self._sent
        logits, old = np.diff(by_class) if len(by_class) == 2 else by_class, self._sent[name]
        return {**self._sent, name: (kept * old + logits).astype(old.dtype)}

    def _error_noise(self, noise: float) -> float:
        """The errors of all classes add up to 0, which takes a part of their noise away."""
        return noise / ERROR_SCALE * math.sqrt(1 - 1 / self._outputs.classes)

    def _noise(self, sites: int, server_round: int) -> float:
        """Give the deviation of the noise in a round's sum, in patients."""
        settings = self._settings
        if settings.noise == "off":
            return 0.0
        budget = settings.epsilon, settings.delta, 1.0, settings.turns
        multipliers = noise_schedule(*budget, schedule=settings.schedule)
        # The strategy may demand more sites than this, and each then adds less.
        needs, cohort = Needs(0, settings.min_sites, settings.colluders), settings.cohort_size
        honest = needs.least_of(cohort, cohort, everyone=False) - settings.colluders
        draws = {"local": sites, "distributed": sites / honest, "central": 1}[settings.noise]
        return multipliers[min(server_round, settings.turns) - 1] * math.sqrt(draws)


def withheld_risks(
    settings: Settings, recipe: Recipe, metrics: Mapping[str, Any], classes: int
) -> tuple[list[int], str]:
    """Give the classes whose risks may be wrong, and why. `metrics` are the last that came."""
    everyone = list(range(classes))
    if recipe.steered is None:
        why = "clipping and noise shift them, and this model's training does not measure how far"
        return everyone * (settings.noise != "off"), why
    if recipe.steered.intercept is None:
        return everyone, "the model does not end in a bias, by which their level could be set"
    if KNOWN_KEY not in metrics:
        return everyone, "the run had too few rounds to learn them, or its last rounds failed"
    unknown = [place for place, is_known in enumerate(metrics[KNOWN_KEY]) if not is_known]
    why = (
        f"their level is not known to within {2 * MOST_LEVEL_NOISE:.0%}, which takes more patients "
        "of the rarer outcome, a larger ε, or distributed noise"
    )
    return everyone if unknown and classes == 2 else unknown, why


def _curvature(sizes: Floats) -> float:
    """Give that of the sites' summed loss in the logits, if all patients have the same chances."""
    if len(sizes) == 2:
        return float(sizes.min())
    shares = sizes / sizes.sum()
    worst_error = math.sqrt(shares @ shares + 1 - 2 * shares.min())
    return float(np.linalg.eigvalsh(np.diag(sizes) - np.outer(sizes, shares))[-1] / worst_error)


def _growth(memory: Memory, sums: Weights, noise: float) -> float:
    """Lengthen the step while the gradient keeps its direction, and halve it if it turns back."""
    gradient = np.concatenate([np.ravel(each) for each in sums.values()])
    last, memory["gradient"] = memory.get("gradient", 0 * gradient), gradient
    # With the noise's own squared length added, noise alone seldom changes the step.
    lengths = np.linalg.norm(gradient) * np.linalg.norm(last) + gradient.size * noise**2
    if abs(agreement := gradient @ last) <= _COSINE * lengths:
        return 1.0
    return _GROWTH if agreement > 0 else 0.5


def _advance(memory: Memory, name: str) -> int:
    memory[name] = np.asarray(memory.get(name, 0) + 1)
    return int(memory[name])


def _average(memory: Memory, name: str, new: NDArray[Any], share: float) -> NDArray[Any]:
    memory[name] = np.asarray(share * new + (1 - share) * memory.get(name, 0.0))
    return memory[name]
