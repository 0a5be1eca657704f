"""Train and score transformers' own model classes faster on a CPU. ALAMBIQUE_KERNELS=0 turns it off."""

from alambique.kernels.fast.decoder import speed_up
from alambique.kernels.fast.kernels import kernels_in_use

__all__ = ["kernels_in_use", "speed_up"]
