"""Buildings, trees, lamp posts and cones."""

from dataclasses import dataclass

import numpy as np

from falsifier.renderers.meshes.shapes import (
    PAINT,
    Material,
    Mesh,
    make_box,
    make_ellipsoid,
    make_polygon,
    make_quad,
    make_tube,
    merge_meshes,
)

WALL = Material(1, 1, 1, PAINT)
WINDOW = Material(0.03, 0.04, 0.055, gloss=0.45)
LIT_WINDOW = Material(0.1, 0.08, 0.05, gloss=0.45, night_glow=3.0)
ROOF = Material(0.13, 0.06, 0.045)
BARK = Material(0.07, 0.048, 0.03)
LEAVES = Material(1, 1, 1, PAINT)
STEEL = Material(0.22, 0.23, 0.24, gloss=0.2)


@dataclass(frozen=True)
class BuildingStyle:
    """A block with rows of windows, and a pitched roof if `roof` gives it a height."""

    size: tuple[float, float, float]
    roof: float = 0.0

    def __call__(self, detail: int, phase: float) -> Mesh:
        x, y, eaves = self.size[0] / 2, self.size[1] / 2, self.size[2] - self.roof
        parts = [make_box((-x, x), (-y, y), (0, eaves), WALL)]
        if self.roof:
            ridge = self.size[2]
            slope = make_polygon([(x, y, eaves), (-x, y, eaves), (-x, 0, ridge), (x, 0, ridge)], ROOF)
            gable = [(x, -y, eaves), (x, y, eaves), (x, 0, ridge)]
            parts += [
                slope.add_reflection(),
                make_polygon(gable, WALL),
                make_polygon(np.array(gable) * (-1, -1, 1), WALL),
            ]
        if detail < 2:
            for side, at, half in [("+x", x, y), ("-x", -x, y), ("+y", y, x), ("-y", -y, x)]:
                parts += _build_windows(side, at + np.sign(at) * 0.05, half, eaves, bay=(3.2, 6.4)[detail])
        return merge_meshes(parts)


def _build_windows(side: str, at: float, half: float, height: float, bay: float) -> list[Mesh]:
    bays = max(1, round(2 * half / bay))
    middles, reach = (np.arange(bays) + 0.5) * 2 * half / bays - half, 0.52 * half / bays
    return [
        make_quad(
            side,
            at,
            (middle - reach, middle + reach),
            (3 * floor + 1.0, 3 * floor + 2.4),
            LIT_WINDOW if (3 * floor + 2 * i + ord(side[1])) % 5 == 0 else WINDOW,
        )
        for floor in range(int(height // 3))
        for i, middle in enumerate(middles)
    ]


def _perturb_foliage(crown: Mesh, roughness: float) -> Mesh:
    """Makes a smooth crown lumpy and mottled. Both follow from position alone, so that seams stay shut."""
    waves = np.sin(crown.vertices @ np.array([[5.1, 2.3, 7.7, 3.9], [3.7, 6.1, 2.9, 8.3], [4.3, 5.3, 3.1, 6.7]]))
    crown.vertices[:] += roughness * waves[:, :3]
    crown.materials[:, :3] *= 0.8 + 0.45 * waves[:, 3:]
    return crown


def build_tree(detail: int, phase: float) -> Mesh:
    """A broad-leaved tree, 7 m tall."""
    trunk = make_tube([(0, 0, 0), (0.05, 0, 3.4)], [0.22, 0.14], (5, 3, 3)[detail], BARK)
    if detail:
        return trunk + _perturb_foliage(make_ellipsoid((0, 0, 4.7), (2.3, 2.3, 2.2), 9 - 2 * detail, LEAVES), 0.25)
    clumps = [((0, 0, 5.3), 1.7), ((0.9, 0.5, 4.1), 1.45), ((-0.9, 0.6, 4.2), 1.4), ((0, -1.0, 4.0), 1.4)]
    return trunk + merge_meshes(
        [_perturb_foliage(make_ellipsoid(centre, (r, r, 0.9 * r), 7, LEAVES), 0.22) for centre, r in clumps]
    )


def build_conifer(detail: int, phase: float) -> Mesh:
    """9 m tall."""
    tiers = [(1.2, 0), (1.3, 1.8), (3.8, 0.9), (3.7, 1.4), (6.2, 0.5), (6.1, 0.9), (9, 0)]
    height, radius = np.array([tiers[0], tiers[1], tiers[-1]] if detail else tiers).T
    crown = make_tube(np.outer(np.maximum.accumulate(height), (0, 0, 1)), radius, 7 - detail, LEAVES.scale_albedo(0.6))
    return make_tube([(0, 0, 0), (0, 0, 1.4)], 0.18, 3, BARK) + _perturb_foliage(crown, 0.1)


def build_lamp_post(detail: int, phase: float) -> Mesh:
    """7 m tall, with its arm along +x."""
    post = make_tube([(0, 0, 0), (0, 0, 6.6), (1.0, 0, 6.95)], [0.1, 0.06, 0.05], 3, STEEL)
    lamp = Material(0.5, 0.45, 0.33, night_glow=6.0)
    return post + make_ellipsoid((1.1, 0, 6.9), (0.35, 0.17, 0.1), 4, lamp) if detail < 2 else post


def build_cone(detail: int, phase: float) -> Mesh:
    """A traffic cone, 0.7 m tall."""
    orange, white = Material(0.9, 0.13, 0.01, gloss=0.1), Material(0.85, 0.85, 0.85)
    path = np.outer([0, 0.3, 0.48, 0.7], (0, 0, 1))
    body = make_tube(path, [0.15, 0.1, 0.07, 0.025], (10, 6, 4)[detail], orange, white, which=[0, 1, 0])
    return body + make_box((-0.2, 0.2), (-0.2, 0.2), (0, 0.03), orange.scale_albedo(0.6))
