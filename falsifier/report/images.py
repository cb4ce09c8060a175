"""Images of episodes, for systems that have a camera: a contact sheet and a GIF."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from falsifier.core.system import System
from falsifier.files import wrap_write_errors
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.detections import Detections, compute_iou
from falsifier.loop.protocols import Renderer
from falsifier.loop.recording import RecordedStep, Recording, record_episodes
from falsifier.space import Scenes
from falsifier.world.state import CATEGORIES

TRUTH_COLOUR, DETECTION_COLOUR = "#35e07a", "#ff9f1c"

_WIDTH = 512
_COLUMNS = 3
_LINE_HEIGHT = 18  # pixels of caption
_MAX_CAPTION_LINES = 6
_SECONDS_BEFORE_END = 1.5  # the time that the contact sheet shows if there is no key frame
_MIN_FOCUS_IOU = 0.1
_BACKGROUND_COLOUR = "#16181d"
_INSET_SIDE = 168  # pixels
_MIN_INSET_ZOOM = 1.5  # relative to the main image; a larger object needs no inset
_LEGEND = "Green is the truth, orange what the model reported. Where it erred, only the boxes of that error are drawn."


def write_images(system: System, scenes: Scenes, captions: Sequence[str], directory: Path) -> list[Path]:
    """Writes `sheet.png` of all the scenes and `episode.gif` of the first; nothing, for a system with no camera."""
    if not isinstance(system, ClosedLoop):
        return []
    return write_recording_images(system, record_episodes(system, scenes), captions, directory)


def write_recording_images(
    system: ClosedLoop,
    recording: Recording,
    captions: Sequence[str],
    directory: Path,
    key_frames: Sequence[Mapping[str, Any] | None] | None = None,
) -> list[Path]:
    """As `write_images`, of episodes that are recorded already. `key_frames` are those of their diagnoses."""
    seconds = system.world.step_seconds
    cells, lines = [], min(max(len(_wrap_caption(caption, _WIDTH)) for caption in captions), _MAX_CAPTION_LINES)
    for row, (length, caption) in enumerate(zip(recording.trace["length"], captions, strict=True)):
        key_frame = key_frames[row] if key_frames else None
        step = key_frame["step"] if key_frame else length - 1 - round(_SECONDS_BEFORE_END / seconds)
        instant = recording.get_step(row, int(np.clip(step, 0, length - 1)))
        focus = np.array(key_frame["box"]) if key_frame else None
        image = draw_annotated_frame(system.renderer, instant, focus)
        if focus is not None:
            _add_inset(image, system.renderer, instant, focus)
        cells.append(_add_caption(image, caption, lines))
    frames = [
        _add_caption(
            draw_annotated_frame(system.renderer, instant), f"{_format_ego_state(instant)}\n{captions[0]}", lines + 1
        )
        for instant in recording.get_episode(0)
    ]
    sheet, gif = directory / "sheet.png", directory / "episode.gif"
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        _add_caption(_build_grid(cells), _LEGEND, lines=1).save(sheet)
        durations = [1000 * seconds] * (len(frames) - 1) + [1500]
        frames = [frame.quantize(method=Image.Quantize.MAXCOVERAGE) for frame in frames]
        frames[0].save(gif, save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return [sheet, gif]


def draw_annotated_frame(renderer: Renderer, instant: RecordedStep, focus: np.ndarray | None = None) -> Image.Image:
    """Draw the true and detected boxes on the model's input frame; only those that overlap `focus`, if given."""
    return _draw_region(
        renderer, instant, np.array([0, 0, renderer.camera.width, renderer.camera.height]), _WIDTH, focus
    )


def _draw_region(
    renderer: Renderer, instant: RecordedStep, region: np.ndarray, width: int, focus: np.ndarray | None
) -> Image.Image:
    """The part of an annotated frame within the box `region`, scaled to `width` pixels."""
    origin, scale = np.tile(region[:2], 2), width / (region[2] - region[0])
    size = (width, max(round((region[3] - region[1]) * scale), 1))
    frame = Image.fromarray(renderer.render(instant.state)[0])
    image = frame.resize(size, Image.Resampling.BILINEAR, tuple(region.tolist()))
    draw, truth = ImageDraw.Draw(image), renderer.render_labels(instant.state)

    def is_in_focus(boxes: np.ndarray) -> np.ndarray | bool:
        return focus is None or compute_iou(boxes, focus[None])[..., 0] > _MIN_FOCUS_IOU

    for box in truth.whole_boxes[(truth.visible > 0) & is_in_focus(truth.whole_boxes)]:
        draw.rectangle(((box - origin) * scale + (-1, -1, 0, 0)).tolist(), outline=TRUTH_COLOUR)
    if isinstance(detections := instant.percepts, Detections):
        is_drawn = detections.valid & is_in_focus(detections.boxes)
        for box, label in zip(detections.boxes[is_drawn], detections.labels[is_drawn], strict=True):
            left, top, right, bottom = np.sort(((box - origin) * scale).reshape(2, 2), 0).ravel().tolist()
            draw.rectangle((left, top, right, bottom), outline=DETECTION_COLOUR)
            if focus is not None:
                draw.text(
                    (left, max(top - 15, 0)),
                    CATEGORIES[label],
                    DETECTION_COLOUR,
                    font_size=12,
                    stroke_width=1,
                    stroke_fill=_BACKGROUND_COLOUR,
                )
    return image


def _add_inset(image: Image.Image, renderer: Renderer, instant: RecordedStep, box: np.ndarray) -> None:
    """Paste an enlargement of the frame around `box` into the top corner of `image` that is farther from it."""
    frame_size = np.array([renderer.camera.width, renderer.camera.height])
    side = min(max(1.8 * (box[2:] - box[:2]).max(), 20), frame_size.min())
    if _INSET_SIDE / side < _MIN_INSET_ZOOM * image.width / frame_size[0] or image.height < _INSET_SIDE:
        return
    centre = (box[:2] + box[2:]) / 2
    corner = np.clip(centre - side / 2, 0, frame_size - side)
    inset = _draw_region(
        renderer, instant, np.concatenate([corner, np.minimum(corner + side, frame_size)]), _INSET_SIDE, box
    )
    ImageDraw.Draw(inset).rectangle((0, 0, inset.width - 1, inset.height - 1), outline="#e8eaed")
    image.paste(inset, (0 if centre[0] > frame_size[0] / 2 else image.width - inset.width, 0))


def _format_ego_state(instant: RecordedStep) -> str:
    ego = instant.state.ego
    return f"{instant.state.time:.1f} s    {ego.speed[0] * 3.6:.0f} km/h    {ego.acceleration[0]:+.1f} m/s2"


def _add_caption(image: Image.Image, caption: str, lines: int) -> Image.Image:
    canvas = Image.new("RGB", (image.width, image.height + lines * _LINE_HEIGHT + 6), _BACKGROUND_COLOUR)
    canvas.paste(image)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)
    for index, row in enumerate(_wrap_caption(caption, image.width)[:lines]):
        draw.text((6, image.height + 3 + index * _LINE_HEIGHT), row, fill="#e8eaed", font=font)
    return canvas


def _wrap_caption(caption: str, pixels: int) -> list[str]:
    """Wrap `caption` to a width of `pixels`, without a line break between a number and its unit."""
    lines = re.sub(r"(?<=\d) (?=[ms]\b)", "\N{NO-BREAK SPACE}", caption).splitlines()
    return [row.replace("\N{NO-BREAK SPACE}", " ") for line in lines for row in textwrap.wrap(line, pixels // 7)]


def _build_grid(cells: Sequence[Image.Image]) -> Image.Image:
    columns, (width, height) = min(len(cells), _COLUMNS), cells[0].size
    sheet = Image.new("RGB", (columns * (width + 4) - 4, -(-len(cells) // columns) * height), _BACKGROUND_COLOUR)
    for index, cell in enumerate(cells):
        sheet.paste(cell, (index % columns * (width + 4), index // columns * height))
    return sheet
