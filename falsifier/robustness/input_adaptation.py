"""Adapts a user's inputs to their model: the value range, the axis order and the class indices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from falsifier.errors import FalsifierError, InputError, SystemUnderTestError, make_unknown_name_error
from falsifier.robustness.classifiers import Classifier
from falsifier.robustness.inputs import Inputs
from falsifier.robustness.models import Access, has_single_output, run_model, use_eval_mode

LAYOUTS = ("nchw", "nhwc", "nhw", "flat")


@dataclass(frozen=True)
class InputConfig:
    """The model's input standardisation and axis layout. A `layout` of None is detected by trial runs."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    layout: str | None = None


class PreprocessedModel(nn.Module):
    """Wraps a classifier so that it accepts unstandardised inputs, with images as (B, C, H, W)."""

    def __init__(self, classifier: Classifier, config: InputConfig, layout: str, stored_last: bool) -> None:
        super().__init__()
        self.module = classifier.module  # so that its mode is set, and its layers can be watched
        self.classifier, self.config, self.layout, self.stored_last = classifier, config, layout, stored_last

    def forward(self, x: Tensor) -> Tensor:
        if (tuple(self.config.mean), tuple(self.config.std)) != ((0,), (1,)):
            mean, std = (
                x.new_tensor(values).view(-1, *[1] * (x.ndim - 2)) for values in (self.config.mean, self.config.std)
            )
            x = (x - mean) / std
        if self.layout == "nhwc" or (self.layout == "flat" and self.stored_last):
            x = x.movedim(1, -1)
        x = x.flatten(1) if self.layout == "flat" else x.squeeze(1) if self.layout == "nhw" else x
        try:
            return self.classifier(x)
        except FalsifierError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:400]}"
            raise SystemUnderTestError(f"The model could not run on shape {tuple(x.shape)}: {cause}") from error


def scale_inputs(stored: np.ndarray, bounds: tuple[float, float] | None) -> tuple[Tensor, tuple[float, float]]:
    """Return the inputs as float32, and their bounds. Unsigned 8-bit and 16-bit pixels are rescaled to `bounds`."""
    low, high = bounds or (0.0, 1.0)
    if stored.dtype.kind == "u" and stored.dtype.itemsize <= 2:
        x = torch.from_numpy((stored / np.iinfo(stored.dtype).max).astype(np.float32))
        return (low + x * (high - low)).clamp(low, high), (low, high)
    x = torch.from_numpy(stored.astype(np.float32))
    if not x.isfinite().all():
        raise InputError("The inputs hold NaN or infinity.")
    if x.min() < low or x.max() > high:
        raise InputError(
            f"The inputs are {stored.dtype} from {x.min():g} to {x.max():g}, outside {low:g}:{high:g}. Say with "
            "--bounds LOW:HIGH which values are admissible, or save pixels as uint8."
        )
    return x, (low, high)


def adapt_inputs(
    classifier: Classifier, x: Tensor, config: InputConfig, is_dir: bool
) -> tuple[PreprocessedModel, Tensor]:
    """Return the wrapped model and the inputs, for the first layout and channel count on which the model runs."""
    if config.layout not in (None, *LAYOUTS):
        raise make_unknown_name_error("layout", config.layout, LAYOUTS)
    x, last = (x, False) if is_dir else _to_channels_first(x)
    x, errors = x.to(classifier.device), list[FalsifierError]()
    for inputs in _list_channel_variants(x):
        if not all(len(values) in (1, inputs.shape[1]) for values in (config.mean, config.std)):
            errors.append(InputError(f"--mean and --std take one number, or one for each of {x.shape[1]} channels."))
            continue
        layouts, first = LAYOUTS if inputs.ndim == 4 else ("nchw", "flat"), len(errors)
        results: dict[str, tuple[PreprocessedModel, Tensor]] = {}
        for layout in [config.layout] if config.layout else layouts:
            model = PreprocessedModel(classifier, config, layout, last)
            try:
                results[layout] = model, _run_trial(model, inputs)
            except FalsifierError as error:
                errors.append(error)
        # torch puts the channels first. Only inputs that have them last give a reason to doubt it.
        if last and {"nchw", "nhwc"} <= results.keys() and not torch.equal(results["nchw"][1], results["nhwc"][1]):
            raise InputError(
                "The model runs with the channels first and with them last. Say which: --layout nchw or nhwc."
            )
        if results:
            return next(iter(results.values()))[0], inputs
        if first and isinstance(errors[0], SystemUnderTestError):  # either number of channels may be the one meant
            errors[0] = SystemUnderTestError(f"{errors[0]}\n{errors[first]}")
    if classifier.shape and isinstance(errors[0], SystemUnderTestError):
        shapes = f"The model takes shape {classifier.shape}, and the inputs have {tuple(x.shape)}"
        raise InputError(f"{shapes}.{' --size WxH scales them.' * is_dir} {errors[0]}")
    raise errors[0]


def _to_channels_first(x: Tensor) -> tuple[Tensor, bool]:
    """Return `x` with its channels on axis 1, and whether they were on the last axis."""
    if x.ndim == 3:
        return x[:, None], False
    if x.ndim != 4 or x.shape[3] > 4:
        return x, False
    if x.shape[1] <= 4:
        raise InputError(f"Inputs of shape {tuple(x.shape)} could have their channels first or last. Flatten them.")
    return x.movedim(3, 1).contiguous(), True


def _list_channel_variants(x: Tensor) -> list[Tensor]:
    """Return `x` and, for greyscale images, the equivalent with the other channel count (1 or 3)."""
    if x.ndim == 4 and x.shape[1] in (1, 3) and (x == x[:, :1]).all():
        return [x, x[:, :1].repeat(1, 4 - x.shape[1], 1, 1)]
    return [x]


@torch.no_grad()
def _run_trial(model: nn.Module, x: Tensor) -> Tensor:
    with use_eval_mode(model):
        outputs = run_model(model, x[[0, -1]])
    if outputs.ndim != 1 + outputs.is_floating_point() and not has_single_output(outputs):
        raise InputError(
            "The model must return a score for each class, (B, C), or one score or label for each input, (B,). "
            f"For 2 inputs it returned {outputs.dtype} of shape {tuple(outputs.shape)}."
        )
    return outputs


def inspect_model(model: nn.Module, x: Tensor) -> tuple[Access, int | None]:
    """Return the highest access level that `model` supports, and its class count if it returns scores."""
    if not (outputs := _run_trial(model, x)).is_floating_point():
        return "labels", None
    points = x[[0, -1]].requires_grad_()
    try:
        with use_eval_mode(model):
            torch.autograd.grad(model(points).sum(), points)
    except RuntimeError:  # it leaves torch, or cuts the graph
        return "scores", outputs.shape[1]
    return "white-box", outputs.shape[1]


def encode_labels(inputs: Inputs, count: int | None, classes: Sequence[str] | None) -> np.ndarray | None:
    """Return the labels as the model's class indices. `count` is the model's class count, if known."""
    if classes and count not in (None, len(classes)):
        raise InputError(f"--classes names {len(classes)} classes, and the model has {count}.")
    if inputs.labels is None or inputs.labels.dtype.kind != "U":
        return inputs.labels
    numbers = _look_up_classes(inputs.classes, classes) if classes else _infer_class_indices(inputs.classes, count)
    return np.array([numbers[name] for name in inputs.labels])


def index_labels(labels: np.ndarray, model_classes: np.ndarray) -> np.ndarray:
    """Return the index of each of `labels` (B,) in `model_classes`, the labels that the model itself declares.

    Raises:
        InputError: A label is not among `model_classes`.
    """
    if model_classes.dtype.kind in "biuf":
        model_classes = model_classes.astype(np.int64)
    if labels.dtype.kind in "biuf":
        labels = labels.astype(np.int64)
    names = labels.astype(str).tolist()
    indices = _look_up_classes(sorted(set(names)), model_classes.astype(str).tolist())
    return np.array([indices[name] for name in names])


def _look_up_classes(names: list[str], classes: Sequence[str]) -> dict[str, int]:
    numbers = {}
    for name in names:
        indices = [index for index, entry in enumerate(classes) if entry == name]
        indices = indices or [index for index, entry in enumerate(classes) if entry.casefold() == name.casefold()]
        if len(indices) != 1:
            raise (
                InputError(f"--classes names {name!r} twice.")
                if indices
                else make_unknown_name_error("class", name, classes)
            )
        numbers[name] = indices[0]
    return numbers


def _infer_class_indices(names: list[str], count: int | None) -> dict[str, int]:
    """Index classes in sorted order, as torchvision and Keras do. Decimal names are their own indices."""
    indices, preview = {name: index for index, name in enumerate(names)}, ", ".join(names[:12])
    remedy = "List the model's classes in order with --classes, or pass --no-labels to attack its own labels."
    if all(name.isdecimal() for name in names):
        values = {name: int(name) for name in names}
        if len(names) == count and values != indices:
            raise InputError(f"The classes {preview} could be numbered by their values or as sorted text. {remedy}")
        return values
    if len({name.casefold() for name in names}) < len(names):
        raise InputError(f"Some of the classes {preview} differ only in their letter case. {remedy}")
    if len(names) != count:
        raise InputError(
            f"The inputs have {len(names)} classes ({preview}), and the model {count or 'does not say'}. {remedy}"
        )
    return indices
