"""The run engine: evaluates the scenes that a strategy proposes, confirms failures, and stores the results."""

from falsifier.runs.adapters import batched
from falsifier.runs.episodes import UNAVOIDABLE, Episodes, Outcome
from falsifier.runs.evaluator import Evaluator
from falsifier.runs.parallel_evaluation import use_workers
from falsifier.runs.result import Counterexample, History, Result, RunStatistics
from falsifier.runs.run import falsify
from falsifier.runs.store import open_run

__all__ = [
    "UNAVOIDABLE",
    "Counterexample",
    "Episodes",
    "Evaluator",
    "History",
    "Outcome",
    "Result",
    "RunStatistics",
    "batched",
    "falsify",
    "open_run",
    "use_workers",
]
