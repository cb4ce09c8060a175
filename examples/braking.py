"""A car brakes for a stopped one that it sees late in fog. There is no camera: the system is a few lines of numpy.

falsifier run examples/braking.py
falsifier risk examples/braking.py --set speed=8:20 --method subset
python examples/braking.py
"""

import numpy as np
from scipy import stats

from falsifier import Choice, Real, Scenario, Scenes, Space, analyse, falsify, shrink

FRICTION = {"dry": 0.9, "wet": 0.6}

space = Space(
    speed=Real(8, 25, unit="m/s", nominal=14),
    fog=Real(0, 1, nominal=0, prior=stats.expon(scale=0.15)),
    road=Choice("dry", "wet", prior=(4, 1)),
    reaction=Real(0.2, 0.6, unit="s"),
    cabin_temperature=Real(15, 30, unit="C"),  # has no effect, as the analysis finds
)
spec = "always (gap > 1)"


def braking(scenes: Scenes) -> dict[str, np.ndarray]:
    """Time starts when the stopped car comes into sight."""
    time = np.linspace(0, 6, 61)
    speed, reaction = scenes["speed"][:, None], scenes["reaction"][:, None]
    sight = 100 - 75 * scenes["fog"][:, None]
    deceleration = 9.81 * np.where(scenes["road"] == "dry", FRICTION["dry"], FRICTION["wet"])[:, None]
    braked = np.clip(time - reaction, 0, speed / deceleration)
    travelled = speed * (np.minimum(time, reaction) + braked) - deceleration * braked**2 / 2
    return {"time": time, "gap": sight - travelled, "speed": speed - deceleration * braked}


scenario = Scenario.of(braking, space, spec)

if __name__ == "__main__":
    result = falsify(braking, space, spec, budget=1000)
    print(f"{len(result.counterexamples)} counterexamples in {result.episodes} episodes")
    for mode in analyse(result).modes:
        print(f"{mode.rule}: {mode.failed} of {mode.tried} fresh scenes fail")
    print(shrink(braking, space, spec, result.counterexamples[0]).text)
