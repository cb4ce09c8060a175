"""A program as a scene space: its factors, `require` as the constraint, and mu on the scene."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from scenic.core.distributions import RejectionException, needsSampling
from scenic.core.regions import PointInRegionDistribution
from scipy.spatial.distance import cdist

from falsifier.errors import FalsifierError, InputError
from falsifier.scenarios.driving.scene_config import CONDITIONS
from falsifier.scenarios.scenic.choices import extract_choices
from falsifier.scenarios.scenic.compiler import compile_program, format_program_error
from falsifier.scenarios.scenic.internals import get_distribution, isolate_random_state, seed_generators
from falsifier.scenarios.scenic.regions import get_coordinate_names
from falsifier.scenarios.scenic.weather import parse_conditions
from falsifier.space import Scenes, Space

MAX_TRIES = 2000  # as in Scenic

_RELATIVE_SCALE, _ABSOLUTE_SCALE = 20.0, 100.0  # metres at which relative and ego positions have distance 1
_SOFT_TRIALS, _SCREENING, _MAX_RESAMPLES = 400, 100, 6

Key = tuple[tuple[Any, ...], int | None]  # the values of the program's factors, and the seed if it matters


@dataclass(frozen=True)
class SampleAttempt:
    """The result of one attempt to sample a scene."""

    values: Any  # of every random node; None if sampling stopped half way
    rejection: str | None = None  # why it is not admissible
    error: Exception | None = None


class ScenicProgram:
    """A compiled program, and the way from its factors' values to its Scenic scenes."""

    def __init__(self, path: Path) -> None:
        self.path, self.compiled = path, compile_program(path)
        scenario = self.compiled.scenario
        self.network = scenario.workspace.network
        self.other_objects = [each for each in scenario.objects if each is not scenario.egoObject]
        built_in = [each for each in scenario.defaultRequirements if not each.optional]
        self._hard = [each for each in scenario.userRequirements if each.prob >= 1] + built_in
        self._soft: list[tuple[Any, float]] = []
        self._seeded = True
        self._get_attempt, self._get_summary = (
            lru_cache(1024)(self._sample_key),
            lru_cache(200_000)(self._summarise_key),
        )

        # One admissible scene shows what kind of region each point lies in, and what no factor controls.
        self._bind_factors({})
        with isolate_random_state():
            first = self._find_first_admissible()[1]
            points = [
                node for node in self.compiled.nodes if isinstance(get_distribution(node), PointInRegionDistribution)
            ]
            self._bind_factors(
                {id(node): get_coordinate_names(first[get_distribution(node).region]) for node in points}
            )
            nominal, values = self._find_first_admissible()
            self._soft = self._compute_soft_probabilities([each for each in scenario.userRequirements if each.prob < 1])
            self._seeded = bool(self._soft) or self._has_free_randomness(nominal)
        self._nominal_features = self._compute_features(values)
        params = {name: values[value] for name, value in scenario.params.items()}
        self.conditions = conditions = {
            name: each for name, each in CONDITIONS.items() if name not in {*parse_conditions(params), *params}
        }
        factors = {
            name: _replace_nominal(self._factors[name], value)
            for name, value in zip(self._factors, nominal, strict=True)
        }
        self._parameters = conditions | {
            name: factor for choice in self._choices if choice.parameter for name, factor in choice.factors.items()
        }
        space = Space(**factors, **conditions).measured_by(self.compute_distance)
        self.space = (
            space.where(self.check_admissibility) if scenario.userRequirements or self._is_often_rejected() else space
        )

    def build_scene(self, key: Key) -> Any:
        """The Scenic scene, or None if it is not admissible. Call it within `isolate_random_state`."""
        draw = self._get_attempt(key)
        if draw.error:
            raise draw.error
        return None if draw.rejection else self.compiled.build_scene(draw.values)

    def compute_keys(self, scenes: Scenes) -> list[Key]:
        columns = [scenes[name].tolist() for name in self._factors]
        rows = zip(*columns, strict=True) if columns else [()] * scenes.count
        return [(row, seed if self._seeded else None) for row, seed in zip(rows, scenes.seeds.tolist(), strict=True)]

    def check_admissibility(self, scenes: Scenes) -> np.ndarray:
        """A scene that raises an error counts as admissible, so that its episode reports the error."""
        with isolate_random_state():
            return np.array([self._get_summary(key)[0] for key in self.compute_keys(scenes)], bool)

    def compute_distance(self, a: Scenes, b: Scenes) -> np.ndarray:
        """The root mean square of the distances, each at most 1, between poses, models, colours and parameters."""
        with isolate_random_state():
            shape = self._nominal_features.shape
            first, second = (
                np.reshape([self._get_summary(key)[1] for key in self.compute_keys(scenes)], (scenes.count, *shape))
                for scenes in (a, b)
            )
        total = np.zeros((a.count, b.count))
        for part in range(len(self._nominal_features)):
            total += np.minimum(cdist(first[:, part], second[:, part], "sqeuclidean"), 1)
        for name, factor in self._parameters.items():
            total += factor.compute_squared_distance(a[name], b[name])
        return np.sqrt(total / max(len(self._nominal_features) + len(self._parameters), 1))

    def _bind_factors(self, coordinates: dict[int, tuple[str, ...]]) -> None:
        reserved = CONDITIONS.keys() - self.compiled.scenario.params.keys()
        self._choices = extract_choices(self.compiled, reserved, coordinates)
        self._factors = {name: factor for choice in self._choices for name, factor in choice.factors.items()}

    def _sample_values(self, row: tuple[Any, ...]) -> Any:
        remaining = iter(row)
        samplers = {}
        for choice in self._choices:
            arguments = [next(remaining) for _ in choice.factors]
            samplers[id(choice.node)] = lambda values, decide=choice.decide, arguments=arguments: decide(
                values, *arguments
            )
        return self.compiled.sample_values(samplers)

    def _sample_key(self, key: Key) -> SampleAttempt:
        """Sample the scene of `key`. A candidate has seed 0, and is rejected only if every resampling rejects it."""
        row, seed = key
        if seed:
            seed_generators(seed)
            return self._try_sample(
                row, [requirement for requirement, probability in self._soft if random.random() < probability]
            )
        for attempt in range(_MAX_RESAMPLES):
            seed_generators(f"{row}{attempt}")
            initial, draw = random.getstate(), self._try_sample(row, [])
            if draw.rejection is None or random.getstate() == initial:
                break
        return draw

    def _try_sample(self, row: tuple[Any, ...], enforced: list[Any]) -> SampleAttempt:
        try:
            values = self._sample_values(row)
            return SampleAttempt(values, self.compiled.find_violation(values, enforced + self._hard))
        except RejectionException as rejection:
            return SampleAttempt(None, str(rejection))
        except FalsifierError:
            raise
        except Exception as error:
            return SampleAttempt(None, error=error)

    def _summarise_key(self, key: Key) -> tuple[bool, np.ndarray]:
        draw = self._get_attempt(key)
        return draw.rejection is None, self._nominal_features if draw.values is None else self._compute_features(
            draw.values
        )

    def _compute_features(self, values: Any) -> np.ndarray:
        """(parts, 3): points whose distances, cut off at 1, are those between two scenes' poses, models and colours."""
        ego, others = self.compiled.scenario.egoObject, self.other_objects
        if ego is None:  # a sub-scenario creates it, so poses are relative to the first object
            if not others:
                return np.empty((0, 3))
            ego = others[0]
        origin, facing = values[ego].position, values[ego].heading
        parts = [(origin.x / _ABSOLUTE_SCALE, origin.y / _ABSOLUTE_SCALE, 0.0)] * needsSampling(ego.position)
        for each in others:
            obj = values[each]
            if needsSampling(each.position) or needsSampling(ego.position):
                offset = (obj.position - origin).rotatedBy(-facing)
                parts.append((offset.x / _RELATIVE_SCALE, offset.y / _RELATIVE_SCALE, 0.0))
            if needsSampling(each.heading) or needsSampling(ego.heading):
                parts.append((math.cos(obj.heading - facing) / 2, math.sin(obj.heading - facing) / 2, 0.0))
            if needsSampling(each.color):
                parts.append(tuple(np.divide((obj.color or (0, 0, 0))[:3], math.sqrt(3))))
            if needsSampling(getattr(each, "blueprint", None)):
                parts.append((crc32(str(obj.blueprint).encode()), 0.0, 0.0))
        return np.array(parts, float).reshape(-1, 3)

    def _iterate_attempts(self) -> Iterator[tuple[tuple[Any, ...], SampleAttempt]]:
        """The middle of the cube, and then uniform points: the same ones in every process."""
        unit = np.random.default_rng(0).random((MAX_TRIES, len(self._factors)))
        unit[0] = 0.5
        columns = [each.decode(unit[:, [index]]).tolist() for index, each in enumerate(self._factors.values())]
        for index in range(MAX_TRIES):
            row = tuple(column[index] for column in columns)
            yield row, self._sample_key((row, 0))

    def _find_first_admissible(self) -> tuple[tuple[Any, ...], Any]:
        rejections: Counter[str] = Counter()
        errors = []
        for row, draw in self._iterate_attempts():
            if draw.error:
                errors.append(draw.error)
            elif draw.rejection is None:
                return row, draw.values
            else:
                rejections[draw.rejection] += 1
            if len(errors) > 50:
                break
        if errors:
            raise InputError(format_program_error(errors[0], self.path)) from errors[0]
        reasons = "; ".join(f"{reason} ({count:,} times)" for reason, count in rejections.most_common(3))
        raise InputError(
            f"None of {MAX_TRIES:,} scenes of {self.path.name} met its requirements: {reasons}. "
            "Loosen the `require`, or narrow the choices that it depends on."
        )

    def _is_often_rejected(self) -> bool:
        """Return whether Scenic's built-in requirements reject any of the first `_SCREENING` scenes.

        If not, rejecting a few episodes is cheaper than a constraint, which builds a scene for every candidate.
        """
        with isolate_random_state():
            return any(draw.rejection is not None for _, draw in islice(self._iterate_attempts(), _SCREENING))

    def _has_free_randomness(self, row: tuple[Any, ...]) -> bool:
        """Whether a scene has randomness that no factor steers, such as `mutate`'s."""

        def draw_numbers() -> tuple[float, float]:
            return random.random(), np.random.random()  # noqa: NPY002

        seed_generators(0)
        initial = draw_numbers()
        seed_generators(0)
        with suppress(RejectionException):
            self._sample_values(row)
        return draw_numbers() != initial

    def _compute_soft_probabilities(self, requirements: list[Any]) -> list[tuple[Any, float]]:
        """How often to enforce each `require[p]`.

        Scenic decides once, and then draws until the requirement holds, which it does with some probability q. We
        draw once, and so enforce it with probability p / (p + q - pq), which leaves the same share p among the
        scenes that are kept.
        """
        if not requirements:
            return []
        met, kept = np.zeros(len(requirements)), 0
        for _, draw in self._iterate_attempts():
            if draw.values is not None and draw.rejection is None:
                met += [self.compiled.find_violation(draw.values, [each]) is None for each in requirements]
                if (kept := kept + 1) == _SOFT_TRIALS:
                    break
        shares = (met + 0.5) / (kept + 1)
        return [
            (each, each.prob / (each.prob + q * (1 - each.prob))) for each, q in zip(requirements, shares, strict=True)
        ]


def _replace_nominal(factor: Any, value: Any) -> Any:
    return (
        type(factor)(*factor.options, nominal=value) if hasattr(factor, "options") else replace(factor, nominal=value)
    )
