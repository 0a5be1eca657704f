"""Write a release's model card. Whatever came from a user is escaped, so that it stays text on the Hub's page."""

from alambique.release.card.decision import describe_decision_model
from alambique.release.card.fields import describe_field_student
from alambique.release.card.language import describe_language_model
from alambique.release.card.page import Description, model_card

__all__ = ["Description", "describe_decision_model", "describe_field_student", "describe_language_model", "model_card"]
