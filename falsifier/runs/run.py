"""`falsify()`: validates the options, and starts or resumes a run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack

from falsifier.core.system import System
from falsifier.errors import InputError
from falsifier.runs.blame import resolve_target_blame
from falsifier.runs.evaluator import Evaluator
from falsifier.runs.journal import Journal, MemoryJournal, StrategyInitialState
from falsifier.runs.parallel_evaluation import use_workers
from falsifier.runs.result import Result, RunMetadata, RunStatistics
from falsifier.runs.resume_validation import check_same_behaviour, merge_metadata
from falsifier.runs.search_loop import SearchLoop
from falsifier.runs.store import DirectoryPath
from falsifier.runs.validation import validate_integer, validate_number
from falsifier.runs.writer import StoreJournal
from falsifier.search import StrategyFactory
from falsifier.space import Space

DEFAULT_BUDGET = 1000


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `falsify`, which documents them, and of `Setup.run`."""

    budget: int | None
    minutes: float | None
    stop_at: int | None
    alpha: float
    seed: int
    search: str | StrategyFactory | None
    blame: str | None
    out: DirectoryPath | None
    resume: bool
    workers: int | None
    ray: str | None
    timeout: float | None
    progress: Callable[[RunStatistics], None] | None


def falsify(system: System, space: Space, spec: Any, **options: Unpack[RunOptions]) -> Result:
    """Search `space` for scenes in which `system` violates `spec`.

    The run ends at the first limit reached; with no limit, after 1,000 episodes. Ctrl-C returns the result so far.

    Args:
        system: A function from B scenes to a dictionary of `"time"`, in seconds and of shape (T,) or (B, T), and
            signals of shape (B, T).
        space: The factors to search.
        spec: A formula, a function of the trace, or a mapping of named rules in order of priority.

    Keyword Args:
        budget: The maximum number of episodes, including rejected ones.
        minutes: The maximum duration, in minutes.
        stop_at: The number of counterexamples at which to stop.
        alpha: The minimum distance between two counterexamples; 0.1 by default.
        seed: The seed of the strategy and of the episodes; 0 by default.
        search: The name or factory of a strategy to use instead of the default.
        blame: The blame of the failures to search for, or "any" for all avoidable ones. The default is "perception" if
            only a model is under test, and otherwise "any".
        out: The run directory, which is updated after each batch. By default nothing is written.
        resume: Whether to continue the run in `out`, if there is one.
        workers: The number of processes that simulate episodes. The result does not depend on it.
        ray: A Ray cluster for the workers: "local", "auto" or HOST:PORT.
        timeout: The limit per episode, in seconds. An episode that exceeds it is an error.
        progress: Called with the run's statistics after each batch.

    Returns:
        The statistics and the confirmed counterexamples.

    Raises:
        InputError: An argument or a trace is invalid, or `out` holds a run that cannot be resumed.
        SystemUnderTestError: The system cannot start, or every episode ended in an error.

    >>> import numpy as np
    >>> from falsifier import Real
    >>> def braking(scenes):
    ...     time = np.linspace(0, 3, 31)
    ...     return {"time": time, "gap": 50 - scenes["speed"][:, None] * time}
    >>> result = falsify(braking, Space(speed=Real(8, 20, unit="m/s")), "always (gap > 2)", budget=100)
    >>> all(found.scene["speed"] >= 16 for found in result.counterexamples), result.failed > 0
    (True, True)
    """
    return run_with_options(partial(use_workers, Evaluator.from_spec(system, space, spec)), options)


def run_with_options(
    open_evaluator: Callable[..., AbstractContextManager[Evaluator]],
    options: RunOptions,
    annotate: Callable[[RunMetadata], RunMetadata] = lambda plan: plan,
) -> Result:
    """Run a search on `open_evaluator(workers=, ray=, timeout=)`. `annotate` extends the metadata that is stored."""
    if unexpected := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"Unexpected keyword argument {min(unexpected)!r}.")
    get: Callable[..., Any] = options.get
    with open_evaluator(workers=get("workers"), ray=get("ray"), timeout=get("timeout")) as subject:
        limits = get("budget"), get("minutes"), get("stop_at")
        plan = build_metadata(
            subject, *limits, get("alpha", 0.1), get("seed", 0), get("search"), get("timeout"), get("blame")
        )
        return execute_run(subject, annotate(plan), get("search"), get("out"), get("resume", False), get("progress"))


def build_metadata(
    subject: Evaluator,
    budget: int | None,
    minutes: float | None,
    stop_at: int | None,
    alpha: float,
    seed: int,
    search: str | StrategyFactory | None,
    timeout: float | None,
    blame: str | None = None,
) -> RunMetadata:
    """Validate the options of `falsify`, and return the metadata of the run."""
    return RunMetadata(
        space=subject.space,
        rules=tuple(subject.rulebook.names),
        spec=subject.rulebook.text,
        search=search if search is None or isinstance(search, str) else getattr(search, "__name__", "custom"),
        alpha=validate_number("alpha", alpha, allow_zero=True),
        seed=validate_integer("seed", seed, minimum=0),
        budget=None if budget is None else validate_integer("budget", budget),
        minutes=None if minutes is None else validate_number("minutes", minutes),
        stop_at=None if stop_at is None else validate_integer("stop_at", stop_at),
        timeout=timeout,
        setup=None,
        blame=resolve_target_blame(subject.system, blame),
    )


def execute_run(
    subject: Evaluator,
    plan: RunMetadata,
    search: str | StrategyFactory | None,
    out: DirectoryPath | None,
    resume: bool,
    progress: Callable[[RunStatistics], None] | None,
) -> Result:
    """Start or resume a run. If `plan` has no limit, use the stored run's limits or `DEFAULT_BUDGET`."""
    if resume and out is None:
        raise InputError("resume=True requires `out`, the directory of the run.")
    new = plan if any(plan.limits) else replace(plan, budget=DEFAULT_BUDGET)
    journal: Journal = MemoryJournal(new) if out is None else StoreJournal(out, new, resume)
    keep = True
    try:
        if isinstance(journal, StoreJournal) and journal.resumed:
            plan = merge_metadata(journal.resumed, plan, journal.directory)
            if journal.resumed.blame is None:  # an older run, which targets every avoidable failure
                plan = replace(plan, blame=None)
            elif plan.blame != journal.resumed.blame:
                raise InputError(
                    f"Cannot resume the run in {out}: blame was {journal.resumed.blame} and is now {plan.blame}."
                )
            _resume_run(subject, plan, search, journal, progress)
        else:
            plan = new
            try:
                SearchLoop(subject, plan, search, StrategyInitialState(0, plan.budget, plan.stop_at)).run_until_stopped(
                    journal, progress
                )
            except Exception:
                keep = journal.get_stats().judged > 0  # a run without a usable trace is deleted
                raise
        return replace(journal.get_result(), plan=plan, subject=subject)
    finally:
        journal.close(keep=keep)


def _resume_run(
    subject: Evaluator,
    plan: RunMetadata,
    search: str | StrategyFactory | None,
    journal: StoreJournal,
    progress: Callable[[RunStatistics], None] | None,
) -> None:
    stored = journal.get_stats()
    check_same_behaviour(subject, journal)
    assert journal.resumed
    if stored.stopped not in (None, "interrupted") and plan.limits == journal.resumed.limits:
        return
    run = SearchLoop(subject, plan, search, journal.read_initial_state())
    run.restore_state(journal.read_batches(), stored, progress)
    journal.reopen_run(plan, run.stats, run.origin)
    run.run_until_stopped(journal, progress)
