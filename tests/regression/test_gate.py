import pytest

from falsifier.runs.gate import evaluate_gate


@pytest.mark.parametrize(
    ("counts", "exit_status", "cause"),
    [
        ({"passed": 5}, 0, "The gate passed"),
        ({}, 1, "no case was judged"),
        ({"passed": 5, "failed": 1}, 1, "6 cases: 1 failed"),
        ({"passed": 5, "rejected": 1}, 1, "1 rejected"),
        ({"passed": 5, "inconclusive": 1}, 1, "1 inconclusive"),
        ({"passed": 5, "errors": 1}, 1, "1 ended in an error"),
        ({"rejected": 2}, 1, "2 rejected"),
        ({"inconclusive": 1, "errors": 1}, 1, "1 inconclusive, 1 ended in an error"),
        ({"errors": 2}, 3, "2 ended in an error"),
        ({"errors": 2, "rejected": 1}, 3, "2 ended in an error"),
    ],
)
def test_gate_passes_only_if_every_case_passed(counts, exit_status, cause):
    verdict = evaluate_gate(**counts)
    assert (verdict.exit_status, verdict.ok) == (exit_status, exit_status == 0)
    assert cause in verdict.message
