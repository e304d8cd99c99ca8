"""Generated cohorts whose survival and hazard ratios are known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

HORIZON = 3650
EFFECTS = {
    "age": 0.04,
    "marker": 0.3,
    "noise": 0.0,
    "sex: m": 0.3,
    "stage: 2": 0.4,
    "stage: 3": 0.8,
}
"""Log hazard ratios. The arm has none."""
COVARIATES = ["age", "marker", "noise", "sex", "stage", "arm"]


@dataclass(frozen=True)
class Cohort:
    """A Weibull baseline, with losses to follow-up.

    Attributes
    ----------
    hazard, losses
        The cumulative hazards at the horizon: of the event for a usual patient, and of loss.
    shape
        Under 1 the hazard falls with time, and over 1 it rises.
    uneven
        How many times faster arm B is lost.
    step
        Times are rounded up to this many days.
    """

    hazard: float = 0.5
    losses: float = 0.4
    shape: float = 1.0
    uneven: float = 1.0
    step: float = 1.0

    def draw(self, patients: int, generator: np.random.Generator) -> pd.DataFrame:
        frame = pd.DataFrame(
            {
                "age": generator.normal(60, 12, patients).round(),
                "marker": generator.gamma(4, 0.5, patients).round(2),
                "noise": generator.normal(0, 1, patients).round(2),
                "sex": generator.choice(["f", "m"], patients),
                "stage": generator.choice([1, 2, 3], patients, p=[0.5, 0.3, 0.2]),
                "arm": generator.choice(["A", "B"], patients),
            }
        )
        hazards = self.hazard * _risks(frame)
        ends = HORIZON * (generator.exponential(size=patients) / hazards) ** (1 / self.shape)
        losses = self.losses * np.where(frame["arm"] == "B", self.uneven, 1)
        lost = HORIZON * generator.exponential(size=patients) / losses
        ends, lost = (np.ceil(times / self.step) * self.step for times in (ends, lost))
        return frame.assign(days=np.minimum(ends, lost), died=(ends <= lost).astype(int))

    def survival(self, times: np.ndarray) -> np.ndarray:
        """The true curve of either arm, averaged over 200,000 patients."""
        hazards = self.hazard * _risks(self.draw(200_000, np.random.default_rng(0)))
        return np.array([np.exp(-hazards * (t / HORIZON) ** self.shape).mean() for t in times])


def _risks(frame: pd.DataFrame) -> np.ndarray:
    terms = [frame["age"], frame["marker"], frame["noise"], frame["sex"] == "m"]
    terms += [frame["stage"] == 2, frame["stage"] == 3]
    return np.exp(np.column_stack(terms).astype(float) @ list(EFFECTS.values()) - 3.45)
