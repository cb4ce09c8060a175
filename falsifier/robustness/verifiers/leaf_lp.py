"""Settles a domain on which the network is linear, by a linear programme whose answer is checked, not trusted."""

import numpy as np
import torch
from torch import Tensor

from falsifier.robustness.verifiers.bounds import Relaxation
from falsifier.robustness.verifiers.lagrangian import optimise_dual
from falsifier.robustness.verifiers.queries import Deadline, check_deadline


def solve_leaf(
    relaxation: Relaxation, rows: Tensor, offsets: Tensor, phases: Tensor, deadline: Deadline
) -> tuple[bool, Tensor | None]:
    """For a batch of one: whether the clause is refuted, and else the input that meets it and the phases best.

    The programme minimises the worst of the clause's and the phases' inequalities. Its multipliers go through the
    bound engine, so HiGHS's tolerances can lose a proof but cannot make one.
    """
    from scipy.optimize import linprog

    linears = [relaxation.bound_by_lines(rows, offsets)[1]]
    for i, columns in enumerate(relaxation.network.columns):
        phase = phases[0, columns]
        if len(neurons := phase.nonzero()[:, 0]):
            signed = -phase * torch.nn.functional.one_hot(neurons, len(phase))
            linears.append(relaxation.substitute_layers({i: signed[None].to(rows)}))
    slopes = torch.cat([linear.slope[0] for linear in linears]).cpu().numpy()
    shifts = torch.cat([linear.shift[0] for linear in linears]).cpu().numpy()
    if not (np.isfinite(slopes).all() and np.isfinite(shifts).all()):
        return False, None
    box = torch.stack([relaxation.low[0][0], relaxation.high[0][0]], 1).tolist()
    solution = linprog(
        np.r_[np.zeros(len(box)), 1],
        np.c_[slopes, -np.ones(len(slopes))],
        -shifts,
        bounds=[*box, (None, None)],
        options={"time_limit": deadline.get_remaining_seconds()},
    )
    if not solution.success:
        check_deadline()
        return False, None
    multipliers = rows.new_tensor(-solution.ineqlin.marginals).relu()
    pushes = torch.zeros_like(phases, dtype=rows.dtype).masked_scatter(phases != 0, multipliers[rows.shape[1] :])
    dual = optimise_dual(
        relaxation, rows, offsets, 0, weights=multipliers[None, : rows.shape[1]], phases=phases, pushes=pushes
    )
    return bool(dual.bound > 0), rows.new_tensor(solution.x[None, :-1])
