"""The methods by name. Each is imported when it is first asked for."""

from importlib import import_module
from typing import Any

from falsifier.errors import make_unknown_name_error

METHODS = {
    "eot": "attacks.eot:EOT",
    "jsma": "attacks.jsma:JSMA",
    "pgd": "attacks.pgd:PGD",
    "least-norm": "attacks.least_norm:LeastNorm",
    "ead": "attacks.ead:EAD",
    "carlini-wagner": "attacks.carlini_wagner:CarliniWagner",
    "lbfgs": "attacks.lbfgs:LBFGS",
    "deepfool": "attacks.deepfool:DeepFool",
    "bpda": "attacks.bpda:BPDA",
    "fgsm": "attacks.pgd:FGSM",
    "deepxplore": "attacks.deepxplore:DeepXplore",
    "zoo": "attacks.zoo:ZOO",
    "genetic": "attacks.genetic:Genetic",
    "feature-game": "attacks.feature_game:FeatureGame",
    "extraction": "attacks.extraction:Extraction",
    "ensemble": "attacks.ensemble:Ensemble",
    "substitute": "attacks.substitute:Substitute",
    "hill-climbing": "attacks.hill_climbing:HillClimbing",
    "closed-loop": "attacks.scenes:SceneSearch",
    "branch-and-bound": "verifiers.complete:BranchAndBound",
    "split-inputs": "verifiers.complete:SplitInputs",
    "split-phases": "verifiers.complete:SplitPhases",
    "sherlock": "verifiers.complete:Sherlock",
    "lagrangian": "verifiers.incomplete:Lagrangian",
    "crown": "verifiers.incomplete:Crown",
    "fast-lin": "verifiers.incomplete:FastLin",
    "wong-kolter": "verifiers.incomplete:WongKolter",
    "fast-lip": "verifiers.incomplete:FastLip",
    "intervals": "verifiers.incomplete:Intervals",
    "deepgo": "verifiers.activation_agnostic:DeepGO",
    "dlv": "verifiers.activation_agnostic:DLV",
    "clever": "verifiers.clever:Clever",
}
"""With no method named, `solve` takes the first that can serve the problem: so attacks come before verifiers, and the
more access an attack uses, the earlier it stands."""


def load_method(name: str) -> Any:
    if name not in METHODS:
        raise make_unknown_name_error("method", name, METHODS)
    module, attribute = METHODS[name].split(":")
    return getattr(import_module(f"falsifier.robustness.{module}"), attribute)


def get_name(method: object) -> str:
    """A built-in method's name, or else its class's."""
    kind = type(method)
    path = f"{kind.__module__.removeprefix('falsifier.robustness.')}:{kind.__name__}"
    return next((name for name, known in METHODS.items() if known == path), kind.__name__)
