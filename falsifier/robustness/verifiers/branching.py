"""Branch and bound: the complete verifier. A domain is dropped only when a sound bound is strictly positive."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.verifiers.bounds import LinearBounds, Relaxation, relax_network
from falsifier.robustness.verifiers.domains import Domains, Frontier, concat_domains
from falsifier.robustness.verifiers.lagrangian import Dual, optimise_dual
from falsifier.robustness.verifiers.leaf_lp import solve_leaf
from falsifier.robustness.verifiers.local_search import confirm_points, find_violation, search_rounding_errors
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.queries import BoxQuery, Deadline, DeadlineError, SatResult
from falsifier.robustness.verifiers.region import Region
from falsifier.robustness.verifiers.splitting import clip_box, score_inputs, score_neurons

Split = Literal["inputs", "phases"]

FEW_INPUTS = 10
_NEURONS, _MAX_DOMAINS = 2**18, 1024  # of one batch
_SMALL_NETWORK = 1000  # neurons. Up to this it pays to bound the hidden layers again after a phase is fixed
_SCORED_INPUTS = 64  # the finer choice of an input costs a pass through the network for each
_MIN_WIDTH = 2.0**-32  # of the whole box's width
_MAX_ROUNDING_SEARCHES = 8


@dataclass
class _CounterexampleFound(Exception):
    x: Tensor


@torch.no_grad()
def branch_and_bound(
    network: Network, query: BoxQuery, deadline: Deadline, split: Split | None = None, seed: int = 0
) -> SatResult:
    """With no `split`, a few inputs are split, and so are those of a network that is not piecewise linear."""
    few = int(query.free_mask.sum()) <= FEW_INPUTS
    split = split or ("inputs" if few or not network.piecewise_linear else "phases")
    if split == "phases" and not network.piecewise_linear:
        raise InputError("Only a piecewise-linear network has phases to split.")
    search = _BranchAndBoundSearch(network, query, deadline, split, torch.Generator().manual_seed(seed))
    threads = torch.get_num_threads()
    # A small network's operations are too short to parallelise, and under load the threads contend.
    torch.set_num_threads(1 if sum(network.widths) <= _SMALL_NETWORK else threads)
    try:
        with deadline.set_active():
            search.run_search()
    except _CounterexampleFound as signal:
        return SatResult("sat", signal.x, domains=search.bounded)
    except DeadlineError:
        return SatResult("timeout", domains=search.bounded)
    finally:
        torch.set_num_threads(threads)
    if search.reason or search.network is network:
        return SatResult("unknown" if search.reason else "unsat", reason=search.reason, domains=search.bounded)
    dtype_name = str(network.precision).removeprefix("torch.")
    reason = f"the property holds in real arithmetic, but its margin is within the rounding error of {dtype_name}"
    return SatResult("unknown", reason=reason, domains=search.bounded, holds_in_real_arithmetic=True)


@dataclass
class _BranchAndBoundSearch:
    network: Network
    """Replaced by its real-arithmetic form once a domain shows that no proof can cover the runtime's rounding."""
    query: BoxQuery
    deadline: Deadline
    split: Split
    random: torch.Generator
    bounded: int = 0
    reason: str = ""
    """Why a domain was dropped without a proof. If set, the verdict cannot be `unsat`."""
    rounding_searches: int = 0

    def run_search(self) -> None:
        self._search_locally(self.query.low[None], self.query.high[None])
        neurons, inputs = sum(self.network.widths), self.network.columns[0]
        batch = min(max(_NEURONS // neurons, 4), _MAX_DOMAINS)
        frontier, next_search = Frontier(batch), batch
        root_region = Region(self.query.low[None], self.query.high[None])
        root = relax_network(self.network, root_region)
        for clauses in torch.arange(len(self.query.rows), device=root_region.low.device).split(batch):
            relaxation = root[torch.zeros_like(clauses)]
            frontier.push_domains(self._bound_and_split(self._create_domains(relaxation, clauses), relaxation))
        while frontier:
            domains = frontier.pop_batch()
            region = Region(domains.low[:, inputs], domains.high[:, inputs])
            if self.bounded >= next_search:
                self._search_locally(region.low, region.high)
                next_search = self.bounded + 4 * batch
            tighten, known = self.split == "inputs" or neurons <= _SMALL_NETWORK, (domains.low, domains.high)
            relaxation = relax_network(self.network, region, tighten=tighten, known=known)
            frontier.push_domains(self._bound_and_split(domains, relaxation))

    def _create_domains(self, relaxation: Relaxation, clauses: Tensor) -> Domains:
        low, high = torch.cat(relaxation.low, 1), torch.cat(relaxation.high, 1)
        multipliers = torch.zeros_like(low if self.split == "phases" else low[:, :0])
        weights = torch.ones_like(self.query.offsets[clauses])
        return Domains(low, high, clauses, multipliers.to(torch.int8), multipliers, weights, low.new_zeros(len(low)))

    def _bound_and_split(self, domains: Domains, relaxation: Relaxation) -> Domains:
        """Bounds the domains, and gives the halves of those that stay open."""
        self.bounded += domains.size
        rows, offsets = self.query.rows[domains.clause], self.query.offsets[domains.clause]
        bounds, linear = relaxation.bound_by_lines(rows, offsets)
        domains = domains._replace(low=torch.cat(relaxation.low, 1), high=torch.cat(relaxation.high, 1))
        closed = (bounds > 0).any(1) | (domains.low > domains.high).any(1)
        overflowed = ~closed & ~bounds.isfinite().all(1)
        if overflowed.any():
            self.reason = "a bound overflowed"
        if not len(rest := (~closed & ~overflowed).nonzero()[:, 0]):
            return domains.take_rows(rest)
        domains, relaxation, rows, offsets = domains.take_rows(rest), relaxation[rest], rows[rest], offsets[rest]

        weights = domains.weights + 0.02  # a weight that decayed to 0 in the parent may be needed here
        dual = optimise_dual(
            relaxation, rows, offsets, self._get_step_count(), weights=weights / weights.sum(1, keepdim=True),
            phases=domains.phases, pushes=domains.pushes,
        )  # fmt: skip
        slopes = torch.cat([linear.slope[rest], dual.linear.slope], 1)
        low, high = clip_box(
            relaxation, LinearBounds(slopes, torch.cat([linear.shift[rest], dual.linear.shift], 1), {})
        )
        margins = self._check_points(torch.cat([dual.before[0], (low + high) / 2])).view(2, -1).amin(0)
        domains.low[:, : low.shape[1]], domains.high[:, : low.shape[1]] = low, high
        domains = domains._replace(weights=dual.weights, pushes=dual.pushes, margin=margins)
        alive = ~((dual.bound > 0) | (low > high).any(1))

        unstable = torch.cat([relaxation.is_unstable(i) for i in range(len(relaxation.low))], 1)
        choose = self._select_input if self.split == "inputs" else self._select_phase
        column, cut, possible = choose(domains, relaxation, dual, unstable)
        rest = (alive & possible).nonzero()[:, 0]
        halves, leaves = domains.take_rows(rest).split_at(column[rest], cut[rest]), (alive & ~possible).nonzero()
        for number, i in enumerate(leaves):
            refuted, point = solve_leaf(relaxation[i], rows[i], offsets[i], domains.phases[i], self.deadline)
            if refuted:
                continue
            self._try_leaf(dual.before[0][i] if point is None else point)
            if relaxation.network.precision is not None:
                self.network = relaxation.network.in_real_arithmetic
                return concat_domains([halves, domains.take_rows(leaves[number:, 0])])
            self.reason = "the margin is within rounding of zero in a part that cannot be split further"
        return halves

    def _get_step_count(self) -> int:
        if self.split == "phases":
            return 10
        return 6 if self.bounded > 200 else 0  # in small batches, a step costs more than the splits that it saves

    def _select_input(
        self, domains: Domains, relaxation: Relaxation, dual: Dual, unstable: Tensor
    ) -> tuple[Tensor, ...]:
        """The column to split, where, and whether that can be done and can help."""
        widths, free_mask = self.query.high - self.query.low, self.query.free_mask
        free = free_mask.nonzero()[:, 0] if free_mask.any() else domains.clause.new_zeros(1)
        low, high = domains.low[:, free], domains.high[:, free]
        middle = (low + high) / 2
        wide = (low < middle) & (middle < high) & (high - low > _MIN_WIDTH * widths[free])
        scores = 1e-30 / widths[free]
        if len(free) <= _SCORED_INPUTS:
            scores = scores + score_inputs(relaxation, dual, free)
        else:
            scores = scores + dual.linear.slope[:, -1, free].abs()
        scores = scores * (high - low)
        best = scores.nan_to_num(0).masked_fill(~wide, -1).argmax(1)
        return free[best], middle.gather(1, best[:, None])[:, 0], wide.any(1) & unstable.any(1)

    def _select_phase(
        self, domains: Domains, relaxation: Relaxation, dual: Dual, unstable: Tensor
    ) -> tuple[Tensor, ...]:
        scores = torch.zeros_like(domains.low)
        for i, layer_scores in score_neurons(relaxation, dual).items():
            scores[:, self.network.columns[i]] = layer_scores
        best = scores.nan_to_num(0).masked_fill(~unstable, -1).argmax(1)
        return best, scores.new_zeros(len(best)), unstable.any(1)

    def _try_leaf(self, point: Tensor) -> None:
        """Raise `_CounterexampleFound` if there is one at or near a leaf's minimiser, `point` (1, inputs)."""
        self._check_points(point)
        self.rounding_searches += 1
        if self.rounding_searches > _MAX_ROUNDING_SEARCHES:
            return
        if (x := search_rounding_errors(self.query, point[0], self.random)) is not None:
            raise _CounterexampleFound(x)

    def _check_points(self, points: Tensor) -> Tensor:
        x, margins = confirm_points(self.network, self.query, points)
        if x is not None:
            raise _CounterexampleFound(x)
        return margins

    def _search_locally(self, low: Tensor, high: Tensor) -> None:
        if (x := find_violation(self.network, self.query, low, high, self.random)) is not None:
            raise _CounterexampleFound(x)
