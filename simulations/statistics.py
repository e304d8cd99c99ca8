"""Joint counts, means, variances, histograms and incidence, through the secure sum."""

from flower_secure.analyses.statistics import Figure, Question
from flower_secure.clients.analyses import answer_statistics
from flower_secure.strategies.analyses import joint_statistics

__all__ = ["Figure", "Question", "answer_statistics", "joint_statistics"]
