"""Verifies an ONNX file against a VNN-LIB file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.verifiers.branching import branch_and_bound
from falsifier.robustness.verifiers.onnx_reader import OnnxModel, read_onnx
from falsifier.robustness.verifiers.queries import (
    BoxQuery,
    Deadline,
    DeadlineError,
    SatResult,
    Verdict,
    check_deadline,
    round_inwards,
)
from falsifier.robustness.verifiers.vnnlib import Atom, Property, read_vnnlib
from falsifier.runs.validation import validate_integer

_MAX_ENTRIES = 2**27
INPUT_TOLERANCE = 1e-4
"""How far outside its bounds VNN-COMP accepts an input of a counterexample."""


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. `str()` formats it as VNN-COMP does.

    Attributes:
        verdict: "sat", "unsat", "unknown" or "timeout".
        reason: The cause of an "unknown" verdict.
        domains: The number of subproblems that were bounded.
    """

    verdict: Verdict
    inputs: list[float]
    outputs: list[float]
    """With `sat`, the counterexample and what onnxruntime makes of it. Else empty."""
    reason: str
    domains: int
    arithmetic: str | None = None
    """With `unsat`, the arithmetic in which the property holds: float32, float64 or real."""

    def __str__(self) -> str:
        """In VNN-COMP's format."""
        sides = (("X", self.inputs), ("Y", self.outputs))
        pairs = "\n ".join(f"({kind}_{i} {value!r})" for kind, values in sides for i, value in enumerate(values))
        return f"{self.verdict}\n({pairs})" if pairs else self.verdict


@torch.inference_mode(False)
def verify(
    network: str | Path,
    spec: str | Path,
    *,
    timeout: float = 300,
    device: str = "cpu",
    seed: int = 0,
    real_arithmetic: bool = False,
) -> Verification:
    """Find an input of an ONNX network that satisfies a VNN-LIB formula, or prove that there is none.

    Args:
        network: The ONNX file, which may be gzipped.
        spec: The VNN-LIB file, which may be gzipped. It describes the unsafe inputs and outputs.
        timeout: Seconds, including the time to read both files.
        device: "cpu" or "cuda", for the bounds.
        seed: Seeds the search for counterexamples.
        real_arithmetic: Prove the property for exact real numbers only. By default `unsat` also covers the rounding
            error of the network's own dtype.

    Returns:
        The verdict, with the counterexample if it is `sat`.

    Raises:
        InputError: A file is unreadable or unsupported, the two do not match, or an argument is invalid.
    """
    deadline, seed = Deadline(timeout), validate_integer("seed", seed, minimum=0) % 2**64
    results: list[SatResult] = []
    try:
        with deadline.set_active():
            model, formula = read_onnx(network, device), read_vnnlib(spec)
            actual, expected = (model.network.widths[0], model.network.widths[-1]), (formula.inputs, formula.outputs)
            if actual != expected:
                counts = f"{actual[0]} inputs and {actual[1]} outputs, but {spec} {expected[0]} and {expected[1]}"
                raise InputError(f"{network} has {counts}.")
            layers = model.network.in_real_arithmetic if real_arithmetic else model.network
            try:
                for query, box in _generate_queries(formula, model):
                    results.append(branch_and_bound(layers, query, deadline, seed=seed))
                    if (x := results[-1].x) is not None:
                        inputs, outputs = _report_inputs(x, box), model(x[None])[0].tolist()
                        return Verification("sat", inputs, outputs, "", sum(result.domains for result in results))
            except InputError as error:
                raise InputError(f"{spec}: {error}") from None
    except DeadlineError:
        results.append(SatResult("timeout"))
    if not results:
        raise InputError(f"{spec}: its bounds leave no input at all.")
    order = ("timeout", "unknown", "unsat")
    worst = min(results, key=lambda outcome: (order.index(outcome.verdict), outcome.holds_in_real_arithmetic))
    arithmetic = str(layers.precision or "real").removeprefix("torch.") if worst.verdict == "unsat" else None
    reason = worst.reason + ". --real-arithmetic ignores that error" * worst.holds_in_real_arithmetic
    return Verification(worst.verdict, [], [], reason, sum(outcome.domains for outcome in results), arithmetic)


def _report_inputs(x: Tensor, box: Tensor) -> list[float]:
    """Return `x`. An entry further than INPUT_TOLERANCE from `box` (2, inputs) becomes the bound that rounds to it."""
    values = x.to(box)
    clipped = values.clamp(*box)
    return values.where((values - clipped).abs() <= INPUT_TOLERANCE, clipped).tolist()


def _generate_queries(formula: Property, model: OnnxModel) -> Iterator[tuple[BoxQuery, Tensor]]:
    """Yield a `BoxQuery` for each non-empty box, with all the clauses that share it, and the box (2, inputs)."""
    bounds, shared = ([atom for atom in formula.common if atom.kind == kind] for kind in "XY")
    boxes: dict[tuple[Atom, ...], list[list[Atom]]] = {}
    for atoms in formula.alternatives:
        check_deadline()
        box = tuple(atom for atom in atoms if atom.kind == "X")
        boxes.setdefault(box, []).append([atom for atom in atoms if atom.kind == "Y"])
    for box, clauses in boxes.items():
        if len(clauses) * (len(shared) + max(map(len, clauses))) * formula.outputs > _MAX_ENTRIES:
            raise InputError(f"as a matrix, its conditions on the output have more than {_MAX_ENTRIES:,} entries.")
        if (sides := _get_input_bounds([*bounds, *box], formula.inputs)) is not None:
            yield _build_query(sides, [shared + clause for clause in clauses], model)


def _get_input_bounds(atoms: list[Atom], inputs: int) -> list[list[tuple[Fraction, bool]]] | None:
    """The greatest -x and the greatest x of each input, each with whether it may be reached. None for an empty box."""
    sides: list[dict[int, tuple[Fraction, bool]]] = [{}, {}]
    for atom in atoms:
        check_deadline()
        ((i, coefficient),) = atom.coefficients.items()
        side, limit = sides[coefficient > 0], (-atom.constant / abs(coefficient), not atom.strict)
        side[i] = min(side.get(i, limit), limit)
    for side, word in zip(sides, ("lower", "upper"), strict=True):
        if len(side) < inputs:
            raise InputError(f"X_{min(set(range(inputs)) - set(side))} has no {word} bound.")
    for i in range(inputs):
        (negated_low, low_closed), (high, high_closed) = sides[0][i], sides[1][i]
        if high < -negated_low or (high == -negated_low and not (low_closed and high_closed)):
            return None
    return [[side[i] for i in range(inputs)] for side in sides]


def _build_query(
    sides: list[list[tuple[Fraction, bool]]], clauses: list[list[Atom]], model: OnnxModel
) -> tuple[BoxQuery, Tensor]:
    like = model.network.like
    outer = like.new_tensor([[_round_up(limit) for limit, _ in side] for side in sides])
    near = like.new_tensor(
        [[float(limit) if closed else math.nextafter(limit, -math.inf) for limit, closed in side] for side in sides]
    )
    # The model rounds its input to its dtype. A proof covers the rounded bounds too, and a counterexample may lie on a
    # closed one. Where no value of that dtype lies between the bounds, their rounded values are the only candidates.
    box, closed = torch.stack([0 - near[0], near[1]]), like.new_tensor([[flag for _, flag in side] for side in sides])
    rounded, inner = box.to(model.dtype), torch.stack(round_inwards(box[0], box[1], model.dtype))
    inner = inner.where(inner[0] <= inner[1], rounded)
    first, last = rounded.where(closed > 0, inner)
    rows = like.new_zeros(len(clauses), max(1, *map(len, clauses)), model.network.widths[-1])
    offsets = like.new_zeros(rows.shape[:2])
    for number, clause in enumerate(clauses):
        check_deadline()
        for row in range(rows.shape[1] if clause else 0):
            atom = clause[row % len(clause)]  # a short clause repeats itself
            offsets[number, row] = float(atom.constant)
            rows[number, row, list(atom.coefficients)] = like.new_tensor(list(map(float, atom.coefficients.values())))

    def is_violation(x: Tensor) -> bool:
        outputs = model(x[None])[0]
        if not (((first <= x) & (x <= last)).all() and outputs.isfinite().all()):
            return False
        values = outputs.tolist()
        return any(all(atom.is_satisfied(values) for atom in clause) for clause in clauses)

    low, high = (0 - outer[0]).minimum(first), outer[1].maximum(last)
    return BoxQuery(low, high, (inner[0], inner[1]), rows, offsets, is_violation), box


def _round_up(number: Fraction) -> float:
    nearest = float(number)
    return nearest if nearest >= number else math.nextafter(nearest, math.inf)
