"""Does training on counterexamples help more than training on anything else?

    .venv/bin/python benchmarks/hardening.py OUT [--scenarios NAME[,FACTOR=RANGE] ...] [--seeds ...] [--device cuda]

Each arm starts from the shipped model, and has the same number of new frames, the same steps, and the same mixing with
the model's usual data. They differ only in the new frames:

    none       no training
    random     one random moment of each of that many scenes, drawn uniformly from the scenario
    classical  the same, flipped, shifted, recoloured, blurred and with noise added
    ours       those that `falsifier harden` exports, in its rounds. Where an export falls short, ours has fewer.

All arms of a seed meet the same fresh scenes, and each gets a fresh search. Each arm's result and weights are stored
in OUT, so the table can be printed again, or finished later.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from search_scores import format_mean_and_range, print_row

from falsifier import Effort, Frames, Rig, Setup, render
from falsifier.core.devices import Device
from falsifier.export.training_set import select_perception_failures
from falsifier.hardening.fine_tuning import create_dataset_sampler, fine_tune_network
from falsifier.hardening.metrics import ProportionEstimate, compute_failure_rates, evaluate_uniform_scenes
from falsifier.hardening.rounds import VALIDATION_FRACTION, evaluate_model, export_training_data, replace_model
from falsifier.hardening.trainers import create_reference_trainer
from falsifier.loop.system_config import parse_key_value_options
from falsifier.perception.reference import save_weights

ARMS = ("none", "random", "classical", "ours")
PHANTOM = "phantom-braking"
COLLISION = "pedestrian-crossing"


def add_classical_augmentation(examples):
    """Each change is made to half of the frames."""
    grain = np.random.default_rng(0).standard_normal(1 << 22, np.float32)

    def sample_augmented(count, rng):
        frames, boxes, labels, weights = examples(count, rng)
        height, width = frames.shape[1:3]
        for frame, frame_boxes in zip(frames, boxes, strict=True):
            flip, shift, colour, blur, noise = rng.random(5) < 0.5
            pixels, real = frame, frame_boxes[:, 2] > frame_boxes[:, 0]
            if flip:
                pixels, frame_boxes[:, [0, 2]] = cv2.flip(pixels, 1), width - frame_boxes[:, [2, 0]]
            if shift:
                right, down = rng.integers(-16, 17), rng.integers(-6, 7)
                padded = cv2.copyMakeBorder(pixels, 6, 6, 16, 16, cv2.BORDER_REPLICATE)
                pixels = padded[6 - down : 6 - down + height, 16 - right : 16 - right + width]
                frame_boxes[:] = np.clip(frame_boxes + np.array([right, down] * 2), 0, [width, height] * 2)
            frame_boxes *= real[:, None]
            if colour:
                contrast, gains = rng.uniform(0.4, 1.3), rng.uniform(0.6, 1.4) * rng.uniform(0.9, 1.1, 3)
                mean = np.mean(cv2.mean(pixels)[:3])
                pixels = cv2.transform(pixels, np.c_[np.diag(contrast * gains), (1 - contrast) * mean * gains])
            if blur:
                pixels = cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.01, 1))
            if noise:
                added = grain[rng.integers(len(grain) - frame.size) :][: frame.size].reshape(frame.shape)
                pixels = cv2.addWeighted(pixels, 1, added, rng.uniform(0, 6), 0, dtype=cv2.CV_8U)
            frame[:] = pixels
        return frames, boxes, labels, weights * (boxes[..., 2:] > boxes[..., :2]).all(-1)

    return sample_augmented


@dataclass(frozen=True)
class Experiment:
    scenario: str
    seed: int
    options: argparse.Namespace

    @property
    def setup(self):
        name, *settings = self.scenario.split(",")
        return Setup(name, parse_key_value_options("--scenarios", settings), rig=Rig(device=self.options.device))

    @property
    def effort(self):
        return Effort(**{name: getattr(self.options, name) for name in vars(Effort())})

    def get_result_path(self, arm):
        return self.options.out / f"{self.scenario.replace(':', '-')}-{self.seed}-{arm}.json"

    def run_arms(self, arms):
        cv2.setNumThreads(1)
        with TemporaryDirectory() as scratch:
            for arm in (entry for entry in arms if not self.get_result_path(entry).exists()):
                setup, frames = self.train_arm(arm, Path(scratch))
                if frames:
                    shutil.copy(setup.rig.detector, self.get_result_path(arm).with_suffix(".safetensors"))
                metrics = {"frames": frames, **self.measure_model(setup, arm in ("none", "ours"))}
                self.get_result_path(arm).write_text(json.dumps(metrics))
                print(self.scenario, self.seed, arm, metrics, file=sys.stderr)

    def train_arm(self, arm, scratch):
        """The setup with the arm's model, and the number of new frames that it was trained on."""
        setup, effort, rounds = self.setup, self.effort, self.options.rounds
        if arm == "none":
            return setup, 0
        if arm == "ours":
            train, data = (
                create_reference_trainer(setup.rig, "detector", effort.steps, self.seed, lambda done: None),
                [],
            )
            for number in range(rounds):
                result = setup.run(budget=effort.budget, seed=self.seed + number, workers=1)
                if not select_perception_failures(result):
                    break
                data.append(scratch / f"round-{number}")
                export_training_data(result, data[-1], effort.frames, "coco", self.seed + number + 1)
                setup = replace_model(setup, train(setup.rig.detector, data, data[-1]))
            return setup, sum(len(Frames(entry)) for entry in data)
        if not (directory := scratch / "random").exists():
            count = round(rounds * effort.frames * (1 - VALIDATION_FRACTION))
            render(replace(setup, rig=Rig()), count, directory, seed=self.seed + 1)
        frames, weights = Frames(directory, "annotations"), scratch / f"{arm}.safetensors"
        examples = (
            add_classical_augmentation(create_dataset_sampler([frames]))
            if arm == "classical"
            else create_dataset_sampler([frames])
        )
        device = Device(setup.rig.device).to_torch()
        network = fine_tune_network("detector", None, examples, rounds * effort.steps, self.seed + 1, device)
        save_weights(network, "detector", weights)
        return replace_model(setup, weights), len(frames)

    def measure_model(self, setup, both_ways):
        checking, search_seed = replace(self.effort, budget=self.options.fresh), self.seed + self.options.rounds
        result, episodes, accuracy = evaluate_model(setup, None, checking, self.seed, search_seed, 1)
        failures, perception = compute_failure_rates(episodes)
        counts = {"failed": failures, "perception": perception}
        if both_ways:  # a model can be cured of phantoms by seeing less, and of collisions by seeing more
            other = Setup(COLLISION if setup.scenario == PHANTOM else PHANTOM, rig=setup.rig).build()
            counts["opposite"], _ = compute_failure_rates(
                evaluate_uniform_scenes(other, self.options.opposite, self.seed)
            )
        counts = {name: [rate.count, rate.total] for name, rate in counts.items()}
        return {**counts, **accuracy, "found": len(select_perception_failures(result))}


def print_table(experiments):
    """Of one scenario, with a row for each arm."""
    for arm in ARMS:
        runs = [json.loads(entry.path(arm).read_text()) for entry in experiments]
        failed, perception, opposite = (
            ProportionEstimate.from_counts(*np.sum([run[key] for run in runs], 0).tolist()) if key in runs[0] else ""
            for key in ("failed", "perception", "opposite")
        )
        print_row(
            f"`{experiments[0].scenario}`" * (arm == "none"),
            arm,
            f"{failed.share:.2%} ({100 * failed.low:.2f}-{100 * failed.high:.2f})",
            f"{perception.share:.2%}",
            ", ".join(str(run["failed"][0]) for run in runs),
            format_mean_and_range([run["found"] for run in runs]),
            *(f"{np.mean([run[key] for run in runs]):.1%}" for key in ("recall", "precision")),
            opposite,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scenarios", nargs="+", default=[PHANTOM, "lead-brake"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 10, 20])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--fresh", type=int, default=400, help="episodes of each arm's fresh search")
    parser.add_argument("--opposite", type=int, default=300, help=f"scenes of {PHANTOM}, or for that of {COLLISION}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    for name, default in vars(Effort()).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    experiments = [[Experiment(name, seed, options) for seed in options.seeds] for name in options.scenarios]
    with ProcessPoolExecutor(options.jobs) as pool:
        parts = (["ours"], ["random", "classical"], ["none"])
        for job in [pool.submit(entry.run_arms, arms) for arms in parts for seeds in experiments for entry in seeds]:
            job.result()
    columns = "Failure rate", "Blamed on perception", "By seed", "Found by a search", "Recall", "Precision", "Opposite"
    print_row("Scenario", "Arm", *columns, header=True)
    for seeds in experiments:
        print_table(seeds)


if __name__ == "__main__":
    main()
