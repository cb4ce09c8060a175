"""The one rule of every gate: `run --fail-on-violation`, `suite check`, `compare` and the pytest plugin."""

from __future__ import annotations

from dataclasses import dataclass

from falsifier.errors import FalsifierError, SystemUnderTestError


@dataclass(frozen=True)
class GateVerdict:
    """The exit status of a gate, and one sentence that gives its cause."""

    exit_status: int  # 0: passed; 1: did not pass; 3: the system under test could not run
    message: str

    @property
    def ok(self) -> bool:
        return self.exit_status == 0


def evaluate_gate(
    *, passed: int = 0, failed: int = 0, rejected: int = 0, inconclusive: int = 0, errors: int = 0
) -> GateVerdict:
    """Decide a gate from outcome counts. It passes only if there is a case, and every case was judged and passed.

    Args:
        passed: Cases that passed, and known failures of a suite that failed as expected.
        failed: Cases that violated the spec.
        rejected: Cases that were not simulated. A search omits this count, because a scene that its space rejects is
            not a case.
        inconclusive: Cases whose trace ended before the spec was decided.
        errors: Cases that ended in an error.

    Returns:
        Exit status 0 if the gate passes, 3 if every simulated case ended in an error, and otherwise 1.

    >>> evaluate_gate(passed=29, errors=71)
    GateVerdict(exit_status=1, message='The gate did not pass. Of 100 cases: 71 ended in an error.')
    """
    counts = {"failed": failed, "rejected": rejected, "inconclusive": inconclusive, "ended in an error": errors}
    causes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
    if not causes and passed:
        return GateVerdict(0, "The gate passed.")
    if not causes:
        return GateVerdict(FalsifierError.exit_status, "The gate did not pass: no case was judged.")
    case_count = passed + sum(counts.values())
    could_not_run = errors > 0 and errors + rejected == case_count
    return GateVerdict(
        (SystemUnderTestError if could_not_run else FalsifierError).exit_status,
        f"The gate did not pass. Of {case_count:,} {'case' if case_count == 1 else 'cases'}: {causes}.",
    )
