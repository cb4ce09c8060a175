"""A renderer that uses PyBullet's camera on the rasteriser's meshes. docs/pybullet.md lists what PyBullet draws."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from time import process_time
from typing import Any, NamedTuple

import numpy as np

from falsifier.loop.camera import Camera
from falsifier.loop.detections import Labels
from falsifier.renderers.bullet_kernels import AMBIENT, choose_meshes, compute_sun_colours, postprocess_frame
from falsifier.renderers.bullet_scene import GROUND, SURFACE, UNIT, BodyInstance, BulletScene, VisualShapeKey
from falsifier.renderers.meshes import DETAILS, get_mesh
from falsifier.renderers.raster.mesh_buffers import MeshBuffers
from falsifier.renderers.raster.records import SAMPLES
from falsifier.renderers.raster.renderer import Rasteriser, allocate_scratch
from falsifier.renderers.raster.road_map import allocate_road_map
from falsifier.world.state import WorldState, rotate_vector

_NEAR, _FAR = 0.1, 3000.0
# PyBullet cannot resize a body, so sizes are rounded to steps of this ratio, and each step is built once.
_ACTOR_STEP, _SCENERY_STEP = 0.01, 0.08
# Its shadow map has the frame's own size and field of view, and looks at the origin, which we keep ahead of the camera.
_SHADOW_AHEAD, _SHADOW_RADIUS = 16.0, 16.0
_MIN_SUN_ELEVATION = math.radians(20)  # a lower sun causes self-shadowing of the ground
_SHADOW_LIGHT_FRACTION = 0.8  # the share of the sun that PyBullet leaves there


class _FrameSetup(NamedTuple):
    """One frame's set-up. Positions are from an origin on the ground ahead of the camera."""

    eye: np.ndarray
    axes: np.ndarray
    instances: list[BodyInstance]


@dataclass
class BulletRenderer:
    """Renders the ego's camera with PyBullet's TinyRenderer. A frame depends only on its own episode's state.

    Args:
        camera: The frame size, field of view and mount.
        camera_seconds: The accumulated processor time inside `getCameraImage`.
        camera_calls: The number of those calls.
    """

    camera: Camera
    camera_seconds: float = 0.0
    camera_calls: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return BulletRenderer, (self.camera,)  # a copy makes a PyBullet world of its own

    def render(self, state: WorldState) -> np.ndarray:
        """Return the frames of `state`, (B, height, width, 3) uint8 RGB.

        Raises:
            InputError: PyBullet is not installed.
        """
        width, height = self.camera.width, self.camera.height
        frames, bodies, mesh_buffers = Rasteriser(self.camera).pack_state(state)
        colours = np.empty((state.count, 3), np.float32)
        compute_sun_colours(frames, colours)
        canvas, _ = allocate_scratch(mesh_buffers, width * SAMPLES, height * SAMPLES, stagger=0)
        road_map, image = allocate_road_map(state.town, canvas), np.empty((height + 2, width + 2), np.int32)
        images = np.empty((state.count, height, 3 * width), np.uint8)
        for row, setup in enumerate(self._iterate_setups(state, frames, bodies, mesh_buffers, lit=True)):
            sun = _compute_sun_direction(state.conditions.sun_elevation_deg[row], state.conditions.sun_azimuth_deg[row])
            levels, depths, parts = self._capture_image(
                setup,
                shadow=1,
                lightDirection=sun.tolist(),
                lightColor=colours[row].tolist(),
                lightDistance=self._sun_distance / UNIT,
                lightAmbientCoeff=float(AMBIENT),
                lightDiffuseCoeff=1,
                lightSpecularCoeff=0,
            )
            shadowed = self._find_shadows(setup, levels[..., 0], depths, 255 * colours[row, 0] * sun[2])
            buffers = levels, depths, parts, shadowed
            postprocess_frame(frames[row:], bodies[row], mesh_buffers, *buffers, canvas, road_map, image, images[row])
        return images.reshape(state.count, height, width, 3)

    def render_labels(self, state: WorldState, maps: bool = False) -> Labels:
        """The actors' boxes and visible fractions; with `maps`, also the instance masks and depths."""
        count, actors = state.actors.model.shape
        boxes, whole_boxes = np.zeros((2, count, actors, 4), np.float32)
        visible = np.zeros((count, actors), np.float32)
        shape = (count if maps else 0, self.camera.height, self.camera.width)
        masks, depths = np.zeros(shape, np.int16), np.zeros(shape, np.float32)
        for row, setup in enumerate(self._iterate_setups(state, *Rasteriser(self.camera).pack_state(state), lit=False)):
            mask, depth = self._render_mask(setup, actors)
            if maps:
                masks[row], depths[row] = mask, depth
            for instance in (each for each in setup.instances if each.owner < actors):
                unoccluded, shown = (
                    self._render_mask(setup._replace(instances=[instance]), actors)[0] > 0,
                    mask == instance.owner + 1,
                )
                at = row, instance.owner
                boxes[at], (whole_boxes[at], in_frame) = (
                    _compute_mask_box(shown),
                    self._compute_whole_box(setup, instance, unoccluded),
                )
                visible[at] = in_frame * shown.sum() / max(unoccluded.sum(), 1)
        return Labels(boxes, whole_boxes, np.minimum(visible, 1), *((masks, depths) if maps else ()))

    @cached_property
    def _scene(self) -> BulletScene:
        return BulletScene()

    @cached_property
    def _projection(self) -> list[float]:
        """TinyRenderer samples a pixel at its lower left corner. The third column moves that to its middle."""
        width, height, focal, near, far = self.camera.width, self.camera.height, self.camera.focal, _NEAR, _FAR
        rows = [
            (2 * focal / width, 0, 1 / width, 0),
            (0, 2 * focal / height, 1 / height, 0),
            (0, 0, (far + near) / (near - far), 2 * far * near / (near - far) / UNIT),
            (0, 0, -1, 0),
        ]
        return list(np.array(rows).T.ravel().tolist())

    @cached_property
    def _sun_distance(self) -> float:
        """The light distance in metres at which the shadow map just contains a sphere of `_SHADOW_RADIUS`."""
        return _SHADOW_RADIUS * math.hypot(1, 2 * self.camera.focal / min(self.camera.width, self.camera.height))

    @cached_property
    def _rays(self) -> np.ndarray:
        """(height, width, 3): through each pixel's middle, in the camera's axes."""
        rays = self.camera.compute_ray(
            *np.meshgrid(np.arange(self.camera.width) + 0.5, np.arange(self.camera.height) + 0.5)
        )
        return (rays @ self.camera.axes.T).astype(np.float32)

    def _iterate_setups(
        self, state: WorldState, frames: np.ndarray, bodies: np.ndarray, mesh_buffers: MeshBuffers, lit: bool
    ) -> Iterator[_FrameSetup]:
        actors, meshes = state.actors.model.shape[1], np.empty(bodies.shape, np.int32)
        choose_meshes(frames, bodies, actors, mesh_buffers, self.camera.width, self.camera.height, lit, meshes)
        for row, (eye, axes) in enumerate(zip(*self.camera.compute_pose(state.ego), strict=True)):
            origin = (eye + _SHADOW_AHEAD * 0.8 * axes[2]) * (1, 1, 0)
            instances = []
            for owner in np.flatnonzero(meshes[row] >= 0).tolist():
                body, model = bodies[row, owner], state.models[bodies["model"][row, owner]]
                step = _ACTOR_STEP if owner < actors else _SCENERY_STEP
                stretch = np.exp(np.round(np.log(np.maximum(body["size"] / model.size, 1e-6)) / step) * step)
                pose, detail = divmod(int(meshes[row, owner]), DETAILS)
                on_wheels = bool(mesh_buffers.models["on_wheels"][body["model"]])
                shape_key = VisualShapeKey(model, detail, pose, tuple(stretch.tolist()), on_wheels)
                colours = [body[name].tolist() for name in ("paint", "trim", "skin")]
                instances.append(
                    BodyInstance(
                        shape_key, owner, body["x"] - origin[0], body["y"] - origin[1], body["heading"], colours
                    )
                )
            yield _FrameSetup(eye - origin, axes, instances)

    def _capture_image(self, setup: _FrameSetup, **light: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pixel's RGBA levels, depth in metres, and PART."""
        scene, view = self._scene, np.eye(4)
        client, size = scene.client, (self.camera.width, self.camera.height)
        view[:3, :3] = setup.axes * [[1], [-1], [-1]]
        view[:3, 3] = -view[:3, :3] @ setup.eye / UNIT
        matrices = view.T.ravel().tolist(), self._projection
        scene.set_bodies(setup.instances)
        started = process_time()
        _, _, levels, buffer, links = client.getCameraImage(
            *size,
            *matrices,
            renderer=client.ER_TINY_RENDERER,
            flags=client.ER_SEGMENTATION_MASK_OBJECT_AND_LINKINDEX,
            **light,
        )
        self.camera_seconds += process_time() - started
        self.camera_calls += 1
        links = np.asarray(links, np.int32).reshape(size[::-1])
        slots = np.where(links < 0, 0, ((links & 0xFFFFFF) + 1) * scene.parts.shape[1] + (links >> 24))
        buffer = np.asarray(buffer, np.float32).reshape(links.shape)
        depths = _FAR * _NEAR / (_NEAR + (_FAR - _NEAR) * np.maximum(1 - buffer, 0))
        return np.asarray(levels, np.uint8).reshape(*links.shape, 4), depths, scene.parts.take(slots)

    def _find_shadows(self, setup: _FrameSetup, red: np.ndarray, depths: np.ndarray, sunlight: float) -> np.ndarray:
        """Where the white ground is darker than `sunlight` levels would make it, within the shadow map's reach."""
        rays = self._rays @ setup.axes[:, :2].astype(np.float32)
        x, y = (np.float32(setup.eye[axis]) + rays[..., axis] * depths for axis in (0, 1))
        darker = red < 255 * AMBIENT + sunlight * (1 + _SHADOW_LIGHT_FRACTION) / 2 - 1
        return darker & (x * x + y * y < _SHADOW_RADIUS**2)

    def _render_mask(self, setup: _FrameSetup, actors: int) -> tuple[np.ndarray, np.ndarray]:
        _, depths, parts = self._capture_image(setup, shadow=0)
        shows_actor = (parts["kind"] == SURFACE) & (parts["owner"] < actors)
        return np.where(shows_actor, parts["owner"] + 1, 0), np.where(parts["kind"] >= GROUND, depths, np.inf)

    def _compute_whole_box(
        self, setup: _FrameSetup, instance: BodyInstance, unoccluded: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the box of a body's vertices, clipped to the frame, and the fraction of its area that remains."""
        x, y, z = (get_mesh(*instance.shape_key[:3]).vertices * instance.shape_key.stretch).T
        x, y = rotate_vector(x, y, np.asarray(instance.heading))
        points = (np.stack([x + instance.x, y + instance.y, z], 1) - setup.eye) @ setup.axes.T
        ahead, size = points[points[:, 2] >= _NEAR], np.array([self.camera.width, self.camera.height])
        if not len(ahead):
            return np.zeros(4), 0.0
        pixels = self.camera.focal * ahead[:, :2] / ahead[:, 2:] + size / 2
        whole = np.concatenate([pixels.min(0), pixels.max(0)])
        # Vertices behind the near plane cannot be projected, so use the mask in that case.
        box = whole.clip(0, np.tile(size, 2)) if len(ahead) == len(points) else _compute_mask_box(unoccluded)
        return box, min(1.0, float((box[2:] - box[:2]).prod() / max((whole[2:] - whole[:2]).prod(), 1e-6)))


def _compute_sun_direction(elevation_deg: float, azimuth_deg: float) -> np.ndarray:
    elevation, azimuth = min(max(math.radians(elevation_deg), _MIN_SUN_ELEVATION), 1.55), math.radians(azimuth_deg)
    level = math.cos(elevation)
    return np.array([level * math.cos(azimuth), level * math.sin(azimuth), math.sin(elevation)])


def _compute_mask_box(mask: np.ndarray) -> np.ndarray:
    columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) if len(rows) else np.zeros(4)
