"""Follows road users from frame to frame, with a Kalman filter along and one across the ego's heading."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.core.array_trees import Batch
from falsifier.jit import jit_cached
from falsifier.loop.protocols import Observation
from falsifier.scenarios.driving.ranging import estimate_positions

_SLOTS = 12
_CONFIRMED_AFTER = 3  # sightings
_COAST_SECONDS = 0.8  # a confirmed track outlives its last sighting by this long
_GATE = 16.0  # the squared distance, in standard deviations, within which a sighting may belong to a track

# Each axis holds position (from the ego), then speed and acceleration (over the ground).
_TRACK = np.dtype(
    [
        ("mean", "f8", (2, 3)),
        ("covariance", "f8", (2, 3, 3)),
        ("half_width", "f8"),
        ("unseen", "f8"),
        ("sightings", "i4"),
        ("vehicle", "i4"),
    ]
)


@dataclass(frozen=True)
class Tracks(Batch):
    """Road users in the ego's axes. Shapes are (B, N)."""

    valid: np.ndarray
    ahead: np.ndarray  # from the ego's bumper to the near end
    left: np.ndarray  # of its middle
    half_width: np.ndarray
    speed: np.ndarray  # over the ground, along the ego's heading
    acceleration: np.ndarray
    sideways_speed: np.ndarray


def track(observation: Observation) -> Tracks:
    """Update the tracks in `observation.memory["tracks"]` with the observation's detections. Call it once a step.

    Each rate and width is biased towards lower risk by about its standard deviation, so that noise in a new or distant
    track does not trigger braking.

    Args:
        observation: B episodes whose `percepts` are `Detections`.

    Returns:
        (B, 12) arrays in metres, m/s and m/s^2. Only the slots under `valid` hold confirmed tracks.
    """
    if "tracks" not in observation.memory:
        observation.memory["tracks"] = np.zeros((len(observation.speed), _SLOTS), _TRACK)
    tracks, ranges = observation.memory["tracks"], estimate_positions(observation.percepts, observation.camera)
    measured = np.stack(
        [ranges.ahead, ranges.left, ranges.ahead_error, ranges.left_error, ranges.half_width, ranges.vehicle], -1
    )
    _update_tracks(tracks, measured, ranges.valid, observation.speed, observation.yaw_rate, observation.step_seconds)
    mean, spread = tracks["mean"], np.sqrt(np.diagonal(tracks["covariance"], axis1=-2, axis2=-1))
    drift = mean[..., 1, 1]
    return Tracks(
        tracks["sightings"] >= _CONFIRMED_AFTER,
        mean[..., 0, 0],
        mean[..., 1, 0],
        tracks["half_width"] - spread[..., 1, 0],
        mean[..., 0, 1] + 0.7 * spread[..., 0, 1] * tracks["vehicle"],
        np.minimum(mean[..., 0, 2] + 0.5 * spread[..., 0, 2], 0),
        np.sign(drift) * np.maximum(np.abs(drift) - np.where(tracks["vehicle"], 1.2, 0.6) * spread[..., 1, 1], 0),
    )


@jit_cached
def _update_tracks(tracks: Any, measured: Any, valid: Any, speed: Any, yaw_rate: Any, dt: float) -> None:
    for episode in range(len(tracks)):
        slots, free = tracks[episode], valid[episode].copy()
        for entry in slots:
            if entry.sightings:
                _predict_track(entry, speed[episode], yaw_rate[episode], dt)
        while True:  # the likeliest pair of a track and a sighting first
            best, slot, index = _GATE, -1, -1
            for i in range(_SLOTS):
                for j in range(len(free)):
                    if free[j] and slots[i].sightings and slots[i].unseen > 0:
                        cost = _compute_match_cost(slots[i], measured[episode, j])
                        if cost < best:
                            best, slot, index = cost, i, j
            if slot < 0:
                break
            _correct_track(slots[slot], measured[episode, index])
            free[index] = False
        for entry in slots:
            if entry.unseen > (_COAST_SECONDS if entry.sightings >= _CONFIRMED_AFTER else 1.5 * dt):
                entry.sightings = 0
        for j in range(len(free)):
            if free[j]:
                _start_track(slots, measured[episode, j], speed[episode])


@jit_cached
def _integrate_motion(motion: Any, dt: float) -> None:
    motion[0] += dt * motion[1] + dt * dt / 2 * motion[2]
    motion[1] += dt * motion[2]


@jit_cached
def _predict_track(entry: Any, speed: float, yaw_rate: float, dt: float) -> None:
    cos, sin = math.cos(yaw_rate * dt), math.sin(yaw_rate * dt)
    for axis in range(2):
        covariance = entry.covariance[axis]
        _integrate_motion(entry.mean[axis], dt)
        for k in range(3):  # F P F', one side at a time
            _integrate_motion(covariance[k, :], dt)
        for k in range(3):
            _integrate_motion(covariance[:, k], dt)
        if entry.vehicle and axis == 0:
            covariance[2, 2] += 12.0 * dt
        else:
            covariance[1, 1] += 0.8 * dt
    entry.mean[0, 0] -= speed * dt
    for k in range(3):
        along, across = entry.mean[0, k], entry.mean[1, k]
        entry.mean[0, k], entry.mean[1, k] = cos * along + sin * across, cos * across - sin * along
    entry.unseen += dt


@jit_cached
def _compute_match_cost(entry: Any, measurement: Any) -> float:
    along = (measurement[0] - entry.mean[0, 0]) ** 2 / (entry.covariance[0, 0, 0] + measurement[2] ** 2 + 0.5)
    across = (measurement[1] - entry.mean[1, 0]) ** 2 / (entry.covariance[1, 0, 0] + measurement[3] ** 2 + 0.06)
    return along + across + (0.0 if entry.vehicle == measurement[5] else 12.0)


@jit_cached
def _correct_track(entry: Any, measurement: Any) -> None:
    for axis in range(2):
        mean, covariance = entry.mean[axis], entry.covariance[axis]
        row = (covariance[0, 0], covariance[0, 1], covariance[0, 2])
        total, innovation = row[0] + measurement[2 + axis] ** 2, measurement[axis] - mean[0]
        for i in range(3):
            mean[i] += row[i] / total * innovation
            for j in range(3):
                covariance[i, j] -= row[i] * row[j] / total
    entry.half_width += 0.4 * (measurement[4] - entry.half_width)
    entry.sightings += 1
    entry.unseen = 0.0


@jit_cached
def _start_track(slots: Any, measurement: Any, speed: float) -> None:
    """Starts a track in an empty slot, or in place of the farthest track if the sighting is nearer."""
    slot, farthest = -1, measurement[0]
    for i in range(_SLOTS):
        distance = slots[i].mean[0, 0] if slots[i].sightings else np.inf
        if distance > farthest:
            slot, farthest = i, distance
    if slot < 0:
        return
    entry, vehicle = slots[slot], measurement[5] > 0
    entry.mean[:], entry.covariance[:] = 0.0, 0.0
    entry.mean[0, 0], entry.mean[1, 0], entry.mean[0, 1] = (
        measurement[0],
        measurement[1],
        0.6 * speed if vehicle else 0.0,
    )
    entry.covariance[0, 0, 0], entry.covariance[1, 0, 0] = measurement[2] ** 2, measurement[3] ** 2
    entry.covariance[0, 1, 1], entry.covariance[1, 1, 1] = (80.0, 1.0) if vehicle else (6.0, 6.0)
    entry.covariance[0, 2, 2] = 2.0 if vehicle else 0.0
    entry.half_width, entry.unseen, entry.sightings, entry.vehicle = measurement[4], 0.0, 1, vehicle
