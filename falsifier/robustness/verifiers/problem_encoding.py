"""Turns a Problem into what the verifiers work on: a network, regions and clauses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.robustness.distances import NORMS
from falsifier.robustness.method import MethodOutput, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import Access, run_model, use_eval_mode
from falsifier.robustness.problem import Form, Problem
from falsifier.robustness.targets import Target
from falsifier.robustness.verifiers.builder import UnsupportedError, check_outputs
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.onnx_reader import OnnxModel
from falsifier.robustness.verifiers.queries import BoxQuery, round_inwards
from falsifier.robustness.verifiers.region import Region, round_down, round_up
from falsifier.robustness.verifiers.torch_reader import from_torch

PRECISION = 1e-3
"""A radius is narrowed until its bounds differ by this share."""
_INITIAL_RADIUS, _MIN_RADIUS, _MAX_RADIUS = 2.0**-5, 1e-12, 1e12


@torch.inference_mode(False)
@torch.no_grad()
def read_network(model: Any, x: Tensor) -> Network:
    """The model's layers, which are checked against the model itself near the inputs `x`."""
    if isinstance(model, OnnxModel):
        model.check_shape(x)
        return model.network
    if isinstance(model, list | tuple) or x.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError("The verifiers take one model, in float32 or float64.")
    noise = torch.randn(4, x[0].numel(), generator=torch.Generator().manual_seed(0)).to(x)
    near = x.flatten(1)[torch.arange(4) % len(x)] + noise * x.new_tensor([0, 0.01, 0.1, 1])[:, None]
    with use_eval_mode(model):
        try:
            network = from_torch(model, x[0])
        except FalsifierError:
            raise
        except Exception as error:
            raise SystemUnderTestError(
                f"The model could not run on one input of shape {tuple(x.shape[1:])}: {error}"
            ) from error
        check_outputs(network, lambda points: run_model(model, points.view(-1, *x.shape[1:])), near)
    return network


def check_linear(problem: Problem, access: Access, forms: tuple[Form, ...], distances: tuple[str, ...]) -> str | None:
    """The refusal of a method that needs a bounded region and a target that is linear in the outputs."""
    if reason := unmet(problem, access, forms=forms, distances=distances):
        return reason
    if type(problem.target).to_linear is Target.to_linear:
        return f"it needs a target that is linear in the outputs, which {type(problem.target).__name__} is not"
    return check_bounded(problem) if problem.form == "decision" else None


def check_bounded(problem: Problem) -> str | None:
    return (
        None
        if all(side.isfinite().all() for side in problem.get_region())
        else "it needs a finite radius or a finite box"
    )


def check_readable(problem: Problem, piecewise_linear: bool = False) -> str | None:
    try:
        network = read_network(problem.model, problem.x)
    except UnsupportedError as error:
        return f"{str(error)[0].lower()}{str(error)[1:].rstrip('.')}"
    return "it needs a piecewise-linear network" if piecewise_linear and not network.piecewise_linear else None


def count_free(problem: Problem) -> int:
    low, high = problem.get_region()
    return int((low < high).flatten(1).sum(1).max())


@dataclass(frozen=True)
class Encoding:
    adversary: Adversary
    rows: Tensor
    offsets: Tensor
    """(B, C, R, outputs) and (B, C, R). The target is met only where some clause has rows @ y + offsets <= 0."""
    low: Tensor
    high: Tensor
    """The admissible box, flat."""

    @classmethod
    def from_adversary(cls, adversary: Adversary) -> Self:
        if not adversary.clean.is_floating_point():
            raise InputError("A verifier needs a model that returns scores, and this one returns labels.")
        low, high = adversary.admissible.get_bounds(adversary.x)
        linear, device = adversary.target.to_linear(adversary.clean), adversary.x.device
        assert linear is not None
        offsets = (-linear.offsets).clamp(max=1e30)  # an infinite one is of a clause that cannot be met
        return cls(
            adversary, -linear.weights.to(device), offsets.to(device), low.flatten(1).double(), high.flatten(1).double()
        )

    def get_region(self, inputs: Tensor, radius: Tensor) -> Region:
        x, order = self.adversary.x[inputs].flatten(1).double(), NORMS[self.adversary.distance.kind]
        radii, is_point = radius[:, None], radius[:, None] == 0
        low = self.low[inputs].maximum(x.where(is_point, round_down(x - radii)))
        high = self.high[inputs].minimum(x.where(is_point, round_up(x + radii)))
        return Region(low, high) if order == math.inf or radius.isinf().any() else Region(low, high, x, radius, order)

    def build_query(self, index: Tensor, radius: Tensor) -> BoxQuery:
        """Build the Linf query for the input `index` (1,). It submits confirmed counterexamples to the adversary."""
        adversary, region = self.adversary, self.get_region(index, radius)
        if adversary.form == "decision":
            inner = adversary.low[index].flatten(), adversary.high[index].flatten()
        else:
            inner = round_inwards(region.low[0], region.high[0], adversary.x.dtype)

        def is_violation(x: Tensor) -> bool:
            if not ((inner[0] <= x) & (x <= inner[1])).all():
                return False
            x = x.view(1, *adversary.x.shape[1:])
            if adversary.form != "decision":
                return bool(adversary.probe(x, index).met)
            if met := bool(adversary.target.is_met(adversary.query_scores(x, index), index)):  # a tie may be enough
                adversary.submit_points(x, index)
            return met

        return BoxQuery(region.low[0], region.high[0], inner, self.rows[index][0], self.offsets[index][0], is_violation)

    def bisect_radius(self, inputs: Tensor, proves: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The greatest radius at which `proves(inputs, radii)` holds, by bisection. Infinite if it holds everywhere."""
        adversary, x = self.adversary, self.adversary.x[inputs].flatten(1).double()
        farthest = torch.maximum(x - self.low[inputs], self.high[inputs] - x)
        diameter = torch.linalg.vector_norm(farthest, NORMS[adversary.distance.kind], 1) * (1 + 1e-6)
        lower, upper = x.new_zeros(len(x)), x.new_full((len(x),), math.inf)
        while len(
            rows := ((lower < _MAX_RADIUS) & (upper > _MIN_RADIUS) & (lower < upper * (1 - PRECISION))).nonzero()[:, 0]
        ):
            low, high = lower[rows], upper[rows]
            radius = torch.where(
                high.isinf(), (4 * low).clamp(min=_INITIAL_RADIUS), torch.where(low > 0, (low + high) / 2, high / 8)
            )
            proved = proves(inputs[rows], radius)
            lower[rows] = radius.where(radius < diameter[rows], math.inf).where(proved, low)
            upper[rows] = high.where(proved, radius)
        return lower

    def to_output(self, radius: Tensor, details: dict[str, Any]) -> MethodOutput:
        """Build the method's output from the certified `radius` (B,), which is negative where nothing is proved."""
        requested = self.adversary.distance.radius
        proved = radius >= (math.inf if requested is None else requested)
        lower_bound = round_inwards(radius, radius.clamp(min=0), self.adversary.x.dtype)[1]
        return MethodOutput(proved, lower_bound, details)


def encode_problem(adversary: Adversary) -> tuple[Encoding, Network]:
    return Encoding.from_adversary(adversary), read_network(adversary.problem.model, adversary.x)
