"""Draws the pictures of docs/scenarios.md: `.venv/bin/python docs/gallery.py`."""

from pathlib import Path

import numpy as np
from PIL import Image

from falsifier import Rig, Setup
from falsifier.loop.recording import record_episodes

# For each scenario, the second to show, and what differs from its nominal scene.
VIEWS = {
    "lead-brake": (3.2, {"paint": "#a01818", "body": "sedan"}),
    "stopped-car": (4.0, {"fog": 0.7, "brake_lights": "on", "body": "estate"}),
    "slow-car": (4.0, {"body": "truck", "rain": 0.7}),
    "cut-in": (2.6, {"gap": 16, "paint": "#1850a0", "body": "suv"}),
    "cut-out": (1.7, {"headway": 1, "obstacle_gap": 22, "sun_elevation": 9, "sun_azimuth": 3}),
    "pedestrian-crossing": (2.5, {"top": "#c03030", "sun_azimuth": 250}),
    "hidden-child": (2.3, {"top": "#e0b020"}),
    "cyclist": (2.9, {"path": "crossing", "speed": 30, "top": "#20a060", "sun_elevation": 1}),
    "phantom-braking": (1.7, {"sun_elevation": -9}),
    "lane-keeping": (1.0, {"curvature": 12, "wear": 0.6}),
    "robot-approach": (0.5, {}),
}

if __name__ == "__main__":
    folder = Path(__file__).parent / "pictures"
    folder.mkdir(exist_ok=True)
    for name, (second, scene) in VIEWS.items():
        subject = Setup(name, rig=Rig(detector="truth", camera={"size": "512x256"})).build()
        loop = subject.system
        instant = record_episodes(loop, subject.space.scenes([scene], np.array([3]))).get_step(
            0, round(second / loop.world.step_seconds)
        )
        Image.fromarray(loop.renderer.render(instant.state)[0]).save(folder / f"{name}.jpg", quality=88)
