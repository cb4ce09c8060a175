"""S and mu: a space of scenes, its map to and from the unit cube, and the distance on it."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.space.choices import Choice, Colour, Palette
from falsifier.space.factors import Circular, Factor, Integer, Real
from falsifier.space.scenes import Scenes

Constraint = Callable[[Scenes], np.ndarray]
Distance = Callable[[Scenes, Scenes], np.ndarray]

MAX_FACTORS = 1000
SEED_LIMIT = 2**31
_COMMA = re.compile(r",(?![^()]*\))")  # but not one inside rgb(0, 0, 0)
_KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Real, Integer, Circular, Choice, Colour, Palette)}


class Space:
    """An immutable scene space: named factors, constraints, and the distance mu.

    Args:
        **factors: From 1 to 1,000 factors by name.

    Raises:
        InputError: The number of factors is out of range, or a value is not a factor.

    >>> space = Space(speed=Real(8, 20, unit="m/s"), gap=Real(5, 50, unit="m"))
    >>> space = space.where(lambda scenes: scenes["gap"] > scenes["speed"]).set(speed="10:15")
    >>> space.plain(space.nominal())
    [{'speed': 14.0, 'gap': 27.5}]
    """

    def __init__(self, /, **factors: Factor) -> None:
        if not 1 <= len(factors) <= MAX_FACTORS:
            raise InputError(f"A space has from 1 to {MAX_FACTORS:,} factors, not {len(factors):,}.")
        for name, factor in factors.items():
            if isinstance(factor, type) or not hasattr(factor, "decode"):
                raise InputError(f"{name} is {factor!r}, not a factor: use Real, Integer, Choice, Circular or Colour.")
        self.factors: dict[str, Factor] = factors
        self.fixed: dict[str, Any] = {}  # factors held at one value: in every scene, but not in the cube or in mu
        self.constraints: tuple[Constraint, ...] = ()
        self.mu: Distance | None = None

    def __repr__(self) -> str:
        return f"Space({', '.join(f'{name}={factor}' for name, factor in self.factors.items())})"

    def _copy_with(self, **changes: Any) -> Space:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def where(self, constraint: Constraint) -> Space:
        """Return a copy of the space with an additional constraint.

        Args:
            constraint: Maps B scenes to a Boolean array of shape (B,), which is true for the admissible ones.
        """
        return self._copy_with(constraints=(*self.constraints, constraint))

    def measured_by(self, mu: Distance) -> Space:
        """Return a copy of the space with a custom distance.

        Args:
            mu: Maps two batches `a` and `b` to their pairwise distances, shape (a.count, b.count).
        """
        return self._copy_with(mu=mu)

    def set(self, /, **settings: Any) -> Space:
        """Return a copy of the space with factors fixed or restricted.

        Args:
            **settings: By factor name, a value (`fog=0`), a range (`fog=(0, 0.3)`, `fog="0:0.3"`) or a subset of the
                options (`body="van,suv"`).

        Raises:
            InputError: A factor is unknown, or a setting is outside its range.
        """
        factors, fixed = dict(self.factors), dict(self.fixed)
        for name, setting in settings.items():
            if name not in factors:
                raise make_unknown_name_error("factor", name, factors)
            fixed.pop(name, None)
            try:
                part = _restrict_factor(factors[name], setting)
                if part is None:
                    fixed[name] = factors[name].validate_value(setting)
                else:
                    factors[name] = part
            except InputError as error:
                raise _add_factor_name(name, error) from None
        return self._copy_with(factors=factors, fixed=fixed)

    @property
    def free(self) -> dict[str, Factor]:
        """The factors that are not fixed."""
        return {name: factor for name, factor in self.factors.items() if name not in self.fixed}

    @property
    def units(self) -> dict[str, str]:
        """The unit of each numeric factor; "" for one that has none."""
        return {name: factor.unit for name, factor in self.factors.items() if isinstance(factor, Real)}

    def check_units(self, stored_units: Mapping[str, str]) -> None:
        """Check that stored values keep their meaning in this space.

        Args:
            stored_units: `units` of the space in which the values were stored. Unknown factors are ignored.

        Raises:
            InputError: A factor now has another unit.
        """
        for name, unit in stored_units.items():
            if name in self.factors and self.factors[name].unit != unit:
                raise InputError(
                    f"Factor {name!r} was stored with unit={unit!r}, and now has unit={self.factors[name].unit!r}."
                )

    @property
    def coordinates(self) -> dict[str, slice]:
        """Where each free factor lies among the coordinates of the cube."""
        free = self.free
        ends = np.cumsum([factor.dims for factor in free.values()], dtype=int).tolist()
        return {name: slice(end - factor.dims, end) for (name, factor), end in zip(free.items(), ends, strict=True)}

    @property
    def dims(self) -> int:
        return sum(factor.dims for factor in self.free.values())

    def decode(self, unit: np.ndarray, seeds: np.ndarray | None = None) -> Scenes:
        """Map points of the unit cube to scenes. Constraints are not checked.

        Args:
            unit: Points in [0, 1], shape (B, dims).
            seeds: Episode seeds, shape (B,); zeros if None.
        """
        slices = self.coordinates
        columns = {
            name: factor.decode(unit[:, slices[name]])
            if name in slices
            else np.repeat(factor.to_array([self.fixed[name]]), len(unit), axis=0)
            for name, factor in self.factors.items()
        }
        return Scenes(columns, np.zeros(len(unit), np.int64) if seeds is None else np.asarray(seeds, np.int64))

    def encode(self, scenes: Scenes) -> np.ndarray:
        """Return the unit-cube points of `scenes`, shape (B, dims). This inverts `decode` up to rounding."""
        parts = [factor.encode(scenes[name]) for name, factor in self.free.items()]
        return np.hstack([np.empty((scenes.count, 0)), *parts])

    def apply_prior(self, unit: np.ndarray) -> np.ndarray:
        """Transform the uniform points `unit`, shape (B, dims), so that their scenes follow the factors' priors."""
        points = np.empty(unit.shape)
        for name, slices in self.coordinates.items():
            try:
                with _wrap_user_errors("The prior"):
                    points[:, slices] = self.factors[name].apply_prior(unit[:, slices])
            except InputError as error:
                raise _add_factor_name(name, error) from error
        return points

    def is_admissible(self, scenes: Scenes) -> np.ndarray:
        """Return the mask, shape (B,), of the `scenes` that satisfy every constraint.

        Raises:
            InputError: A constraint raises an exception, or does not return a Boolean array of shape (B,).
        """
        allowed = np.ones(scenes.count, bool)
        for constraint in self.constraints:
            with _wrap_user_errors("A constraint"):
                satisfied = np.asarray(constraint(scenes.take(np.arange(scenes.count))))  # a copy, in case it writes
            if satisfied.dtype != bool or satisfied.shape != allowed.shape:
                raise InputError(
                    f"A constraint must give one Boolean a scene, and gave {satisfied.dtype} {satisfied.shape}."
                )
            allowed &= satisfied
        return allowed

    def sample(self, count: int, rng: np.random.Generator) -> Scenes:
        """Return `count` admissible scenes, sampled uniformly from `rng`, each with a random seed.

        Raises:
            InputError: Fewer than about one scene in 1,000 satisfies the constraints.
        """
        unit = np.empty((0, self.dims))
        for _ in range(1000):
            samples = rng.random((max(count, 64), self.dims))
            unit = np.vstack([unit, samples[self.is_admissible(self.decode(samples))]])
            if len(unit) >= count:
                return self.decode(unit[:count], rng.integers(SEED_LIMIT, size=count))
        raise InputError("Fewer than one scene in 1,000 meets the constraints. Loosen them, or narrow the ranges.")

    def distance(self, a: Scenes, b: Scenes) -> np.ndarray:
        """Return the pairwise distances mu between the batches `a` and `b`, shape (a.count, b.count).

        The default is sqrt(sum(w d^2) / sum(w)) over the free factors, with weights w and distances d in [0, 1].

        Raises:
            InputError: A custom mu raises an exception or returns another shape.
        """
        if self.mu is not None:
            with _wrap_user_errors("mu(a, b)"):
                distances = np.asarray(self.mu(a, b), float)
            if distances.shape != (a.count, b.count):
                raise InputError(f"mu(a, b) must have shape {(a.count, b.count)}, and has shape {distances.shape}.")
            return distances
        total = np.zeros((a.count, b.count))
        for name, factor in self.free.items():
            total += factor.weight * factor.compute_squared_distance(a[name], b[name])
        return np.sqrt(total / (sum(factor.weight for factor in self.free.values()) or 1))

    def scenes(self, plain: Sequence[Mapping[str, Any]], seeds: Sequence[int] | np.ndarray | None = None) -> Scenes:
        """Build a batch from dictionaries of values.

        Args:
            plain: One dictionary per scene. An omitted factor takes its fixed or nominal value.
            seeds: Episode seeds, shape (B,); zeros if None.

        Raises:
            InputError: A factor is unknown, or a value is outside its range.
        """
        rows = [list(self.validate_scene(scene).values()) for scene in plain]
        columns = {
            name: factor.to_array([row[i] for row in rows]) for i, (name, factor) in enumerate(self.factors.items())
        }
        return Scenes(columns, np.zeros(len(plain), np.int64) if seeds is None else np.asarray(seeds, np.int64))

    def validate_scene(self, scene: Mapping[str, Any]) -> dict[str, Any]:
        """Return `scene` with a canonical JSON value for every factor, or raise an InputError if it is invalid."""
        for name in scene.keys() - self.factors.keys():
            raise make_unknown_name_error("factor", name, self.factors)
        values = {}
        for name, factor in self.factors.items():
            try:
                values[name] = factor.validate_value(scene.get(name, self.fixed.get(name, factor.nominal)))
            except InputError as error:
                raise _add_factor_name(name, error) from None
        return values

    def plain(self, scenes: Scenes) -> list[dict[str, Any]]:
        """Return one JSON-serialisable dictionary per scene. This is the exact inverse of `scenes`."""
        columns = [factor.to_json_values(scenes[name]) for name, factor in self.factors.items()]
        return [dict(zip(self.factors, row, strict=True)) for row in zip(*columns, strict=True)]

    def nominal(self) -> Scenes:
        """Return a batch of one scene, in which every factor has its fixed or nominal value."""
        return self.scenes([{}])

    def describe(self) -> dict[str, Any]:
        """The factors as JSON. Priors, constraints and a replaced mu are code, and are left out."""
        return {"factors": {name: factor.to_dict() for name, factor in self.factors.items()}, "fixed": self.fixed}

    @staticmethod
    def from_description(description: Mapping[str, Any]) -> Space:
        """The inverse of `describe`."""
        factors = {name: _restore_factor(fields) for name, fields in description["factors"].items()}
        return Space(**factors)._copy_with(fixed=dict(description["fixed"]))


def _restore_factor(description: dict[str, Any]) -> Factor:
    """The inverse of a factor's `describe`."""
    fields = dict(description)
    return _KINDS[fields.pop("kind")](*fields.pop("options", ()), **fields)


def _add_factor_name(factor: str, error: InputError) -> InputError:
    return InputError(f"Factor {factor!r}: {str(error).rstrip('.')}.")


@contextmanager
def _wrap_user_errors(label: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        hint = "It receives whole batches: combine conditions with & and |." if "truth value" in str(error) else ""
        raise InputError(f"{label} raised {type(error).__name__}: {error} {hint}".rstrip()) from error


def _restrict_factor(factor: Factor, setting: Any) -> Factor | None:
    """Return `factor` restricted to `setting`, or None if `setting` is a single value."""
    parts, is_categorical = setting, isinstance(factor, Choice | Colour)
    if isinstance(setting, str) and setting not in getattr(factor, "options", ()):
        parts = [part.strip() for part in re.split(_COMMA if is_categorical else ":", setting)]
    if not isinstance(parts, list | tuple) or (isinstance(setting, str) and len(parts) == 1):
        return None
    if isinstance(factor, Choice | Colour):
        return factor.restrict_values(parts)
    if isinstance(factor, Real) and len(parts) == 2:
        return factor.restrict_values(*parts)
    raise InputError(f"{setting!r} is neither one value nor a range LOW:HIGH")
