"""Makes a scenario from a space and a function that stages its scenes."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from operator import add
from typing import Any

from falsifier.core.devices import Device
from falsifier.errors import format_install_hint
from falsifier.loop.camera import Camera
from falsifier.loop.closed_loop import ClosedLoop, Job
from falsifier.loop.protocols import Renderer
from falsifier.loop.system_config import Rig
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.diagnosis import RegressionDiagnoser
from falsifier.scenarios.driving import references
from falsifier.scenarios.driving.braking import apply_emergency_brake, drive_carefully, observe_as_driver
from falsifier.scenarios.driving.diagnosis import DetectionDiagnoser
from falsifier.scenarios.driving.environment import DrivingEnvironment
from falsifier.scenarios.driving.scene_config import Stage
from falsifier.scenarios.driving.steering import LOOKAHEAD, compute_lane_offsets, keep_lane
from falsifier.scenarios.loop_factory import build_closed_loop, resolve_component
from falsifier.scenarios.scenario import Scenario
from falsifier.space import Scenes, Space

PHYSICS = {
    "kinematic": "falsifier.scenarios.driving.dynamics:KinematicPhysics",
    "bullet": "falsifier.scenarios.driving.bullet:BulletPhysics",
}
RENDERERS = {
    "raster": "falsifier.renderers.raster:Rasteriser",
    "bullet": "falsifier.renderers.bullet:BulletRenderer",
}


def create_renderer(rig: Rig, camera: Camera, default: str = "raster") -> Renderer:
    """The rasteriser draws on a GPU only if the rig names one: with `auto`, frames are the same on every machine."""
    kind, camera = resolve_component("renderer", rig.renderer or default, RENDERERS), camera.apply_settings(rig.camera)
    if kind is Rasteriser and (device := Device(rig.device)).is_cuda:
        target = device.to_torch()
        if _has_cuda_extra():
            from falsifier.renderers.cuda.renderer import GpuRasteriser

            return GpuRasteriser(camera, target)
    return kind(camera)


@cache  # so that it warns once
def _has_cuda_extra() -> bool:
    if find_spec("numba_cuda"):
        return True
    warnings.warn(
        f"The model runs on the GPU, but frames are drawn on the CPU, as numba-cuda is missing. "
        f"{format_install_hint('cuda')}",
        stacklevel=1,
    )
    return False


BRAKING = Job(
    "detector",
    None,
    references.build_exact_detections_sensor,
    apply_emergency_brake,
    (observe_as_driver, drive_carefully),
    DetectionDiagnoser,
    references.build_visible_detections_sensor,
    [partial(references.pad_boxes, sign * references.BOX_TOLERANCE_PIXELS) for sign in (-1, 1)],
)
"""A detector finds road users, and an emergency brake avoids them."""

STEERING = Job(
    "lane",
    len(LOOKAHEAD),
    lambda renderer: compute_lane_offsets,
    keep_lane,
    (compute_lane_offsets, keep_lane),
    partial(
        RegressionDiagnoser, compute_lane_offsets, [f"the lane's middle {ahead:g} m ahead" for ahead in LOOKAHEAD], "m"
    ),
    references.build_visible_lane_sensor,
    [partial(add, sign * references.LANE_TOLERANCE_METRES) for sign in (-1, 1)],
)
"""A model estimates where the lane lies, and a controller steers along it."""


def driving(
    space: Space,
    stage: Callable[[Scenes], Stage],
    spec: Any = "always (gap > 0)",
    *,
    seconds: float = 10.0,
    job: Job = BRAKING,
    camera: Camera | None = None,
) -> Scenario:
    """Return a driving scenario.

    Args:
        space: The scenes to search. Factors named in `CONDITIONS` set the light, weather and sensor.
        stage: Returns the `Stage` of a batch of scenes.
        spec: The requirement, on the signals in docs/scenarios.md.
        seconds: The maximum length of an episode. The scenario's `build` raises InputError outside 0.1 to 600 s.
        job: `BRAKING` or `STEERING`: the model's task and the default controller.
        camera: The default camera, which `--camera` overrides.

    >>> from falsifier import Real, Space
    >>> from falsifier.scenarios.driving import Actor
    >>> scenario = driving(Space(gap=Real(20, 60)), lambda scenes: Stage(14.0, [Actor("suv", ahead=scenes["gap"])]))
    """

    def build_loop(rig: Rig) -> ClosedLoop:
        world = DrivingEnvironment(stage, seconds, resolve_component("physics", rig.physics, PHYSICS))
        return build_closed_loop(world, create_renderer(rig, camera or Camera()), job, rig)

    return Scenario(space, spec, build_loop)
