"""Adapts any model to perception: resolves its options, runs it in chunks, and decodes its outputs."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from falsifier.core.chunking import AdaptiveChunker
from falsifier.core.devices import Device
from falsifier.errors import InputError, format_install_hint
from falsifier.loop.detections import Detections, concatenate_percepts
from falsifier.models.arrays import require_finite, to_float_array
from falsifier.models.class_names import get_category_labels
from falsifier.models.frame_boxes import FrameBoxes
from falsifier.models.heads import HEAD_INPUTS, HEAD_OUTPUTS
from falsifier.models.options import ModelOptions, make_missing_option_error
from falsifier.models.postprocessing import decode_detections
from falsifier.models.preprocessing import ResizeTransform, preprocess_frames
from falsifier.perception.frames import Pixels, pad_batch
from falsifier.world.state import CATEGORIES


@dataclass(frozen=True)
class LoadedModel:
    """A model, with the option values that its source declares."""

    run: Callable[[Any], Any]
    takes_frames: bool = False  # it does its own preprocessing; otherwise it takes `preprocess_frames`
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the user's options override these
    fixed_options: Mapping[str, Any] = field(
        default_factory=dict
    )  # fixed by the model; a conflicting option is an error
    may_keep_state: bool = False  # it is code or has buffers, and not a pure function of its input
    reset: Callable[[], object] | None = None  # clears the state of a model that declares one


@dataclass(frozen=True)
class ModelAdapter:
    """A user's model as perception. `outputs` is None for a detector, or the number of values regressed per frame."""

    model: LoadedModel
    options: ModelOptions
    outputs: int | None

    @property
    def takes_tensors(self) -> bool:
        return not self.model.takes_frames

    def __call__(self, frames: Pixels) -> Any:
        percepts = self.compute_frame_percepts(frames)
        return concatenate_percepts(
            [percept.select_road_users() for percept in percepts] if self.outputs is None else percepts
        )

    def compute_frame_percepts(self, frames: Pixels) -> list[Any]:
        """Return for each frame a detector's `FrameBoxes`, or a regressor's array of shape (1, outputs)."""
        chunker = self._chunker or AdaptiveChunker(len(frames), can_shrink=False)
        parts = chunker.map_chunks(
            lambda part: self._compute_chunk_percepts(frames[part], part.stop - part.start), len(frames)
        )
        return list(chain.from_iterable(parts))

    @cached_property
    def _chunker(self) -> AdaptiveChunker | None:
        return (
            AdaptiveChunker(self.options.batch, "batch" not in self.model.fixed_options) if self.options.batch else None
        )

    def _compute_chunk_percepts(self, frames: Pixels, size: int) -> list[Any]:
        # Every call has the same shape: a model may need that, and its rounding then never depends on the batch.
        chunk = pad_batch(frames, size)
        output = self.model.run(chunk if self.model.takes_frames else preprocess_frames(chunk, self.options))
        return (self._decode_detections if self.outputs is None else self._decode_estimates)(output, chunk)[
            : len(frames)
        ]

    def _decode_detections(self, output: Any, frames: Pixels) -> list[FrameBoxes]:
        options = self.options
        if isinstance(output, Detections):
            output, options = vars(output), replace(options, classes=options.classes or CATEGORIES)
        return decode_detections(output, len(frames), options, ResizeTransform.from_frames(frames, options))

    def _decode_estimates(self, output: Any, frames: Pixels) -> list[Any]:
        if isinstance(output, Mapping | tuple) and len(output) == 1:
            (output,) = output.values() if isinstance(output, Mapping) else output
        values, shape = to_float_array(output), (len(frames), self.outputs or 0)
        if values.shape not in (shape, tuple(side for side in shape if side != 1)):
            raise InputError(
                f"This scenario needs {self.outputs} numbers for each frame, an array of shape {shape}, and the model "
                f"returned shape {values.shape}."
            )
        return list(require_finite(values).reshape(len(frames), 1, -1))


class StatefulAdapter(ModelAdapter):
    """A model with a `reset()` method. It gets one frame a call, so a batch is a sequence of consecutive frames."""

    def reset(self) -> None:
        """Clear the model's state, before the first frame of an episode."""
        assert self.model.reset
        self.model.reset()


def create_adapter(model: LoadedModel, user_options: Mapping[str, Any], outputs: int | None) -> ModelAdapter:
    """Return `model` as perception.

    Args:
        model: The loaded model.
        user_options: The user's options, from `parse_options`.
        outputs: None for a detector, or the number of values regressed per frame.

    Raises:
        InputError: A required option is missing, or an option conflicts with the model or with another option.
    """
    for name in user_options.keys() & model.fixed_options.keys():
        if user_options[name] != model.fixed_options[name]:
            raise InputError(
                f"The model fixes its {name} at {model.fixed_options[name]}. Leave out --detector-option {name}."
            )
    options = _merge_options(model, user_options)
    if model.reset:
        if options.batch not in (None, 1):
            raise InputError("A model with reset() gets one frame at a time. Leave out --detector-option batch.")
        options = replace(options, batch=1)
    if not model.takes_frames:
        options = replace(options, batch=options.batch or 1)
        if options.layout in ("chw", "hwc") and options.batch != 1:
            raise InputError(f"A model with layout={options.layout} takes one frame at a time. Leave out batch.")
        if options.dtype == "uint8":
            if options.pixels not in (None, "0..255") or options.mean or options.std:
                raise InputError(
                    "The model takes uint8 pixels, which cannot be scaled. Leave out pixels, mean and std."
                )
            options = replace(options, pixels="0..255")
        if missing := [name for name in ("pixels", "channels") if getattr(options, name) is None]:
            raise make_missing_option_error(*missing)
    if (
        outputs is None
        and options.classes is not None
        and np.all(get_category_labels(options.classes, options.class_map) < 0)
    ):
        names = ", ".join(options.classes[:8])
        reason = f"None of the model's classes ({names}) is one of {', '.join(CATEGORIES)}."
        raise make_missing_option_error(
            "class_map", *(() if "classes" in user_options else ("classes",)), reason=reason, verb="Use"
        )
    return (StatefulAdapter if model.reset else ModelAdapter)(model, options, outputs)


def _merge_options(model: LoadedModel, user_options: Mapping[str, Any]) -> ModelOptions:
    """Merge, in rising priority, the head's defaults, the model's defaults, the user's options and
    `model.fixed_options`.
    """
    values = dict(model.defaults)
    if user_options.keys() & {"head", "columns"}:  # either replaces the layout that was inferred from the file
        values = {name: value for name, value in values.items() if name not in ("head", "columns")}
    values |= {**user_options, **model.fixed_options}
    head = values.get("head")
    if "columns" in values and head not in (None, "rows"):
        raise InputError(f"head={head} fixes the order of the columns. Leave out --detector-option head or columns.")
    head_inputs = {} if model.takes_frames else HEAD_INPUTS.get(head, {})
    return ModelOptions(**{**head_inputs, **HEAD_OUTPUTS.get(head, {}), **values})


def get_reset(model: Any) -> Callable[[], object] | None:
    """Return the `reset` of a callable, or of the object that it is a method of."""
    reset = getattr(model, "reset", None) or getattr(getattr(model, "__self__", None), "reset", None)
    return reset if callable(reset) else None


def wrap_module(module: nn.Module, device: Device, **defaults: Any) -> LoadedModel:
    """Wrap `module` without modifying it. It runs on its own device, or as a copy if `device` names another."""
    tensors = list(chain(module.parameters(), module.buffers()))
    module_device = tensors[0].device if tensors else torch.device("cpu")
    target_device = module_device if device.is_auto else torch.empty(0, device=device.to_torch()).device
    if target_device != module_device:
        module = copy.deepcopy(module).to(target_device)
    dtype = next((item.dtype for item in tensors if item.is_floating_point()), torch.float32)

    def run_module(batch: Any) -> Any:
        training = [item for item in module.modules() if getattr(item, "training", False)]
        # eval() raises on an exported module, and an override of it may have irreversible side effects.
        for item in training:
            item.training = False
        try:
            # Under inference_mode, tensors that the module caches could not be used in later training.
            with torch.no_grad():
                return module(
                    [item.to(target_device) for item in batch] if isinstance(batch, list) else batch.to(target_device)
                )
        finally:
            for item in training:
                item.training = True

    return LoadedModel(
        run_module, defaults={"dtype": get_dtype_name(dtype), **defaults}, may_keep_state=True, reset=get_reset(module)
    )


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def import_optional_dependency(package: str, extra: str) -> ModuleType:
    """Import `package`, or raise an InputError that says how to install `extra`."""
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(f"This model needs {package} ({error}). {format_install_hint(extra)}") from error
