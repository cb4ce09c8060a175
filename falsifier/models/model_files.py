"""Loads torch.export and ONNX files, for perception and for `falsifier attack`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from falsifier.core.devices import Device
from falsifier.dependencies import add_dependencies
from falsifier.errors import FalsifierError, InputError
from falsifier.models.adapters import LoadedModel, get_dtype_name, import_optional_dependency
from falsifier.models.archives import read_records, sanitise_export_archive
from falsifier.models.onnx_metadata import infer_onnx_options
from falsifier.models.preprocessing import infer_input_options

_ONE_INPUT_HINT = "Export it with only one input, or call it from a function and pass file.py:function."
_ONNX_TYPES = {"float": "float32", "double": "float64"}
# The value of each auxiliary input for one image of (height, width). The image is declared to be the original, so
# that the boxes come back in its pixels, as from any other model.
_AUXILIARY_INPUTS: dict[str, Callable[[int, int], Any]] = {
    "pixel_mask": lambda height, width: 1,  # Hugging Face
    "orig_target_sizes": lambda height, width: (width, height),  # RT-DETR, D-FINE
    "im_shape": lambda height, width: (height, width),  # PaddleDetection
    "scale_factor": lambda height, width: (1, 1),
}


@dataclass(frozen=True)
class ModelFile:
    """A loaded file, as a function of one tensor. An ONNX model returns a dict of arrays by output name."""

    run: Callable[[torch.Tensor], Any]
    input_shape: tuple[int | None, ...]  # None for a dynamic axis
    dtype: str
    module: torch.nn.Module | None = None  # torch.export only
    session: Any = None  # ONNX only


def load_model_file(path: Path, device: Device) -> ModelFile:
    """Load `path` on `device`. A torch file is identified by its content, since every kind may end in `.pt`.

    Raises:
        InputError: The format is unsupported or unsafe, the model has several inputs, or `device` is not available.
    """
    if path.suffix.lower() == ".onnx":
        return _load_onnx(path, device)
    records = read_records(path)
    if "archive_format" in records:
        return _load_exported_program(path, records, device.to_torch())
    raise InputError(
        f"{path} is not a torch.export or ONNX file. A file from torch.save is not loaded: a whole "
        "model is a pickle, which could run any code, and weights alone do not define the network. Export it:\n"
        '  torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")\n'
        f"  yolo export model={path.name} format=onnx  (for Ultralytics)\n"
        "or build it in a Python file and pass file.py:model."
    )


def load_image_model(path: Path, device: Device) -> LoadedModel:
    """Load `path` as perception, with the options that its input and its metadata determine."""
    model = load_model_file(path, device)
    fixed_options = infer_input_options(model.input_shape, model.dtype)
    if model.session is None:
        return LoadedModel(torch.no_grad()(model.run), fixed_options=fixed_options, may_keep_state=True)

    def run_blank_image(size: tuple[int, int]) -> list[np.ndarray]:
        sides = {"n": 1, "c": 3, "w": size[0], "h": size[1]}
        shape = _fill_shape(model.input_shape, [sides[axis] for axis in fixed_options["layout"]])
        return list(model.run(torch.zeros(shape, dtype=getattr(torch, model.dtype))).values())

    return LoadedModel(
        model.run, defaults=infer_onnx_options(path, model.session, run_blank_image), fixed_options=fixed_options
    )


@contextmanager
def isolate_model_loading(source: str) -> Iterator[None]:
    """Restore torch's random state, which building a network changes, and convert library errors to InputError."""
    try:
        with torch.random.fork_rng([]):
            yield
    except FalsifierError:
        raise
    except Exception as error:
        raise InputError(f"Could not load {source}: {type(error).__name__}: {str(error)[:800]}") from error


def _load_exported_program(path: Path, records: Mapping[str, bytes], device: torch.device) -> ModelFile:
    from torch.export.passes import move_to_device_pass

    archive = sanitise_export_archive(path, records)
    if b"torch.ops.torchvision." in records["models/model.json"]:
        import_optional_dependency("torchvision", "torchvision")  # registers its operators
    program = move_to_device_pass(torch.export.load(archive), device)
    if len(names := program.graph_signature.user_inputs) != 1:
        raise InputError(f"{path} takes {len(names)} inputs. {_ONE_INPUT_HINT}")
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
    # `input_spec` restores the structure that the tensor was exported in: positional, in a list, or by keyword.
    module, input_spec = program.module(), program.call_spec.in_spec

    def run_program(batch: torch.Tensor) -> Any:
        arguments, keywords = input_spec.unflatten([batch.to(device)])
        return module(*arguments, **keywords)

    return ModelFile(run_program, _parse_shape(example.shape), get_dtype_name(example.dtype), module)


def _load_onnx(path: Path, device: Device) -> ModelFile:
    session = _create_session(path, device)
    add_dependencies(path.with_name(path.name + suffix) for suffix in (".data", "_data"))  # external weights
    auxiliary_inputs = [node for node in session.get_inputs() if node.name in _AUXILIARY_INPUTS]
    main_inputs = [node for node in session.get_inputs() if node.name not in _AUXILIARY_INPUTS]
    if len(main_inputs) != 1:
        raise InputError(f"{path} takes the inputs {[node.name for node in main_inputs]}. {_ONE_INPUT_HINT}")
    (main_input,), output_names = main_inputs, [node.name for node in session.get_outputs()]
    input_shape, dtype = _parse_shape(main_input.shape), _get_dtype(main_input)

    def run_session(batch: torch.Tensor) -> dict[str, Any]:
        feed = {main_input.name: batch.numpy(force=True)}
        for node in auxiliary_inputs:
            sides = dict(zip(infer_input_options(input_shape, dtype)["layout"], batch.shape, strict=True))
            frame_count, height, width = sides.get("n", 1), sides["h"], sides["w"]
            full_shape = (frame_count, height, width) if node.name == "pixel_mask" else (frame_count, 2)
            shape = _fill_shape(_parse_shape(node.shape), full_shape)
            feed[node.name] = np.full(shape, _AUXILIARY_INPUTS[node.name](height, width), _get_dtype(node))
        return dict(zip(output_names, session.run(output_names, feed), strict=True))

    return ModelFile(run_session, input_shape, dtype, session=session)


def _create_session(path: Path, device: Device) -> Any:
    runtime, target = import_optional_dependency("onnxruntime", "onnx"), device.to_torch()
    providers: list[Any] = ["CPUExecutionProvider"]
    if target.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": target.index or 0}))
    elif target.type != "cpu" and not device.is_auto:
        raise InputError(
            f"onnxruntime cannot use {device.name}. Use --device cpu, or install onnxruntime-gpu for CUDA."
        )
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    return runtime.InferenceSession(path, settings, providers)


def _get_dtype(onnx_input: Any) -> str:
    name = onnx_input.type.removeprefix("tensor(").removesuffix(")")
    return _ONNX_TYPES.get(name, name)


def _parse_shape(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(side if isinstance(side, int) and side > 0 else None for side in shape)


def _fill_shape(declared: Sequence[int | None], actual: Sequence[int]) -> list[int]:
    """Return the `declared` shape, with each dynamic axis taken from `actual`."""
    return [side or actual_side for side, actual_side in zip(declared, actual, strict=True)]
