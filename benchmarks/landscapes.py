"""Synthetic systems whose failure regions are known, for scoring searches.

A region is the set where a norm of a few factors' offsets from a centre is under a radius, and the radius is set so
that the region takes a given share of the space. With r the norm in radii, the robustness is the least of
slope * profile(r) over the regions, and each family changes one thing about that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import special_ortho_group

from falsifier import Choice, Circular, Colour, Integer, Real, Space
from falsifier.space import Scenes

SPEC = "always (margin > 0)"


@dataclass(frozen=True)
class LandscapeFamily:
    shapes: tuple[str, ...] = ("box", "ball", "ellipsoid", "corner")
    reach: tuple[float, float] = (2.5, 5.0)  # a basin's width in radii, beyond which lies the plateau
    profile: str = "cone"
    noise: float = 0.0  # this and the next two are in units of the plateau's height
    trend: float = 0.0
    ripple: float = 0.0
    decoys: int = 0
    plateau: float = 1.0


TUNING = {
    "cones": LandscapeFamily(),
    "narrow": LandscapeFamily(reach=(2.0, 3.0)),
    "open": LandscapeFamily(reach=(2.5, 10.0), plateau=100.0),
    "steps": LandscapeFamily(profile="steps"),
    "noisy": LandscapeFamily(noise=0.05),
    "infinite": LandscapeFamily(plateau=np.inf, profile="bowl"),
    "decoys": LandscapeFamily(decoys=4),
    "trend": LandscapeFamily(trend=0.15),
}
# These were first run after the default search's constants were fixed.
HELD_OUT = {
    "wells": LandscapeFamily(profile="well", shapes=("diamond", "ellipsoid")),
    "bananas": LandscapeFamily(shapes=("banana", "diamond"), profile="root"),
    "thresholds": LandscapeFamily(shapes=("corner", "slab"), reach=(3.0, 6.0)),
    "rough": LandscapeFamily(ripple=0.05, noise=0.02, trend=0.1, decoys=2, profile="bowl"),
}
FAMILIES = TUNING | HELD_OUT

# Each is negative under r = 1, and reaches 1 at r = reach.
PROFILES: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "cone": lambda r, reach: (r - 1) / (reach - 1),
    "bowl": lambda r, reach: (r**2 - 1) / (reach**2 - 1),
    "root": lambda r, reach: (np.sqrt(r) - 1) / (np.sqrt(reach) - 1),
    "steps": lambda r, reach: (np.floor(4 * (r - 1) / (reach - 1)) + 0.5) / 4,
    "well": lambda r, reach: 1 - np.exp(-3 * (r**2 - 1) / reach**2),
}


@dataclass(frozen=True)
class Region:
    shape: str
    factors: dict[str, Real | Choice]
    centre: np.ndarray
    matrix: np.ndarray
    reach: float
    radius: float = 1.0

    def compute_radii(self, scenes: Scenes) -> np.ndarray:
        offsets = []
        for (name, factor), centre in zip(self.factors.items(), self.centre, strict=True):
            offset = factor.encode(scenes[name])[:, 0] - centre
            if isinstance(factor, Choice):
                offset = 0.35 * (np.abs(offset) > 1e-9)
            offsets.append(offset - np.rint(offset) if isinstance(factor, Circular) else offset)
        moved = np.column_stack(offsets) @ self.matrix
        if self.shape == "banana":
            moved[:, 1] += 4 * moved[:, 0] ** 2
        order = {"diamond": 1, "ball": 2, "ellipsoid": 2, "banana": 2}.get(self.shape, np.inf)
        return np.linalg.norm(moved, order, axis=1) / self.radius


@dataclass(frozen=True)
class Landscape:
    """A system, whose one signal `margin` is its robustness under SPEC."""

    space: Space
    margin: Callable[[Scenes], np.ndarray]  # NaN where the scene is of no use
    inside: Callable[[Scenes], np.ndarray]  # (B, regions) bool

    def __call__(self, scenes: Scenes) -> dict[str, np.ndarray]:
        margin = self.margin(scenes)
        return {"time": np.zeros(1), "margin": np.where(np.isnan(margin), 1, margin)[:, None]} | {
            "rejected": np.isnan(margin)
        }


def make_region_landscape(name: str, seed: int, factors: int | None = None) -> Landscape:
    """A landscape of the family `name`: 6 to 20 factors, and 6 to 8 regions that each take 0.01% to 0.2% of it."""
    family, rng = FAMILIES[name], np.random.default_rng([seed, *name.encode()])
    kinds = [Real(0, 1), Real(-40, 60), Integer(1, 12), Circular(0, 360), Choice("a", "b", "c")]
    count = factors or (6, 10, 14, 17, 20)[seed % 5]
    drawn = [0] * 4 + list(rng.choice(5, count - 4, p=[0.4, 0.25, 0.13, 0.1, 0.12]))
    space = Space(**{f"x{index}": kinds[kind] for index, kind in enumerate(rng.permutation(drawn))})
    true = [_sample_region(space, family, rng) for _ in range(rng.integers(6, 9))]
    decoys = [(_sample_region(space, family, rng), rng.uniform(0.03, 0.3)) for _ in range(family.decoys)]
    gradient = rng.normal(size=count)
    gradient *= np.sqrt(12) / np.linalg.norm(gradient)
    waves = rng.normal(size=(count, 3)) * 12
    profile = PROFILES[family.profile]

    def compute_margin(scenes: Scenes) -> np.ndarray:
        unit = space.encode(scenes)
        values = [profile(region.compute_radii(scenes), region.reach) for region in true]
        values += [floor + (1 - floor) * decoy.compute_radii(scenes) / (decoy.reach + 1) for decoy, floor in decoys]
        minimum = np.min(values, axis=0)
        minimum = (
            np.where(minimum < 1, minimum, np.inf) if np.isinf(family.plateau) else np.minimum(minimum, family.plateau)
        )
        # The trend and the ripples fade towards a region's edge, which so stays where it was put.
        log_scale = family.trend * (unit - 0.5) @ gradient + family.ripple * np.sin(unit @ waves).sum(axis=1)
        minimum = minimum * np.exp(log_scale)
        return np.copysign(minimum + family.noise * _sample_normal(scenes), minimum)

    return Landscape(
        space,
        compute_margin,
        lambda scenes: np.column_stack([failure_region.compute_radii(scenes) < 1 for failure_region in true]),
    )


def _sample_region(space: Space, family: LandscapeFamily, rng: np.random.Generator) -> Region:
    shape = str(rng.choice(family.shapes))
    reals = [name for name, factor in space.factors.items() if type(factor) is Real]
    names = list(rng.choice(reals, 2, replace=False))
    names += list(rng.choice([name for name in space.factors if name not in names], rng.integers(4), replace=False))
    part = Space(**{str(name): space.factors[name] for name in names})
    size = len(names)
    centre = rng.integers(2, size=size).astype(float) if shape == "corner" else rng.uniform(0.1, 0.9, size)
    matrix = np.diag(np.ones(size) if shape == "ball" else np.exp(rng.uniform(-0.5, 0.5, size)))
    if shape in ("ellipsoid", "slab"):
        matrix = special_ortho_group.rvs(size, random_state=rng) @ matrix
    centre = part.encode(part.decode(centre[None]))[0]
    region = Region(shape, part.factors, centre, matrix, rng.uniform(*family.reach))
    fraction = np.exp(rng.uniform(np.log(1e-4), np.log(2e-3)))
    return replace(region, radius=np.quantile(region.compute_radii(part.decode(rng.random((150_000, size)))), fraction))


def make_camera_landscape(seed: int) -> Landscape:
    """What a camera loop looks like to a search: 12 to 18 factors, and 0.5% to 5% failures in 1 to 3 broad regions.

    Passing scenes lie on a noisy plateau that slopes with speed, and unavoidable crashes lie beside the failures.
    """
    rng = np.random.default_rng([seed, *b"camera"])
    reals = ["speed", "gap", "fog", "rain", "sun", "glare", *(f"idle{index}" for index in range(rng.integers(2, 9)))]
    space = Space(
        **dict.fromkeys(reals, Real(0, 1)),
        azimuth=Circular(0, 1),
        paint=Colour(),
        body=Choice("car", "van", "suv", "truck"),
        road=Choice("city", "country"),
    )
    count = 1 + seed % 3

    def compute_difficulty(scenes: Scenes) -> np.ndarray:
        speed, night, dark = scenes["speed"], 1 - scenes["sun"], 1 - scenes["paint"].mean(axis=1)
        foggy = np.minimum(scenes["fog"], 0.3 + 0.7 * speed) + 0.25 * speed + 0.04 * (scenes["body"] == "car")
        unlit = np.minimum.reduce([night, 0.25 + dark, 0.3 + scenes["rain"]]) + 0.08 * speed
        facing = 1 - 2 * np.minimum(scenes["azimuth"], 1 - scenes["azimuth"])
        dazzled = np.minimum(facing, scenes["glare"]) + 0.1 * (scenes["body"] == "van") + 0.05 * speed
        return np.roll(np.column_stack([foggy, unlit, dazzled]), seed // 3, axis=1)[:, :count]

    fraction = np.exp(rng.uniform(np.log(0.006), np.log(0.05))) * rng.dirichlet(np.full(count, 4.0))
    sample = compute_difficulty(space.sample(100_000, rng))
    limits = np.array([np.quantile(sample[:, index], 1 - fraction[index]) for index in range(count)])

    def compute_margin(scenes: Scenes) -> np.ndarray:
        speed, gap = scenes["speed"], scenes["gap"]
        excess = (compute_difficulty(scenes) - limits).max(axis=1) + 0.012 * _sample_normal(scenes)
        baseline = 6 - 3 * speed + gap + 0.3 * _sample_normal(scenes, 1)
        value = np.where(excess > 0, -0.5, np.maximum(baseline * np.minimum(1, 0.2 - excess / 0.08), 0.05))
        return np.where(speed - gap > 0.8, np.nan, value)

    return Landscape(space, compute_margin, lambda scenes: compute_difficulty(scenes) > limits)


def _sample_normal(scenes: Scenes, stream: int = 0) -> np.ndarray:
    """One standard normal draw an episode, from its own seed."""
    return np.array([np.random.default_rng([seed, stream]).normal() for seed in scenes.seeds])
