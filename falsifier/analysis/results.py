"""The result types of the analysis of a run, and their serialisation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from falsifier.analysis.rules import Rule, parse_condition
from falsifier.runs.store import DirectoryPath, add_document, read_document

_DOCUMENT = "analysis"


@dataclass(frozen=True)
class FailureMode:
    """A group of counterexamples that one rule on a few factors describes. `analyse` creates it."""

    rule: Rule
    broken: str  # the spec that they break
    members: tuple[int, ...]  # ids of counterexamples, the worst first
    representative: int  # the member nearest to the middle of them all, in the rule's factors
    blame: str | None  # the most frequent among the members
    diagnosis: dict[str, Any] | None  # a member's diagnosis of the most frequent kind
    tried: int  # new scenes, sampled uniformly from the rule, that passed or failed with the target blame
    failed: int  # the failures among `tried`
    undecided: int = 0  # new scenes that were inconclusive or ended in an error; not in `tried`

    @property
    def precision(self) -> float | None:
        """The fraction of new scenes within the rule that fail; None if `tried` is 0."""
        return self.failed / self.tried if self.tried else None


@dataclass(frozen=True)
class Analysis:
    """The failure modes of a run and the importance of its factors. `analyse` creates it."""

    modes: tuple[FailureMode, ...]
    unexplained: tuple[int, ...]  # ids of the target counterexamples that are in no mode
    importance: dict[str, float]  # each factor's share, the largest first
    episodes: int  # new episodes, in addition to the run's budget

    def get_rules_by_member(self) -> dict[int, str]:
        """Map the id of each counterexample in a mode to the text of that mode's rule."""
        return {member: rule for mode in self.modes for rule in [str(mode.rule)] for member in mode.members}

    def describe(self) -> dict[str, Any]:
        """The analysis as plain data, as `--json` prints it."""
        modes = [
            vars(mode)
            | {"rule": str(mode.rule), "conditions": list(map(vars, mode.rule.conditions)), "precision": mode.precision}
            for mode in self.modes
        ]
        return {
            "modes": modes,
            "unexplained": self.unexplained,
            "importance": self.importance,
            "analysis_episodes": self.episodes,
        }

    def save_to_run(self, run: DirectoryPath) -> None:
        add_document(run, _DOCUMENT, self.describe())

    @staticmethod
    def stored(run: DirectoryPath) -> Analysis | None:
        """Read the analysis in the directory `run`, or return None if it has none. Executes no code of the run."""
        return read_document(run, _DOCUMENT, _parse_analysis)


def _parse_analysis(stored: Mapping[str, Any]) -> Analysis:
    modes = tuple(
        FailureMode(
            rule=Rule(tuple(map(parse_condition, mode["conditions"]))),
            members=tuple(mode["members"]),
            undecided=mode.get("undecided", 0),
            **{name: mode[name] for name in ("broken", "representative", "blame", "diagnosis", "tried", "failed")},
        )
        for mode in stored["modes"]
    )
    return Analysis(modes, tuple(stored["unexplained"]), dict(stored["importance"]), stored["analysis_episodes"])
