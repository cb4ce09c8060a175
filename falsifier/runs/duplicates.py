"""Recognises a failure that differs from a counterexample only in factors that changed nothing."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from falsifier.core.system import Trace
from falsifier.runs.episodes import Episodes
from falsifier.runs.evaluator import Evaluator
from falsifier.space import Choice, Circular, Scenes, Space

_GRADED_VALUE_COUNT = 3  # a signal or a robustness with fewer distinct values may be a mere flag
_MAX_MIDPOINT_TESTS = 3  # for one failure, against the nearest counterexamples with its trace


@dataclass(eq=False, slots=True)
class _Failure:
    scenes: Scenes  # its batch
    row: int
    is_traced: bool = False
    digest: bytes | None = None  # of its trace; None if it has none
    has_graded_signal: bool = False


class DuplicateFilter:
    """Two failures are one if they have the same trace, and the scene halfway between them has it too.

    The midpoint keeps apart two causes with one effect, such as fog and darkness that each blind a model. A system
    that reports nothing but flags gives every failure the same trace, so its failures are never merged. Only failures
    with equal robustness can be duplicates, and no other is simulated here.
    """

    def __init__(self, subject: Evaluator, *, enabled: bool) -> None:
        self._subject, self._enabled = subject, enabled
        self._members: dict[bytes, list[_Failure]] = {}  # by `_get_keys`
        self._failing_values: set[float] = set()  # as many as it takes to tell that robustness is graded

    def record_failures(self, episodes: Episodes) -> None:
        """Note the robustness of a batch's failures."""
        if len(self._failing_values) < _GRADED_VALUE_COUNT:
            self._failing_values.update(np.unique(episodes.leading_robustness[episodes.failed]).tolist())

    def add_counterexamples(self, scenes: Scenes, played: Episodes) -> None:
        """Add confirmed counterexamples."""
        for row, key in enumerate(_get_keys(played) if self._enabled else ()):
            self._members.setdefault(key, []).append(_Failure(scenes, row))

    def find_duplicates(self, scenes: Scenes, episodes: Episodes) -> np.ndarray:
        """Return (B,) bool: the failures that duplicate a member, or an earlier row that is no duplicate itself."""
        is_duplicate, groups = np.zeros(scenes.count, bool), defaultdict[bytes, list[_Failure]](list)
        for row, key in enumerate(_get_keys(episodes) if self._enabled else ()):
            groups[key].append(_Failure(scenes, row))
        tied = [(self._members.get(key, []), rows) for key, rows in groups.items() if rows[1:] or key in self._members]
        # The first of a group is its oldest member, which alone tells whether the group is one of flags.
        self._compute_digests([(members or candidates)[0] for members, candidates in tied])
        tied = [each for each in tied if self._is_graded((each[0] or each[1])[0])]
        self._compute_digests([failure for members, candidates in tied for failure in members + candidates])
        for members, candidates in tied:
            by_digest = defaultdict[bytes | None, list[_Failure]](list)
            for member in members:
                by_digest[member.digest].append(member)
            for candidate in candidates:
                matches = by_digest[candidate.digest]
                if candidate.digest and matches and self._shares_midpoint_trace(candidate, matches):
                    is_duplicate[candidate.row] = True
                else:
                    matches.append(candidate)
        return is_duplicate

    def _is_graded(self, failure: _Failure) -> bool:
        return failure.has_graded_signal or len(self._failing_values) >= _GRADED_VALUE_COUNT

    def _compute_digests(self, failures: Sequence[_Failure]) -> None:
        pending = [each for each in failures if not each.is_traced]
        if pending:
            for failure, trace in zip(pending, self._subject.compute_traces(_gather_scenes(pending)), strict=True):
                failure.is_traced, failure.digest = True, _compute_digest(trace)
                signals = (values for name, values in (trace or {}).items() if name != "time")
                failure.has_graded_signal = any(len(set(values.tolist())) >= _GRADED_VALUE_COUNT for values in signals)

    def _shares_midpoint_trace(self, candidate: _Failure, matches: Sequence[_Failure]) -> bool:
        space, scene, others = self._subject.space, _gather_scenes([candidate]), _gather_scenes(matches)
        for index in np.argsort(space.distance(scene, others)[0], kind="stable")[:_MAX_MIDPOINT_TESTS]:
            (trace,) = self._subject.compute_traces(_compute_midpoint(space, scene, others.take([index])))
            if _compute_digest(trace) == candidate.digest:
                return True
        return False


def _get_keys(episodes: Episodes) -> list[bytes]:
    return [
        values.tobytes() + str(blame).encode()
        for values, blame in zip(episodes.robustness, episodes.blame, strict=True)
    ]


def _gather_scenes(failures: Sequence[_Failure]) -> Scenes:
    scenes = [each.scenes.take([each.row]) for each in failures]
    columns = {name: np.concatenate([scene[name] for scene in scenes]) for name in scenes[0]}
    return Scenes(columns, np.concatenate([scene.seeds for scene in scenes]))


def _compute_digest(trace: Trace | None) -> bytes | None:
    if trace is None:
        return None
    return hashlib.sha256(repr([(name, trace[name].tolist()) for name in sorted(trace)]).encode()).digest()


def _compute_midpoint(space: Space, scene: Scenes, other: Scenes) -> Scenes:
    """Halfway between two single scenes. It has the first's seed and choices, and the exact values that they share."""
    columns = dict(scene)
    for name, factor in space.free.items():
        if not (isinstance(factor, Choice) or np.array_equal(scene[name], other[name])):
            start = factor.encode(scene[name])
            step = factor.encode(other[name]) - start
            point = (start + (step - np.rint(step)) / 2) % 1 if isinstance(factor, Circular) else start + step / 2
            columns[name] = factor.decode(point)
    return Scenes(columns, scene.seeds)
