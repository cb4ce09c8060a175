"""Ask/tell strategies, and the archive that keeps counterexamples at least alpha apart."""

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.plugins import load_object
from falsifier.search.archive import Archive, farthest
from falsifier.search.rounds import costs, in_rounds
from falsifier.search.strategy import Feedback, Strategy, StrategyFactory, Task

__all__ = [
    "STRATEGIES",
    "Archive",
    "Feedback",
    "Strategy",
    "StrategyFactory",
    "Task",
    "costs",
    "farthest",
    "in_rounds",
    "make_strategy",
]


def _make_lazy_factory(name: str) -> StrategyFactory:
    """Return a factory that imports `module:name` from this package on its first call."""
    return lambda task: load_object(f"{__name__}.{name}")(task)


STRATEGIES: dict[str, StrategyFactory] = {
    "default": _make_lazy_factory("default:search_by_basins"),
    "random": _make_lazy_factory("sampling:RandomSampler"),
    "sobol": _make_lazy_factory("sampling:SobolSampler"),
    "halton": _make_lazy_factory("sampling:HaltonSampler"),
    "grid": _make_lazy_factory("grid:GridSampler"),
    "cross-entropy": _make_lazy_factory("cross_entropy:search_by_cross_entropy"),
    "bandit": _make_lazy_factory("bandit:search_by_bandit"),
    "annealing": _make_lazy_factory("annealing:search_by_annealing"),
    "cma": _make_lazy_factory("cma:search_by_cma"),
    "genetic": _make_lazy_factory("genetic:search_by_evolution"),
    "bayes": _make_lazy_factory("bayes:search_by_bayes"),
}


def make_strategy(search: str | StrategyFactory | None, task: Task) -> Strategy:
    """Create the strategy that `search` specifies.

    Args:
        search: A key of `STRATEGIES`, `module:name`, `file.py:name`, a factory, or None for the default search.
        task: The search problem, which is passed to the factory.

    Returns:
        An object with `ask` and `tell`.

    Raises:
        InputError: `search` is unknown, cannot be loaded, or does not return a strategy.
    """
    factory = "default" if search is None else search
    if isinstance(factory, str):
        if factory not in STRATEGIES and ":" not in factory:
            raise make_unknown_name_error("search", factory, STRATEGIES)
        factory = STRATEGIES.get(factory) or load_object(factory)
    strategy = factory(task) if callable(factory) else None
    if strategy is None or not (hasattr(strategy, "ask") and hasattr(strategy, "tell")):
        raise InputError(f"The search {search!r} must take a Task and return an object with `ask` and `tell`.")
    return strategy
