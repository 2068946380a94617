"""Cohorts: who is predicted when, with which label, in which split."""

from ehrscale.cohorts.labels import Cohort, Labels

__all__ = ["Cohort", "Labels"]
