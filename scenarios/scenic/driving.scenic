"""Our world model for Scenic's driving domain. Each object's `body` is a `motion.Body`."""

from scenic.domains.driving.abstract_model import *

class Actor(DrivingObject):
    """`looks` names its mesh in `appearance.py`. A `flat` object is drawn, but driven over."""
    looks: "crate"
    flat: False
    # The controls, named as in Scenic's Newtonian model. `ScenicEpisode` copies them to the body in each step.
    throttle: 0
    steer: 0
    brake: 0
    hand_brake: 0
    reverse: 0

    def setPosition(self, pos, elevation):
        self.body.set_position(pos[0], pos[1])

    def setVelocity(self, vel):
        self.body.set_velocity(vel[0], vel[1])

class Vehicle(Actor, Vehicle, Steers):
    looks: "car"

    def setThrottle(self, throttle):
        self.throttle = throttle

    def setSteering(self, steering):
        self.steer = steering

    def setBraking(self, braking):
        self.brake = braking

    def setHandbrake(self, handbrake):
        self.hand_brake = handbrake

    def setReverse(self, reverse):
        self.reverse = reverse

class Car(Vehicle, Car):
    pass

class NPCCar(Car):
    pass

class Pedestrian(Actor, Pedestrian, Walks):
    looks: "person"

    def setWalkingDirection(self, heading):
        self.body.set_heading(heading)
        self.body.slip = 0.0

    def setWalkingSpeed(self, speed):
        self.body.speed = speed

def detections():
    """What perception reports in this step, nearest first, when the ego keeps its behaviour."""
    return simulation().list_detections()
