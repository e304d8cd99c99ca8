"""Penalised logistic regression from exact sums: the counts first, then Newton's method."""

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.prediction.examples import Examples, Fit, split_parameters
from flower_secure.analyses.prediction.features import Features
from flower_secure.analyses.prediction.newton import Newton, bends, losses_and_errors, penalties_of
from flower_secure.analyses.query import require_ask
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Bins, Dense, Floats, Outer, Rows, symmetric_length

_MOST_ITERATIONS, _TOLERANCE, _PATIENTS_A_TERM = 20, 1e-3, 3
_PARTS = ("loss", "gradient", "hessian")


class ExactFit:
    """Both sides of the fit. `among` has the lots of the training patients."""

    most_steps = 1 + _MOST_ITERATIONS

    def __init__(self, features: Features, among: tuple[float, float], min_cell: int) -> None:
        self.features, self.among, self.min_cell = features, among, min_cell

    def coordinate(self) -> Coordination[Fit]:
        """Ask for the sums."""
        parts = ["counts", "states"] + ["held-out counts"] * (self.among[0] > 0)
        sums = yield [Ask(0, part) for part in parts]
        counts, states, *held = (total.values.round(4) for total in sums)
        self._require_enough(counts)
        homes = self._homes(states)
        folded = int(((homes != np.arange(len(homes))) & (states > 0)).sum())
        start = np.eye(1, self.features.width)[0] * np.log(counts[1] / counts[0])
        newton = Newton(start, penalties_of(self.features), _TOLERANCE)
        for step in range(1, self.most_steps):
            parameters = np.concatenate([newton.weights, homes])
            loss, gradient, curvature = yield [Ask(step, part, parameters) for part in _PARTS]
            hessian = curvature.matrix()
            if step == 1:
                moments = hessian / hessian[0, 0]
            if newton.advance(loss.values[0], gradient.values, hessian):
                held_counts = held[0] if held else None
                return Fit(newton.weights, counts, 0.0, moments, step + 1, held_counts, folded)
        raise AnalysisError(
            f"the fit did not converge in {_MOST_ITERATIONS} steps: leave out any covariate that "
            "gives the outcome away"
        )

    def shape(self, ask: Ask) -> Shape:
        """Describe a training sum, or refuse it."""
        features, share = self.features, 1 / (3 * self.most_steps + 3)
        if ask.step == 0:
            require_ask(not len(ask.parameters))
            if ask.part == "held-out counts" and self.among[0] > 0:
                return Shape(3, 1.0, share, (0.0, self.among[0]))
            require_ask(ask.part in ("counts", "states"))
            return Shape(
                3 if ask.part == "counts" else features.state_count, 1.0, share, self.among
            )
        require_ask(ask.part in _PARTS and 0 < ask.step < self.most_steps)
        _, homes = split_parameters(ask, features.width)
        require_ask(len(homes) == features.state_count)
        require_ask(all(set(homes[own.start : own.stop]) <= set(own) for own in features.states))
        lengths = (1, features.width, symmetric_length(features.width))
        length = lengths[_PARTS.index(ask.part)]
        # Only the loss grows with the weights. Were it declined, they could probe a site's own.
        return Shape(length, 4.0, share, self.among, is_wide=ask.part == "loss")

    def contribute(self, ask: Ask, rows: Examples) -> Rows:
        """Give each row's part."""
        if ask.part == "states":
            return Bins(self.features.states_of(rows.table), rows.weights[:, None])
        if ask.step == 0:
            return rows.class_counts()
        weights, homes = split_parameters(ask, self.features.width)
        matrix = rows.folded(homes.astype(np.intp))
        logits = matrix @ weights
        if ask.part == "hessian":
            return Outer(matrix, rows.weights * bends(logits))
        losses, errors = losses_and_errors(logits, rows.labels)
        if ask.part == "loss":
            return Dense((rows.weights * losses)[:, None])
        return Dense(matrix * (rows.weights * errors)[:, None])

    def _require_enough(self, counts: Floats) -> None:
        if min(counts[:2]) < self.min_cell:
            verb = "have" if counts[1] <= counts[0] else "lack"
            few = f"fewer than {self.min_cell}" if min(counts[:2]) else "no"
            raise AnalysisError(
                f"{few} training patients {verb} the outcome: check positive, or include more"
            )
        if self.features.width * _PATIENTS_A_TERM > counts[:2].sum():
            raise AnalysisError(
                f"{self.features.width} terms are more than one for every {_PATIENTS_A_TERM} "
                "training patients, which could give patients away: name fewer covariates"
            )

    def _homes(self, states: Floats) -> Floats:
        """The sums for a level that few patients have would give those patients' other values."""
        homes = np.arange(len(states), dtype=np.float64)
        for own in self.features.states:
            counts = states[own.start : own.stop]
            is_rare = (counts > 0) & (counts < self.min_cell)
            homes[own.start : own.stop][is_rare] = own.start + counts.argmax()
        return homes
