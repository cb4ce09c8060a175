"""Proofs that a model has no counterexample. The methods for a `Problem` are in `falsifier.robustness.METHODS`."""

from falsifier.robustness.verifiers.instances import Verification, verify
from falsifier.robustness.verifiers.onnx_reader import read_onnx
from falsifier.robustness.verifiers.ranges import OutputRange, output_bounds, output_range
from falsifier.robustness.verifiers.training import dual_loss

__all__ = ["OutputRange", "Verification", "dual_loss", "output_bounds", "output_range", "read_onnx", "verify"]
