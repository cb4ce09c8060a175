"""Wong and Kolter's dual (2018) as a loss, which trains a classifier so that it can be certified."""

import math

import torch
from torch import Tensor, nn

from falsifier.errors import InputError
from falsifier.robustness.admissible import Admissible, Box
from falsifier.robustness.distances import NORMS, Ball
from falsifier.robustness.verifiers.bounds import relax_network
from falsifier.robustness.verifiers.region import Region
from falsifier.robustness.verifiers.torch_reader import from_torch


def dual_loss(
    model: nn.Module,
    x: Tensor,
    labels: Tensor,
    distance: Ball,
    admissible: Admissible | None = None,
    *,
    tighten: bool = True,
) -> Tensor:
    """Compute Wong and Kolter's differentiable upper bound on the maximum cross-entropy within `distance`.

    Args:
        model: A classifier that returns logits (B, C).
        x: The inputs, (B, ...).
        labels: Integer labels, (B,).
        distance: A Linf, L2 or L1 `Ball` with a finite radius.
        admissible: The bounds of the input values. By default, unbounded.
        tighten: Bound each hidden neuron by a dual. False uses intervals, which are much faster and looser.

    Returns:
        The mean of the bound over the batch, a scalar in the model's dtype.

    Raises:
        InputError: `distance`, `x` or `labels` is invalid, or the model has an unsupported operation.
    """
    if not isinstance(distance, Ball) or distance.norm == "l0" or distance.radius in (None, math.inf):
        raise InputError(f"The dual loss needs a Ball in linf, l2 or l1 with a finite radius, not {distance!r}.")
    radius, centre = x.new_full(x.shape[:1], distance.radius or 0), x.flatten(1)
    low, high = (side.flatten(1) for side in (admissible or Box()).get_bounds(x))
    if not ((low <= centre) & (centre <= high)).all():
        raise InputError("An input is NaN or outside the admissible set.")
    box = low.maximum(centre - radius[:, None]), high.minimum(centre + radius[:, None])
    region = Region(*box) if distance.norm == "linf" else Region(*box, centre, radius, NORMS[distance.norm])
    network = from_torch(model, x[0], x.dtype).in_real_arithmetic
    classes = network.widths[-1]
    if labels.shape != x.shape[:1] or labels.is_floating_point() or not 0 <= labels.min() <= labels.max() < classes:
        raise InputError(f"labels must hold a whole number from 0 to {classes - 1} for each input.")
    labels = labels.long()
    eye = torch.eye(classes, dtype=x.dtype, device=x.device)
    rows = eye[labels, None] - eye
    margins, _ = relax_network(network, region, tighten=tighten, parallel=True).bound_by_lines(rows, 0 * rows[..., 0])
    return nn.functional.cross_entropy(-margins, labels)
