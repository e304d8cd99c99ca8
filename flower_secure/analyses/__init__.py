"""Analyses of the sites' tables, each a series of bounded sums. No torch and no Flower."""

from flower_secure.analyses.study.rehearsal import rehearse_study
from flower_secure.analyses.study.results import StudyResult

__all__ = ["StudyResult", "rehearse_study"]
