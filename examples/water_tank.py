"""A simulator that plays one scene at a time, driven by an input signal: can the inflow make a tank overflow?

falsifier run examples/water_tank.py --budget 300
"""

import numpy as np

from falsifier import InputSignal, Real, Scenario, Space, batched
from falsifier.runs.adapters import Scene

STEP_S = 0.5
inflow = InputSignal("inflow", 0, 0.1, points=4, duration=60, interpolation="constant", unit="m/s")
space = Space(valve_delay=Real(0, 5, unit="s"), **inflow.factors)


def simulate(scene: Scene) -> dict[str, list[float]]:
    """A valve drains the tank when a noisy, delayed reading of its level is high. An overflow ends the episode."""
    noise = np.random.default_rng(scene.seed)
    lag = round(scene["valve_delay"] / STEP_S)
    time, level = [0.0], [1.0]
    for rate in inflow.at(scene, np.arange(0, 60, STEP_S)):
        reading = level[max(0, len(level) - 1 - lag)] + noise.normal(0, 0.01)
        outflow = 0.075 * np.sqrt(level[-1]) if reading > 1.4 else 0
        time.append(time[-1] + STEP_S)
        level.append(level[-1] + (rate - outflow) * STEP_S)
        if level[-1] >= 1.85:
            break
    return {"time": time, "level": level}


scenario = Scenario.of(batched(simulate), space, "always (level < 1.85)")
