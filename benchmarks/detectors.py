"""Recall and precision at IoU 0.5 on unseen random traffic in clear daylight.

.venv/bin/python benchmarks/detectors.py
.venv/bin/python benchmarks/detectors.py --detector hf:facebook/detr-resnet-50 --size 640x360 --frames 100 --within 30
"""

import argparse

import numpy as np

from falsifier.loop.camera import Camera
from falsifier.models.loader import load_perception
from falsifier.scenarios.driving.lessons import CLEAR_DAYLIGHT, score_detector


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detector")
    parser.add_argument("--size", default="256x128")
    parser.add_argument("--frames", type=int, default=5000)
    parser.add_argument("--within", type=float, default=40, help="metres")
    arguments = parser.parse_args()
    detector, camera = (
        load_perception(arguments.detector, "detector", None, "auto", {}),
        Camera().apply_settings({"size": arguments.size}),
    )
    scores = score_detector(
        detector, camera, arguments.frames, np.random.default_rng(1234), arguments.within, **CLEAR_DAYLIGHT
    )
    print("| Body | Count | Recall | Precision |\n|---|---|---|---|")
    for name, score in scores.items():
        print(f"| {name} | {score['count']:,} | {score['recall']:.1%} | {score['precision']:.1%} |")


if __name__ == "__main__":
    main()
