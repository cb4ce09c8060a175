"""Loads a `--detector` source as perception."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from falsifier.core.devices import Device
from falsifier.errors import InputError
from falsifier.loop.detections import Detections
from falsifier.loop.protocols import Perception
from falsifier.models.adapters import LoadedModel, create_adapter, get_reset, wrap_module
from falsifier.models.model_files import isolate_model_loading, load_image_model
from falsifier.models.model_hubs import load_hugging_face, load_torchvision
from falsifier.models.options import POSTPROCESSING_OPTIONS, PREPROCESSING_OPTIONS, parse_options
from falsifier.models.source import ModelSource, instantiate_model
from falsifier.perception.reference import load_reference
from falsifier.plugins import load_object

_NAME_FORMS = ("file.py:name", "module:name", "hf:NAME", "torchvision:NAME")
_SOURCE_FORMS = ("reference", "truth", *_NAME_FORMS, "or a .pt2, .onnx or .safetensors file")


def load_perception(source: Any, task: str, outputs: int | None, device: str, options: Mapping[str, str]) -> Perception:
    """Return a model as a function from (B, height, width, 3) uint8 RGB frames to percepts.

    Args:
        source: A `ModelSource`, or a value of `Rig.detector`.
        task: The name of the reference model, such as "detector" or "lane".
        outputs: None for a detector, which returns `Detections`; otherwise the number of values regressed per frame.
        device: A value of `--device`.
        options: The names and values of `--detector-option`.

    Raises:
        InputError: `source` cannot be loaded, `device` is not available, or an option is invalid or missing.
    """
    source, parsed_device = ModelSource.from_value(source), Device(device)
    target = parsed_device.to_torch()

    def parse_values(*valid: str) -> dict[str, Any]:
        return parse_options(
            options, [name for name in (*valid, "batch") if outputs is None or name not in POSTPROCESSING_OPTIONS]
        )

    if source.kind == "truth":
        raise InputError("source='truth' reads the simulated world and not the frames, so it cannot be loaded alone.")
    if source.kind in ("hf", "torchvision"):
        load = load_hugging_face if source.kind == "hf" else load_torchvision
        hub_options = () if source.kind == "hf" else ("weights", *(PREPROCESSING_OPTIONS if outputs else ()))
        values = parse_values("classes", "class_map", "threshold", *hub_options)
        with isolate_model_loading(source.value):
            return create_adapter(load(source.value.partition(":")[2], outputs, parsed_device, values), values, outputs)
    path = source.find_file(_SOURCE_FORMS) if source.kind in ("weights", "name") else None
    if source.kind == "reference" or (path and source.kind == "weights"):
        if options:
            raise InputError("The reference models, and those from `falsifier train`, take no --detector-option.")
        return load_reference(task, target, path)
    if path:
        values = parse_values(*PREPROCESSING_OPTIONS, *POSTPROCESSING_OPTIONS)
        with isolate_model_loading(source.value):
            return create_adapter(load_image_model(path, parsed_device), values, outputs)
    model = instantiate_model(source.value if source.kind == "object" else load_object(source.value))
    if isinstance(model, torch.nn.Module):
        return create_adapter(
            wrap_module(model, parsed_device), parse_values(*PREPROCESSING_OPTIONS, *POSTPROCESSING_OPTIONS), outputs
        )
    if not callable(model):
        raise InputError(f"A model is a function of frames or a torch module, not {type(model).__name__}.")
    values = parse_values(*POSTPROCESSING_OPTIONS)
    # A function has already chosen which boxes to report, unless it returns a network's raw output.
    defaults = {"threshold": 0.0} if values.get("head", "rows") == "rows" else {}
    loaded = LoadedModel(model, takes_frames=True, defaults=defaults, may_keep_state=True, reset=get_reset(model))
    return create_adapter(loaded, values, outputs)


def load_detector(source: Any, *, device: str = "auto", **options: Any) -> Callable[[np.ndarray], Detections]:
    """Return any `--detector` source as a function from frames to `Detections`.

    The function takes (B, height, width, 3) uint8 RGB frames. Its boxes are left, top, right and bottom in the frame's
    pixels, and its labels index `CATEGORIES`. If the model is stateful, the function has a `reset()` attribute: call it
    before each sequence, and pass that sequence's frames in order.

    Args:
        source: What `--detector` takes, other than "truth"; or a function, torch module or class.
        device: What `--device` takes.
        **options: The names and values of `--detector-option`.

    Raises:
        InputError: The source cannot be loaded, or an option is invalid or missing.

    >>> detect = load_detector(lambda frames: [[[8, 4, 40, 28, 0.9, 2]]] * len(frames), classes="coco80")
    >>> detect(np.zeros((1, 32, 64, 3), np.uint8)).boxes.tolist()
    [[[8.0, 4.0, 40.0, 28.0]]]
    """
    perception = load_perception(source, "detector", None, device, options)

    def detect_objects(frames: np.ndarray) -> Detections:
        batch = np.array(frames, order="C")  # a copy, since a model may write to its input
        if batch.ndim != 4 or batch.shape[3] != 3 or batch.dtype != np.uint8 or 0 in batch.shape[1:]:
            raise InputError(f"frames must be uint8 of shape (B, height, width, 3), not {batch.dtype} {batch.shape}.")
        if not len(batch):
            return Detections(np.zeros((0, 0, 4), np.float32), np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int64))
        return perception(batch)

    if reset := get_reset(perception):
        vars(detect_objects)["reset"] = reset
    return detect_objects
