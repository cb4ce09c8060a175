"""ARCH-COMP's Chasing Cars: five cars in a line, of which the first is driven by a throttle and a brake signal.

    falsifier run examples/chasing_cars.py

The first car has y' = v and v' = -throttle - brake v. Each other car switches mode on its gap g to the car ahead:

    Keep    y' = v     v' = 0      to Chase at g >= 15, to Brake at g <= 5
    Chase   y' = -v    v' = 1      to Keep at g <= 10
    Brake   y' = -v    v' = -v     to Chase at g >= 20
"""

from functools import partial
from typing import Literal

import numpy as np

from falsifier import InputSignal, Scenario, Scenes, Space

DURATION, STEP, SAMPLE_EVERY = 100, 0.02, 5  # seconds, seconds, steps
KEEP, CHASE, BRAKE = range(3)

SPECS = {
    "CC1": "always[0:100] (y5 - y4 <= 40)",
    "CC2": "always[0:70] eventually[0:30] (y5 - y4 >= 15)",
    "CC3": "always[0:80] ((always[0:20] (y2 - y1 <= 20)) or (eventually[0:20] (y5 - y4 >= 40)))",
    "CC4": "always[0:65] eventually[0:30] always[0:5] (y5 - y4 >= 8)",
}


def chasing_cars(points: int = 3, interpolation: Literal["linear", "constant"] = "constant") -> Scenario:
    """The benchmark leaves the form of the inputs open. Fewer control points make a smaller space to search."""
    throttle, brake = (
        InputSignal(name, 0, 1, points=points, duration=DURATION, interpolation=interpolation)
        for name in ("throttle", "brake")
    )
    return Scenario.of(partial(drive, throttle, brake), Space(**throttle.factors, **brake.factors), SPECS)


def drive(throttle: InputSignal, brake: InputSignal, scenes: Scenes) -> dict[str, np.ndarray]:
    """The positions y1 to y5, for a whole batch at once. Over a step, each car's acceleration is held."""
    time = np.arange(round(DURATION / STEP) + 1) * STEP
    pedals = zip(throttle.at(scenes, time + STEP / 2).T, brake.at(scenes, time + STEP / 2).T, strict=True)
    position = np.tile(10.0 * np.arange(5)[:, None], scenes.count)
    speed, acceleration = np.zeros((2, *position.shape))
    mode, direction = np.full((4, scenes.count), KEEP), np.ones(position.shape)
    track = []
    for gas, drag in pedals:
        track.append(position)
        gap = position[1:] - position[:-1]
        keeping = mode == KEEP
        chase = (keeping & (gap >= 15)) | ((mode == BRAKE) & (gap >= 20))
        mode[(mode == CHASE) & (gap <= 10)], mode[keeping & (gap <= 5)], mode[chase] = KEEP, BRAKE, CHASE
        acceleration[0] = -gas - drag * speed[0]
        acceleration[1:] = (mode == CHASE) - (mode == BRAKE) * speed[1:]
        direction[1:] = np.where(mode == KEEP, 1, -1)
        position = position + direction * (speed + acceleration * STEP / 2) * STEP
        speed = speed + acceleration * STEP
    cars = np.stack(track[::SAMPLE_EVERY], axis=2)
    return {"time": time[::SAMPLE_EVERY]} | {f"y{number}": y for number, y in enumerate(cars, 1)}


scenario = chasing_cars()
