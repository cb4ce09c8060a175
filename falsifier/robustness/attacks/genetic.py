"""Genetic search, with the model's scores as the fitness (Xu et al., 2016; Alzantot et al., 2019)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.admissible import Transformations
from falsifier.robustness.attacks.pgd import get_step_size
from falsifier.robustness.attacks.query_batching import get_spatial_axes, probe_points, split_rows, take_at
from falsifier.robustness.method import check_fields, check_radius, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import align_dims, to_2d, to_unit_norm
from falsifier.runs.validation import validate_integer


@dataclass(frozen=True)
class Genetic:
    """Genetic search on the input values, or on the parameters of the admissible `Transformations`.

    Each generation mutates the best individual, and recombines the mutants that improve on it into one child.

    Args:
        generations: The maximum number of generations.
        population: Mutants per generation.
    """

    generations: int = 300
    population: int = 8

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "generations", "population")

    def refusal(self, problem: Problem) -> str | None:
        if problem.family is None:
            return check_radius(problem, "scores", ("linf", "l2"))
        return unmet(problem, "scores", forms=("decision", "greatest-beta"), family=Transformations)

    def run(self, adversary: Adversary) -> None:
        genome = _ValueEncoding(adversary) if adversary.family is None else _ParameterEncoding(adversary)
        max_evaluations = math.inf if adversary.budget is None else adversary.budget // adversary.target.cost
        size = int(max(min(self.population, max_evaluations - 1), 1))
        generations = int(min(self.generations, max_evaluations // (size + 1)))
        elite = genome.create_genes()
        fitness = torch.full((len(elite),), -math.inf, device=elite.device)
        for generation in range(generations):
            if not len(open_rows := adversary.open((size + 1) * adversary.target.cost)):
                break
            for rows in split_rows(adversary, open_rows, size):
                parent, repeated = elite[rows, None], rows.repeat_interleave(size)
                mutants = genome.mutate_genes(elite[repeated], repeated, generation / generations).unflatten(
                    0, (-1, size)
                )
                scores = genome.compute_fitness(mutants, rows)
                fitter = (scores > fitness[rows, None]).to(parent)
                child = genome.repair_genes(
                    parent[:, 0] + torch.einsum("bk,bk...->b...", fitter, mutants - parent), rows
                )
                candidates = torch.cat([parent, mutants, child[:, None]], 1)
                scores = torch.cat([fitness[rows, None], scores, genome.compute_fitness(child[:, None], rows)], 1)
                fitness[rows], best = scores.max(1)
                elite[rows] = take_at(candidates, best)


class _ValueEncoding:
    def __init__(self, adversary: Adversary) -> None:
        self._adversary, self._radius = adversary, get_step_size(adversary)
        self._linf = adversary.distance.kind == "linf"

    def create_genes(self) -> Tensor:
        x = self._adversary.x
        # In Linf the worst points lie at the corners.
        corner = x + self._radius * self._adversary.normal(*x.shape).sign()
        return self.repair_genes(corner, self._adversary.rows) if self._linf else x.clone()

    def mutate_genes(self, genes: Tensor, rows: Tensor, progress: float) -> Tensor:
        change = self._sample_pattern(genes, fraction=0.1 * 0.04**progress)
        if self._linf:
            return self.repair_genes(genes.addcmul(change, self._radius[rows], value=2), rows)
        return self.repair_genes(
            genes.addcmul(to_unit_norm(change), self._radius[rows], value=0.4 * (1 - progress) + 0.1), rows
        )

    def repair_genes(self, genes: Tensor, rows: Tensor) -> Tensor:
        return self._adversary.project(genes, rows)

    def compute_fitness(self, genes: Tensor, rows: Tensor) -> Tensor:
        return probe_points(self._adversary, genes, rows).value.float()

    def _sample_pattern(self, genes: Tensor, fraction: float) -> Tensor:
        """Return 1 or -1 in about the given fraction of values, as one patch in an image, and 0 elsewhere."""
        adversary, axes = self._adversary, get_spatial_axes(genes)
        pattern = adversary.normal(*(1 if axis in axes else size for axis, size in enumerate(genes.shape))).sign()
        if not axes:
            draws = adversary.draw_uniform(*genes.shape)
            return pattern * (draws <= align_dims(to_2d(draws).amin(1).clamp_min(fraction), draws))
        for axis in axes:
            size, shape = genes.shape[axis], [-1 if other == axis else 1 for other in range(genes.ndim)]
            side = max(round(size * fraction ** (1 / len(axes))), 1)
            start = align_dims((adversary.draw_uniform(len(genes)) * (size - side + 1)).long(), genes)
            offsets = torch.arange(size, device=genes.device).view(shape) - start
            pattern = pattern * ((offsets >= 0) & (offsets < side))
        return pattern


class _ParameterEncoding:
    def __init__(self, adversary: Adversary) -> None:
        self._adversary = adversary

    def create_genes(self) -> Tensor:
        assert self._adversary.family is not None
        return self._adversary.draw_uniform(len(self._adversary.x), self._adversary.family.size).float()

    def mutate_genes(self, genes: Tensor, rows: Tensor, progress: float) -> Tensor:
        # Step sizes are log-uniform, because the fitness has many local maxima in the parameters.
        sizes = 0.02 ** self._adversary.draw_uniform(len(genes), 1)
        return self.repair_genes(genes + (sizes * self._adversary.normal(*genes.shape)).float(), rows)

    def repair_genes(self, genes: Tensor, rows: Tensor) -> Tensor:
        return genes.clamp(0, 1)

    def compute_fitness(self, genes: Tensor, rows: Tensor) -> Tensor:
        adversary, shape = self._adversary, genes.shape[:2]
        repeated = rows.repeat_interleave(shape[1])
        points = adversary.generate_inputs(genes.flatten(0, 1), repeated)
        value = probe_points(adversary, points.unflatten(0, shape), rows, genes).value.float()
        excess = (adversary.distance.compute_mu(adversary.x[repeated], points) - adversary.distance.radius).view(shape)
        # Any point within the radius is fitter than any beyond it, and of those the nearer is the fitter.
        return value.where(excess <= 0, -1e12 * (1 + excess.float()))
