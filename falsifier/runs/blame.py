"""Which blame a search seeks, and which counterexamples a later command takes from a run."""

from falsifier.core.system import SupportsFaultAttribution, SupportsPerceptionLimits, System
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.runs.episodes import ANY, BLAMES, PERCEPTION, UNAVOIDABLE
from falsifier.runs.result import Counterexample, Result


def resolve_target_blame(system: System, blame: str | None) -> str:
    """Return the blame that a search of `system` seeks: `blame`, or the system's default if that is None.

    Raises:
        InputError: `blame` is unknown, or no failure of this system can get it.
    """
    if blame is None:
        return system.default_blame if isinstance(system, SupportsPerceptionLimits) else ANY
    possible: list[str] = [*system.references(), UNAVOIDABLE] if isinstance(system, SupportsFaultAttribution) else []
    if isinstance(system, SupportsPerceptionLimits):
        possible += [name for name, _ in system.get_perception_limits()]
    valid = sorted({ANY, *possible})
    if blame in valid:
        return blame
    if blame in BLAMES:
        raise InputError(f"No failure of this system can get the blame {blame!r}. Valid: {', '.join(valid)}.")
    raise make_unknown_name_error("blame", blame, valid)


def select_counterexamples(result: Result, blame: str | None = None) -> list[Counterexample]:
    """Return the counterexamples of a run that have `blame`, or any avoidable one for `any`.

    The default is the blame that the run's search sought. For a run that did not store that, it is `perception` if the
    run has such counterexamples, and otherwise `any`.

    Raises:
        InputError: `blame` is unknown.
    """
    present = {each.blame for each in result.counterexamples if each.blame}
    if blame is None and result.plan.blame:
        return list(result.target_counterexamples)
    if blame is None:
        blame = PERCEPTION if PERCEPTION in present else ANY
    if blame == ANY:
        return [each for each in result.counterexamples if each.blame != UNAVOIDABLE]
    if blame not in (valid := sorted({ANY, *BLAMES, *present})):
        raise make_unknown_name_error("blame", blame, valid)
    return [each for each in result.counterexamples if each.blame == blame]
