"""A ReLU network over a box as a mixed-integer programme for HiGHS, after Sherlock (Dutta et al., 2018)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.verifiers.activations import RELU
from falsifier.robustness.verifiers.bounds import Relaxation, relax_network
from falsifier.robustness.verifiers.local_search import confirm_points, find_violation
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.queries import BoxQuery, Deadline, DeadlineError, SatResult, check_deadline
from falsifier.robustness.verifiers.region import Region

TOLERANCE = 1e-5
"""Taken off HiGHS's bounds, as an absolute and a relative amount: ten times its own tolerances."""
_MAX_BOUND = 1e8


class BoundOverflowError(InputError):
    pass


@dataclass(frozen=True)
class MixedIntegerProgram:
    """The variables are every layer after its activation, side by side, and a binary for each undecided ReLU."""

    relaxation: Relaxation
    matrix: Any
    sides: np.ndarray
    """(2, constraints): what the matrix's rows lie between."""
    limits: np.ndarray
    """(2, variables)."""
    scales: np.ndarray
    """The greatest size of each variable. HiGHS drops every entry below 1e-9, so it works in these units."""

    def find_minimum(
        self, rows: Tensor, offsets: Tensor, within: tuple[float, float], gap: float, deadline: Deadline
    ) -> tuple[float, Tensor | None]:
        """A lower bound on the greatest of rows @ output + offsets, kept `within` limits, and the best input."""
        network, count = self.relaxation.network, self.limits.shape[1]
        goal = sparse.csr_array(rows.cpu().numpy()) @ _make_selector(network.columns[-1], count)
        matrix = sparse.block_array([[self.matrix, None], [goal, -np.ones((len(rows), 1))]])
        sides = np.c_[self.sides, [np.full(len(rows), -np.inf), -offsets.cpu().numpy()]]
        scales = np.r_[self.scales, 1]
        matrix = sparse.csr_array(matrix * scales)
        largest = abs(matrix).max(axis=1).toarray().ravel().clip(1e-200, 1)
        solution = optimize.milp(
            np.r_[np.zeros(count), 1],
            integrality=np.r_[np.arange(count) >= sum(network.widths), 0],
            bounds=optimize.Bounds(*np.c_[self.limits, within] / np.where(scales > 0, scales, 1)),
            constraints=optimize.LinearConstraint(matrix / largest[:, None], *sides / largest),
            options={"time_limit": deadline.get_remaining_seconds(), "mip_rel_gap": gap},
        )
        bound = solution.fun if solution.success and count == sum(network.widths) else solution.mip_dual_bound
        if solution.status > 1 or bound is None or not np.isfinite(bound):
            bound = -np.inf
        point = None if solution.x is None else rows.new_tensor((solution.x * scales)[network.columns[0]])
        return bound - TOLERANCE * (1 + abs(bound)), point


def encode_network(network: Network, low: Tensor, high: Tensor) -> MixedIntegerProgram:
    if not network.piecewise_linear:
        raise InputError("Only a piecewise-linear network is a mixed-integer programme.")
    relaxation = relax_network(network, Region(low[None], high[None]))
    parts = relaxation.low, relaxation.high, relaxation.noise
    lows, highs, noise = (torch.cat(part, 1)[0].cpu().numpy() for part in parts)
    if not np.abs([lows, highs]).max() < _MAX_BOUND:
        raise BoundOverflowError(f"A neuron's bound is beyond {_MAX_BOUND:g}, where HiGHS's answers cannot be trusted.")
    relu = np.repeat([layer.activation is RELU for layer in network.layers], network.widths)
    off = relu & (highs <= 0)
    undecided = (relu & (lows < 0) & ~off).nonzero()[0]
    equal = np.setdiff1d((~off).nonzero()[0], np.r_[undecided, np.arange(network.widths[0])])
    count = len(relu) + len(undecided)

    blocks = [sparse.csr_array((network.widths[0], count))]
    for layer, width in zip(network.layers[1:], network.widths[1:], strict=True):
        block = sparse.csr_array((width, count))
        for source, linear in layer.terms:
            pieces = []
            for neurons in torch.arange(width, device=low.device).split(256):
                check_deadline()
                dense = linear.apply_transpose(torch.nn.functional.one_hot(neurons, width).to(low))
                pieces.append(sparse.csr_array(dense.cpu().numpy()))
            block = block + sparse.vstack(pieces) @ _make_selector(network.columns[source], count)
        blocks.append(block)
    neuron, binary = _make_selector(slice(0, len(relu)), count), _make_selector(slice(len(relu), count), count)
    excess = (neuron - sparse.vstack(blocks)).tocsr()  # less the bias, this is h - z, where z is uncertain by its noise
    bias = torch.cat([layer.bias for layer in network.layers]).detach().cpu().numpy()
    below, above, infinite = lows[undecided], highs[undecided], np.full(len(undecided), np.inf)
    matrix = sparse.vstack(
        [
            excess[equal],  # h = z
            excess[undecided],  # h >= z
            excess[undecided] - binary * below[:, None],  # h <= z - low (1 - binary)
            neuron[undecided] - binary * above[:, None],  # h <= high binary
        ]
    )
    lower = np.r_[(bias - noise)[equal], (bias - noise)[undecided], -infinite, -infinite]
    upper = np.r_[(bias + noise)[equal], infinite, (bias + noise)[undecided] - below, 0 * below]
    limits = np.array([np.where(relu, 0, -np.inf), np.where(off, 0, np.inf)])
    limits[:, network.columns[0]] = lows[network.columns[0]], highs[network.columns[0]]
    limits = np.c_[limits, np.tile([[0], [1]], len(undecided))]
    scales = np.r_[np.where(relu, highs.clip(0), np.maximum(-lows, highs)), np.ones(len(undecided))]
    return MixedIntegerProgram(relaxation, matrix, np.array([lower, upper]), limits, scales)


def _make_selector(columns: slice, count: int) -> Any:
    return sparse.eye_array(columns.stop - columns.start, count, k=columns.start, format="csr")


@torch.no_grad()
def solve_query(network: Network, query: BoxQuery, deadline: Deadline, seed: int = 0) -> SatResult:
    try:
        with deadline.set_active():
            return _solve_clauses(network, query, deadline, torch.Generator().manual_seed(seed))
    except DeadlineError:
        return SatResult("timeout")
    except BoundOverflowError as error:
        return SatResult("unknown", reason=str(error))


def _solve_clauses(network: Network, query: BoxQuery, deadline: Deadline, rng: torch.Generator) -> SatResult:
    if (x := find_violation(network, query, query.low[None], query.high[None], rng)) is not None:
        return SatResult("sat", x)
    program, reason = encode_network(network, query.low, query.high), ""
    for rows, offsets in zip(query.rows, query.offsets, strict=True):
        if (program.relaxation.bound_by_lines(rows[None], offsets[None])[0] > 0).any():
            continue
        # Only the minimum's sign matters, and a gap of a half settles that.
        bound, point = program.find_minimum(rows, offsets, (-np.inf, np.inf), 0.5, deadline)
        if point is not None and (x := confirm_points(network, query, point[None])[0]) is not None:
            return SatResult("sat", x)
        if not bound > 0:
            check_deadline()
            reason = "the margin is within the model's rounding error or HiGHS's tolerance of zero, or HiGHS failed"
    return SatResult("unknown" if reason else "unsat", reason=reason)
