"""Learning-rate schedules over a run's progress, and the budgets that define that progress."""

from alambique.schedules.shapes import Schedule

__all__ = ["Schedule"]
