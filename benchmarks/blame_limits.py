"""The evidence for the visibility floor and the tolerances of the blame references.

    python benchmarks/blame_limits.py floor [--detector MODEL --detector-option NAME=VALUE] [--frames N]
    python benchmarks/blame_limits.py tolerance [--detector MODEL ...] [--scenarios NAME ...]

`floor` gives a detector's recall of whole, unhidden road users by their contrast and snr, in all light and weather.
`tolerance` gives a model's median error in clear daylight: of a box's edges in pixels, or of its outputs in metres.
"""

import argparse
from itertools import pairwise

import numpy as np

from falsifier import Detections, Rig
from falsifier.loop.detections import compute_iou
from falsifier.loop.ground_truth import render_ground_truth
from falsifier.loop.system_config import parse_rig_options
from falsifier.scenarios import load

SCENARIOS = ["stopped-car", "pedestrian-crossing", "cyclist"]
CLEAR_DAYLIGHT = {"fog": 0, "rain": 0, "sun_elevation": (15, 80), "blur": 0.1, "noise": 0.1, "exposure": 0}
CONTRAST_EDGES = [0, 1, 2, 3, 5, 10, np.inf]
SNR_EDGES = [0, 3, 5, 10, 20, np.inf]
MIN_IOU = 0.3
FRAMES_PER_EPISODE = 4


def sample_states(loop, space, frame_count, rng):
    """Return about `frame_count` states, in batches, of episodes that are driven on exact percepts."""
    states = []

    def keep_state(rows, state, percepts):
        if percepts is not None:
            states.append(state)

    loop.replace_perception()(space.sample(max(frame_count // FRAMES_PER_EPISODE, 1), rng), keep_state)
    share = frame_count / sum(state.count for state in states)
    samples = [state.take(rng.random(state.count) < share) for state in states]
    return [state for state in samples if state.count]


def match_boxes(loop, state):
    """Return each whole, unhidden first actor's contrast, snr, best IoU and the edge errors of that box."""
    rendered, detections = render_ground_truth(loop.renderer, state), loop.compute_percepts(state)
    truth = rendered.labels.whole_boxes[:, :1]
    boxes = np.concatenate([detections.boxes * detections.valid[..., None], np.zeros_like(truth)], 1)
    overlaps = compute_iou(boxes, truth)[..., 0]
    errors = np.abs(boxes[np.arange(state.count), overlaps.argmax(1)] - truth[:, 0])
    rows = np.column_stack([rendered.mean_contrast[:, 0], rendered.snr[:, 0], overlaps.max(1), errors])
    return rows[rendered.labels.visible[:, 0] > 0.9]


def print_floor(rig, scenario_names, frame_count):
    rng, parts = np.random.default_rng(0), []
    for name in scenario_names:
        scenario = load(name)
        loop = scenario.build(rig)
        for space in (scenario.space, scenario.space.set(fog=(0.6, 1))):
            states = sample_states(loop, space, frame_count // (2 * len(scenario_names)), rng)
            parts += [match_boxes(loop, state) for state in states]
    contrast, snr, overlap = np.concatenate(parts)[:, :3].T
    print(f"| Contrast | {' | '.join(f'snr {low:g} to {high:g}' for low, high in pairwise(SNR_EDGES))} |")
    print("|---" * len(SNR_EDGES) + "|")
    for low, high in pairwise(CONTRAST_EDGES):
        in_row = (contrast >= low) & (contrast < high)
        cells = [overlap[in_row & (snr >= start) & (snr < end)] > MIN_IOU for start, end in pairwise(SNR_EDGES)]
        texts = [f"{cell.mean():.0%} of {len(cell)}" if len(cell) >= 5 else "" for cell in cells]
        print(f"| {low:g} to {high:g} | {' | '.join(texts)} |")


def print_tolerance(rig, scenario_names, frame_count):
    for name in scenario_names:
        scenario = load(name)
        loop = scenario.build(rig)
        space = scenario.space.set(**CLEAR_DAYLIGHT)
        states = sample_states(loop, space, frame_count // len(scenario_names), np.random.default_rng(0))
        if isinstance(loop.replace_perception().compute_percepts(states[0]), Detections):
            rows = np.concatenate([match_boxes(loop, state) for state in states])
            errors, unit = rows[rows[:, 2] > MIN_IOU, 3:], "px"
        else:
            errors, unit = (
                np.concatenate(
                    [abs(loop.compute_percepts(s) - loop.replace_perception().compute_percepts(s)) for s in states]
                ),
                "m",
            )
        medians = ", ".join(f"{median:.3f}" for median in np.median(errors, 0))
        print(f"{name}: {np.median(errors):.3f} {unit} in {len(errors)} frames; by edge or output: {medians}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["floor", "tolerance"])
    parser.add_argument("--scenarios", nargs="+", default=SCENARIOS)
    parser.add_argument("--frames", type=int, default=6000)
    parser.add_argument("--detector")
    parser.add_argument("--detector-option", action="append")
    parser.add_argument("--camera", action="append")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    rig = Rig(
        **parse_rig_options(
            arguments.detector, arguments.detector_option, device=arguments.device, camera=arguments.camera
        )
    )
    {"floor": print_floor, "tolerance": print_tolerance}[arguments.measure](rig, arguments.scenarios, arguments.frames)


if __name__ == "__main__":
    main()
