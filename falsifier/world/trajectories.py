"""Where each body went in one recorded episode."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from falsifier.world.state import WorldState


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Arrays have shape (T,). The position is that of the body's middle."""

    name: str
    category: str | None
    size: tuple[float, ...]  # length, width, height
    x: np.ndarray
    y: np.ndarray
    heading: np.ndarray
    speed: np.ndarray


def extract_trajectories(states: Sequence[WorldState], ego_size: tuple[float, ...]) -> list[Trajectory]:
    """The ego's track, and then each actor's. `states` are batches of one.

    An actor that appears on the way stands, until then, where it will appear.
    """
    motion, last = ("x", "y", "heading", "speed"), states[-1]
    trajectories = [
        Trajectory("ego", "car", ego_size, *(np.array([getattr(s.ego, key)[0] for s in states]) for key in motion))
    ]
    for slot in np.flatnonzero(last.actors.model[0] >= 0):
        model, size = last.models[last.actors.model[0, slot]], tuple(last.actors.size[0, slot].tolist())
        x, y, heading, speed = (np.array([getattr(s.actors, key)[0, slot] for s in states]) for key in motion)
        first_step = next(step for step, state in enumerate(states) if state.actors.model[0, slot] >= 0)
        x[:first_step], y[:first_step], heading[:first_step], speed[:first_step] = (
            x[first_step],
            y[first_step],
            heading[first_step],
            0,
        )
        trajectories.append(Trajectory(model.name, model.category, size, x, y, heading, speed))
    return trajectories
