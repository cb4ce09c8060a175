"""Converts a program's random choices into named factors, and decodes factor values into those choices.

Each choice is decoded through its inverse CDF, so uniform points of the unit cube give the program's distribution.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from numbers import Real as Number
from typing import Any

from scenic.core.distributions import (
    DiscreteRange,
    MultiplexerDistribution,
    Normal,
    Range,
    RejectionException,
    TruncatedNormal,
    needsSampling,
)
from scenic.core.regions import PointInRegionDistribution
from scenic.domains.driving.roads import NetworkElement
from scenic.simulators.utils.colors import Color, NoisyColorDistribution
from scipy.special import ndtr, ndtri

from falsifier.scenarios.scenic.internals import CompiledProgram, get_distribution, is_instance
from falsifier.scenarios.scenic.regions import sample_region
from falsifier.space import Choice, Integer, Real
from falsifier.space.factors import Factor

UNIT_INTERVAL = Real(0, 1)

_GEOMETRIC_PROPERTIES = (
    "position",
    "parentOrientation",
    "yaw",
    "blueprint",
    "color",
)  # mu measures these on the scene itself
_BASE_PROPERTIES = (*_GEOMETRIC_PROPERTIES, "speed")  # the properties that others are derived from
_TAIL = 1e-6  # the share of a normal distribution that is cut off at each end, so that every quantile is finite


@dataclass(frozen=True, eq=False)
class RandomChoice:
    node: Any
    factors: dict[str, Factor]
    decide: Callable[..., Any]  # from the values sampled so far, and then those of its factors
    parameter: bool  # it shows in no pose, model or colour


def extract_choices(
    compiled: CompiledProgram, reserved: Collection[str], coordinates: dict[int, tuple[str, ...]]
) -> list[RandomChoice]:
    """`coordinates` gives, by id, the coordinates of points in regions. A point that is not in it gets x and y."""
    nodes = {id(node): get_distribution(node) for node in compiled.nodes}
    option_lists = {
        id(each.index): each.options for each in nodes.values() if isinstance(each, MultiplexerDistribution)
    }
    choices, used = [], Counter(reserved)
    for owner, node in _iterate_named_nodes(compiled):
        kind = get_distribution(node)
        if isinstance(kind, PointInRegionDistribution):
            parts: dict[str, Factor] = {f".{axis}": UNIT_INTERVAL for axis in coordinates.get(id(node), ("x", "y"))}
            encoding = (parts, _make_point_decoder(kind)) if parts else None
        else:
            encoding = _build_scalar_factor(kind, option_lists.get(id(node)))
        if encoding:
            used[owner] += bool(encoding[0])
            name = owner if used[owner] == 1 else f"{owner}_{used[owner]}"
            is_map_element = any(isinstance(option, NetworkElement) for option in option_lists.get(id(node), ()))
            is_geometric = (
                is_map_element
                or isinstance(kind, PointInRegionDistribution)
                or owner.rpartition(".")[2] in _GEOMETRIC_PROPERTIES
            )
            choices.append(
                RandomChoice(
                    node, {name + end: each for end, each in encoding[0].items()}, encoding[1], not is_geometric
                )
            )
        if _is_car_colour(kind):  # its parts are decided with it, and must not draw for themselves
            components = (kind.baseColor.index, kind.hueNoise, kind.lightNoise, kind.satNoise)
            choices += [RandomChoice(part, {}, lambda values: 0, False) for part in components]
    return choices


def _iterate_named_nodes(compiled: CompiledProgram) -> Iterator[tuple[str, Any]]:
    """Every random value, named after the nearest parameter or variable, or else the first property that needs it."""
    scenario, variables = compiled.scenario, compiled.variables
    labels = {id(value): name for name, value in reversed(variables.items())} | {id(scenario.egoObject): "ego"}
    properties: list[tuple[str, Any]] = []
    unnamed: Counter[str] = Counter()
    for instance in compiled.instances:
        if (label := labels.get(id(instance))) is None:
            unnamed[kind := type(instance).__name__.removesuffix("2D")] += 1
            label = f"{kind}{unnamed[kind]}"
        names = sorted(
            instance.properties,
            key=lambda name: (_BASE_PROPERTIES.index(name) if name in _BASE_PROPERTIES else 99, name),
        )
        properties += [(f"{label}.{name}", getattr(instance, name)) for name in names]
    pending = set(map(id, compiled.nodes))

    def claim_nodes(roots: list[tuple[str, Any]], excluded: Collection[int] = ()) -> Iterator[tuple[str, Any]]:
        queue = deque((re.sub(r"[^\w.]", "_", name), node) for name, node in roots)
        while queue:
            name, node = queue.popleft()
            if id(node) in pending and not is_instance(node):
                pending.remove(id(node))
                yield name, node
                if not _is_car_colour(get_distribution(node)):
                    queue.extend((name, child) for child in compiled.list_children(node) if id(child) not in excluded)

    # A variable that is worked out from an object, such as `ego.lane`, does not take the object's own choices.
    yield from claim_nodes([*scenario.params.items(), *variables.items()], {id(value) for _, value in properties})
    for root in [*properties, *((f"line{line}", node) for line, node in compiled.list_required_nodes())]:
        yield from claim_nodes([root])


def _make_point_decoder(kind: Any) -> Callable[..., Any]:
    def decode_point(values: Any, first: float, second: float | None = None) -> Any:
        return sample_region(values[kind.region], first, first * 4096 % 1 if second is None else second)

    return decode_point


def _build_scalar_factor(
    kind: Any, values_list: tuple[Any, ...] | None
) -> tuple[dict[str, Factor], Callable[..., Any]] | None:
    """Where values are not all equally likely, or their ends are random, the factor is a quantile."""
    if isinstance(kind, Range | DiscreteRange) and not (needsSampling(kind.low) or needsSampling(kind.high)):
        if isinstance(kind, Range):
            ends = sorted((kind.low, kind.high))
            return ({"": Real(*ends)}, lambda values, value: value) if ends[0] < ends[1] else ({}, lambda _: ends[0])
        low, high = math.ceil(kind.low), math.floor(kind.high)
        if low == high:
            return {}, lambda values: low
        if low < high and len(set(kind.weights or [1])) == 1:
            if values_list is None:
                return {"": Integer(low, high)}, lambda values, value: value
            options = _label_options(values_list)
            return {"": Choice(*options)}, lambda values, option: options.index(option)
    quantile = _get_quantile_function(kind)
    return ({".quantile": UNIT_INTERVAL}, quantile) if quantile else None


def _label_options(values_list: tuple[Any, ...]) -> list[Any]:
    """The options themselves if they are plain and differ, else the map's names for them, else their numbers."""
    names = [each.uid if isinstance(each, NetworkElement) else each for each in values_list]
    plain = all(isinstance(each, str) or (isinstance(each, Number) and math.isfinite(each)) for each in names)
    return names if plain and len(set(names)) == len(names) else list(range(len(values_list)))


def _get_quantile_function(kind: Any) -> Callable[[Any, float], Any] | None:
    def decode_uniform(values: Any, probability: float) -> float:
        return values[kind.low] + probability * (values[kind.high] - values[kind.low])

    def decode_normal(values: Any, probability: float) -> float:
        mean, spread = values[kind.mean], values[kind.stddev]
        if not isinstance(kind, TruncatedNormal):
            return mean + spread * _invert_normal_cdf(probability)
        first, last = ndtr((kind.low - mean) / spread), ndtr((kind.high - mean) / spread)
        return min(max(mean + spread * float(ndtri(first + probability * (last - first))), kind.low), kind.high)

    def decode_integer(values: Any, probability: float) -> int:
        if kind.weights:
            return kind.low + _select_weighted_option(kind, probability)[0]
        low, high = math.ceil(values[kind.low]), math.floor(values[kind.high])
        if high < low:
            raise RejectionException(kind.emptyMessage)
        return min(low + int(probability * (high - low + 1)), high)

    def decode_colour(values: Any, probability: float) -> Any:
        # One factor in place of four: its cell picks the base colour, and its further digits the three tints.
        index, rest = _select_weighted_option(kind.baseColor.index, probability)
        noises = (kind.hueNoise, kind.lightNoise, kind.satNoise)
        tints = (
            noise.stddev * _invert_normal_cdf(rest * digits % 1)
            for noise, digits in zip(noises, (61, 1, 3721), strict=True)
        )
        return Color(*kind.addNoiseTo(kind.baseColor.options[index], *tints))

    if _is_car_colour(kind):
        return decode_colour
    return next(
        (
            decode
            for node_type, decode in ((Range, decode_uniform), (Normal, decode_normal), (DiscreteRange, decode_integer))
            if isinstance(kind, node_type)
        ),
        None,
    )


def _is_car_colour(kind: Any) -> bool:
    """Whether it has the form of `Color.defaultCarColor()`."""
    return (
        isinstance(kind, NoisyColorDistribution)
        and isinstance(kind.baseColor, MultiplexerDistribution)
        and bool(kind.baseColor.index.weights)
        and all(type(noise) is Normal for noise in (kind.hueNoise, kind.lightNoise, kind.satNoise))
    )


def _invert_normal_cdf(probability: float) -> float:
    return float(ndtri(min(max(probability, _TAIL), 1 - _TAIL)))


def _select_weighted_option(kind: Any, probability: float) -> tuple[int, float]:
    """The option that a quantile falls in, and how far into it."""
    ends = kind.cumulativeWeights
    index = min(bisect_right(ends, probability * ends[-1]), len(ends) - 1)
    return index, 1 - (ends[index] - probability * ends[-1]) / (kind.weights[index] or 1)
