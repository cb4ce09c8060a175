"""The result types of `harden`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from falsifier.analysis.binomial import ProportionEstimate


@dataclass(frozen=True)
class RoundResult:
    """A model and its metrics. Round 0 is the original model."""

    number: int
    model: Any  # as `Rig.detector` takes it
    frames: int  # that this round added to the training data
    run: Path  # a fresh search against this model
    episodes: int  # of that search
    counterexamples: int  # the distinct ones that it found and blames on perception
    failures: ProportionEstimate  # on scenes that are drawn uniformly: the same in every round, and never trained on
    perception_failures: ProportionEstimate  # those of them that true percepts would have prevented
    mended: int  # scenes that failed in round 0, and now pass
    broken: int  # scenes that passed in round 0, and now fail
    accuracy: dict[str, float]  # on ordinary frames

    @property
    def model_name(self) -> str:
        if isinstance(self.model, str | Path):
            return str(self.model)
        return "reference" if self.model is None else getattr(self.model, "__qualname__", type(self.model).__qualname__)

    def to_dict(self) -> dict[str, Any]:
        rates = {name: asdict(item) for name, item in vars(self).items() if isinstance(item, ProportionEstimate)}
        return vars(self) | rates | {"model": self.model_name, "run": str(self.run)}

    def format_cells(self) -> dict[str, str]:
        """Return the round's table row as text, by column name."""
        accuracy = {
            name.capitalize(): f"{value:.3g}" if name == "error" else f"{value:.1%}"
            for name, value in self.accuracy.items()
        }
        return {
            "Round": str(self.number),
            "Failure rate": str(self.failures),
            "Blamed on perception": str(self.perception_failures),
            "Found by a search": f"{self.counterexamples:,}",
            **accuracy,
        }


@dataclass(frozen=True)
class Hardening:
    """The result of `harden`: its output directory, and the completed rounds from round 0.

    There are fewer rounds than requested if a search found no counterexample that is blamed on perception.
    """

    folder: Path
    rounds: tuple[RoundResult, ...]

    @property
    def before(self) -> RoundResult:
        return self.rounds[0]

    @property
    def after(self) -> RoundResult:
        return self.rounds[-1]

    @property
    def change(self) -> int:
        """-1 if the last model fails less than the first, 1 if more, and 0 if chance could explain the difference.

        It is McNemar's exact test at 5%, on the scenes in which the two differ.
        """
        differing = ProportionEstimate.from_counts(self.after.broken, self.after.broken + self.after.mended)
        return -1 if differing.high < 0.5 else 1 if differing.low > 0.5 else 0

    def format_headline(self) -> str:
        before, after = self.before.failures, self.after.failures
        if len(self.rounds) == 1:
            return "Nothing was trained"
        if self.change:
            verb = "rose" if self.change > 0 else "fell"
            return f"The failure rate {verb} from {before.share:.1%} to {after.share:.1%}"
        return f"The failure rate went from {before.share:.1%} to {after.share:.1%}, which chance could explain"

    def describe(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "change": self.change, "rounds": [item.to_dict() for item in self.rounds]}
