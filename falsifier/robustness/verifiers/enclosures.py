"""Sound bounds without any splitting, by each of the methods that the engine gives."""

from typing import Literal, get_args

import torch
from torch import Tensor

from falsifier.errors import make_unknown_name_error
from falsifier.robustness.verifiers.bounds import relax_network
from falsifier.robustness.verifiers.fast_lip import bound_by_lipschitz
from falsifier.robustness.verifiers.lagrangian import optimise_dual
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.region import Region

Bounding = Literal["intervals", "fast-lin", "fast-lip", "crown", "lagrangian"]

_ENTRIES, _STEPS = 2**20, 30


@torch.no_grad()
def bound_clauses(
    network: Network, region: Region, rows: Tensor, offsets: Tensor, method: Bounding, threshold: float = torch.inf
) -> Tensor:
    """For clauses (B, C, R, outputs), lower bounds (B, C) on the greatest of rows @ output + offsets in each.

    A bound above `threshold` is not improved. One that overflows is minus infinity.
    """
    if method not in get_args(Bounding):
        raise make_unknown_name_error("method", method, get_args(Bounding))
    batch_size = max(_ENTRIES // sum(network.widths), 1)  # linear functions at once
    result = torch.empty_like(offsets[..., 0])
    for part in torch.arange(len(rows), device=rows.device).split(max(batch_size // offsets[0].numel(), 1)):
        parallel = method in ("fast-lin", "fast-lip")
        relaxation = relax_network(network, region[part], tighten=method != "intervals", parallel=parallel)
        pieces = []
        for chunk in zip(*(values[part].flatten(1, 2).split(batch_size, 1) for values in (rows, offsets)), strict=True):
            if method == "fast-lip":
                pieces.append(bound_by_lipschitz(relaxation, *chunk))
            elif method == "intervals":
                pieces.append(relaxation.bound_by_intervals(*chunk))
            else:
                pieces.append(relaxation.bound_by_intervals(*chunk).maximum(relaxation.bound_by_lines(*chunk)[0]))
        bounds = torch.cat(pieces, 1).unflatten(1, offsets.shape[1:]).amax(2)
        if method == "lagrangian" and len(pairs := (bounds <= threshold).nonzero()):
            for where, clause in (values.T for values in pairs.split(max(batch_size // 4, 1))):
                dual = optimise_dual(relaxation[where], rows[part[where], clause], offsets[part[where], clause], _STEPS)
                bounds[where, clause] = bounds[where, clause].fmax(dual.bound)
        result[part] = bounds
    return result.where(result.isfinite(), -torch.inf)
