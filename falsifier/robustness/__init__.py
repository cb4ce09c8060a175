"""Definitions 1 and 2 of robustness: problems, attacks, verifiers and defences.

The class of every method in `METHODS` can be imported from here too, such as `PGD`.
"""

from typing import Any

from falsifier.robustness.admissible import Box, Mask, Morphs, Transformations
from falsifier.robustness.checker import SolveResult, check
from falsifier.robustness.classification import Disagree, ExpectedLabel, Label, Loss, Misclassified
from falsifier.robustness.distances import Apart, Ball, ElasticNet, ExpectedDistance, Semantic
from falsifier.robustness.method import Method, MethodOutput, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import NumpyModel
from falsifier.robustness.problem import Problem
from falsifier.robustness.registry import METHODS, load_method
from falsifier.robustness.solver import refusals, solve
from falsifier.robustness.targets import Linear, Missed, Outside, Predicate, Violates
from falsifier.robustness.transformations import Brightness, Gain, Occlusion, Rotation, Translation, Zoom

__all__ = [
    "METHODS",
    "Adversary",
    "Apart",
    "Ball",
    "Box",
    "Brightness",
    "Disagree",
    "ElasticNet",
    "ExpectedDistance",
    "ExpectedLabel",
    "Gain",
    "Label",
    "Linear",
    "Loss",
    "Mask",
    "Method",
    "MethodOutput",
    "Misclassified",
    "Missed",
    "Morphs",
    "NumpyModel",
    "Occlusion",
    "Outside",
    "Predicate",
    "Problem",
    "Rotation",
    "Semantic",
    "SolveResult",
    "Transformations",
    "Translation",
    "Violates",
    "Zoom",
    "check",
    "refusals",
    "solve",
    "unmet",
]


def __getattr__(name: str) -> Any:
    for method, path in METHODS.items():
        if path.endswith(f":{name}"):
            return load_method(method)
    raise AttributeError(f"module 'falsifier.robustness' has no attribute {name!r}")
