"""Cars and trucks. Each is built as its left half, and mirrored."""

from dataclasses import dataclass

import numpy as np

from falsifier.renderers.meshes.shapes import (
    PAINT,
    TRIM,
    Material,
    Mesh,
    loft_rings,
    make_box,
    make_disc,
    make_ellipsoid,
    make_polygon,
    make_quad,
    make_tube,
    merge_meshes,
)

BODY = Material(1, 1, 1, PAINT, gloss=0.55)
GLASS = Material(0.012, 0.016, 0.02, gloss=0.8)
PLASTIC = Material(0.018, 0.018, 0.02, gloss=0.05)
RUBBER = Material(0.012, 0.012, 0.012)
ALLOY = Material(0.5, 0.5, 0.52, gloss=0.4)
PLATE = Material(0.75, 0.75, 0.7, night_glow=0.08)
TAIL_LAMP = Material(0.42, 0.008, 0.008, gloss=0.2, night_glow=1.0, brake_glow=4.0)
STOP_LAMP = Material(0.2, 0.004, 0.004, brake_glow=8.0)
HEAD_LAMP = Material(0.7, 0.72, 0.7, gloss=0.6, night_glow=5.0)
CARGO = Material(1, 1, 1, TRIM, gloss=0.1)


@dataclass(frozen=True)
class CarStyle:
    """A side view. The cabin's four corners are shares of the length, from the tail."""

    size: tuple[float, float, float]
    cabin: tuple[float, float, float, float]  # foot and top of the rear window, top and foot of the windscreen
    belt: float  # the height at which the side windows start
    clearance: float = 0.2
    wheel: float = 0.31  # radius

    def __call__(self, detail: int, phase: float) -> Mesh:
        parts = [self._build_shell(detail), self._build_rear(detail), self._build_front(detail)]
        length, width, _ = self.size
        for x in (-0.31 * length, 0.3 * length):
            parts.append(build_wheel(x, width / 2, self.wheel, detail))
            if detail < 2:
                centre = (x, width / 2 - 0.006, self.wheel)
                parts.append(make_disc(centre, self.wheel + 0.06, 9 - 3 * detail, RUBBER, turn=(-0.04, 0.54)))
        if detail < 2:
            mirror = ((self.cabin[3] - 0.58) * length, width / 2 + 0.01, self.belt + 0.06)
            parts.append(make_ellipsoid(mirror, (0.05, 0.09, 0.06), 6 - 2 * detail, BODY.scale_albedo(0.6)))
        return merge_meshes(parts).add_reflection()

    def _build_shell(self, detail: int) -> Mesh:
        length, width, height = self.size
        foot, top, screen, cowl = self.cabin
        belt, pillar = self.belt, (top + screen) / 2 + 0.03
        # Along the car: place, share of the full width, height of the waist, height of the top, coarsest detail.
        stations = np.array(
            [
                (0.0, 0.86, belt - 0.08, belt - 0.04, 2),
                (0.018, 0.95, belt - 0.02, belt + 0.03, 1),
                (foot, 0.985, belt, belt + 0.06, 2),
                (top, 1, belt, height - 0.04, 2),
                (top + 0.045, 1, belt, height - 0.012, 1),
                (pillar - 0.012, 1, belt - 0.02, height, 0),
                (pillar + 0.012, 1, belt - 0.02, height, 0),
                (screen, 1, belt - 0.03, height - 0.045, 2),
                (cowl, 0.995, belt - 0.05, belt + 0.01, 2),
                (0.9, 0.97, belt - 0.15, belt - 0.09, 0),
                (0.972, 0.9, belt - 0.24, belt - 0.18, 1),
                (1.0, 0.76, belt - 0.3, belt - 0.27, 2),
            ]
        )
        station, share, waist, roof, _ = stations[stations[:, 4] >= detail].T
        half, cabin = share * (width / 2 - 0.012), (roof - waist) > 0.2
        lean = np.where(cabin, 0.77, 0.92)
        floor = self.clearance + 0.1 * (np.abs(station - 0.5) > 0.47)
        # Up the side and over the roof: distance from the middle, height, coarsest detail.
        outline = [
            (0.94 * half, floor, 2),
            (0.99 * half, floor + 0.1, 0),
            (half, 0.35 * floor + 0.65 * waist, 1),
            (0.95 * half, waist, 2),
            (lean * half, roof - np.where(cabin, 0.085, 0.035), 1),
            ((lean - 0.1) * half, roof - 0.022, 2),
            (0.4 * half, roof - 0.005, 0),
            (0 * half, roof, 2),
        ]
        strips = np.array([i for i, point in enumerate(outline) if point[2] >= detail])
        rings = np.stack([np.stack([(station - 0.5) * length, *outline[i][:2]], -1) for i in strips], 1)
        middle, strip = (station[1:] + station[:-1])[:, None] / 2, strips[:-1]
        screens = (strip >= 5) & (((foot < middle) & (middle < top)) | ((screen < middle) & (middle < cowl)))
        windows = (strip == 3) & (top + 0.04 < middle) & (middle < cowl)
        windows &= (np.abs(middle - pillar) > 0.005) | (detail > 0)
        sill = (strip == 0) & (detail == 0)
        shell = loft_rings(rings, [BODY, GLASS, BODY.scale_albedo(0.45)], (screens | windows) + 2 * sill, closed=False)
        shell.normals[np.abs(shell.vertices[:, 1]) < 1e-6, 1] = 0
        return merge_meshes([shell, _build_end_cap(rings[0], -1), _build_end_cap(rings[-1], 1)])

    def _build_rear(self, detail: int) -> Mesh:
        length, width, height = self.size
        x, half, lamp = -length / 2 - 0.012, 0.86 * width / 2, self.belt - 0.13
        low = self.clearance + 0.06
        outline = [(x + 0.002, 1.0, 0.02), (x, 0.55, 0.0), (x, 0.48, -0.09), (x + 0.002, 1.01, -0.14)]
        parts = [
            make_polygon([(at, share * half, lamp + rise) for at, share, rise in outline[::-1]], TAIL_LAMP),
            make_quad("-x", x, (0, 0.93 * half), (low, low + 0.13), PLASTIC),
            make_quad("-x", x, (0, 0.26), (lamp - 0.2, lamp - 0.085), PLATE),
        ]
        if detail < 2:
            side = (x + 0.02 * length, 0.95 * width / 2 + 0.004)
            wrap = [(x, half, lamp - 0.14), (x, half, lamp + 0.02), (*side, lamp + 0.04), (*side, lamp - 0.1)]
            parts += [
                make_polygon(wrap, TAIL_LAMP),
                make_quad("-x", x, (0, 0.97 * half), (low + 0.27, low + 0.29), BODY.scale_albedo(0.25)),
                make_quad(
                    "-x", (self.cabin[1] - 0.5) * length - 0.09, (0, 0.16), (height - 0.1, height - 0.07), STOP_LAMP
                ),
            ]
        if detail == 0:
            ink = PLASTIC.scale_albedo(3)
            parts += [
                make_quad("-x", x - 0.005, (y, y + 0.04), (lamp - 0.175, lamp - 0.11), ink)
                for y in (0.025, 0.095, 0.165)
            ]
            parts.append(make_quad("-x", x, (0, 0.045), (lamp - 0.04, lamp + 0.02), ALLOY))
        return merge_meshes(parts)

    def _build_front(self, detail: int) -> Mesh:
        length, width, _ = self.size
        x, half, top = length / 2 + 0.012, 0.76 * width / 2, self.belt - 0.29
        side = (x - 0.028 * length, 0.9 * width / 2)
        parts = [
            make_quad("+x", x, (0.58 * half, half), (top - 0.11, top + 0.01), HEAD_LAMP),
            make_quad("+x", x, (0, 0.52 * half), (top - 0.13, top - 0.01), PLASTIC),
        ]
        if detail < 2:
            low = self.clearance + 0.08
            parts += [
                make_polygon(
                    [(x, half, top - 0.11), (*side, top - 0.05), (*side, top + 0.06), (x, half, top)], HEAD_LAMP
                ),
                make_quad("+x", x, (0, 0.85 * half), (low, low + 0.12), PLASTIC),
                make_quad("+x", x + 0.01, (0, 0.25), (low + 0.07, low + 0.18), PLATE._replace(night_glow=0)),
            ]
        return merge_meshes(parts)


def _build_end_cap(ring: np.ndarray, facing: int) -> Mesh:
    """Closes the shell. Its normals fan out, so that it shades like a curved panel."""
    corners = np.vstack([ring[0] * (1, 0, 1), ring])
    cap = make_polygon(corners[::facing], BODY)
    height = (cap.vertices[:, 2] - ring[0, 2]) / (ring[-1, 2] - ring[0, 2])
    cap.normals[:] = np.stack([np.full(len(corners), facing), 0.45 * cap.vertices[:, 1], 0.8 * height - 0.35], 1)
    return cap


def build_wheel(x: float, outside: float, radius: float, detail: int, width: float = 0.22) -> Mesh:
    """A left wheel whose outer face is at y = `outside`."""
    sides = (14, 8, 6)[detail]
    radius_to_corner = radius if sides % 4 else radius / np.cos(np.pi / sides)  # it stands on a corner, or on a side
    tyre = make_tube([(x, outside - width, radius), (x, outside, radius)], radius_to_corner, sides, RUBBER)
    parts = [tyre, make_disc((x, outside, radius), radius_to_corner, sides, RUBBER.scale_albedo(1.6))]
    if detail < 2:
        parts.append(make_disc((x, outside + 0.006, radius), 0.66 * radius, sides, ALLOY.scale_albedo(0.7)))
    if detail == 0:
        for turn in np.arange(5) * 2 * np.pi / 5:
            gap = [(0.2, turn), (0.58, turn - 0.36), (0.58, turn + 0.36)]
            corners = [(x - r * radius * np.cos(a), outside + 0.012, radius * (1 + r * np.sin(a))) for r, a in gap]
            parts.append(make_polygon(corners, PLASTIC))
    return merge_meshes(parts)


def build_truck(detail: int, phase: float) -> Mesh:
    """A box truck, 7.5 by 2.4 by 3.3 m."""
    tail = -3.76
    cab = np.array(
        [
            [(x, y * share, z) for y, z in [(1.1, 0.5), (1.12, 1.55), (1.06, top - 0.2), (0.95, top), (0, top)]]
            for x, share, top in [(1.95, 1, 2.6), (2.4, 1, 2.6), (3.4, 1, 2.55), (3.74, 0.95, 1.76)]
        ]
    )
    glazed = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 1]])
    whole = [
        make_box((-3.75, 1.85), (-1.2, 1.2), (1.0, 3.3), CARGO),
        make_box((-3.6, 3.0), (-0.6, 0.6), (0.5, 1.0), PLASTIC),
    ]
    half = [
        loft_rings(cab, [BODY, GLASS], glazed, closed=False),
        _build_end_cap(cab[-1], 1),
        make_quad("-x", tail, (0.72, 1.15), (0.76, 0.93), TAIL_LAMP),
        make_quad("-x", tail, (0, 1.1), (0.45, 0.56), ALLOY.scale_albedo(0.4)),
        make_quad("+x", 3.76, (0.66, 1.0), (0.8, 1.0), HEAD_LAMP),
        make_quad("+x", 3.76, (0, 0.6), (0.8, 1.4), PLASTIC),
        build_wheel(-2.2, 1.17, 0.47, detail, width=0.55),
        build_wheel(2.7, 1.15, 0.47, detail, width=0.3),
    ]
    if detail < 2:
        seam = CARGO.scale_albedo(0.3)
        half += [
            make_quad("-x", tail, (0, 0.26), (0.76, 0.88), PLATE),
            make_quad("-x", tail, (0, 0.02), (1.05, 3.25), seam),
            make_quad("-x", tail, (0.38, 0.41), (1.05, 3.25), ALLOY.scale_albedo(0.6)),
            make_quad("-x", tail, (1.11, 1.15), (1.05, 3.25), seam),
            make_quad("-x", tail, (0, 1.2), (1.0, 1.1), seam),
            make_quad("+y", 1.21, (-3.4, 1.5), (1.5, 1.85), BODY),
            make_quad("+x", 3.76, (0, 1.05), (0.45, 0.72), PLASTIC),
        ]
    return merge_meshes([*whole, merge_meshes(half).add_reflection()])
