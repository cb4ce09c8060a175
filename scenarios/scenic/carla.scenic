"""Stands in for Scenic's CARLA model. Blueprints and their sizes are Scenic's own records of them."""

from scenic.domains.driving.model import *
from scenic.simulators.carla.actions import *
from scenic.simulators.carla.behaviors import *
import scenic.simulators.carla.blueprints as blueprints

from falsifier.scenarios.scenic.internals import use_blueprints as _use_blueprints

_use_blueprints(blueprints, "0.9.16")  # the newest that has bicycles, and the names that most programs use

param weather = None
param timestep = 0.1

def _anyOf(category):
    return Uniform(*blueprints.blueprintsInCategory(category))

class CarlaActor(Actor):
    """`usualSize` is the width, length and height of a blueprint that is not on record."""
    blueprint: None
    rolename: None
    usualSize: (0.5, 0.5, 0.5)
    width: blueprints.width(self.blueprint, self.usualSize[0])
    length: blueprints.length(self.blueprint, self.usualSize[1])
    height: blueprints.height(self.blueprint, self.usualSize[2])

class Vehicle(CarlaActor, Vehicle):
    usualSize: (2, 4.5, 1.5)

class Car(Vehicle, Car):
    blueprint: _anyOf("car")

class NPCCar(Car):
    pass

class Bicycle(Vehicle):
    blueprint: _anyOf("bicycle")
    usualSize: (1, 2, 1.5)
    looks: "bicycle"

class Motorcycle(Vehicle):
    blueprint: _anyOf("motorcycle")
    usualSize: (1, 2, 1.5)
    looks: "motorcycle"

class Van(Vehicle):
    blueprint: _anyOf("van")
    usualSize: (2, 5, 2)
    looks: "van"

class Truck(Vehicle):
    blueprint: _anyOf("truck")
    usualSize: (2.5, 7.5, 3)
    looks: "truck"

class Bus(Vehicle):
    blueprint: _anyOf("bus")
    usualSize: (4, 10, 4)
    looks: "bus"

class Pedestrian(CarlaActor, Pedestrian):
    blueprint: _anyOf("walker")
    usualSize: (0.5, 0.5, 1.5)

class Prop(CarlaActor):
    position: new Point on road
    regionContainedIn: road
    parentOrientation: Range(0, 360) deg

class ATM(Prop):
    blueprint: _anyOf("atm")

class Advertisement(Prop):
    blueprint: _anyOf("advertisement")

class Barrel(Prop):
    blueprint: _anyOf("barrel")
    looks: "drum"

class Barrier(Prop):
    blueprint: _anyOf("barrier")

class Bench(Prop):
    blueprint: _anyOf("bench")

class Box(Prop):
    blueprint: _anyOf("box")

class BusStop(Prop):
    blueprint: _anyOf("busStop")

class Case(Prop):
    blueprint: _anyOf("case")

class Chair(Prop):
    blueprint: _anyOf("chair")

class Cone(Prop):
    blueprint: _anyOf("cone")
    looks: "cone"

class Container(Prop):
    blueprint: _anyOf("container")

class CreasedBox(Prop):
    blueprint: _anyOf("creasedbox")
    flat: True

class Debris(Prop):
    blueprint: _anyOf("debris")
    flat: True

class Garbage(Prop):
    blueprint: _anyOf("garbage")
    flat: True

class Gnome(Prop):
    blueprint: _anyOf("gnome")

class IronPlate(Prop):
    blueprint: _anyOf("ironplate")
    flat: True

class Kiosk(Prop):
    blueprint: _anyOf("kiosk")

class Mailbox(Prop):
    blueprint: _anyOf("mailbox")

class PlantPot(Prop):
    blueprint: _anyOf("plantpot")
    looks: "drum"

class Table(Prop):
    blueprint: _anyOf("table")

class TrafficWarning(Prop):
    blueprint: _anyOf("trafficwarning")

class Trash(Prop):
    blueprint: _anyOf("trash")
    looks: "drum"

class VendingMachine(Prop):
    blueprint: _anyOf("vendingMachine")

def freezeTrafficLights():
    simulation().lights.frozen = True

def unfreezeTrafficLights():
    simulation().lights.frozen = False

def getClosestTrafficLightStatus(vehicle, distance=100):
    return simulation().lights.get_colour_ahead(vehicle, distance) or "None"

def setClosestTrafficLightStatus(vehicle, color, distance=100):
    simulation().lights.set_colour_ahead(vehicle, distance, color)

def setAllIntersectionTrafficLightsStatus(intersection, color):
    simulation().lights.set_junction_colour(intersection, color)

def withinDistanceToTrafficLight(vehicle, thresholdDistance):
    return simulation().lights.get_colour_ahead(vehicle, thresholdDistance) is not None

def withinDistanceToRedYellowTrafficLight(vehicle, thresholdDistance):
    return simulation().lights.get_colour_ahead(vehicle, thresholdDistance) in ("red", "yellow")
