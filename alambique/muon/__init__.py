"""Muon: momentum whose update is orthogonalised, for the inner matrices of a network."""

from alambique.muon.newton_schulz import orthogonalize
from alambique.muon.optimizer import Muon

__all__ = ["Muon", "orthogonalize"]
