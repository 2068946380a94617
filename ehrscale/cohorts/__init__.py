"""Cohorts: who is predicted when, with which label, in which split.

`base.Cohort` is the contract. To add a kind, write its module and import it here.
"""

from ehrscale.cohorts.adverse_event import AdverseDrugEvent
from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.kidney_injury import AcuteKidneyInjury
from ehrscale.cohorts.labels import Labels
from ehrscale.cohorts.outcome import Outcome

__all__ = ["AcuteKidneyInjury", "AdverseDrugEvent", "Cohort", "Labels", "Outcome"]
