"""The actors of a batch of episodes as arrays, and where their scripts put them at any time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from falsifier.core.array_trees import SHARED, Batch
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.renderers.meshes import MODELS
from falsifier.scenarios.driving.scene_config import Actor
from falsifier.space import Colour
from falsifier.world.state import Bodies, BodyAsset, Road

_LIGHTEST_SKIN, _DARKEST_SKIN = np.array([0.9, 0.72, 0.6]), np.array([0.3, 0.19, 0.13])


def broadcast_field(name: str, value: Any, count: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    """A value of a Stage or an Actor, with one row a scene."""
    try:
        values = np.broadcast_to(np.asarray(value, float), (count, *shape)).copy()
    except ValueError:
        raise InputError(f"`{name}` must be numbers of shape {shape} or {(count, *shape)}.") from None
    if np.isnan(values).any():
        raise FloatingPointError(f"`{name}` is not a number.")
    return values


def compute_skin_colour(tone: np.ndarray) -> np.ndarray:
    return _LIGHTEST_SKIN + tone[..., None] * (_DARKEST_SKIN - _LIGHTEST_SKIN)


@dataclass(frozen=True)
class ActorScripts(Batch):
    """The fields of Actor, with shape (B, A)."""

    models: tuple[BodyAsset, ...] = field(metadata=SHARED)  # the built-in ones, then the user's
    model: np.ndarray
    size: np.ndarray
    colours: np.ndarray
    station: np.ndarray  # of its middle, along the road
    heading: np.ndarray
    bystander: np.ndarray
    left: np.ndarray
    speed: np.ndarray
    start_at: np.ndarray
    brake_at: np.ndarray
    deceleration: np.ndarray
    swerve_at: np.ndarray
    swerve_by: np.ndarray
    swerve_speed: np.ndarray

    @staticmethod
    def from_actors(actors: Sequence[Actor], bumper: np.ndarray) -> "ActorScripts":
        """`bumper` (B,) is the station of the ego's front."""
        count = len(bumper)

        def gather_field(name: str) -> np.ndarray:
            return _stack_columns([broadcast_field(name, getattr(actor, name), count) for actor in actors], count)

        def gather_colours(name: str) -> np.ndarray:
            rows = [broadcast_field(name, _parse_colours(getattr(actor, name)), count, (3,)) for actor in actors]
            return _stack_columns(rows, count, (3,))

        custom_models = [actor.model for actor in actors if isinstance(actor.model, BodyAsset)]
        models = tuple(dict.fromkeys([*MODELS.values(), *custom_models]))
        model = _stack_columns([_find_model_indices(actor.model, models, count) for actor in actors], count).astype(
            np.int32
        )
        size = np.array([asset.size for asset in models])[model] * gather_field("scale")[..., None]
        heading = np.radians(gather_field("heading_deg"))
        depth = size[..., 0] * np.abs(np.cos(heading)) + size[..., 1] * np.abs(np.sin(heading))
        field_names = (
            "left",
            "speed",
            "start_at",
            "brake_at",
            "deceleration",
            "swerve_at",
            "swerve_by",
            "swerve_speed",
        )
        return ActorScripts(
            models,
            model,
            size,
            np.stack([gather_colours("colour"), gather_colours("trim"), compute_skin_colour(gather_field("skin"))], 2),
            bumper[:, None] + gather_field("ahead") + depth / 2,
            heading,
            gather_field("bystander") > 0,
            **{name: gather_field(name) for name in field_names},
        )

    def compute_bodies(self, time: float, road: Road) -> Bodies:
        deceleration = np.maximum(self.deceleration, 1e-9)
        moving = np.maximum(np.minimum(time, self.brake_at) - self.start_at, 0)
        slowing = np.minimum(np.maximum(time - self.brake_at, 0), self.speed / deceleration)
        travelled = self.speed * (moving + slowing) - deceleration * slowing**2 / 2
        speed = (self.speed - deceleration * slowing) * (time >= self.start_at)
        rate = 2 * self.swerve_speed / np.maximum(np.abs(self.swerve_by), 1e-9)
        phase = np.minimum(np.maximum((time - self.swerve_at) * rate, 0), np.pi)
        sideways = np.sign(self.swerve_by) * self.swerve_speed * np.sin(phase)
        offset = self.left + travelled * np.sin(self.heading) + self.swerve_by * (1 - np.cos(phase)) / 2
        x, y, turn = road.to_world(self.station + travelled * np.cos(self.heading), offset)
        heading = turn + self.heading + np.arctan2(sideways * np.cos(self.heading), np.maximum(speed, 2))
        braking = time >= self.brake_at
        return Bodies(self.model, x, y, heading, self.size, self.colours, np.hypot(speed, sideways), braking, travelled)


def _stack_columns(columns: list[np.ndarray], count: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    return np.stack(columns, 1) if columns else np.zeros((count, 0, *shape))


def _parse_colours(colour: Any) -> np.ndarray:
    values = np.asarray(colour)
    if values.dtype.kind not in "UO":
        return values
    names, inverse = np.unique(values, return_inverse=True)
    return Colour().to_array([Colour().validate_value(name) for name in names])[inverse]


def _find_model_indices(model: Any, models: tuple[BodyAsset, ...], count: int) -> np.ndarray:
    if isinstance(model, BodyAsset):
        return np.full(count, models.index(model))
    names, inverse = np.unique(np.broadcast_to(model, count), return_inverse=True)
    for name in set(names.tolist()) - MODELS.keys():
        raise make_unknown_name_error("model", name, MODELS)
    return np.array([list(MODELS).index(name) for name in names])[inverse]
