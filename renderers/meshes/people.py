"""People who walk, and cyclists."""

from dataclasses import dataclass, replace

import numpy as np

from falsifier.renderers.meshes.shapes import PAINT, SKIN, TRIM, Material, Mesh, make_ellipsoid, make_tube, merge_meshes
from falsifier.renderers.meshes.vehicles import ALLOY, PLASTIC, RUBBER, TAIL_LAMP

TOP = Material(1, 1, 1, PAINT)
TROUSERS = Material(1, 1, 1, TRIM)
FLESH = Material(1, 1, 1, SKIN, gloss=0.03)
HAIR = Material(0.03, 0.018, 0.01, gloss=0.05)
SHOE = Material(0.025, 0.022, 0.02)
FRAME = Material(0.05, 0.08, 0.2, gloss=0.4)

_SIDES = (8, 5, 4)
_THIGH, _SHIN = 0.45, 0.43


def _extend_limb(start: np.ndarray, angle: float, length: float, sideways: float = 0.0) -> np.ndarray:
    """The far end of a limb that hangs from `start`, swung forward by `angle`."""
    return start + np.array([length * np.sin(angle), sideways, -length * np.cos(angle)])


def _build_leg(hip: np.ndarray, knee: np.ndarray, ankle: np.ndarray, tilt: float, detail: int) -> Mesh:
    if detail == 2:
        return make_tube([hip, knee, ankle - (0, 0, 0.06)], [0.115, 0.08, 0.06], 4, TROUSERS)
    path = [hip + np.array([0, 0, 0.06]), (hip + knee) / 2, knee, 0.65 * knee + 0.35 * ankle, ankle]
    leg = make_tube(path, [0.1, 0.092, 0.068, 0.068, 0.05], _SIDES[detail], TROUSERS)
    sole = [_extend_limb(ankle - (0, 0, 0.03), np.pi / 2 + tilt, reach) for reach in (-0.08, -0.05, 0.1, 0.2)]
    return leg + make_tube(sole, [0, 0.052, 0.046, 0.01], 5 - detail, SHOE)


def _build_arm(shoulder: np.ndarray, elbow: np.ndarray, wrist: np.ndarray, detail: int) -> Mesh:
    if detail == 2:
        return make_tube([shoulder, elbow, wrist], [0.065, 0.055, 0.04], 4, TOP, FLESH, which=[0, 1])
    hand, cap = wrist + 0.3 * (wrist - elbow), shoulder + 0.2 * (shoulder - elbow) * (1, 3, 1)
    path = [cap, shoulder, 0.2 * shoulder + 0.8 * elbow, elbow, wrist, hand, 2 * hand - wrist]
    radii = [0.02, 0.062, 0.055, 0.045, 0.03, 0.04, 0.01]
    return make_tube(path, radii, _SIDES[detail], TOP.scale_albedo(0.85), FLESH, which=[0, 0, 1, 1, 1, 1])


def _build_torso(pelvis: np.ndarray, neck: np.ndarray, head: float, detail: int) -> Mesh:
    """From the seat to the crown. `head` scales the head, which is larger on a child."""
    sides = (10, 6, 4)[detail]
    # Share of the way from pelvis to neck, half the depth, and the material of the stretch above.
    profile = np.array(
        [(-0.16, 0.06, 1), (0.0, 0.128, 0), (0.3, 0.115, 0), (0.68, 0.132, 0), (0.9, 0.125, 0), (1.02, 0.04, 0)]
    )
    if detail == 2:
        profile = profile[[1, 4, 5]] * (1, 1.25, 1)
    path = pelvis + profile[:, :1] * (neck - pelvis)
    torso = make_tube(path, profile[:, 1], sides, TOP, TROUSERS, which=profile[:-1, 2].astype(int), aspect=1.5)
    centre = neck + np.array([0.02, 0, 0.04 + 0.115 * head])
    radii = np.array([0.098, 0.082, 0.118]) * head
    parts = [torso, make_ellipsoid(centre, tuple(radii), sides, FLESH)]
    parts.append(
        make_ellipsoid(centre + np.array([-0.022, 0, 0.036]) * head, tuple(radii * (1.03, 1.1, 0.82)), sides, HAIR)
    )
    if detail < 2:
        parts.append(make_tube([neck - (0, 0, 0.02), centre], 0.048, 5, FLESH.scale_albedo(0.7)))
    if detail == 0:
        for side in (-1, 1):
            eye = centre + np.array([0.084, side * 0.034, 0.012]) * head
            parts.append(make_ellipsoid(eye, (0.012, 0.018, 0.011), 4, HAIR))
    return merge_meshes(parts)


@dataclass(frozen=True)
class PedestrianStyle:
    """A figure in mid-stride."""

    height: float
    head: float = 1.0

    def __call__(self, detail: int, phase: float) -> Mesh:
        pelvis = np.array([0, 0, 0.95])
        neck = pelvis + np.array([0.025, 0, 0.56])
        parts = [_build_torso(pelvis, neck, self.head, detail)]
        for side in (1, -1):
            cycle = 2 * np.pi * phase + (side < 0) * np.pi
            swing = 0.08 + 0.38 * np.cos(cycle)
            bend = 0.14 + 0.8 * max(0.0, -np.sin(cycle + 0.5)) ** 2  # the knee folds while the leg comes forward
            hip = pelvis + np.array([0, side * 0.092, 0])
            knee = _extend_limb(hip, swing, _THIGH, side * 0.012)
            parts.append(
                _build_leg(
                    hip, knee, _extend_limb(knee, swing - bend, _SHIN, side * 0.008), 0.7 * (swing - bend), detail
                )
            )
            shoulder = neck + np.array([0, side * 0.195, -0.085])
            reach = -0.05 - 0.36 * np.cos(cycle)
            elbow = _extend_limb(shoulder, reach, 0.29, side * 0.05)
            parts.append(
                _build_arm(shoulder, elbow, _extend_limb(elbow, 1.3 * reach + 0.42, 0.25, side * 0.01), detail)
            )
        figure = merge_meshes(parts)
        low, high = figure.vertices[:, 2].min(), figure.vertices[:, 2].max()
        return replace(figure, vertices=(figure.vertices - (0, 0, low)) * self.height / (high - low))


def _solve_knee(hip: np.ndarray, ankle: np.ndarray) -> np.ndarray:
    reach = ankle - hip
    distance = min(float(np.hypot(reach[0], reach[2])), _THIGH + _SHIN - 1e-3)
    opening = np.arccos((_THIGH**2 + distance**2 - _SHIN**2) / (2 * _THIGH * distance))
    return _extend_limb(hip, np.arctan2(reach[0], -reach[2]) + opening, _THIGH, reach[1])


def build_cyclist(detail: int, phase: float) -> Mesh:
    """A bicycle 1.89 m long, with a rider who pedals."""
    radius, thick = 0.35, (1.0, 1.2, 1.6)[detail]
    rear, front, crank = np.array([(-0.575, 0, radius), (0.575, 0, radius), (-0.1, 0, 0.3)])
    saddle, stem = np.array([(-0.3, 0, 0.93), (0.38, 0, 1.0)])
    turns = np.linspace(0, 2 * np.pi, (17, 11, 7)[detail])
    rim = np.stack([np.cos(turns), 0 * turns, np.sin(turns)], 1) * (radius - 0.02)
    parts = [make_tube(hub + rim, 0.028 * thick, 4 - (detail > 0), RUBBER) for hub in (rear, front)]
    bars = [(crank, saddle), (crank, stem), (stem, front), (rear, saddle), (rear, crank), (saddle - (0, 0, 0.1), stem)]
    parts += [make_tube(bar, 0.022 * thick, 3, FRAME) for bar in bars[: 6 - 2 * (detail == 2)]]
    parts.append(make_ellipsoid(saddle + np.array([-0.14, 0, -0.12]), (0.03, 0.04, 0.035), 4, TAIL_LAMP))
    if detail < 2:
        grip = np.array([0, 0.27, 0.03])
        parts.append(make_tube([stem - grip * (1, 1, -1), stem + grip], 0.018, 3, PLASTIC))
    if detail == 0:
        parts += [
            make_tube([hub + rim[i], hub - rim[i]], 0.004, 3, ALLOY) for hub in (rear, front) for i in (0, 2, 4, 6)
        ]
    pelvis = saddle + np.array([0, 0, 0.09])
    neck = pelvis + np.array([0.3, 0, 0.46])
    parts.append(_build_torso(pelvis, neck, 1.0, detail))
    for side in (1, -1):
        out = np.array([0, side, 0])
        hip = pelvis + 0.09 * out
        ankle = _extend_limb(
            crank + np.array([-0.04, 0, 0.09]), -2 * np.pi * phase + (side < 0) * np.pi, 0.17, side * 0.14
        )
        parts.append(_build_leg(hip, _solve_knee(hip, ankle), ankle, -0.2, detail))
        shoulder, wrist = neck + 0.19 * out - (0.04, 0, 0.07), stem + 0.22 * out + (-0.06, 0, 0.07)
        parts.append(_build_arm(shoulder, (shoulder + wrist) / 2 + 0.03 * out - (0.04, 0, 0.04), wrist, detail))
    return merge_meshes(parts)
