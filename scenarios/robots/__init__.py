"""Wheeled URDF robots in PyBullet: all that a scenario file needs. docs/pybullet.md is the manual."""

from falsifier.loop.camera import Camera
from falsifier.scenarios.driving.scene_config import CONDITIONS, Actor
from falsifier.scenarios.robots.environment import BEACON, STANDOFF, Robot
from falsifier.scenarios.robots.scenario_factory import APPROACH, ROVER, approach

__all__ = ["APPROACH", "BEACON", "CONDITIONS", "ROVER", "STANDOFF", "Actor", "Camera", "Robot", "approach"]
