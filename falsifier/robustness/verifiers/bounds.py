"""The bound engine: encloses each neuron between two lines, and substitutes them backwards down to the input.

Rounding. Each step replaces a linear function by one of earlier layers, in floating point. Whatever coefficients come
out are taken as exact, and the step is charged for how far they can be from the true ones. For the coefficient a of a
neuron that is at most |a| * noise, where noise is `Network.rounding` times the sum of the sizes of the terms that make
up the neuron. Moving the neuron's two lines apart by its noise pays that charge at no further cost.

The noise also includes the rounding error of the model's own runtime (`Network.error_bounds`). The bounds hold when any
error up to its noise is added to each neuron before the activation, so they hold for the model as it runs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from falsifier.robustness.verifiers.activations import IDENTITY, RELU, LinearRelaxation
from falsifier.robustness.verifiers.network import Network, sum_terms
from falsifier.robustness.verifiers.queries import check_deadline
from falsifier.robustness.verifiers.region import Region, dot_rows

# Sizes above the first become NaN, which proves nothing. Below it, the second outweighs every underflow.
_HUGE, _TINY = 1e30, 1e-100
_CACHE_SIZE, _MIN_ROWS = 2**16, 64


class LinearBounds(NamedTuple):
    """Lower bounds that are linear in the input: slope (B, R, inputs) and shift (B, R)."""

    slope: Tensor
    shift: Tensor
    through: dict[int, Tensor]
    """The coefficients that each layer's activations had on the way."""


@dataclass(frozen=True)
class Relaxation:
    """What is known of each layer over each region of a batch. Every tensor is (B, the layer's width)."""

    network: Network
    region: Region
    low: list[Tensor]
    high: list[Tensor]
    """Bounds before the activation. They cross only if the region is empty."""
    noise: list[Tensor]
    lines: dict[int, LinearRelaxation]

    def __getitem__(self, index: Tensor | slice) -> "Relaxation":
        low, high, noise = ([item[index] for item in tensors] for tensors in (self.low, self.high, self.noise))
        lines = {layer: LinearRelaxation(*(part[index] for part in item)) for layer, item in self.lines.items()}
        return Relaxation(self.network, self.region[index], low, high, noise, lines)

    def substitute_layers(self, targets: Mapping[int, Tensor], keep: bool = False) -> LinearBounds:
        """Bounds the sum over `targets` of coefficients (B, R, width) times that layer before its activation."""
        pending: dict[int, Tensor] = {}
        through = {}
        tiny = self.region.low.new_tensor(_TINY)
        shift = -sum(dot_rows(rows.abs(), self.noise[i]) for i, rows in targets.items()) - tiny
        for i in range(max(targets), 0, -1):
            check_deadline()
            layer, rows = self.network.layers[i], targets.get(i)
            if i in pending:
                after, lines = pending.pop(i), self.lines[i]
                if keep:
                    through[i] = after
                rising, falling = after.clamp(min=0), after.clamp(max=0)
                shift = shift + dot_rows(rising, lines.lower_shift) + dot_rows(falling, lines.upper_shift)
                before = (rising * lines.lower_slope[:, None]).addcmul_(falling, lines.upper_slope[:, None])
                rows = before if rows is None else before + rows
            if rows is not None:
                shift = shift + rows @ layer.bias
                for source, linear in layer.terms:
                    back = linear.apply_transpose(rows)
                    pending[source] = pending[source] + back if source in pending else back
        return LinearBounds(pending[0], shift, through)

    def get_minimum(self, linear: LinearBounds) -> Tensor:
        return self.region.get_minimum(linear.slope) + linear.shift

    def subtract_error(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Return `offsets` minus a bound on the rounding error of evaluating and combining `rows` (B, R, outputs)."""
        cost = dot_rows(rows.abs(), self.noise[-1]) + self.network.rounding * offsets.abs()
        return offsets - cost * (1 + rows.shape[1] / 16)

    def bound_by_intervals(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """The rows are folded into the last layer first, so that what the outputs have in common cancels."""
        *layers, last = self.network.layers
        lower = rows @ last.bias + self.subtract_error(rows, offsets) - _TINY
        for source, linear in last.terms:
            box = Region(*layers[source].activation.map_interval(self.low[source], self.high[source]))
            lower = lower + box.get_minimum(linear.apply_transpose(rows))
        return lower

    def bound_by_lines(self, rows: Tensor, offsets: Tensor) -> tuple[Tensor, LinearBounds]:
        """Lower bounds (B, R) on rows @ output + offsets, and the linear functions of the input that give them."""
        linear = self.substitute_layers({len(self.low) - 1: rows})
        linear = linear._replace(shift=linear.shift + self.subtract_error(rows, offsets))
        return self.get_minimum(linear), linear

    def is_unstable(self, i: int) -> Tensor:
        """Return (B, width): true for the neurons of a layer whose nonlinearity exceeds their rounding noise."""
        return self.network.layers[i].activation.get_nonlinearity(self.low[i], self.high[i]) > 8 * self.noise[i]


def relax_network(
    network: Network,
    region: Region,
    *,
    tighten: bool = True,
    parallel: bool = False,
    known: tuple[Tensor, Tensor] | None = None,
) -> Relaxation:
    """Bound each layer by intervals, intersected with `known`, the concatenated bounds of all layers.

    With `tighten`, the neurons that remain unstable are also bounded by back-substitution.
    """
    out = Relaxation(network, region, [region.low], [region.high], [torch.zeros_like(region.low)], {})
    middles: list[Tensor] = []
    spans: list[Tensor] = []
    for i, layer in enumerate(network.layers):
        if i:
            middle = sum_terms(layer.terms, middles) + layer.bias
            radius, size = sum_terms(layer.absolute, spans)
            size = size.detach() + layer.base
            relative, absolute = network.error_bounds[i]
            noise = (absolute + _TINY).addcmul(size.masked_fill(size > _HUGE, torch.nan), relative)
            radius = radius + noise
            low, high = middle - radius, middle + radius
            if known is not None:
                low = low.maximum(known[0][:, network.columns[i]])
                high = high.minimum(known[1][:, network.columns[i]])
            out.low.append(low)
            out.high.append(high)
            out.noise.append(noise)
            exact = region.centre is None and all(source == 0 for source, _ in layer.terms)
            if tighten and not exact and layer.activation is not IDENTITY:
                _tighten_layer(out, i)
            lines = layer.activation.get_lines(out.low[i], out.high[i], parallel)
            if layer.activation is RELU:  # an inactive ReLU outputs exactly 0, whatever the error of its input
                noise = noise * lines.upper_slope.detach().sign()
            out.lines[i] = lines._replace(lower_shift=lines.lower_shift - noise, upper_shift=lines.upper_shift + noise)
        lower, upper = layer.activation.map_interval(out.low[i], out.high[i])
        middles.append((upper + lower) / 2)
        spans.append(torch.stack([(upper - lower) / 2, torch.maximum(-lower, upper)]))
    return out


def _tighten_layer(out: Relaxation, i: int) -> None:
    unstable, width = out.is_unstable(i), out.network.widths[i]
    counts, order = unstable.sum(1).sort(descending=True, stable=True)
    neurons = unstable[order].to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    earlier = replace(out, low=[], high=[])[order]
    low, high = out.low[i].clone(), out.high[i].clone()
    for regions, columns in _iterate_blocks(
        counts.tolist(), max(_CACHE_SIZE // max(out.network.widths[: i + 1]), _MIN_ROWS)
    ):
        chosen, part = neurons[regions, columns], earlier[regions]
        signs = low.new_tensor([1.0, -1.0])[:, None, None].expand(len(chosen), 2, chosen.shape[1], 1)
        rows = low.new_zeros(*signs.shape[:3], width).scatter_(3, chosen[:, None, :, None].expand_as(signs), signs)
        below, above = part.get_minimum(part.substitute_layers({i: rows.flatten(1, 2)})).chunk(2, 1)
        where = order[regions, None], chosen
        low[where], high[where] = low[where].maximum(below), high[where].minimum(-above)
    out.low[i], out.high[i] = low, high


def _iterate_blocks(counts: list[int], rows: int) -> Iterator[tuple[slice, slice]]:
    """Covers the first counts[i] columns of each row i, which fall, with blocks that stay in the cache."""
    first = 0
    while first < len(counts) and counts[first]:
        regions = max(rows // counts[first], 1)
        for column in range(0, counts[first], rows):
            yield slice(first, first + regions), slice(column, min(column + rows, counts[first]))
        first += regions
