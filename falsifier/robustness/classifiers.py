"""Loads the model of `falsifier attack`, with gradients enabled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from falsifier.core.devices import Device
from falsifier.errors import InputError
from falsifier.models.model_files import isolate_model_loading, load_model_file
from falsifier.models.source import ModelSource, instantiate_model
from falsifier.plugins import load_object
from falsifier.robustness.models import NumpyModel, get_first_weight

_SOURCE_FORMS = ("file.py:name", "module:name", "or a .pt2 or .onnx file")


@dataclass(frozen=True)
class Classifier:
    """A model as a function from a batch to scores. A batch is split and padded if `shape` fixes its size."""

    run: Callable[[Tensor], Any]
    module: nn.Module | None = None  # what `run` calls, where that is known
    shape: tuple[int | None, ...] | None = None  # of its input, where it declares one; None for a side that may vary
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    classes: np.ndarray | None = None  # the label of each class index, where the model declares them

    def __call__(self, x: Tensor) -> Tensor:
        size = self.shape[0] if self.shape else None
        if size is None:
            return self._compute_scores(x)
        padded = torch.cat([x, x[-1:].expand(-len(x) % size, *x.shape[1:])])
        return torch.cat([self._compute_scores(part) for part in padded.split(size)])[: len(x)]

    def _compute_scores(self, x: Tensor) -> Tensor:
        output = self.run(x.to(self.device, self.dtype).contiguous())
        if isinstance(output, Mapping):
            output = output["logits"] if "logits" in output else tuple(output.values())
        if isinstance(output, tuple | list) and len(output) == 1 and np.ndim(output[0]) != 0:
            (output,) = output
        if isinstance(output, tuple):
            raise InputError(f"The model gives {len(output)} outputs. Return only the scores, from file.py:function.")
        outputs = torch.as_tensor(output, device=x.device)
        return outputs.flatten(1) if outputs.ndim > 2 and outputs.shape[2:].numel() == 1 else outputs


def load_classifier(source: str, device: Device) -> Classifier:
    """Load a model file, `file.py:name` or `module:name` on `device`. Raises InputError if that fails."""
    target, path = device.to_torch(), ModelSource("name", source).find_file(_SOURCE_FORMS)
    with isolate_model_loading(source):
        return (
            _load_classifier_file(path, device)
            if path
            else _wrap_object(instantiate_model(load_object(source)), target)
        )


def _wrap_object(model: Any, device: torch.device) -> Classifier:
    if isinstance(model, nn.Module):
        weight = get_first_weight(model.to(device))
        return Classifier(model, model, dtype=torch.float32 if weight is None else weight.dtype, device=device)
    if not callable(model) and (predict := getattr(model, "predict_proba", None) or getattr(model, "predict", None)):
        classes = getattr(model, "classes_", None)
        if classes is not None and not hasattr(model, "predict_proba"):  # scikit-learn's classes_ is sorted
            return Classifier(NumpyModel(lambda x: np.searchsorted(classes, predict(x))), classes=classes)
        return Classifier(NumpyModel(predict), classes=classes)
    if not callable(model):
        raise InputError(f"A model is a torch module, a function or an estimator, not {type(model).__name__}.")
    return Classifier(model)


def _load_classifier_file(path: Path, device: Device) -> Classifier:
    device = Device("cpu") if path.suffix.lower() == ".onnx" else device
    model = load_model_file(path, device)
    if not (dtype := getattr(torch, model.dtype)).is_floating_point:
        raise InputError(f"{path} takes {dtype}. Round its inputs in a function, and pass file.py:function.")

    def run_onnx(x: Tensor) -> Any:
        outputs = model.run(x)
        names = [name for name in outputs if name in ("logits", "probabilities", "output_probability")][:1] or outputs
        # scikit-learn's converter ends in a ZipMap, which gives a dictionary of probabilities for each input.
        return tuple(
            np.array([[row[label] for label in sorted(row)] for row in value]) if isinstance(value, list) else value
            for value in map(outputs.get, names)
        )

    run = run_onnx if model.session else model.run
    return Classifier(run, model.module, model.input_shape, dtype, device.to_torch())
