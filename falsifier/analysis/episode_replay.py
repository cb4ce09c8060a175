"""Simulates one episode of a stored run again, optionally with overrides."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from falsifier.core.system import Trace
from falsifier.models.source import ModelSource
from falsifier.run_config import rebuild_subject
from falsifier.runs import Evaluator, Outcome, open_run
from falsifier.runs.store import DirectoryPath, StoredEpisode, read_episode
from falsifier.runs.validation import validate_integer
from falsifier.space import SEED_LIMIT, Scenes

TOLERANCE = 1e-3  # a model's float32 arithmetic differs a little between batch sizes and devices


@dataclass(frozen=True)
class Replay:
    """The result of `replay`. `stored` holds the episode's original result."""

    outcome: str
    robustness: float
    broken: tuple[str, ...]
    scene: dict[str, Any]
    seed: int
    stored: StoredEpisode
    changed: tuple[str, ...]  # the options in which this replay differs from the run
    explanation: str  # what decided the verdict, or the error
    diagnosis: dict[str, Any] | None
    trace: Trace | None = field(repr=False, compare=False)  # signals of shape (T,)
    subject: Evaluator = field(repr=False, compare=False)

    @property
    def diverged(self) -> bool:
        """Whether the outcome or robustness differs from `stored` although no option was overridden."""
        actual, expected = self.robustness, self.stored.robustness
        close = math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE) or (
            math.isnan(actual) and math.isnan(expected)
        )
        return not self.changed and not (close and self.outcome == self.stored.outcome)

    @property
    def survives(self) -> bool | None:
        """Whether a stored failure fails again. None if it was not a failure, or the replay has no verdict."""
        decided = self.stored.outcome == "failed" and self.outcome in ("passed", "failed")
        return self.outcome == "failed" if decided else None

    def describe(self) -> dict[str, Any]:
        """The replay as plain data, as `--json` prints it."""
        plain = {name: value for name, value in vars(self).items() if name not in ("trace", "subject")}
        verdicts = {"id": self.stored.id, "diverged": self.diverged, "survives": self.survives}
        return plain | verdicts | {"stored": vars(self.stored)}


def replay(
    run: DirectoryPath,
    id: int,
    *,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    spec: Any = None,
    **rig: Any,
) -> Replay:
    """Rebuild the system of a stored run, which executes its code, and simulate one of its episodes.

    Args:
        run: The run directory.
        id: The episode id, from 1.
        seed: Overrides the seed of the episode.
        settings: Overrides values of the scene, by factor name and in factor units.
        spec: Overrides the spec of the run.
        **rig: Overrides fields of the `Rig`, such as `detector="truth"`.

    Returns:
        The new outcome, robustness and trace, and the stored result.

    Raises:
        InputError: The run, the episode or an override is invalid, or the run's system cannot be rebuilt.
        SystemUnderTestError: The system could not start.
    """
    evaluator, stored, scene = rebuild_episode(run, id, settings=settings, spec=spec, **rig)
    if seed is not None:
        scene = evaluator.space.scenes(
            evaluator.space.plain(scene), [validate_integer("seed", seed, minimum=0) % SEED_LIMIT]
        )
    episodes, trace = evaluator.trace_scene(scene)
    before = (open_run(run).plan.setup or {})["rig"]
    changed = [part for part, value in rig.items() if value != before.get(part)]
    kinds = {ModelSource.from_value(parts.get("detector")).kind for parts in (rig, before)}
    if "detector" in changed and kinds == {"reference"}:
        changed.remove("detector")
    changed += ["scene"] * bool(settings) + ["spec"] * (spec is not None) + ["seed"] * (seed not in (None, stored.seed))
    return Replay(
        outcome=Outcome(episodes.outcome[0]).name,
        robustness=float(episodes.leading_robustness[0]),
        broken=tuple(name for name, broken in zip(evaluator.rulebook.names, episodes.broken[0], strict=True) if broken),
        scene=evaluator.space.plain(scene)[0],
        seed=int(scene.seeds[0]),
        stored=stored,
        changed=tuple(changed),
        explanation=explain_outcome(evaluator, trace, episodes.error[0]),
        diagnosis=episodes.diagnosis[0],
        trace=trace,
        subject=evaluator,
    )


def explain_outcome(evaluator: Evaluator, trace: Trace | None, error: str | None) -> str:
    """Return the explanation of the verdict on `trace`, or the reason why there is no trace."""
    return evaluator.rulebook.explain(trace) if trace else error or "The scene is not admissible."


def rebuild_episode(
    run: DirectoryPath, id: int, *, settings: Mapping[str, Any] | None = None, spec: Any = None, **rig: Any
) -> tuple[Evaluator, StoredEpisode, Scenes]:
    """Return a stored run's evaluator with the overrides of `Setup.of`, and the record and scene of episode `id`."""
    result, stored = open_run(run), read_episode(run, id)
    evaluator = rebuild_subject(result, settings=settings, spec=spec, **rig)
    return evaluator, stored, evaluator.space.scenes([stored.scene | evaluator.space.fixed], [stored.seed])
