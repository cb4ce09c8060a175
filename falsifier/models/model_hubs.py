"""Loads Hugging Face and torchvision models by name."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from falsifier.core.devices import Device
from falsifier.dependencies import add_dependencies
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.models.adapters import LoadedModel, import_optional_dependency, wrap_module
from falsifier.models.archives import read_state_dict
from falsifier.models.class_names import list_names_by_id
from falsifier.models.options import ModelOptions, make_missing_option_error


def load_hugging_face(name: str, outputs: int | None, device: Device, user_options: Mapping[str, Any]) -> LoadedModel:
    """Load a model from the hub or a directory, with its processor's preprocessing and postprocessing."""
    transformers, target_device = import_optional_dependency("transformers", "hf"), device.to_torch()
    if name.startswith(("/", ".", "~")) and not Path(name := str(Path(name).expanduser())).is_dir():
        raise InputError(f"There is no directory {name}.")
    # Given a model with no safetensors, transformers would ask the hub to convert it, and load from that pull request.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    model_class = transformers.AutoModelForImageClassification if outputs else transformers.AutoModelForObjectDetection
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model, report = model_class.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, dtype="auto", output_loading_info=True
    )
    add_dependencies(Path(name).glob("*.safetensors"))
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"hf:{name} has no weights for {missing[0]}, which would be random. Is it this kind of model?")
    model, threshold = model.to(target_device).eval(), user_options.get("threshold", ModelOptions.threshold)

    @cache
    def compute_target_size(height: int, width: int) -> tuple[float, float]:
        """Return the padded (height, width) in frame pixels, by which the processor normalises training boxes."""
        padded, unpadded = (
            processor(images=[Image.new("RGB", (width, height))], return_tensors="pt", **overrides).pixel_values.shape
            for overrides in ({}, {"do_pad": False})
        )
        return height * padded[-2] / unpadded[-2], width * padded[-1] / unpadded[-1]

    @torch.inference_mode()
    def run_model(frames: np.ndarray) -> Any:
        inputs = processor(images=[Image.fromarray(frame) for frame in frames], return_tensors="pt")
        output = model(**inputs.to(device=target_device, dtype=model.dtype))
        if outputs:
            return output.logits
        # The processor drops a NaN as it does a low score, which would hide a broken model as zero detections.
        if output.logits.isnan().any():
            raise FloatingPointError("The model's logits hold NaN.")
        sizes = [compute_target_size(*frames.shape[1:3])] * len(frames)
        return processor.post_process_object_detection(output, threshold=threshold, target_sizes=sizes)

    return LoadedModel(
        run_model, takes_frames=True, defaults={"batch": 1, "classes": list_names_by_id(model.config.id2label)}
    )


def load_torchvision(name: str, outputs: int | None, device: Device, user_options: Mapping[str, Any]) -> LoadedModel:
    """Load a detector or, if `outputs` is set, a classifier architecture whose preprocessing the options define."""
    models = import_optional_dependency("torchvision", "torchvision").models
    model_names = models.list_models(models if outputs else models.detection)
    if name not in model_names:
        raise make_unknown_name_error("torchvision model", name, model_names)
    classes = user_options.get("classes")
    if "weights" in user_options:
        path = Path(user_options["weights"]).expanduser()
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        state_dict = read_state_dict(path)
        if not outputs and (published := _find_published_weights(models, name, path)):
            # For these, torchvision sets details that no state dict holds, such as the epsilon of batch normalization.
            published.get_state_dict = lambda **_: state_dict  # replaces the download
            try:
                model = models.get_model(name, weights=published)
            finally:
                del published.get_state_dict
            classes = classes or tuple(published.meta["categories"])
        elif outputs:
            model = models.get_model(name, weights=None, num_classes=outputs)
            model.load_state_dict(state_dict)
        elif classes is None:
            raise make_missing_option_error(
                "classes", reason=f"{path} does not name its classes, of which the first is the background."
            )
        else:
            model = models.get_model(name, weights=None, num_classes=len(classes), weights_backbone=None)
            model.load_state_dict(state_dict)
    elif outputs:
        raise InputError(f"torchvision has no regression weights. Add --detector-option weights=FILE for {name}.")
    else:
        weights = models.get_model_weights(name).DEFAULT
        try:  # torchvision itself would unpickle the file with no restriction, so it is first read with one
            weights.get_state_dict(check_hash=True, weights_only=True)
        except OSError as error:
            raise InputError(
                f"Could not download {weights.url}: {error}. Download it manually, and add "
                "--detector-option weights=FILE."
            ) from error
        model, classes = models.get_model(name, weights=weights), tuple(weights.meta["categories"])
    defaults = {} if outputs else {"pixels": "0..1", "channels": "rgb", "layout": "list", "classes": classes}
    return replace(wrap_module(model.eval().to(device.to_torch()), Device(), **defaults), may_keep_state=False)


def _find_published_weights(models: ModuleType, name: str, path: Path) -> Any:
    """Return torchvision's weights entry for the file, or None. Each URL ends in the start of the file's SHA-256."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return next((entry for entry in models.get_model_weights(name) if f"-{digest[:8]}" in entry.url), None)
