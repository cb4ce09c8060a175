"""Reads an ONNX file as a Network, and runs the same file under onnxruntime."""

import gzip
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from falsifier.errors import InputError, format_install_hint
from falsifier.robustness.verifiers.builder import Builder, Expr, UnsupportedError, check_outputs, make_op_error
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.onnx_operators import ANY_OPERAND_VARIES, FLOAT_TYPES, OPERATORS
from falsifier.robustness.verifiers.operations import take_with_fill
from falsifier.robustness.verifiers.queries import DeadlineError, check_deadline

_INDEXING_OPERATORS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand", "Tile", "Pad"}
_INDEXING_OPERATORS |= {"Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Resize", "Upsample"}
_RANDOM_OPERATORS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM_OPERATORS |= {"Bernoulli", "Multinomial", "Dropout"}


@dataclass(frozen=True)
class OnnxModel:
    """Called on a batch, it runs the file under onnxruntime, one input at a time, and gives flat outputs. Their
    gradients are those of the layers that were read."""

    network: Network
    session: Any
    dtype: torch.dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        name = self.session.get_inputs()[0].name
        self.check_shape(inputs)
        batch = inputs.detach().to("cpu", self.dtype).reshape(-1, *self.network.input_shape).numpy()
        outputs = [self.session.run(None, {name: item})[0].reshape(-1) for item in batch]
        real = torch.from_numpy(np.stack(outputs)).to(inputs.device)
        if not (inputs.requires_grad and torch.is_grad_enabled()):
            return real
        traced = self.network(inputs.flatten(1).to(self.network.like))
        return real + (traced - traced.detach()).to(real)

    def check_shape(self, inputs: Tensor) -> None:
        if inputs.shape[1:].numel() != self.network.widths[0]:
            shapes = f"{self.network.input_shape}, not {tuple(inputs.shape[1:])}"
            raise InputError(f"Each input of this ONNX model has shape {shapes}.")


def read_onnx(path: str | Path, device: torch.device | str = "cpu") -> OnnxModel:
    """Read an ONNX file as a model that attacks and verifiers accept.

    Args:
        path: A file with one input and one output, which may be gzipped. A dynamic first axis is the batch axis.
        device: "cpu" or "cuda", for the layers that the verifiers bound.

    Returns:
        A callable from inputs (B, ...) to flat outputs (B, outputs).

    Raises:
        InputError: The `onnx` extra is missing, `device` is unavailable, or the file is unreadable or unsupported.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(f"ONNX files need onnx and onnxruntime. {format_install_hint('onnx')}")
    import onnx

    if str(device) != "cpu" and not (str(device) == "cuda" and torch.cuda.is_available()):
        raise InputError(
            f"There is no device {str(device)!r} to verify on. Proofs need float64: use cpu, or cuda with a GPU."
        )
    try:
        if str(path).endswith(".gz"):
            model = onnx.load_from_string(gzip.decompress(Path(path).read_bytes()))
        else:
            model = onnx.load(path, format="protobuf")
        check_deadline()
        session = _create_session(model.SerializeToString())
    except DeadlineError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # protobuf and onnxruntime share no base class
        raise InputError(f"{path} is not an ONNX model that onnxruntime can run: {error}") from None
    try:
        loaded = _translate_graph(model, session, device)
        samples = torch.rand(4, loaded.network.widths[0], generator=torch.Generator().manual_seed(0)) - 0.25
        check_outputs(loaded.network, loaded, samples)
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from None
    return loaded


def _translate_graph(model: Any, session: Any, device: torch.device | str) -> OnnxModel:
    from onnx import numpy_helper

    graph = model.graph
    values: dict[str, Any] = {item.name: numpy_helper.to_array(item) for item in graph.initializer}
    inputs = [item for item in graph.input if item.name not in values]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise UnsupportedError(f"It needs one input and one output, but has {len(inputs)} and {len(graph.output)}.")
    declared = inputs[0].type.tensor_type
    shape = [side.dim_value for side in declared.shape.dim]
    if not shape or min(shape[1:], default=1) <= 0 or declared.elem_type not in FLOAT_TYPES:
        raise UnsupportedError("Its input must be float32 or float64, and of a fixed size on every axis but the first.")
    builder = Builder([max(shape[0], 1), *shape[1:]], torch.float64, device)
    builder.record_dtype(FLOAT_TYPES[declared.elem_type])
    values[inputs[0].name] = builder.input
    for node in graph.node:
        check_deadline()
        try:
            if missing := [name for name in node.input if name and name not in values]:
                raise UnsupportedError(f"its input {missing[0]!r} is not known by then")
            results = _translate_node(builder, node, [values.get(name) for name in node.input], model)
        except UnsupportedError as error:
            raise UnsupportedError(f"The verifiers cannot bound {node.op_type} {node.output[0]!r}: {error}.") from None
        values.update(zip(node.output, results, strict=False))  # a mask or indices stay unknown
    output = values.get(graph.output[0].name)
    if not isinstance(output, Expr):
        raise UnsupportedError("Its output is not a number that depends on its input.")
    return OnnxModel(builder.build_network(output), session, FLOAT_TYPES[declared.elem_type])


def _translate_node(builder: Builder, node: Any, operands: list[Any], model: Any) -> list[Any]:
    """Return the node's outputs: a `Expr` for each that depends on the input, and an array for each constant."""
    from onnx import helper

    kind = node.op_type if node.domain in ("", "ai.onnx") else None
    if kind in ("Shape", "Size", "CastLike") and isinstance(operands[-1], Expr):  # they read only its shape or dtype
        operands[-1] = torch.zeros(operands[-1].shape, dtype=builder.precision).numpy()
        if isinstance(operands[0], Expr):
            return operands[:1]
    varying = [i for i, item in enumerate(operands) if isinstance(item, Expr)]
    if not varying and kind not in _RANDOM_OPERATORS:
        return _evaluate_node(node, operands, model)
    if not varying or kind not in OPERATORS.keys() | _INDEXING_OPERATORS:
        raise make_op_error(node.op_type)
    if varying != [0] and kind not in ANY_OPERAND_VARIES:
        raise UnsupportedError("only its first operand may depend on the input")
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    if kind in _INDEXING_OPERATORS:
        return _translate_indexing(builder, node, operands, attributes, model)
    tensors = [_to_tensor(item) if isinstance(item, np.ndarray) else item for item in operands]
    try:
        return [OPERATORS[kind](builder, *tensors, **attributes)]
    except TypeError:
        raise UnsupportedError(f"an operand or attribute ({', '.join(attributes)}) is not supported") from None
    except UnsupportedError:
        raise
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"its shapes do not fit ({error})") from None


def _translate_indexing(
    builder: Builder, node: Any, operands: list[Any], attributes: dict[str, Any], model: Any
) -> list[Expr]:
    """Translate an operator that only copies entries, by running it on their indices."""
    x, *others = operands
    fill_value = 0.0
    if node.op_type in ("Resize", "Upsample"):
        if (mode := attributes.get("mode", b"nearest")) != b"nearest":
            raise UnsupportedError(f"mode={mode.decode()} is not supported, only nearest")
        fill_value = attributes.get("extrapolation_value", 0.0)
    elif node.op_type == "Pad":
        fill_value = attributes.get("value", 0.0)
        if len(others) > 1 and others[1] is not None:
            fill_value, others[1] = others[1].item(), np.zeros((), np.float32)
    # Indices start at 1, so that the default fill value of 0 marks the padding.
    indices = (builder.get_indices(x) + 1).float().numpy(force=True)
    results = _evaluate_node(node, [indices, *others], model, ("value", "extrapolation_value"))
    return [take_with_fill(builder, x, _to_tensor(item).long() - 1, fill_value) for item in results]


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array))


def _evaluate_node(node: Any, operands: list[Any], model: Any, default_attributes: tuple[str, ...] = ()) -> list[Any]:
    """Run one node of `model` on constant `operands` under onnxruntime, without the `default_attributes`."""
    from onnx import helper, numpy_helper

    if node.op_type == "Constant" and node.attribute[0].name == "value":  # the commonest node needs no session
        return [numpy_helper.to_array(node.attribute[0].t)]
    input_names = [name and f"input_{index}" for index, name in enumerate(node.input)]
    output_names = [f"output_{index}" for index in range(len(node.output))]
    copy = helper.make_node(node.op_type, input_names, output_names, domain=node.domain)
    copy.attribute.extend(item for item in node.attribute if item.name not in default_attributes)
    feed = {name: item for name, item in zip(input_names, operands, strict=True) if name}
    try:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(item.dtype), item.shape)
            for name, item in feed.items()
        ]
        graph = helper.make_graph([copy], "node", inputs, list(map(helper.make_empty_tensor_value_info, output_names)))
        single_node = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        return _create_session(single_node.SerializeToString()).run(None, feed)
    except Exception as error:  # onnx and onnxruntime share no base class
        raise UnsupportedError(str(error)) from None


def _create_session(source: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
