"""Joint counts, means, variances, histograms and incidence, through the secure sum."""

from flower_secure.simulations.statistics.figures import Figure
from flower_secure.simulations.statistics.over_flower import answer_statistics, joint_statistics
from flower_secure.simulations.statistics.question import Question

__all__ = ["Figure", "Question", "answer_statistics", "joint_statistics"]
