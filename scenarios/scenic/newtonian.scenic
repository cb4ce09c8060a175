"""Stands in for the driving model of Scenic's Newtonian simulator."""

from scenic.domains.driving.model import *

class Debris(Actor):
    position: new Point in workspace
    yaw: Range(0, 360) deg
    flat: True
