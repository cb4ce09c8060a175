from dataclasses import replace

import numpy as np
import pytest

from falsifier.scenarios.driving import CONDITIONS, Stage
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.space import Space
from falsifier.world.state import StaticBodyView


@pytest.fixture
def build_state():
    """Makes one state with the given actors, no scenery, and a sharp and noiseless camera."""

    def make_state(*actors, seed=0, stage=None, **conditions):
        scenes = Space(**CONDITIONS).scenes([{"blur": 0, "noise": 0} | conditions], [seed])
        state, _ = build_initial_state(Stage(0, actors, **(stage or {})), scenes, 0)
        props = state.props.bodies
        return replace(state, props=StaticBodyView.from_bodies(replace(props, model=np.full_like(props.model, -1))))

    return make_state
