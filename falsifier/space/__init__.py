"""S and mu: factors, constraints, the map to and from the unit cube, and the distance between scenes."""

from falsifier.space.choices import Choice, Colour
from falsifier.space.factors import Circular, Factor, Integer, Real
from falsifier.space.scenes import Scenes
from falsifier.space.signals import InputSignal
from falsifier.space.space import SEED_LIMIT, Space

__all__ = ["SEED_LIMIT", "Choice", "Circular", "Colour", "Factor", "InputSignal", "Integer", "Real", "Scenes", "Space"]
