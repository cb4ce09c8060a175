"""Attacks the reference detector in the closed loop, and counts the misses that cause a spec violation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from falsifier.core.devices import Device
from falsifier.errors import InputError
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.detections import Detections, compute_iou
from falsifier.loop.protocols import Perception, Renderer
from falsifier.loop.system_config import Rig
from falsifier.perception.networks import HEIGHT, WIDTH
from falsifier.perception.reference import THRESHOLD, load_weights
from falsifier.robustness.admissible import Box
from falsifier.robustness.attacks.pgd import PGD
from falsifier.robustness.distances import Ball
from falsifier.robustness.problem import Problem
from falsifier.robustness.solver import solve
from falsifier.robustness.targets import Predicate
from falsifier.runs.episodes import Episodes, Outcome
from falsifier.runs.evaluator import Evaluator, make_system_error
from falsifier.runs.validation import validate_integer
from falsifier.scenarios import load
from falsifier.scenarios.scenario import Scenario
from falsifier.space import Scenes
from falsifier.world.state import WorldState

_MATCH_IOU = 0.2  # IoU above which a box on a perturbed frame still matches one on the clean frame
_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class LoopAttackResult:
    """The same N scenes, evaluated without and with the attack.

    Attributes:
        scenes: The sampled scenes.
        clean: Their episodes without the attack.
        attacked: Their episodes with it.
        frames: Shape (N,): the number of frames of the attacked episode with a detection before the perturbation.
        misses: Shape (N,): the number of those frames in which the perturbation removed a detection.
    """

    scenes: Scenes
    clean: Episodes
    attacked: Episodes
    frames: np.ndarray  # in the attacked episode, those in which the detector had something to lose
    misses: np.ndarray  # those of them in which it lost something

    @property
    def model_failures(self) -> np.ndarray:
        """Shape (N,): whether the clean episode passed and the attack removed a detection."""
        return self.clean.passed & (self.misses > 0)

    @property
    def system_failures(self) -> np.ndarray:
        """Shape (N,): whether the episode is a model failure and violates the spec under attack."""
        return self.model_failures & self.attacked.failed


def create_evasion_attack(
    radius: int, steps: int = 5, weights: str | PathLike[str] | None = None, device: str = "auto"
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that perturbs (B, height, width, 3) uint8 frames so that the detector reports no box.

    It runs PGD on the differentiable training form of the network. The arguments are those of `attack_loop`.
    """
    radius, attack, target_device = validate_integer("radius", radius, minimum=0), PGD(steps), Device(device).to_torch()
    network = load_weights(Path(weights) if weights else None, "detector")
    network.eval().requires_grad_(False).to(target_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    max_logit = torch.tensor(THRESHOLD).logit().item() - 0.05  # a margin for rounding

    def compute_objectness(x: Tensor) -> Tensor:
        x = x + (x.round() - x).detach()  # straight-through rounding to uint8 levels
        if x.shape[1:3] != (HEIGHT, WIDTH):
            x = functional.interpolate(x.movedim(3, 1), (HEIGHT, WIDTH), mode="bilinear", antialias=True).movedim(1, 3)
        return network(x)[..., 0]

    no_detection = Predicate(
        lambda _, __, cells: cells.amax(1) < max_logit, lambda _, __, cells: max_logit - cells.logsumexp(1)
    )

    def perturb_frames(frames: np.ndarray) -> np.ndarray:
        x = torch.tensor(frames, dtype=torch.float32, device=target_device)
        problem = Problem(
            compute_objectness, x, Box(0, 255), Ball("linf", radius), no_detection, batch=8 if x.is_cpu else 256
        )
        return solve(problem, attack).x.round().byte().cpu().numpy()

    return perturb_frames


@dataclass(frozen=True)
class _AttackedSensor:
    renderer: Renderer
    perception: Perception
    perturb_frames: Callable[[np.ndarray], np.ndarray]
    # By episode seed and step, so that a batch which is retried is not counted twice.
    missed: dict[int, dict[int, bool]] = field(default_factory=dict)

    def __call__(self, state: WorldState) -> Detections:
        frames = np.array(self.renderer.render(state))
        clean = self.perception(frames)
        if not len(rows := np.flatnonzero(clean.valid.any(1))):
            return clean
        frames[rows] = self.perturb_frames(frames[rows])
        attacked = self.perception(frames)
        is_matched = ((compute_iou(clean.boxes, attacked.boxes) > _MATCH_IOU) & attacked.valid[:, None]).any(2)
        for row in rows:
            self.missed.setdefault(int(state.seeds[row]), {})[state.step] = bool((clean.valid & ~is_matched)[row].any())
        return attacked


def attack_loop(
    scenario: str | Scenario,
    radius: int,
    *,
    episodes: int = 10,
    steps: int = 5,
    seed: int = 0,
    weights: str | PathLike[str] | None = None,
    device: str = "auto",
) -> LoopAttackResult:
    """Evaluate sampled scenes twice: unchanged, and with a PGD attack on each frame that the detector receives.

    Args:
        scenario: A scenario that uses the reference detector, or its name.
        radius: The maximum change of a pixel value, in uint8 levels.
        episodes: The number of scenes.
        steps: The number of PGD steps per frame.
        seed: Seeds the sampling of scenes.
        weights: A detector from `falsifier train`. By default the shipped one.
        device: A value of `--device`.

    Returns:
        Both sets of episodes, and the frame and miss counts of each scene.

    Raises:
        InputError: An argument is invalid, or the scenario does not use the reference detector.
        SystemUnderTestError: Every episode ended in an error.
    """
    scenario = load(scenario) if isinstance(scenario, str) else scenario
    perturb_frames = create_evasion_attack(radius, steps, weights, device)
    loop = scenario.build(Rig(detector=weights, device=device))
    if not (isinstance(loop, ClosedLoop) and loop.job.task == "detector" and loop.perception):
        raise InputError("This attack hides road users from the reference detector, which the scenario does not use.")
    scenes = scenario.space.sample(
        validate_integer("episodes", episodes), np.random.default_rng(validate_integer("seed", seed, minimum=0))
    )
    sensor = _AttackedSensor(loop.renderer, loop.perception, perturb_frames)

    Evaluator.from_spec(loop, scenario.space, scenario.spec).preflight()

    def evaluate_system(system: ClosedLoop) -> Episodes:
        evaluator, starts = (
            Evaluator.from_spec(system, scenario.space, scenario.spec),
            range(0, scenes.count, _BATCH_SIZE),
        )
        results = Episodes.from_parts(
            [evaluator.evaluate_scenes(scenes.take(slice(start, start + _BATCH_SIZE))) for start in starts]
        )
        if (results.outcome == Outcome.error).all():
            raise make_system_error(results.error[0])
        return results

    clean, attacked = evaluate_system(loop), evaluate_system(loop.replace_perception(sensor))
    missed = [sensor.missed.get(int(episode_seed), {}).values() for episode_seed in scenes.seeds]
    return LoopAttackResult(
        scenes, clean, attacked, np.array([len(m) for m in missed]), np.array([sum(m) for m in missed])
    )
