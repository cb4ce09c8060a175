"""Summary text that the terminal output and the HTML report share."""

from collections import Counter
from collections.abc import Iterator

from falsifier.analysis.formatting import format_count
from falsifier.analysis.results import Analysis, FailureMode
from falsifier.monitors import as_rulebook
from falsifier.runs import Result
from falsifier.runs.episodes import ANY, UNAVOIDABLE

MIN_IMPORTANCE = 0.02  # a factor's importance
LOW_PRECISION = 0.15  # a rule's precision
_STOP_MESSAGES = {
    None: "The run is in progress, or was killed.",
    "interrupted": "The run was interrupted.",
    "exhausted": "The search ran out of scenes to try.",
}


def format_headline(result: Result) -> str:
    failures = result.counterexamples
    if not result.episodes:
        return "No episode was played."
    if not result.judged:
        return "No episode got a verdict, so nothing was tested."
    if not failures:
        return "No counterexample was found." + (" That is no proof that there is none." if result.passed else "")
    spacing = "" if result.min_distance is None else f", at least {result.min_distance:.3g} apart"
    blamed = ", ".join(f"{count:,} {blame}" for blame, count in count_blames(result))
    return f"{format_count(len(failures), 'counterexample')}{spacing}." + (f" Blame: {blamed}." if blamed else "")


def count_blames(result: Result) -> list[tuple[str, int]]:
    """Return the counterexample count per blame, in order of first occurrence."""
    return list(Counter(failure.blame for failure in result.counterexamples if failure.blame).items())


def describe_target_blame(result: Result) -> str | None:
    """Return a sentence on the search's target blame, or None if no failure has another avoidable blame."""
    blame, counts = result.plan.blame, result.blame_counts or {}
    others = [name for name in counts if name not in (blame, UNAVOIDABLE)]
    if blame in (None, ANY) or not others:
        return None
    suffix = "" if blame in counts else ", and found none"
    return f"The search sought {blame} failures{suffix}. To search for the others, use --blame {' or '.join(others)}."


def describe_outcomes(result: Result) -> Iterator[str]:
    by_blame = Counter(result.blame_counts or {UNAVOIDABLE: result.unavoidable}).most_common()
    breakdown = ", ".join(f"{count:,} {blame}" for blame, count in by_blame if count)
    outcomes = [f"{result.passed:,} passed", f"{result.failed:,} failed" + (f" ({breakdown})" if breakdown else "")]
    outcomes += [f"{count:,} {name}" for name in ("rejected", "inconclusive") if (count := getattr(result, name))]
    outcomes += [format_count(result.errors, "error")] if result.errors else []
    yield f"{format_count(result.episodes, 'episode')} in {result.seconds:.1f} s: {', '.join(outcomes)}."
    if sentence := describe_target_blame(result):
        yield sentence
    if result.plan.spec and (sentence := as_rulebook(result.plan.spec, is_stored=True).describe_single_reads()):
        yield sentence
    if result.stopped in _STOP_MESSAGES:
        yield _STOP_MESSAGES[result.stopped]
    if result.flaky:
        failures = format_count(result.flaky, "failure")
        yield f"Flaky: {failures} did not recur on replay. Draw randomness from scenes.seeds."
    if result.episodes and result.rejected == result.episodes:
        yield "Every scene was rejected, by a constraint of the space or a requirement of the scenario."
    if result.inconclusive:
        yield "An inconclusive episode ended before the spec was decided. It does not count as safe."
    if result.first_error:
        yield f"The first error:\n{result.first_error}"


def sort_by_importance(names: list[str], analysis: Analysis | None) -> list[str]:
    if analysis is None:
        return names
    in_rules = {name for mode in analysis.modes for name in mode.rule.factors}
    return sorted(names, key=lambda name: (name not in in_rules, -analysis.importance.get(name, 0)))


def describe_mode(mode: FailureMode, result: Result) -> Iterator[str]:
    if len(result.plan.rules) > 1:
        yield f"Breaks {mode.broken}."
    if mode.blame:
        yield f"Blame: {mode.blame}."
    if mode.tried:
        yield f"Precision {mode.precision:.0%} ({mode.failed} of {mode.tried} fresh scenes)."
        if mode.failed < LOW_PRECISION * mode.tried:
            yield "This rule is loose: more than these factors must come together."
    else:
        yield "Precision not measured."
    if mode.undecided:
        yield f"{format_count(mode.undecided, 'more fresh scene')} got no verdict."
