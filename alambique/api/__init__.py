"""The Python API. Keywords mirror the command line's flags, and failures raise the classes in `alambique.errors`."""

from alambique.api.distilling import distill, shrink
from alambique.api.evaluation import evaluate
from alambique.api.inference import load
from alambique.api.labelling import label
from alambique.api.predicting import predict
from alambique.api.releasing import release
from alambique.api.training import train

__all__ = ["distill", "evaluate", "label", "load", "predict", "release", "shrink", "train"]
