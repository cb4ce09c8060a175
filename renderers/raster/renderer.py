"""Packs a batch of world states into records, and runs the CPU kernels on them."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from falsifier.errors import InputError
from falsifier.jit import run_on_all_cores
from falsifier.loop.camera import Camera
from falsifier.loop.detections import Labels
from falsifier.renderers.raster.colour_pass import draw_frames
from falsifier.renderers.raster.labels import draw_labels
from falsifier.renderers.raster.mesh_buffers import MeshBuffers, Models, build_mesh_buffers
from falsifier.renderers.raster.records import BODY, FRAME, LANES, PROJECTED, SAMPLES, STAGGER
from falsifier.renderers.raster.road_map import allocate_road_map
from falsifier.renderers.raster.triangles import Framebuffer
from falsifier.world.state import Bodies, StaticBodies, WorldState

MAX_ACTORS = 1000  # a sample has 10 bits for the actor that it shows

_HEADLIGHTS = (2.0, 0.7)  # metres ahead of the ego's middle, and above the ground

_sceneries: WeakKeyDictionary[StaticBodies, tuple[np.ndarray, set[int]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Rasteriser:
    """Renders the ego's camera on the CPU. A frame depends only on its own episode's state.

    Args:
        camera: The frame size, field of view and mount.
    """

    camera: Camera

    def render(self, state: WorldState) -> np.ndarray:
        """Return the frames of `state`, (B, height, width, 3) uint8 RGB.

        Raises:
            InputError: `state` has more than `MAX_ACTORS` actors.
        """
        width, height = self.camera.width, self.camera.height
        frames, bodies, buffers = self.pack_state(state)
        output = np.empty((state.count, height, 3 * width), np.uint8)
        actors = state.actors.model.shape[1]

        def draw_shard(first: int, stride: int) -> None:
            canvas, projected = allocate_scratch(buffers, width * SAMPLES, height * SAMPLES, STAGGER)
            road_map, image = allocate_road_map(state.town, canvas), np.empty((height + 2, width + 2), np.int32)
            draw_frames(first, stride, frames, bodies, actors, buffers, canvas, projected, road_map, image, output)

        run_on_all_cores(draw_shard, state.count)
        return output.reshape(state.count, height, width, 3)

    def render_labels(self, state: WorldState, maps: bool = False) -> Labels:
        """Return the boxes (B, A, 4) in pixels and the visible fractions (B, A) of the actors in `state`.

        With `maps`, the result also has instance masks and depths in metres, (B, height, width) each.
        """
        width, height = self.camera.width, self.camera.height
        frames, bodies, buffers = self.pack_state(state)
        boxes, whole_boxes = np.zeros((2, *state.actors.model.shape, 4), np.float32)
        visible = np.zeros(state.actors.model.shape, np.float32)
        shape = (state.count if maps else 0, height, width)
        masks, depths = np.zeros(shape, np.int16), np.full(shape, np.inf, np.float32)

        def label_shard(first: int, stride: int) -> None:
            scratch = allocate_scratch(buffers, width, height, stagger=0)
            draw_labels(first, stride, frames, bodies, buffers, *scratch, boxes, whole_boxes, visible, masks, depths)

        run_on_all_cores(label_shard, state.count)
        return Labels(boxes, whole_boxes, np.minimum(visible, 1), *((masks, depths) if maps else ()))

    def pack_state(self, state: WorldState) -> tuple[np.ndarray, np.ndarray, MeshBuffers]:
        """The state as the kernels read it: a FRAME an episode, its actors' and props' BODY records, and meshes."""
        frames, actors, models = build_records(state, self.camera)
        props = get_scenery_records(state.props.scenery)[0].view(np.uint8)[state.props.rows]
        return frames, np.hstack([actors.view(np.uint8), props]).view(BODY), build_mesh_buffers(models)


def build_records(state: WorldState, camera: Camera) -> tuple[np.ndarray, np.ndarray, Models]:
    """A FRAME an episode, the actors' BODY records, and the models that they and the props need."""
    if state.actors.model.shape[1] > MAX_ACTORS:
        raise InputError(f"A scene has at most {MAX_ACTORS} actors, not {state.actors.model.shape[1]}.")
    used = _find_used_models(state.actors) | get_scenery_records(state.props.scenery)[1] or {0}
    models = tuple(model if index in used else None for index, model in enumerate(state.models))
    return _pack_frames(state, camera), _pack_bodies(state.actors), models


def get_scenery_records(scenery: StaticBodies) -> tuple[np.ndarray, set[int]]:
    """Its BODY records, and the numbers of its models."""
    if scenery not in _sceneries:
        _sceneries[scenery] = _pack_bodies(scenery.bodies), _find_used_models(scenery.bodies)
    return _sceneries[scenery]


def allocate_scratch(buffers: MeshBuffers, width: int, height: int, stagger: float) -> tuple[Framebuffer, np.ndarray]:
    nearness, colours = np.zeros((2, height, width + LANES), np.int32)
    canvas = Framebuffer(nearness, colours, np.zeros(colours.shape, np.uint8), width, height, np.float32(stagger))
    return canvas, np.empty(buffers.meshes["blocks"].max(), PROJECTED)


def _pack_frames(state: WorldState, camera: Camera) -> np.ndarray:
    frames = np.zeros(state.count, FRAME)
    ego, conditions = state.ego, state.conditions
    frames["eye"], axes = camera.compute_pose(ego)
    frames["right"], frames["down"], frames["ahead"] = axes.transpose(1, 0, 2)
    frames["focal"], frames["seed"], frames["step"] = camera.focal / camera.width, state.seeds, state.step
    frames["forward"][:, 0], frames["forward"][:, 1] = np.cos(ego.heading), np.sin(ego.heading)
    bumper = frames["bumper"]
    bumper[:, 0], bumper[:, 1], bumper[:, 2] = ego.x, ego.y, _HEADLIGHTS[1]
    bumper += _HEADLIGHTS[0] * frames["forward"]
    for name, values in vars(conditions).items():
        frames[name.removesuffix("_deg").removesuffix("_ev")] = values
    for name in ("curvature", "lane_width", "lanes_left", "lanes_right", "wear"):
        frames[name] = getattr(state.road, name)
    return frames


def _pack_bodies(bodies: Bodies) -> np.ndarray:
    packed = np.empty(bodies.model.shape, BODY)
    for name in ("model", "x", "y", "heading", "braking", "travelled", "size"):
        packed[name] = getattr(bodies, name)
    packed["paint"], packed["trim"], packed["skin"] = bodies.colours.transpose(2, 0, 1, 3)
    return packed


def _find_used_models(bodies: Bodies) -> set[int]:
    return set(np.flatnonzero(np.bincount(bodies.model.ravel() + 1)[1:]).tolist())
