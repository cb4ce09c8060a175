"""Hill-climbing with an opaque morpher and nothing but labels (Dang et al., 2017)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.admissible import Morphs
from falsifier.robustness.attacks.query_batching import probe_points, split_rows, take_at
from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer

_ADVANCE = 0.2  # the fraction of the best path's remaining morphs that each round fixes
_DROPPED = 0.25  # the probability of dropping each morph of the best path


@dataclass(frozen=True)
class HillClimbing:
    """Label-only search over `Morphs`. A path's score is the distance at which it first meets the target.

    Half of each round's paths extend a growing prefix of the best path, and half extend a random subset of its
    morphs.

    Args:
        rounds: The number of rounds.
        paths: Paths per round.
    """

    rounds: int = 15
    paths: int = 16

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "rounds", "paths")

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "labels", forms=("decision", "least-alpha"), family=Morphs)

    def run(self, adversary: Adversary) -> None:
        morphs, device = adversary.family, adversary.x.device
        assert isinstance(morphs, Morphs)
        cost = (math.ceil(math.log2(morphs.steps)) + 1) * adversary.target.cost
        paths = self.paths if adversary.budget is None else max(min(self.paths, adversary.budget // (4 * cost)), 1)
        best = torch.zeros(len(adversary.x), morphs.steps, dtype=torch.long, device=device)
        fixed, flips = torch.zeros_like(adversary.rows), torch.zeros_like(adversary.rows)
        nearest = torch.full((len(best),), math.inf, device=device)
        for _ in range(self.rounds):
            for rows in split_rows(adversary, adversary.open(paths * cost), paths * morphs.steps):
                seeds = torch.randint(1 << 24, (len(rows), paths, morphs.steps), generator=adversary.generator)
                thinned = torch.arange(paths, device=device) % 2 == 1
                indices, chosen = (
                    torch.arange(morphs.steps, device=device),
                    adversary.draw_uniform(*seeds.shape) > _DROPPED,
                )
                kept = torch.where(
                    thinned[:, None], chosen & (indices < flips[rows, None, None]), indices < fixed[rows, None, None]
                )
                seeds = best[rows, None].where(kept, seeds.to(device))
                seeds = seeds.gather(2, (~kept).byte().argsort(dim=2, stable=True))
                steps, distances = _find_flip_points(adversary, morphs, seeds, rows, fixed[rows, None] * ~thinned)
                distance, path = distances.min(1)
                better = distance < nearest[rows]
                idx = rows[better]
                best[idx], flips[idx] = take_at(seeds, path)[better], take_at(steps, path)[better]
                nearest[idx] = distance[better]
                last = (flips[rows] - 1).clamp_min(0)
                fixed[rows] = last.minimum(fixed[rows] + ((last - fixed[rows]).clamp_min(0) * _ADVANCE).ceil().long())


def _find_flip_points(
    adversary: Adversary, morphs: Morphs, seeds: Tensor, rows: Tensor, fixed: Tensor
) -> tuple[Tensor, Tensor]:
    """Bisect each path `seeds` (B, K, steps) for the first step after `fixed` (B, K) that meets the target.

    Returns the step counts and the distances there, both (B, K). The distance is infinite if a path never meets it.
    """
    shape, repeated = seeds.shape[:2], rows.repeat_interleave(seeds.shape[1])
    seeds, origin = seeds.flatten(0, 1), adversary.x[repeated]
    states = [origin]
    for column in seeds.T:
        states.append(morphs.morpher(states[-1].clone(), column).to(origin))
    trajectory = torch.stack(states, 1).clamp_(adversary.low[repeated, None], adversary.high[repeated, None])

    def meets_target(paths: Tensor, steps: Tensor) -> Tensor:
        witness = seeds[paths].where(torch.arange(morphs.steps, device=seeds.device) < steps[:, None], -1)
        return probe_points(adversary, trajectory[paths, steps, None], repeated[paths], witness[:, None]).met[:, 0]

    low, high = fixed.flatten(), torch.full_like(repeated, morphs.steps)
    flipped = meets_target(torch.arange(len(seeds), device=seeds.device), high)
    while len(paths := (flipped & (high - low > 1)).nonzero()[:, 0]):
        middle = (low[paths] + high[paths]) // 2
        met = meets_target(paths, middle)
        high[paths[met]], low[paths[~met]] = middle[met], middle[~met]
    distances = adversary.distance.compute_mu(origin, take_at(trajectory, high)).float().where(flipped, math.inf)
    return high.view(shape), distances.view(shape)
