"""Converts frames to a network's input tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.models.options import ModelOptions, make_missing_option_error
from falsifier.perception.frames import Pixels

_PADDING_VALUE = 114  # the padding value of the YOLO family
# For each value of `pixels`: the value of white, and then a mean and a standard deviation, in RGB order.
_RANGES = {
    "0..255": (255, [0.0] * 3, [1.0] * 3),
    "0..1": (1, [0.0] * 3, [1.0] * 3),
    "-1..1": (1, [0.5] * 3, [0.5] * 3),
    "imagenet": (1, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}


@dataclass(frozen=True)
class ResizeTransform:
    """Maps a frame into a model's input. Each pair is (horizontal, vertical), in pixels."""

    frame: tuple[int, int]
    canvas: tuple[int, int]
    scaled: tuple[int, int]
    corner: tuple[int, int] = (0, 0)

    @staticmethod
    def from_frames(frames: Pixels, options: ModelOptions) -> "ResizeTransform":
        frame = frames.shape[2], frames.shape[1]
        canvas = options.size or frame
        gain = min(canvas[0] / frame[0], canvas[1] / frame[1])
        scaled = round(frame[0] * gain), round(frame[1] * gain)
        if options.resize == "stretch" or scaled == canvas:
            return ResizeTransform(frame, canvas, canvas)
        if options.resize is None:
            sizes = "The model takes {}x{} pixels, and a frame has {}x{}.".format(*canvas, *frame)
            raise make_missing_option_error("resize", reason=sizes)
        centred = (canvas[0] - scaled[0]) // 2, (canvas[1] - scaled[1]) // 2
        return ResizeTransform(frame, canvas, scaled, centred if options.resize == "letterbox" else (0, 0))

    def to_frame_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return `boxes` (N, 4), in input pixels, in frame pixels and clipped to the frame."""
        gain = np.divide(self.frame * 2, self.scaled * 2)
        return np.clip((boxes - self.corner * 2) * gain, 0, self.frame * 2)


def preprocess_frames(frames: Pixels, options: ModelOptions) -> Any:
    """Return `frames` resized and normalised, on their device: a tensor, or a list of them for layout=list."""
    assert options.pixels
    pixels = torch.tensor(frames) if isinstance(frames, np.ndarray) else frames
    transform, batch = ResizeTransform.from_frames(frames, options), pixels.permute(0, 3, 1, 2).float()
    if transform.scaled != transform.frame:
        batch = functional.interpolate(batch, transform.scaled[::-1], mode="bilinear").round()
    (left, top), (padding_x, padding_y) = transform.corner, np.subtract(transform.canvas, transform.scaled).tolist()
    batch = functional.pad(batch, (left, padding_x - left, top, padding_y - top), value=_PADDING_VALUE)
    max_value, mean, std = _RANGES[options.pixels]
    batch = _standardise_channels(batch / (255 / max_value), mean, std)
    if options.channels == "bgr":
        batch = batch.flip(1)
    if options.mean or options.std:
        batch = _standardise_channels(batch, options.mean or [0.0] * 3, options.std or [1.0] * 3)
    if options.layout.endswith("hwc"):
        batch = batch.permute(0, 2, 3, 1)
    batch = batch.to(getattr(torch, options.dtype)).contiguous()
    return list(batch) if options.layout == "list" else batch if options.layout.startswith("n") else batch[0]


def _standardise_channels(batch: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    return (batch - _make_channel_tensor(tuple(mean), batch.device)) / _make_channel_tensor(tuple(std), batch.device)


@cache  # a copy to the GPU at each call would synchronise its stream
def _make_channel_tensor(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device)[:, None, None]


def infer_input_options(sides: Sequence[int | None], dtype: str) -> dict[str, Any]:
    """Return the options that an input's declared shape and `dtype` fix. A dynamic axis is None in `sides`."""
    if len(sides) not in (3, 4) or 3 not in (sides[-3], sides[-1]):
        raise InputError(f"The model's input has shape {tuple(sides)}. Expected 3 or 4 axes with 3 colour channels.")
    layout, (height, width) = ("chw", sides[-2:]) if sides[-3] == 3 else ("hwc", sides[-3:-1])
    if dtype != "uint8" and "float" not in dtype:
        raise InputError(f"The model's input has type {dtype}. Expected uint8 or a floating-point type.")
    options = {
        "layout": layout if len(sides) == 3 else f"n{layout}",
        "dtype": dtype,
        "batch": 1 if len(sides) == 3 else sides[0],
        "size": width and height and (width, height),
    }
    return {name: value for name, value in options.items() if value}
