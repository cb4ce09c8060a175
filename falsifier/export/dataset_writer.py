"""Writes labelled frames to a directory, in the COCO or Ultralytics layout."""

import csv
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from zlib import Z_HUFFMAN_ONLY

import numpy as np
from PIL import Image

from falsifier.export import coco
from falsifier.export.frame_selection import FrameSelection
from falsifier.files import stage_directory_atomically
from falsifier.jit import get_thread_count
from falsifier.loop.detections import Detections
from falsifier.loop.ground_truth import is_above_floor, render_ground_truth
from falsifier.loop.protocols import Renderer, StateReader

MAX_FRAMES = 1_000_000
_PIXELS_PER_BATCH = 1 << 21
_YOLO_CLASSES = {number: index for index, number in enumerate(coco.CATEGORY_IDS.values())}


@dataclass(frozen=True)
class LabelledFrame:
    pixels: np.ndarray
    mask: np.ndarray
    depth: np.ndarray
    metadata: coco.Record
    annotations: list[coco.Record]

    @property
    def is_blank(self) -> bool:
        """Whether the frame has road users and all are below the contrast or SNR threshold."""
        return bool(self.annotations) and not any(
            is_above_floor(annotation["contrast"], annotation["snr"]) for annotation in self.annotations
        )


def render_selections(
    stream: Iterable[FrameSelection], renderer: Renderer, truth: StateReader | None
) -> Iterator[LabelledFrame]:
    """Render and label `stream`. If `truth` returns regression targets, they are stored under the key "targets"."""
    camera = renderer.camera
    size = max(1, _PIXELS_PER_BATCH // (camera.width * camera.height))
    for selection in stream:
        for start in range(0, selection.state.count, size):
            state, notes = selection.state.take(slice(start, start + size)), selection.metadata[start : start + size]
            rendered, targets = render_ground_truth(renderer, state), truth(state) if truth else None
            if isinstance(targets, Detections) or targets is None:
                truth = None
            else:
                notes = [note | {"targets": row} for note, row in zip(notes, targets.tolist(), strict=True)]
            assert rendered.labels.masks is not None and rendered.labels.depths is not None
            maps, annotations = (
                (rendered.labels.masks, rendered.labels.depths),
                coco.build_annotations(state, rendered, camera),
            )
            yield from map(LabelledFrame, rendered.frames, *maps, notes, annotations)


def write_frames(
    frames: Iterable[tuple[str, LabelledFrame]],
    out: Path,
    splits: Sequence[str],
    *,
    yolo: bool = False,
    maps: bool = False,
    progress: Callable[[int], None] = lambda done: None,
) -> dict[str, int]:
    """Write `frames` and one `SPLIT.json` per split to `out`, all or nothing. Return the frame count per split."""
    parts = splits if yolo else [""]
    directories = ["images", *["labels"] * yolo, *["masks", "depths"] * maps]
    file_names = [f"{split}{suffix}" for suffix in (".csv", ".json") for split in splits] + ["data.yaml"] * yolo
    counts, has_boxes = Counter(dict.fromkeys(splits, 0)), False
    with stage_directory_atomically(out, directories + file_names) as staging, ExitStack() as stack:
        for directory in directories:
            for part in parts:
                (staging / directory / part).mkdir(parents=True)
        add = {split: stack.enter_context(coco.open_coco_writer(staging / f"{split}.json")) for split in splits}
        pool, pending, tables = stack.enter_context(ThreadPoolExecutor(get_thread_count())), deque[Future[None]](), {}
        for number, (split, frame) in enumerate(frames, 1):
            name, (height, width) = f"{split}/" * yolo + f"{number:06d}", frame.mask.shape
            image = {"id": number, "file_name": f"{name}.png", "width": width, "height": height}
            add[split](image | frame.metadata, frame.annotations)
            if (targets := frame.metadata.get("targets")) is not None:
                if split not in tables:
                    tables[split] = csv.writer(stack.enter_context((staging / f"{split}.csv").open("x", newline="")))
                    tables[split].writerow(["file_name", *(f"target_{index}" for index in range(len(targets)))])
                tables[split].writerow([image["file_name"], *targets])
            pending.append(pool.submit(_save_frame, frame, staging, name, yolo, maps))
            while len(pending) > max(2, _PIXELS_PER_BATCH // frame.mask.size):
                pending.popleft().result()
            counts[split] += 1
            has_boxes |= bool(frame.annotations)
            progress(number)
        for future in pending:
            future.result()
        if yolo and not has_boxes:
            message = f"No frame in {out} shows a road user, so YOLO can only use them as background for other data."
            warnings.warn(message, stacklevel=2)
        if yolo:  # with no `path`, Ultralytics starts from the folder of this file
            # Ultralytics raises on an empty split, so that one names the training images.
            lines = [f"{split}: images/{split if counts[split] else splits[0]}" for split in splits] + ["names:"]
            lines += [f"  {index}: {name}" for index, name in enumerate(coco.CATEGORY_IDS)]
            (staging / "data.yaml").write_text("\n".join([*lines, ""]))
    return dict(counts)


def _save_frame(frame: LabelledFrame, directory: Path, name: str, yolo: bool, maps: bool) -> None:
    # Sensor noise leaves no repeated byte sequences, so Huffman coding alone is both faster and smaller.
    Image.fromarray(frame.pixels).save(directory / f"images/{name}.png", compress_level=1, compress_type=Z_HUFFMAN_ONLY)
    if maps:
        Image.fromarray(frame.mask.astype(np.uint16)).save(directory / "masks" / f"{name}.png")
        np.save(directory / "depths" / name, frame.depth)
    if yolo:
        lines = [_format_yolo_line(annotation, *frame.mask.shape) for annotation in frame.annotations]
        (directory / "labels" / f"{name}.txt").write_text("".join(lines))


def _format_yolo_line(annotation: coco.Record, height: int, width: int) -> str:
    left, top, box_width, box_height = annotation["bbox"]
    box = (left + box_width / 2) / width, (top + box_height / 2) / height, box_width / width, box_height / height
    return f"{_YOLO_CLASSES[annotation['category_id']]} {' '.join(f'{value:.6f}' for value in box)}\n"
