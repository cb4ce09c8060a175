"""Driving: all that a scenario file needs. docs/scenarios.md is the manual."""

from falsifier.loop.camera import Camera
from falsifier.renderers.meshes import CARS, MODELS, load_model
from falsifier.scenarios.driving.dynamics import EGO_LENGTH, EGO_WIDTH
from falsifier.scenarios.driving.scenario_factory import BRAKING, STEERING, driving
from falsifier.scenarios.driving.scene_config import CONDITIONS, KMH, LANE, Actor, Stage, crossing

__all__ = [
    "BRAKING",
    "CARS",
    "CONDITIONS",
    "EGO_LENGTH",
    "EGO_WIDTH",
    "KMH",
    "LANE",
    "MODELS",
    "STEERING",
    "Actor",
    "Camera",
    "Stage",
    "crossing",
    "driving",
    "load_model",
]
