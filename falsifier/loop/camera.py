"""A pinhole camera on the ego."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.world.state import Ego, rotate_vector

MAX_SIDE = 4096

_LIMITS = {
    "fov": (10, 150),
    "x": (-10, 10),
    "y": (-5, 5),
    "z": (0.1, 50),
    "pitch": (-45, 89),
    "yaw": (-180, 180),
    "roll": (-180, 180),
}


def parse_size(value: object) -> tuple[int, int]:
    """Return the width and height in "640x360" or (640, 360), or raise InputError."""
    if size := re.fullmatch(r"\s*(\d+)\s*[xX,*\u00d7]\s*(\d+)\s*", str(value).strip("()[]")):
        return int(size[1]), int(size[2])
    raise InputError(f"A frame size is WIDTHxHEIGHT, such as 640x360, not {value!r}.")


@dataclass(frozen=True)
class Camera:
    """A pinhole camera, mounted on the ego. Angles are in degrees and lengths in metres.

    Pixel (0, 0) is at the top left, and covers the image coordinates from (0, 0) to (1, 1).

    Raises:
        InputError: `width`, `height` or a mount parameter is out of range.
    """

    width: int = 256
    height: int = 128
    fov: float = 60.0  # horizontal
    x: float = 0.5  # ahead of the ego's middle
    y: float = 0.0  # to its left
    z: float = 1.4  # above the ground
    pitch: float = 2.0  # downwards
    yaw: float = 0.0  # to the left
    roll: float = 0.0  # clockwise, as the camera sees it

    def __post_init__(self) -> None:
        if not (16 <= self.width <= MAX_SIDE and 16 <= self.height <= MAX_SIDE):
            raise InputError(f"Each side of a frame is from 16 to {MAX_SIDE} pixels, not {self.width}x{self.height}.")
        for name, (low, high) in _LIMITS.items():
            if not low <= getattr(self, name) <= high:
                raise InputError(f"The camera's {name} must be from {low} to {high}, not {getattr(self, name):g}.")

    def apply_settings(self, settings: Mapping[str, Any]) -> Camera:
        """Return a copy with `--camera` settings applied, such as {"size": "640x360", "fov": "90"}.

        Raises:
            InputError: A setting is unknown, is not a number, or is out of range.
        """
        changes: dict[str, Any] = {}
        for name, value in settings.items():
            if name == "size":
                changes["width"], changes["height"] = parse_size(value)
            elif name in _LIMITS:
                try:
                    changes[name] = float(value)
                except ValueError:
                    raise InputError(f"The camera's {name} must be a number, not {value!r}.") from None
            else:
                raise make_unknown_name_error("camera setting", name, ["size", *_LIMITS])
        return replace(self, **changes)

    @property
    def focal(self) -> float:
        """The focal length in pixels."""
        return self.width / 2 / math.tan(math.radians(self.fov) / 2)

    @cached_property
    def axes(self) -> np.ndarray:
        """Rows: the picture's right, its down, and the line of sight, each in the ego's axes."""
        pitch, yaw, roll = np.radians([self.pitch, self.yaw, self.roll])
        ahead = np.array([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), -np.sin(pitch)])
        level = np.array([np.sin(yaw), -np.cos(yaw), 0])
        right = np.cos(roll) * level + np.sin(roll) * np.cross(ahead, level)
        return np.array([right, np.cross(ahead, right), ahead])

    def compute_pose(self, ego: Ego) -> tuple[np.ndarray, np.ndarray]:
        """The position (B, 3) and the `axes` (B, 3, 3) in the world."""
        points = np.vstack([self.axes, [self.x, self.y, self.z]])
        world_points = np.empty((len(ego.x), 4, 3))
        world_points[..., 0], world_points[..., 1] = rotate_vector(points[:, 0], points[:, 1], ego.heading[:, None])
        world_points[..., 2] = points[:, 2]
        world_points[:, 3, 0] += ego.x
        world_points[:, 3, 1] += ego.y
        return world_points[:, 3], world_points[:, :3]

    def compute_ray(self, column: np.ndarray, row: np.ndarray) -> np.ndarray:
        """Return the direction (..., 3), in the ego's axes, through the image point (`column`, `row`)."""
        right, down, ahead = self.axes
        across, below = (column - self.width / 2) / self.focal, (row - self.height / 2) / self.focal
        return ahead + across[..., None] * right + below[..., None] * down
