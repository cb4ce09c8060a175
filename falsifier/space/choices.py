"""Factors whose values are options or colours."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Real as Number
from typing import Any, ClassVar

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.space.factors import Real, check_weight, compute_cell_index, parse_number
from falsifier.space.priors import Prior, check_prior

MAX_OPTIONS = 100_000


def _is_frequency_list(prior: Any, count: int) -> bool:
    if isinstance(prior, Mapping | Set) or not isinstance(prior, Collection) or len(prior) != count:
        return False
    return all(isinstance(item, Number) and 0 <= float(item) < math.inf for item in prior) and sum(prior) > 0


def _normalize_text(value: Any) -> str:
    """Return `value` as text, without the differences of letter case and Unicode form."""
    return unicodedata.normalize("NFKC", str(value)).lower()


@dataclass(frozen=True, init=False)
class Choice:
    """A categorical factor. The distance between two different options is 1.

    Args:
        *options: Distinct strings, finite numbers or Booleans; at most 100,000.
        nominal: The default option; the first if None.
        weight: The factor's non-negative weight in the distance between scenes.
        prior: The relative frequency of each option, in order; uniform if None.

    Raises:
        InputError: An option is invalid or repeated, or `nominal`, `weight` or `prior` is invalid.

    >>> Choice("white", "black").nominal
    'white'
    """

    options: tuple[Any, ...]
    nominal: Any
    weight: float
    prior: tuple[float, ...] | None
    unit: ClassVar[str] = ""
    dims: ClassVar[int] = 1

    def __init__(
        self, *options: Any, nominal: Any = None, weight: float = 1.0, prior: Sequence[float] | None = None
    ) -> None:
        if len(options) > MAX_OPTIONS:
            raise InputError(f"A Choice has at most {MAX_OPTIONS:,} options, not {len(options):,}. Use an Integer.")
        options = tuple(item.item() if isinstance(item, np.generic) else item for item in options)
        if not options or not all(isinstance(item, str | Number) for item in options):
            raise InputError('A Choice takes strings, numbers or Booleans, one per argument: Choice("white", "black").')
        if not all(isinstance(item, str) or math.isfinite(item) for item in options):
            raise InputError(f"A Choice's numbers must be finite: {options}.")
        for option, count in Counter(options).items():
            if count > 1:
                raise InputError(f"A Choice lists an option twice: {option!r}.")
        if prior is not None and not _is_frequency_list(prior, len(options)):
            raise InputError(
                f"A Choice's prior needs one frequency, 0 or more, for each of {len(options)} options, in their order."
            )
        check_weight(weight)
        object.__setattr__(self, "options", options)
        object.__setattr__(self, "nominal", options[0] if nominal is None else self.validate_value(nominal))
        object.__setattr__(self, "weight", weight)
        object.__setattr__(self, "prior", None if prior is None else tuple(prior))

    def decode(self, unit: np.ndarray) -> np.ndarray:
        return self._values[compute_cell_index(unit[:, 0], len(self.options))]

    def encode(self, values: np.ndarray) -> np.ndarray:
        return (self._get_indices(values)[:, None] + 0.5) / len(self.options)

    @cached_property
    def _values(self) -> np.ndarray:
        return self.to_array(self.options)

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {option: index for index, option in enumerate(self.options)}

    @cached_property
    def _has_mixed_types(self) -> bool:
        return len({type(item) for item in self.options}) > 1

    def _get_indices(self, values: np.ndarray) -> np.ndarray:
        return np.array([self._indices.get(item, 0) for item in self.to_json_values(values)], np.int64)

    def apply_prior(self, unit: np.ndarray) -> np.ndarray:
        if self.prior is None:
            return unit
        edges = np.cumsum((0, *self.prior)) / sum(self.prior)
        return np.interp(unit, edges, np.linspace(0, 1, len(edges)))

    def compute_squared_distance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.not_equal.outer(self._get_indices(a), self._get_indices(b)).astype(float)

    def validate_value(self, value: Any) -> Any:
        with suppress(KeyError, TypeError):
            return self.options[self._indices[value]]
        text = _normalize_text(value)
        if len(matches := [option for option in self.options if _normalize_text(option) == text]) == 1:
            return matches[0]
        with suppress(KeyError, InputError):  # a number as it is typed: 1 for 1.0, or 0.50 for 0.5
            return self.options[self._indices[parse_number(value)]]
        raise make_unknown_name_error("option", value, self.options)

    def restrict_values(self, options: Sequence[Any]) -> Choice:
        """Return the factor restricted to `options`. The first is nominal if the nominal option is excluded."""
        options = [self.validate_value(item) for item in options]
        prior = self.prior and [self.prior[self._indices[item]] for item in options]
        nominal = self.nominal if self.nominal in options else None
        return type(self)(*options, nominal=nominal, weight=self.weight, prior=prior)

    def to_array(self, values: Sequence[Any]) -> np.ndarray:
        return np.array(values, dtype=object if self._has_mixed_types else None)

    def to_json_values(self, values: np.ndarray) -> list[Any]:
        return values.tolist()

    def to_dict(self) -> dict[str, Any]:
        kind = "palette" if isinstance(self, Palette) else "choice"
        return {"kind": kind, "options": list(self.options), "nominal": self.nominal, "weight": self.weight}


@dataclass(frozen=True, kw_only=True)
class Colour:
    """An sRGB colour, written `#rrggbb`. A system receives (B, 3) floats in [0, 1]. Black and white are 1 apart.

    Args:
        nominal: The default colour, as `#rrggbb` or a CSS name.
        weight: The factor's non-negative weight in the distance between scenes.
        prior: The distribution of each channel, truncated to [0, 1]; uniform if None.

    Raises:
        InputError: `nominal`, `weight` or `prior` is invalid.
    """

    nominal: str = "#808080"
    weight: float = 1.0
    prior: Prior | None = None
    unit: ClassVar[str] = ""
    dims: ClassVar[int] = 3

    def __post_init__(self) -> None:
        check_weight(self.weight)
        check_prior(self.prior)
        object.__setattr__(self, "nominal", self.validate_value(self.nominal))

    def decode(self, unit: np.ndarray) -> np.ndarray:
        return compute_cell_index(unit, 256) / 255

    def encode(self, values: np.ndarray) -> np.ndarray:
        return (values * 255 + 0.5) / 256

    def apply_prior(self, unit: np.ndarray) -> np.ndarray:
        return Real(0, 1, prior=self.prior).apply_prior(unit.reshape(-1, 1)).reshape(unit.shape)

    def compute_squared_distance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        red, green, blue = (np.square(np.subtract.outer(a[:, channel], b[:, channel])) for channel in range(3))
        return (red + green + blue) / 3

    def validate_value(self, value: Any) -> str:
        text = str(value).lower()
        if re.fullmatch("#[0-9a-f]{6}", text):
            return text
        from PIL import ImageColor

        try:
            return "#" + bytes(ImageColor.getrgb(text)[:3]).hex()
        except ValueError:
            raise make_unknown_name_error("colour (a name or #rrggbb)", value, ImageColor.colormap) from None

    def restrict_values(self, colours: Sequence[Any]) -> Palette:
        """Return a uniform choice among `colours`."""
        colours = [self.validate_value(item) for item in colours]
        return Palette(*colours, nominal=self.nominal if self.nominal in colours else None, weight=self.weight)

    def to_array(self, values: Sequence[Any]) -> np.ndarray:
        return np.array([list(bytes.fromhex(item[1:])) for item in values]).reshape(-1, 3) / 255

    def to_json_values(self, values: np.ndarray) -> list[Any]:
        return ["#" + bytes(row).hex() for row in np.rint(values * 255).astype(np.uint8)]

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "colour", "nominal": self.nominal, "weight": self.weight}


class Palette(Choice):
    """A colour restricted by `Space.set` to a choice of `#rrggbb`. A system still receives (B, 3) floats."""

    def validate_value(self, value: Any) -> Any:
        return super().validate_value(_COLOUR.validate_value(value))

    def to_array(self, values: Sequence[Any]) -> np.ndarray:
        return _COLOUR.to_array(values)

    def to_json_values(self, values: np.ndarray) -> list[Any]:
        return _COLOUR.to_json_values(values)


_COLOUR = Colour()
